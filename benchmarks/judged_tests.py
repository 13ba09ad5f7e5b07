"""Are the tests on free replies right? docs/free-replies.md has the tables.

    python -m benchmarks.judged_tests [STUDY ...]    # about ten minutes in all

The direction is that of examples/optimism in SmolLM2-135M-Instruct, and the judge is a sentiment classifier.
"""

import os
import sys
from collections.abc import Callable, Iterator
from functools import cache

os.environ["TQDM_DISABLE"] = "1"

import numpy as np
import pandas as pd
import xarray as xr

import mfgeom as mg
from benchmarks.common import CHAT_MODEL, SENTIMENT, coin_flipped, optimism, share_of

MODEL = mg.load_model(CHAT_MODEL, chat_template=True)
JUDGE = mg.judges.classifier(SENTIMENT, "POSITIVE")
QUESTIONS = mg.data.questions()
LAYERS = [2, 6, 10, 14, 18, 24, 28]
TASKS, RUNS_ON_EACH = 8, 25


@cache
def task_on(count: int, seed: int) -> mg.Judged:
    prompts = np.random.default_rng(seed).permutation(QUESTIONS)[:count].tolist()
    return mg.Judged(prompts, JUDGE, samples=4, max_new_tokens=24, temperature=0.8, seed=seed)


def slopes(task: mg.Judged, stimuli: dict[str, mg.Stimuli]) -> xr.Dataset:
    """Each set of stimuli is a concept, so that one backward pass serves many studies."""
    frame = pd.concat(own.frame.assign(concept=name) for name, own in stimuli.items())
    acts = mg.capture(MODEL, mg.Stimuli(frame))
    return mg.steering.slopes(MODEL, mg.fit(acts, mg.mean_diff, controls=0), task, acts=acts, positions="generated")


def passes(study: xr.Dataset) -> bool:
    """At any of the 30 layers."""
    return mg.steering.specificity(study)["verdict"].item() == "specific"


def by_each(task: mg.Judged, ratings: list[dict[tuple[str, str], float]]) -> Iterator[bool]:
    """The real direction, under judges that look their ratings up. Each is tested on the prompts that it rates."""

    def judge(known: dict[tuple[str, str], float]) -> Callable[[list[str], list[str]], list[float]]:
        return lambda prompts, replies: [known.get(pair, np.nan) for pair in zip(prompts, replies, strict=True)]

    judges = {f"judge {number}": judge(known) for number, known in enumerate(ratings)}
    found = slopes(task.with_judge(judges), dict.fromkeys(judges, optimism()))
    for name in judges:
        yield passes(found.sel(concept=[name]).isel(item=((found["about"] == name) & (found["unrated"] < 1)).values))


def real_ratings(task: mg.Judged) -> dict[tuple[str, str], float]:
    table = mg.steering.score(MODEL, task)[["text", "rating"]].to_dataframe()
    return dict(zip(zip(table["question"], table["text"], strict=True), table["rating"], strict=True))


def coin_labels() -> None:
    runs = []
    for seed in range(TASKS):
        stimuli = {f"coin {n}": coin_flipped(optimism(), seed * RUNS_ON_EACH + n) for n in range(RUNS_ON_EACH)}
        found = slopes(task_on(32, seed), stimuli)
        runs += [passes(found.sel(concept=[name])) for name in stimuli]
    print("Coin-labelled directions that pass:", share_of(runs))


def shuffled_judges() -> None:
    runs = []
    for seed in range(TASKS):
        real, rng = real_ratings(task_on(32, seed)), np.random.default_rng(seed)
        shuffled = [dict(zip(real, rng.permutation(list(real.values())), strict=True)) for _ in range(RUNS_ON_EACH)]
        runs += by_each(task_on(32, seed), shuffled)
    print("Shuffled judges that pass:", share_of(runs))


def power() -> None:
    """Forty random subsets of each size, from one set of replies to all the questions."""
    task, sizes, rng = task_on(len(QUESTIONS), 100), np.repeat([16, 32, 64], 40), np.random.default_rng(0)
    real, subsets = real_ratings(task), [set(rng.permutation(QUESTIONS)[:size]) for size in sizes]
    runs = np.array(list(by_each(task, [{pair: real[pair] for pair in real if pair[0] in own} for own in subsets])))
    for size in np.unique(sizes):
        print(f"Power with {size} prompts:", share_of(runs[sizes == size]))


def predicted() -> None:
    """The direction is subtracted, at the dose that its slopes give for a KL of 1. Other replies measure the effect."""
    dirs, again = mg.fit(mg.capture(MODEL, optimism()), mg.mean_diff), task_on(96, 101)
    found = mg.steering.slopes(MODEL, dirs, task_on(len(QUESTIONS), 100), positions="generated", controls=0)
    for layer in LAYERS:
        cell = mg.steering.specificity(found).sel(layer=layer).squeeze()
        dose = -float((2 / cell["fisher"]) ** 0.5)
        effects = mg.steering.sweep(MODEL, dirs, again, layers=layer, doses=[dose], positions="generated", controls=0)
        exact, names = mg.steering.specificity(effects).squeeze(), ("on_target", "on_target_low", "on_target_high")
        print(
            f"Layer {layer}: predicted {[round(dose * float(cell[name]), 3) for name in names]},",
            f"exact {[round(float(exact[name]), 3) for name in names]} at a KL of {float(exact['kl']):.2f}",
        )


if __name__ == "__main__":
    for study in (coin_labels, shuffled_judges, power, predicted):
        if study.__name__ in sys.argv[1:] or not sys.argv[1:]:
            study()
