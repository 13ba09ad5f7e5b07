from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mfgeom as mg
from mfgeom.probes.design import designs
from tests.rates import at_most


def noise_for(frame, width=200):
    """Structureless activations, equal wherever the text is."""
    ids = pd.factorize(frame["text"])[0]
    values = torch.randn(1, ids.max() + 1, width, generator=torch.Generator().manual_seed(0))
    return mg.Activations.from_tensor(values[:, ids], mg.Stimuli(frame.assign(split="train")))


@given(pairs=st.integers(0, 6), positives=st.integers(2, 7), negatives=st.integers(2, 7), seed=st.integers(0, 99))
def test_every_draw_keeps_groups_whole_and_classes_even(pairs, positives, negatives, seed):
    labels = [True, False] * pairs + [True] * positives + [False] * negatives
    groups = [*np.repeat(range(pairs), 2), *range(pairs, pairs + positives + negatives)]
    (design,) = designs(
        noise_for(pd.DataFrame({"text": map(str, range(len(labels))), "positive": labels, "group": groups}), 2)
    )
    for draws in (design.bootstrapped(9, seed), design.flipped(9, seed), design.halved(9, seed)):
        assert np.allclose((draws.weights * draws.labels).sum(-1), 0.5) and np.allclose(draws.weights.sum(-1), 1)
        assert ((draws.weights[:, : 2 * pairs : 2] > 0) == (draws.weights[:, 1 : 2 * pairs : 2] > 0)).all()
        assert (draws.labels[:, : 2 * pairs : 2] != draws.labels[:, 1 : 2 * pairs : 2]).all()
    halves = design.halved(9, seed).weights > 0
    assert (halves[:9] ^ halves[9:]).all()


def test_draws_are_seeded(acts):
    first, again, other = (mg.bootstrap(acts.train, mg.mean_diff, 3, seed).values for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.allclose(first, other, atol=0.01)


def test_the_null_is_zero_unless_probes_share_a_start():
    acts, _ = mg.planted(0.6, d_model=256, noise=2.0)
    frame = acts.stimuli.frame
    acts = mg.Activations.from_tensor(20 * acts.values, mg.Stimuli(frame.assign(group=frame["group"] % 40))).train
    null = {
        seed: float(mg.mean_cosine(mg.label_flips(acts, partial(mg.adam_probe, seed=seed), 60)).mean())
        for seed in (None, 42)
    }
    assert abs(null[None]) < 0.01 < 0.03 < null[42]


def test_the_null_keeps_the_noise_that_concepts_share():
    pool = pd.DataFrame(
        {
            "text": f"{concept} {pair}" if side else f"neutral {pair}",
            "concept": concept,
            "positive": side,
            "group": pair,
        }
        for concept in "abc"
        for pair in range(30)
        for side in (True, False)
    )
    rest = pd.DataFrame(
        {"text": str(row), "concept": concept, "positive": "abc"[row % 3] == concept, "group": row}
        for concept in "abc"
        for row in range(60)
    )
    for frame, expected in ((pool, 0.5), (rest, -0.5)):
        acts = noise_for(frame)
        null = mg.mean_cosine(mg.label_flips(acts, mg.mean_diff))
        assert float(null.mean()) == pytest.approx(expected, abs=0.03)
        assert mg.regime(mg.mean_cosine(mg.fit(acts, mg.mean_diff)), null)["regime"].item() == "isolation"


def test_stability_flatters_noise_and_split_halves_do_not():
    acts, _ = mg.planted(0.0, 3, d_model=300, noise=50.0)
    dirs, draws = mg.fit(acts, mg.mean_diff), mg.bootstrap(acts, mg.mean_diff, 50)
    expected = torch.einsum("nlcd,lcd->nlc", draws.values, dirs.values).mean(0)
    assert mg.stability(draws, dirs).values == pytest.approx(expected.numpy(), abs=1e-5)
    assert mg.stability(draws, dirs).min() > 0.65
    assert abs(mg.split_half(acts, mg.mean_diff)["split_half"]).max() < 0.1


def test_the_ceiling_is_the_cosine_of_identical_concepts():
    acts = mg.planted(1.0, d_model=400, noise=1.0)[0].train
    assert float(mg.split_half(acts, mg.mean_diff)["ceiling"].mean()) == pytest.approx(0.5, abs=0.04)
    assert mg.mean_cosine(mg.fit(acts, mg.mean_diff)).item() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize(("cosine", "noise"), [(0.6, 0.8), (0.3, 1.5)])
def test_recentred_intervals_cover_where_percentile_ones_miss(cosine, noise):
    acts = mg.planted(cosine, d_model=200, layers=600, noise=noise, test_pairs=0)[0]
    dirs, resampled = mg.fit(acts, mg.mean_diff, controls=0), mg.bootstrap(acts, mg.mean_diff)
    found, draws = mg.mean_cosine(dirs), mg.mean_cosine(resampled)
    bounds, truth = (mg.interval(found, draws, mg.stability(resampled, dirs).mean("concept")), float(found.mean()))
    assert at_most((bounds["low"] > truth) | (truth > bounds["high"]), 0.05)
    assert (draws.quantile(0.975, "draw") > truth).mean() < 0.5


@pytest.mark.parametrize("paired", [True, False])
def test_controls_are_coin_flips_as_long_as_their_own_mean_difference(paired):
    acts = mg.planted(0.0, 2, pairs=64, d_model=256, noise=0.05)[0]
    if not paired:
        acts = mg.Activations.from_tensor(acts.values, mg.Stimuli(acts.stimuli.frame.drop(columns="group")))
    controls = mg.fit(acts.train, mg.mean_diff).controls[0]
    lengths = controls.norm(dim=-1, keepdim=True)
    torch.testing.assert_close(controls / lengths, mg.label_flips(acts.train, mg.mean_diff, 20).values[:, 0])
    assert 0.05 < lengths.mean() < 0.3


def test_a_direction_without_a_concept_beats_all_its_controls_one_time_in_21():
    acts = mg.planted(0.0, 1, d_model=32, layers=4000, noise=1000.0, anisotropy=1.0, test_pairs=0)[0]
    dirs = mg.fit(acts, mg.mean_diff)
    assert (dirs.values[:, 0, 1] > dirs.controls[..., 0, 1].amax(1)).float().mean() == pytest.approx(1 / 21, abs=0.015)
