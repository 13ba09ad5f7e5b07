"""P-values against SciPy, a plain loop, and their stated error rates."""

import numpy as np
import pytest
import torch
import xarray as xr
from scipy import linalg, stats

import mfgeom as mg
from mfgeom.stats.pvalues import corrected_p, p_value
from mfgeom.stats.signal import rotation_p, sign_flip_p


def draws(values, *dims):
    return xr.DataArray(np.array(values, dtype=float), dims=("draw", *dims))


def test_p_value_equals_scipys():
    sample = np.random.default_rng(0).normal(0.3, 1, 30)
    theirs = stats.permutation_test(
        (sample,), np.mean, permutation_type="samples", alternative="greater", n_resamples=999, rng=0
    )
    assert p_value(theirs.statistic, draws(theirs.null_distribution)).item() == pytest.approx(theirs.pvalue)


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e9])
@pytest.mark.parametrize("test", [p_value, corrected_p])
def test_ties_and_missing_draws_count_against_the_observation_at_any_scale(test, scale):
    null = draws([1 - 1e-7, np.nan, 0.99, 0.0]) * scale
    assert test(xr.DataArray(scale), null).item() == 3 / 5
    assert np.isnan(test(xr.DataArray(np.nan), null))


def test_cells_are_matched_by_label():
    null = xr.DataArray([[0.0, 9.0]] * 3, {"concept": ["b", "a"]}, ("control", "concept"))
    observed = xr.DataArray([5.0, 5.0], {"concept": ["a", "b"]})
    assert p_value(observed, null, "control").to_series().to_dict() == {"a": 1, "b": 0.25}
    with pytest.raises(mg.MfgeomError, match="no 'draw' axis"):
        p_value(observed, null)


def test_correction_equals_a_plain_loop_and_leaves_out_empty_cells():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(100, 5)) * [1, 10, 100, 0.1, 1] + [0, 5, -3, 9, 0]
    table[0, 3] += 0.5
    scores = stats.zscore(table)
    expected = [(np.sum(scores[1:].max(1) >= score) + 1) / 100 for score in scores[0]]
    padded = draws(np.column_stack([table, np.full(100, 7.0), [np.nan, *rng.normal(size=99)]]), "cell")
    np.testing.assert_allclose(corrected_p(padded[0], padded[1:]), [*expected, 1, np.nan])
    assert expected[3] == 0.01


def test_correction_holds_its_level_with_few_skewed_draws():
    rng = np.random.default_rng(0)
    table = draws(rng.exponential(size=(20, 4000, 12)) * rng.uniform(0.1, 10, 12), "run", "cell")
    false_alarms = (corrected_p(table[0], table[1:], cells="cell") <= 0.05).any("cell")
    assert stats.binomtest(int(false_alarms.sum()), 4000, 0.05).pvalue > 0.01
    assert (p_value(table[0], table[1:]) <= 0.05).any("cell").mean() > 0.4


@pytest.mark.parametrize("count", [4, 32, 128])
def test_the_rotation_test_equals_sampled_rotations(count):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(count, 200)) / np.arange(1, 201)
    vectors[0] *= 1.5
    root = linalg.sqrtm(vectors @ vectors.T)
    rotations = stats.uniform_direction(count).rvs(40_000, random_state=rng)
    expected = (((rotations @ root) * rotations).sum(-1) >= root[0, 0]).mean()
    assert rotation_p(torch.tensor(vectors @ vectors.T)).item() == pytest.approx(
        expected, abs=4 * (expected / 40_000) ** 0.5 + 1e-5
    )


def test_the_sign_flip_test_equals_scipys_on_one_axis():
    sample = np.random.default_rng(0).normal(0.5, 1, 11)
    theirs = stats.permutation_test((sample,), np.mean, permutation_type="samples")
    assert sign_flip_p(torch.tensor(np.outer(sample, sample)).double().unsqueeze(0)).item() == pytest.approx(
        theirs.pvalue
    )
