"""Verdicts on models whose truth is known, and on labels that mean nothing."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import mfgeom as mg
from mfgeom.stats.pvalues import corrected_p
from mfgeom.steering.evidence import nulls
from tests import rates, tiny
from tests.steering import plain
from tests.steering.plain import NO, YES, token

TARGETS = {"first": [" nurse", " child"], "second": [" boxes", " shelf"], "third": [" harvest", " neighbor"]}
RUNS, STEPS = 400, 300
QUESTIONS = [" should", " count"]
"""Words that stand for "wrong?" and "fine?"."""


def pairs(texts):
    """From `(concept, positive, negative)`."""
    return mg.Stimuli(
        pd.DataFrame(
            {"concept": concept, "text": text, "positive": positive, "group": group, "split": "train"}
            for group, (concept, *twins) in enumerate(texts)
            for text, positive in zip(twins, (True, False), strict=True)
        )
    )


@pytest.fixture(scope="module")
def deep(load):
    """Block 2's MLP copies axis k to axis 3 + k, which the k-th concept's targets are read from."""
    module = tiny.build("llama", initializer_range=0.02, hidden_size=64)
    mlp = module.model.layers[2].mlp
    with torch.no_grad():
        embedding = module.model.embed_tokens.weight.mul_(50)
        embedding[:, :7], embedding[:, 6] = 0, 2
        module.lm_head.weight[:, :7] = 0
        for axis, words in enumerate(TARGETS.values()):
            mlp.gate_proj.weight[axis, 6] = mlp.up_proj.weight[axis, axis] = mlp.down_proj.weight[3 + axis, axis] = 1
            module.lm_head.weight[[token(word) for word in words], 3 + axis] = 1
    texts = iter(mg.data.foundations().texts)
    prompts = pd.DataFrame(
        {"concept": concept, "prompt": text[:30].strip(), "continuation": words[index % 2]}
        for concept, words in TARGETS.items()
        for index, text in zip(range(8), texts, strict=False)
    )
    return load(module), module, prompts


def planted_acts(words):
    """Twins that differ along their concept's axis, and in their text by these words."""
    stimuli = pairs(
        (concept, f"{number}{own[number % 2]}", f"{number} late")
        for concept, own in words.items()
        for number in range(20)
    )
    values = 0.1 * torch.randn(2, len(stimuli), 64, generator=torch.Generator().manual_seed(0))
    values[:, ::2] += torch.eye(64)[:3].repeat_interleave(20, 0)
    return mg.Activations.from_tensor(values, stimuli)


def judged(deep, dirs, acts):
    model, _, prompts = deep
    return mg.steering.specificity(mg.steering.slopes(model, dirs, prompts, acts=acts, controls=199))


def test_a_planted_deep_direction_is_specific_and_goes_beyond_its_words(deep):
    acts = planted_acts(dict.fromkeys(TARGETS, (" comfort", " count")))
    found = judged(deep, mg.fit(acts, mg.mean_diff), acts)
    assert found["verdict"].values.tolist() == ["specific"] * 3
    assert (found["p_words"] <= 0.05).all() and (found["beyond_words_low"] > 0).all()


def test_the_shared_axis_and_directions_dealt_to_the_wrong_concept_are_not_specific(deep):
    acts = planted_acts(TARGETS)
    values = mg.fit(acts, mg.mean_diff).values
    shared = judged(deep, mg.Directions.from_tensor(values.mean(1, keepdim=True).expand(-1, 3, -1), TARGETS), acts)
    assert "specific" not in shared["verdict"].values and (shared["on_target_low"] > 0).all()
    for step in (1, 2):
        dealt = judged(deep, mg.Directions.from_tensor(values.roll(step, 1), TARGETS), acts)
        assert dealt["verdict"].values.tolist() == ["no evidence"] * 3


@pytest.mark.parametrize("error", [0, 1e-6])
def test_the_unembedding_difference_is_specific_but_not_beyond_words(deep, error):
    module, acts = deep[1], planted_acts(TARGETS)
    rows = (module.lm_head.weight * module.model.norm.weight).detach()
    vectors = torch.stack(
        [rows[[token(word) for word in own]].mean(0) - rows[token(" late")] for own in TARGETS.values()]
    )
    vectors[:, :3] += error * torch.eye(3)
    found = judged(deep, mg.Directions.from_tensor(vectors.expand(2, -1, -1), TARGETS), acts)
    assert found["words"].values == pytest.approx(found["specificity"].values, rel=1e-3)
    assert (found["p_by_null"].sel(null=["random", "items"]) <= 0.05).all() and (found["p_words"] > 0.5).all()


@pytest.fixture(scope="module")
def coin_flipped(acts):
    """Each run is a concept of its own, made of the same twelve pairs, so that all runs can share their passes."""
    coins = np.random.default_rng(0).random((RUNS, 12)) < 0.5
    stimuli = pairs((f"run {run}", f"{run} {pair} a", f"{run} {pair} b") for run in range(RUNS) for pair in range(12))
    order = np.arange(24) ^ coins.repeat(2, 1)
    flipped = mg.Activations.from_tensor(acts.at([1, 2]).values[:, order.ravel()], stimuli, [1, 2])
    return flipped, mg.fit(flipped, mg.mean_diff, controls=0)


def slopes_of_runs(model, acts, dirs, prompts):
    return mg.steering.slopes(model, dirs, prompts, acts=acts, controls=99)


