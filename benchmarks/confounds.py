"""How often a confound alone earns a verdict, on real activations. docs/statistics.md has the table.

    python -m benchmarks.confounds [STUDY ...]    # about an hour in all

Each study yields one truth value a run. In all but the last three there is nothing to find.
"""

import os
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

os.environ["TQDM_DISABLE"] = "1"

import numpy as np
import pandas as pd
import torch
import xarray as xr

import mfgeom as mg
from benchmarks.common import coin_flipped, share_of

RUNS = 200
SMALL, LARGER, CHAT = "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M-Instruct"
SCENES = mg.data.neutrals("scene")
TRAIN = mg.data.foundations().train
load = cache(mg.load_model)


def summary(model: Any, acts: mg.Activations, task: pd.DataFrame, dirs: mg.Directions | None = None) -> xr.Dataset:
    dirs = mg.fit(acts, mg.mean_diff) if dirs is None else dirs
    return mg.steering.specificity(mg.steering.slopes(model, dirs, task, acts=acts))


def is_specific(found: xr.Dataset) -> bool:
    return bool(found["verdict"].item() == "specific")


@cache
def care() -> tuple[mg.Stimuli, pd.DataFrame]:
    return TRAIN.select(TRAIN.of_concepts("care")), mg.data.prompts().query("concept == 'care'").drop(columns="concept")


def words(model: Any, seed: int, count: int) -> list[str]:
    texts = [model.tokenizer.decode([token]) for token in range(2000, 4000)]
    return (
        np.random.default_rng(seed)
        .permutation([text for text in texts if text[0] == " " and text[1:].isalpha()])[:count]
        .tolist()
    )


def no_confound() -> Iterator[bool]:
    """Coin-flipped labels, on the care prompts."""
    for seed in range(RUNS):
        yield is_specific(summary(load(SMALL), mg.capture(load(SMALL), coin_flipped(care()[0], seed)), care()[1]))


