import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import mfgeom as mg
from mfgeom.probes.fragility import critical_sigma, grid_summary


@pytest.fixture(scope="module")
def planted():
    return mg.planted(0.3, 2, layers=2, d_model=16, noise=0.15)[0]


def scaled(acts, factor):
    return mg.Activations.from_tensor(factor * acts.values, acts.stimuli)


@pytest.mark.parametrize("index", range(3))
def test_the_published_grids_are_read_as_the_paper_reads_them(published, index):
    run = published("fragility")["runs"][index]
    accuracy = xr.DataArray(
        [layer["accuracy"] for layer in run["layers"].values()], {"sigma": run["sigmas"]}, ["layer", "sigma"]
    )
    found = grid_summary(accuracy)
    expected = [layer["critical_sigma"] or np.nan for layer in run["layers"].values()]
    np.testing.assert_array_equal(found["critical_sigma"], expected)
    if run["published"]:
        assert found["mean_sigma"].item() == pytest.approx(run["published"]["mean_critical_sigma"])
        assert found["median_sigma"] == run["published"]["median_critical_sigma"]
        assert found["censored"] * 16 == run["published"]["n_censored"]


def test_the_published_group_test(published):
    source = published("fragility")["group_test_7b"]
    found = mg.group_difference(
        xr.DataArray(source["mean_critical_sigma"], {"concept": source["labels"]}), mg.data.MFT_GROUPS
    )
    assert found["statistic"].item() == pytest.approx(source["published"]["binding_minus_individualizing"], abs=0.1)
    assert (found["p"].item(), found["p_floor"].item()) == (source["published"]["p_exact"], 0.1)


@given(margin=st.floats(1e-3, 1e4), threshold=st.floats(0.55, 0.95))
def test_equal_margins_have_a_known_critical_sigma(margin, threshold):
    found = critical_sigma(np.full(4, margin), np.full((1, 4), 0.25), threshold)
    assert found.item() == pytest.approx(margin / stats.norm.ppf(threshold), rel=2e-4)


def test_sampled_noise_at_the_critical_sigma_gives_the_threshold(planted):
    result, dirs = mg.pooled_fragility(planted), mg.fit(planted.train)
    sigma, generator = result["critical_sigma"][1, 0].item(), torch.Generator().manual_seed(0)
    rows = planted.test.values[1, :16] + sigma * torch.randn(20_000, 16, 16, generator=generator)
    right = (rows @ dirs.values[1, 0] + dirs.bias[1, 0] > 0) == torch.tensor([True, False] * 8)
    assert float(right.float().mean()) == pytest.approx(0.6, abs=0.003)
    assert ((result["low"] < result["critical_sigma"]) & (result["critical_sigma"] < result["high"])).all()
    assert result["mean_sigma"].values == pytest.approx(stats.gmean(result["critical_sigma"].values))


def test_only_the_raw_sigma_follows_the_activations_scale(planted):
    raw, rms = (
        [mg.pooled_fragility(scaled(planted, k), mg.mean_diff, scale=scale)["critical_sigma"].values for k in (1, 1000)]
        for scale in ("raw", "rms")
    )
    assert raw[1] == pytest.approx(1000 * raw[0], rel=1e-3) and rms[1] == pytest.approx(rms[0], rel=1e-3)


def test_a_probe_that_never_works_has_no_critical_sigma(planted):
    values = planted.values.clone()
    values[:, planted.stimuli.in_split("test").copy()] *= -1
    assert mg.pooled_fragility(mg.Activations.from_tensor(values, planted.stimuli))["critical_sigma"].isnull().all()


def test_the_grid_follows_the_papers_recipe_and_is_censored_by_its_top(planted):
    from functools import partial

    result, dirs = mg.grid_fragility(planted), mg.fit(planted.train, partial(mg.adam_probe, seed=42))
    right = []
    for seed in range(42, 52):
        torch.manual_seed(seed)
        rows = planted.test.values[1, 16:] + 1.0 * torch.randn(16, 16)
        right.append((rows @ dirs.values[1, 1] + dirs.bias[1, 1] > 0) == torch.tensor([True, False] * 8))
    assert result["accuracy"].sel(layer=1, concept="c1", sigma=1.0).item() == pytest.approx(
        float(torch.stack(right).float().mean())
    )
    assert ((result["mean_low"] <= result["mean_sigma"]) & (result["mean_sigma"] <= result["mean_high"])).all()
    capped = mg.grid_fragility(planted, sigmas=[0.001, 0.01])
    assert (
        (capped["censored"] == 1).all() and (capped["mean_sigma"] == 0.01).all() and (capped["mean_low"] == 0.01).all()
    )


def test_a_layer_that_fails_makes_the_summary_more_fragile_not_less():
    acts = mg.planted(0.3, 1, layers=3, d_model=16, noise=0.15)[0]
    values = acts.values * torch.tensor([0.01, 1, 2]).view(3, 1, 1)
    whole = mg.pooled_fragility(mg.Activations.from_tensor(values, acts.stimuli), mg.mean_diff)
    values[0, acts.stimuli.in_split("test").copy()] *= -1
    broken = mg.pooled_fragility(mg.Activations.from_tensor(values, acts.stimuli), mg.mean_diff)
    assert broken["mean_sigma"] == broken["mean_low"] == 0 < whole["mean_low"]
    assert broken["median_sigma"] == whole["median_sigma"] == whole["critical_sigma"][1].item()
    assert (broken["failed"].item(), whole["failed"].item()) == (1 / 3, 0)


def test_resamples_that_fail_reach_the_interval_of_the_mean():
    acts = mg.planted(0.0, 1, d_model=16, noise=0.05)[0]
    acts.values[:, -4:] = acts.values[:, [-3, -4, -1, -2]]  # Two of the eight test pairs are now the wrong way round.
    found = mg.pooled_fragility(acts, mg.mean_diff).squeeze()
    assert found["mean_low"] == found["low"] == 0 < found["mean_sigma"]
