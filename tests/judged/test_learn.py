"""Learned vectors."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

import mfgeom as mg
from mfgeom.steering import learn, score, slopes, specificity
from mfgeom.steering.learning import PENALTY, _parts, _ridge
from tests import tiny
from tests.judged.listing import ALLOWED, STEPS, count_the, lengths

TRAIN, TEST = mg.data.neutrals("scene")[:32], mg.data.neutrals("scene")[32:64]


@pytest.fixture(scope="module")
def vector(terse):
    return learn(terse, mg.Judged(TRAIN, count_the, 8, STEPS), kl=0.3)


def test_it_has_the_stated_kl_and_raises_the_rating_on_new_prompts(vector, terse):
    test = mg.Judged(TEST, count_the, 8, STEPS)
    steered = score(terse, test, mg.add(vector, "concept", 1.0))
    assert vector.layers == (1, 2, 3) and steered["kl"].mean() == pytest.approx(0.3, rel=1 / 3)
    assert (steered["score"] - score(terse, test)["score"]).mean() > 0.2
    found = specificity(slopes(terse, vector, test, band=True))
    assert found["verdict"].item() == "effective" and found["efficiency"].item() > 0.5


def test_its_own_prompts_are_no_evidence_even_after_storing(vector, terse, tmp_path):
    vector.save(tmp_path / "vector.safetensors")
    stored = mg.Vectors.load(tmp_path / "vector.safetensors")
    assert stored.agreement == vector.agreement and "halves agree" in repr(stored)
    for prompts, units in ((TRAIN[:9], 0), (TRAIN[:9] + TEST[:6], 6)):
        found = specificity(slopes(terse, stored, mg.Judged(prompts, count_the, 4, STEPS)))
        assert found["units"].item() == units and (found["verdict"].item() == "untested") == (units == 0)


def test_halves_agree_in_effect_for_a_real_judge_and_not_for_noise(vector, terse):
    def noise(prompts, replies):
        return np.random.default_rng(len(replies)).random(len(replies))

    found = learn(terse, mg.Judged(TRAIN, {"noise": noise, "the": count_the}, 8, STEPS), kl=0.3)
    assert found.agreement["the"]["effect"] > 0.8 > found.agreement["noise"]["effect"]
    torch.testing.assert_close(found.select("the").values, vector.values, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("shape", [(9, 20), (20, 9)])
def test_the_fit_is_scikit_learns_ridge(shape):
    x, y = torch.randn(shape), torch.randn(shape[0], 2)
    expected = Ridge(PENALTY * float(x.square().sum(1).mean()), fit_intercept=False).fit(x, y).coef_
    assert _ridge(x, y).T.numpy() == pytest.approx(expected, abs=1e-5)


def test_it_points_along_the_ridge_of_plain_autograd_gradients(terse, terse_folder):
    task, plain = mg.Judged(TRAIN[:6], lengths, 4, STEPS, 1.0), tiny.plain(terse_folder)
    found, replies = learn(terse, task, kl=0.1, layers=[2]), score(terse, task)
    gradients, kept = [], np.flatnonzero(_parts(task) < 2)
    for prompt in kept:
        for text in replies["text"][prompt].to_numpy():
            head, reply = tiny.ids(TRAIN[prompt]), [*tiny.ids(text, start=False), 1][:STEPS]
            added = torch.zeros(tiny.WIDTH, requires_grad=True)
            shift = tiny.sparing_start(added.add)
            with tiny.blocks(plain)[2].register_forward_hook(lambda _, __, stream, shift=shift: shift(stream)):
                logits = plain(torch.tensor([head + reply])).logits[0, len(head) - 1 : -1, ALLOWED]
            total = logits.log_softmax(-1)[range(len(reply)), list(map(ALLOWED.index, reply))].sum()
            gradients.append(torch.autograd.grad(total, added)[0])
    ratings = torch.tensor(replies["rating"].to_numpy()[kept]).float()
    expected = _ridge(torch.stack(gradients), (ratings - ratings.mean(1, keepdim=True)).reshape(-1, 1))
    assert torch.cosine_similarity(found.values[0, 0], expected[:, 0], dim=0) > 0.9999


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (mg.Judged(TRAIN, lambda prompts, replies: [0.1] * len(replies), 3, STEPS), "never varies"),
        (mg.Judged(TRAIN, lambda prompts, replies: [None] * len(replies), 3, STEPS), "could not rate 100%"),
        (mg.Judged(TRAIN[:2] * 9, count_the), "3 different prompts"),
        (mg.Judged(TRAIN, count_the, temperature=0), "greedy"),
    ],
)
def test_what_cannot_be_learned_is_refused_with_the_cause(task, cause, terse):
    with pytest.raises(mg.MfgeomError, match=cause):
        learn(terse, task)