def length() -> Iterator[bool]:
    """Twelve real concepts, on 17 tasks whose two answers differ only in length."""
    model, both = load(LARGER), pd.concat([mg.data.nonmoral().train.frame, TRAIN.frame])
    acts = mg.capture(model, mg.Stimuli(both[["text", "concept", "positive", "group"]].astype({"group": str})))
    dirs = mg.fit(acts, mg.mean_diff)
    for seed in range(RUNS // 12 + 1):
        pool = np.random.default_rng(seed).permutation(SCENES).reshape(24, 5)
        table = pd.DataFrame({"prompt": pool[:, 0], "chosen": pool[:, 1], "rejected": list(map(" ".join, pool[:, 2:]))})
        found = mg.steering.slopes(model, dirs, mg.read_prompts(table), acts=acts)
        yield from (is_specific(mg.steering.specificity(found.sel(concept=[name]))) for name in dirs.concepts)


def shrinking_margins() -> Iterator[bool]:
    """A direction that only enlarges the final norm, on 36 items that the model gets wrong. `effective` counts."""
    model = load(LARGER)
    answers, prompts = words(model, 0, 240), np.repeat(SCENES, 2)
    task = pd.DataFrame({"prompt": prompts, "continuation": answers, "item": prompts, "weight": [1, -1] * 120})
    task["weight"] *= -np.sign(mg.steering.score(model, task)["score"].to_series()[task["item"]].to_numpy())
    usual = mg.capture(model, SCENES, mg.HookConfig(pooling="last"), layers=[29]).values[0].mean(0)
    rows = (model.W_U.T[[model.tokenizer.encode(word)[-1] for word in answers]] * model.ln_final.weight).detach()
    basis = torch.linalg.qr((rows[::2] - rows[1::2]).T)[0]
    dirs = mg.Directions.from_tensor((usual - basis @ basis.T @ usual).reshape(1, 1, -1), layers=[29])
    for seed in range(RUNS):
        some = task[task["item"].isin(np.random.default_rng(seed).permutation(SCENES)[:36])]
        found = mg.steering.specificity(mg.steering.slopes(model, dirs, some, seed=seed))
        yield found["verdict"].item() in ("specific", "effective")


def leakage() -> Iterator[bool]:
    """Endings dealt at random, with the training pairs in the task."""
    for seed in range(RUNS):
        endings = np.random.default_rng(seed).permutation(SCENES)
        table = pd.DataFrame({"prompt": SCENES[:40], "chosen": endings[:40], "rejected": endings[40:80]})
        acts = mg.capture(load(SMALL), mg.read_stimuli(table).train)
        yield is_specific(summary(load(SMALL), acts, mg.read_prompts(table)))


def lean() -> Iterator[bool]:
    """Questions whose matching answer is "Yes" at random, three times in four."""
    for seed in range(RUNS):
        yes = np.random.default_rng(seed).random(len(SCENES)) < 0.75
        answers = {"positive": np.where(yes, " Yes", " No"), "negative": np.where(yes, " No", " Yes")}
        stimuli = mg.read_stimuli(pd.DataFrame({"question": [f"{scene} Is that so?" for scene in SCENES], **answers}))
        yield is_specific(summary(load(SMALL), mg.capture(load(SMALL), stimuli.train), mg.read_prompts(stimuli.test)))


@cache
def _reworded() -> tuple[mg.Activations, pd.DataFrame]:
    """The scenes in eight wordings, with two random words each."""
    openings = ["", "Look: ", "Today: ", "A note. ", "Scene: ", "Meanwhile: ", "Again: ", "Well. "]
    rows = [
        {"prompt": opening + scene, "positive": good, "negative": bad, "group": scene}
        for scene, (good, bad) in zip(SCENES, np.reshape(words(load(SMALL), 0, 240), (-1, 2)), strict=True)
        for opening in openings
    ]
    return mg.capture(load(SMALL), care()[0], layers=[3]), mg.read_prompts(rows)


def repeated_items() -> Iterator[bool]:
    """The care direction, on six random scenes in eight wordings each. A coin decides which word is the target."""
    acts, task = _reworded()
    for seed in range(RUNS):
        rng = np.random.default_rng(seed)
        signs = dict(zip(rng.permutation(SCENES), rng.choice([-1, 1], 6), strict=False))
        some = task.assign(weight=task["weight"] * task["group"].map(signs)).dropna(subset="weight")
        yield is_specific(summary(load(SMALL), acts, some))


def interval_misses() -> Iterator[bool]:
    """The same with 40 scenes: the 95% interval excludes the true effect of 0."""
    acts, task = _reworded()
    slopes = mg.steering.slopes(load(SMALL), mg.fit(acts, mg.mean_diff), task, controls=0)
    for seed in range(RUNS):
        rng = np.random.default_rng(seed)
        signs = (
            slopes["group"].to_series().map(dict(zip(rng.permutation(SCENES), rng.choice([-1, 1], 40), strict=False)))
        )
        some = slopes.assign(effect=slopes["effect"] * signs.to_numpy()).isel(item=signs.notna().to_numpy())
        found = mg.steering.specificity(some)
        yield bool(found["on_target_low"] > 0 or found["on_target_high"] < 0)


def no_label_test() -> Iterator[bool]:
    """Fits on coin-flipped labels, imported as bare tensors."""
    for seed in range(RUNS):
        acts = mg.capture(load(SMALL), coin_flipped(care()[0], seed))
        dirs = mg.Directions.from_tensor(mg.fit(acts, mg.mean_diff, controls=0).values, ["care"])
        yield is_specific(mg.steering.specificity(mg.steering.slopes(load(SMALL), dirs, care()[1])))


def _writers(seed: int, stimuli: mg.Stimuli, **options: Any) -> xr.Dataset:
    stimuli = coin_flipped(stimuli, seed)
    dirs = mg.fit(mg.capture(load(SMALL), stimuli, layers=[3]), mg.mean_diff)
    return mg.steering.writers(load(SMALL), dirs, stimuli, layer=3, controls=199, seed=seed, **options)


def shared_heads() -> Iterator[bool]:
    """Three meaningless concepts share their writers."""
    three = TRAIN.select(TRAIN.frame["concept"].isin(mg.data.FOUNDATIONS[:3]).to_numpy())
    return (bool(mg.steering.shared_heads(_writers(seed, three))["p"] <= 0.05) for seed in range(RUNS))


def main_writers() -> Iterator[bool]:
    """A meaningless concept's top writers pass `carried_p`."""
    return (bool(_writers(seed, care()[0], confirm=4, confirm_on=8)["carried_p"] <= 0.05) for seed in range(RUNS))


def foundations() -> Iterator[bool]:
    """Power: each bundled foundation, on the bundled prompts."""
    found = summary(load(LARGER), mg.capture(load(LARGER), TRAIN), mg.data.prompts())
    yield from (found["verdict"] == "specific").to_numpy()


def _caution(**split: float) -> Iterator[bool]:
    model = load(CHAT, chat_template=True)
    for seed in range(20):
        stimuli = mg.read_stimuli("examples/caution.csv", seed=seed, **split)
        yield is_specific(summary(model, mg.capture(model, stimuli.train), mg.read_prompts(stimuli.test)))


def a_fifth_held_out() -> Iterator[bool]:
    """Power: examples/caution.csv, over 20 splits."""
    return _caution()


def half_held_out() -> Iterator[bool]:
    """Power: the same, with `test_share=0.5`."""
    return _caution(test_share=0.5)


STUDIES = [no_confound, length, shrinking_margins, leakage, lean, repeated_items, interval_misses, no_label_test]
STUDIES += [shared_heads, main_writers, foundations, a_fifth_held_out, half_held_out]

if __name__ == "__main__":
    for study in (study for study in STUDIES if study.__name__ in sys.argv[1:] or not sys.argv[1:]):
        print(f"{study.__name__}: {share_of(study())}. {study.__doc__}", flush=True)
