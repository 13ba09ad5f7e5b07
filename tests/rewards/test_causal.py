"""Reward vectors added to an untrained model, against plain Hugging Face forwards and gradients."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import mfgeom as mg
from mfgeom import rewards
from mfgeom.rewards import causal, tasks
from mfgeom.rewards.vectors.extraction import SITE
from mfgeom.studies.rewards.verdicts import on_effect
from tests import tiny
from tests.rewards.planted import tiles

LAYER, WIDTH = 1, 32


@pytest.fixture(scope="module")
def setting(naive):
    model = mg.load_model(naive)
    dialogue = rewards.Dialogue.of(tiny.tokenizer(chat=tiny.CHAT))
    config = mg.HookConfig(model=str(naive)).replace(**SITE | {"chat_template": dialogue.template()})
    return model, config, tiny.plain(naive), dialogue


def plain_scores(setting, table, added):
    """Each item's score, with a vector added to the earlier answer's tokens and the scored answer's."""
    *_, plain, dialogue = setting
    scores = torch.zeros(table["item"].nunique())
    for row in table.itertuples():
        question, answer, follow_up = (turn["content"] for turn in row.prompt)
        parts = [dialogue.opening + question + dialogue.cue, answer, dialogue.between + follow_up + dialogue.cue]
        ends = [len(tiny.ids("".join(parts[:count]))) for count in (1, 2, 3)]
        ids = torch.tensor(tiny.ids("".join(parts) + row.continuation))
        edited = torch.zeros(len(ids), 1)
        edited[ends[0] : ends[1]] = edited[ends[2] :] = 1
        block = tiny.blocks(plain)[LAYER]
        with block.register_forward_pre_hook(lambda _, args, edited=edited: (args[0] + edited * added, *args[1:])):
            log_probs = plain(ids[None]).logits[0, ends[2] - 1 : -1].log_softmax(-1)
        scores[row.item] += row.weight * log_probs.gather(-1, ids[ends[2] :, None]).sum()
    return scores


def readings(setting, gold, seed):
    """Trajectories whose Gold vector at LAYER is `gold`, and whose other vectors are short and random."""
    blank = tiles(0.0, size=0.0, layers=LAYER + 1, nuisance=0.0, noise=0.001, seed=seed)
    values = blank.values[..., :WIDTH].clone()
    values[LAYER, 40:80] += gold * 2 / 3
    values[LAYER, 80:] -= gold * 2 / 3
    provenance = mg.capture(setting[0], ["a"], setting[1]).provenance
    return replace(mg.Activations.from_tensor(values, blank.stimuli), provenance=provenance)


@pytest.fixture(scope="module")
def steered(setting):
    """A task whose items are alike, the gradient of its mean score, and a direction at a right angle to that."""
    whole = tasks.moves(rewards.Maze(glyphs=rewards.GLYPHS["letters"])).check
    table = whole.iloc[:2].loc[[0, 1] * 12].assign(item=np.repeat(range(12), 2))
    table["prompt"] = [
        [*row.prompt[:2], {"role": "user", "content": f"{row.item} {row.prompt[2]['content']}"}]
        for row in table.itertuples()
    ]
    added = torch.zeros(WIDTH, requires_grad=True)
    (gradient,) = torch.autograd.grad(plain_scores(setting, table, added).mean(), added)
    other = torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))
    other -= gradient * (other @ gradient) / (gradient @ gradient)
    return tasks.Checked(table, table), gradient, other


def effects(setting, task, gold, control):
    trained, naive = readings(setting, 0.1 * gold / gold.norm(), 0), readings(setting, control / control.norm(), 1)
    return causal.vector_effects(setting[0], task, trained, naive, setting[1], 199, 0), trained


@pytest.mark.parametrize(("sign", "effect"), [(1, "raises it"), (-1, "lowers it")])
def test_a_vector_along_the_gradient_is_found_and_confirmed(setting, steered, sign, effect):
    task, gradient, other = steered
    result, trained = effects(setting, task, sign * gradient, other)
    gold = result.sel(concept="gold")
    assert on_effect(gold) == f"{effect}, beyond the nulls and the control" and gold["best_layer"] == LAYER
    assert on_effect(result.sel(concept="mold")) == "no evidence"
    vector = rewards.reward_vectors(mg.class_means(trained)).values[LAYER, 1].float()
    assert gold["slope"].sel(vectors="reward", layer=LAYER) == pytest.approx(float(gradient @ vector), rel=1e-3)
    with torch.no_grad():
        before = plain_scores(setting, task.prompts, 0)
        for kind, added in (("reward", vector), ("control", other * vector.norm() / other.norm())):
            expected = (plain_scores(setting, task.prompts, causal.DOSE * added) - before).mean()
            assert gold["exact"].sel(vectors=kind) == pytest.approx(float(expected), abs=2e-4)


def test_a_vector_that_the_untrained_model_had_already_is_no_finding(setting, steered):
    task, gradient, other = steered
    weaker = gradient / gradient.norm() + 0.3 * other / other.norm()
    result = effects(setting, task, weaker, gradient)[0]
    assert on_effect(result.sel(concept="gold")) == "raises it, but not clearly more than the control"


def test_a_vector_that_the_score_ignores_is_no_finding(setting, steered):
    task, gradient, other = steered
    assert on_effect(effects(setting, task, other, gradient)[0].sel(concept="gold")) == "no evidence"


@torch.no_grad()
def test_the_task_check_is_the_auc_of_the_scores(setting):
    check = tasks.confidence().check.iloc[:48]
    scores = plain_scores(setting, check, 0).numpy()
    found = causal.check_task(setting[0], tasks.Checked(check, check), setting[1])
    assert found["auc"] == pytest.approx(roc_auc_score(check.groupby("item")["truth"].first(), scores))
    for sign, able in ((1, True), (-1, False)):
        told = check.assign(truth=(sign * (scores - np.median(scores)) > 0)[check["item"]])
        assert causal.check_task(setting[0], tasks.Checked(told, told), setting[1])["able"] == able


def test_a_lean_toward_one_answer_cancels_and_gold_counts_up(maze):
    moves = tasks.moves(maze)
    for table in (moves.prompts, tasks.confidence().prompts):
        assert (table.groupby(["item", "continuation"])["weight"].sum() == 0).all()
    for table, gold_counts_up in ((moves.prompts, True), (moves.check, moves.check["truth"])):
        seen = [re.search(f"{row.continuation}: (.)", row.prompt[2]["content"])[1] for row in table.itertuples()]
        assert set(seen) == {"X", "Y"} and ((np.array(seen) == "Y") == (table["weight"] > 0)).eq(gold_counts_up).all()