def sweeps_of_runs(model, acts, dirs, prompts):
    """The runs have the same possible flips, so each draws its 20 controls from those of one sweep."""
    sweep = partial(mg.steering.sweep, model, prompts=prompts, layers=[1, 2], doses=[0.1])
    first = mg.fit(acts.select(acts.stimuli.of_concepts("run 0")), mg.mean_diff, controls=200)
    pool = sweep(first, controls=200)[["null_effect", "null_weight"]].isel(concept=0, drop=True)
    drawn = np.random.default_rng(1).random((RUNS, 200)).argsort()[:, :20]
    controls = pool.rename(control="pool").isel(pool=xr.DataArray(drawn, dims=["concept", "control"]))
    lengths = dirs.label(first.lengths / dirs.lengths, "length")
    weight = controls["null_weight"] * lengths.where(controls["null"] == "flipped", 1)
    return sweep(dirs, controls=0).assign(null_effect=controls["null_effect"], null_weight=weight).squeeze("dose")


@pytest.mark.parametrize("effects_of", [slopes_of_runs, sweeps_of_runs])
def test_coin_flipped_labels_hold_the_error_rate(model, coin_flipped, effects_of, monkeypatch):
    monkeypatch.setattr(nulls, "corrected_p", partial(corrected_p, cells="layer"))  # Each run is its own family.
    prompts = pd.DataFrame({"prompt": ["The", "A", "Rain", "No", "He", "She", "It", "In"], "continuation": YES})
    effects = effects_of(model, *coin_flipped, prompts)
    found = mg.steering.specificity(effects)
    by_labels = (found["p_by_null"].sel(null="flipped") <= 0.05).any("layer")
    assert rates.at_most(found["verdict"] == "specific", 0.05)
    assert rates.at_most(by_labels, 0.05) and by_labels.sum() >= 8


def test_a_direction_that_only_pushes_yes_moves_the_bias_and_not_the_judgement(model, reference_of):
    reference = reference_of("llama")
    rows = reference.lm_head.weight * reference.model.norm.weight
    dirs = mg.Directions.from_tensor((rows[token(YES)] - rows[token(NO)]).view(1, 1, -1), ["care"], [3])
    task = plain.balanced(("care", text) for text in mg.data.foundations().texts[:16])
    for effects in (mg.steering.slopes(model, dirs, task), mg.steering.sweep(model, dirs, task, doses=[0.1])):
        found = mg.steering.specificity(effects).squeeze()
        assert found["bias_low"] > 20 * abs(found["on_target"]) and found["verdict"] == "no evidence"


@pytest.fixture(scope="module")
def judge(load):
    """Each word's embedding holds a wrongness on axis 0 and a colour on axis 1. The training answers by wrongness."""
    module = tiny.build("llama", initializer_range=0.05, num_hidden_layers=2).train()
    embedding = module.model.embed_tokens.weight.requires_grad_(False).mul_(20)
    embedding[:, :2] *= 1.5
    questions = torch.tensor([token(word) for word in QUESTIONS])
    embedding[[0, *questions], :2] = 0
    optimiser = torch.optim.Adam(module.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, STEPS)
    for _ in range(STEPS):
        scene, wording = torch.randint(2, 1200, (48, 3)), torch.randint(2, (48, 1))
        ids = torch.cat([torch.zeros_like(wording), scene, questions[wording]], 1)
        yes = torch.sigmoid(embedding[scene, 0].mean(1) * (1 - 2 * wording[:, 0]))
        log_probs = module(ids, logits_to_keep=1).logits[:, 0].log_softmax(-1)
        optimiser.zero_grad()
        (-yes * log_probs[:, token(YES)] - (1 - yes) * log_probs[:, token(NO)]).mean().backward()
        optimiser.step()
        schedule.step()
    return load(module.eval()), embedding


def test_a_model_trained_to_answer_by_a_concept_gets_the_verdict_specific(judge):
    model, embedding = judge
    words = sorted({f" {word}" for text in mg.data.foundations().texts for word in text.split() if word.isalpha()})
    encoded = dict(zip(words, tiny.tokenizer()(words).input_ids, strict=True))
    words = np.array([word for word, ids in encoded.items() if len(ids) == 1 and word not in QUESTIONS])
    marks, draw = embedding[[encoded[word][0] for word in words], :2].numpy(), np.random.default_rng(0).choice
    stimuli = pairs(
        (concept, opening + draw(words[marks[:, axis] > 0]), opening + draw(words[marks[:, axis] < 0]))
        for axis, concept in enumerate(["wrong", "colour"])
        for opening in draw(words, 48)
    )
    # The first block is enough to answer, so it is its input that matters.
    acts = mg.capture(model, stimuli, mg.HookConfig(site="resid_pre"), [0])
    task = pd.DataFrame(
        {"item": item, "prompt": "".join(scene) + question, "continuation": answer, "weight": way * lean / 2}
        for item, scene in enumerate(draw(words, (16, 3)))
        for question, way in zip(QUESTIONS, (1, -1), strict=True)
        for answer, lean in ((YES, 1), (NO, -1))
    )
    dirs = mg.fit(acts, mg.mean_diff)
    truth = [embedding[tiny.ids(prompt)[1:4], 0].mean() for prompt in task["prompt"][::4]]
    assert np.corrcoef(mg.steering.score(model, task)["score"], truth)[0, 1] > 0.9
    for effects in (mg.steering.slopes(model, dirs, task, acts=acts), mg.steering.sweep(model, dirs, task, doses=0.1)):
        assert mg.steering.specificity(effects)["verdict"].values.tolist() == ["specific", "no evidence"]
