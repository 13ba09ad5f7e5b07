"""Noise-corrected cosines and their verdicts, on planted reward vectors. Each layer is a fresh experiment."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import xarray as xr
from scipy import stats

import mfgeom as mg
from mfgeom import rewards
from mfgeom.rewards.vectors.comparison import _tested
from mfgeom.rewards.vectors.corrected import mean_products
from mfgeom.studies.rewards.verdicts import on_change, on_opposition
from tests.rewards.planted import WIDTH, one_vs_rest, tiles

RUNS = 400
FEW_AXES = 1 / np.roll(np.arange(1, WIDTH + 1), 1) ** 0.7
"""Real noise lies mostly along a few axes. One of these is an axis of the signal."""


def compare(trained, naive, unrewarded=None):
    return rewards.compare(trained, naive, n=2, unrewarded=unrewarded)


def is_about(hits, rate):
    return stats.binomtest(int(hits.sum()), hits.size, rate).pvalue > 0.002


def with_columns(acts, **columns):
    return replace(acts, stimuli=mg.Stimuli(acts.stimuli.frame.assign(**columns)))


def test_the_corrected_cosine_leaves_out_each_group_s_product_with_itself():
    acts = tiles(-0.3, noise=0.3, groups=30)
    mold, gold, path = acts.values.double().unflatten(1, (3, 30)).unbind(1)
    first, second = mold - (gold + path) / 2, gold - (mold + path) / 2
    among = torch.stack([a @ b.mT for a, b in ((first, second), (first, first), (second, second))])
    products = among.sum((-2, -1)) - among.diagonal(dim1=-2, dim2=-1).sum(-1)
    pooled = (products / acts.values.square().sum((1, 2))).sum(-1)
    result = compare(acts, acts).sel(model="trained", measure="one_vs_rest")
    for name, (between, *squares) in (("corrected", products), ("overall", pooled)):
        np.testing.assert_allclose(result[name], between / (squares[0] * squares[1]).sqrt(), atol=1e-6)


@pytest.mark.parametrize("noise", [0.25, 0.25 * FEW_AXES], ids=["even noise", "few axes"])
def test_intervals_cover_at_95_percent(noise):
    trained, naive = (tiles(k, groups=60, layers=RUNS, noise=noise, seed=seed) for seed, k in enumerate((0.1, 0.6)))
    result = compare(trained, naive)
    truth = [[one_vs_rest(0.1), 0.1], [one_vs_rest(0.6), 0.6], [one_vs_rest(0.1) - one_vs_rest(0.6), -0.5]]
    truth = xr.DataArray(truth, dims=["model", "measure"])
    covered = (result["corrected_low"] <= truth) & (truth <= result["corrected_high"])
    assert all(is_about(hits, 0.95) for hits in covered.to_numpy().reshape(6, RUNS))


def test_the_overall_interval_covers_when_layers_and_models_share_their_noise():
    products = {}
    for model, k in (("trained", 0.1), ("naive", 0.6)):
        acts = tiles(k, groups=30, layers=RUNS, noise=0.15)
        thrice = mg.Activations.from_tensor(acts.values.repeat_interleave(3, 0), acts.stimuli)
        products[model] = mean_products(thrice).coarsen(layer=3).sum()
    result = _tested(products).sel(measure="common_reference").transpose("layer", "model")
    covered = (result["low"] <= [0.1, 0.6, -0.5]) & (result["high"] >= [0.1, 0.6, -0.5])
    assert all(is_about(hits, 0.95) for hits in covered.to_numpy().T)


@pytest.mark.parametrize(
    ("k", "trained_noise", "naive_noise"),
    [(0.85, 0.35, 0.05), (-0.6, 0.05, 0.4), (0.3, 0.6 * FEW_AXES, 0.05), (-0.6, 0.6 * FEW_AXES, 0.05)],
    ids=["noisier", "quieter", "noisier on few axes", "nearly opposite"],
)
def test_a_change_of_noise_alone_is_seldom_a_fall(k, trained_noise, naive_noise):
    trained = tiles(k, layers=RUNS, noise=trained_noise)
    result = compare(trained, tiles(k, layers=RUNS, noise=naive_noise, seed=1)).sel(model="change")
    assert result["corrected"].notnull().mean() > 0.75
    assert ((result["corrected_high"] < 0).mean("layer") <= 0.05).all()


def test_noise_that_lowers_the_raw_cosine_is_no_fall():
    result = rewards.compare(tiles(0.85, layers=12, noise=0.6), tiles(0.85, layers=12, seed=1), n=50)
    assert result["summary_high"].sel(model="change", measure="one_vs_rest", statistic="mean") < 0
    assert on_change(result) == "no clear change"


def test_power_rises_with_the_signal():
    """The true cosine is -0.9 throughout."""
    power = []
    for size in (0.2, 0.3, 0.45, 3.0):
        acts = tiles(-0.357, size, layers=100, noise=0.25)
        result = compare(acts, tiles(0.5, size, layers=100, noise=0.25, seed=1)).sel(measure="one_vs_rest")
        power.append((result["p"].sel(model=["trained", "change"]) <= 0.05).mean("layer"))
    assert (np.diff(power, axis=0) >= 0).all() and (power[0] < 0.5).all() and (power[-1] == 1).all()
    assert (result["summary_p"].sel(model="trained") < 1e-9).all()


def test_p_is_uniform_for_classes_that_are_equally_far_apart():
    acts = tiles(0.5, layers=RUNS)
    result = compare(acts, acts).sel(model="trained", measure="one_vs_rest")
    assert stats.kstest(result["p"], "uniform").pvalue > 0.01 and result["summary_p"].sel(statistic="minimum") > 0.05


def test_without_classes_nothing_is_decided():
    acts = tiles(0.0, size=0.0, groups=12, layers=200)
    result = rewards.compare(acts, acts, n=99)
    assert on_change(result).startswith("undecided") and on_opposition(result).startswith("undecided")
    own = result.sel(model="trained")
    assert own["corrected"].notnull().mean() < 0.01 and stats.kstest(own["length_p"], "uniform").pvalue > 0.01
    np.testing.assert_allclose(own["null"].mean(["draw", "layer"]), [-0.5, 0.5], atol=0.02)


@pytest.mark.parametrize(
    ("trained", "control", "verdict"),
    [
        (-0.2, 0.7, "a fall, as in the paper, to below the unrewarded control"),
        (-0.2, -0.2, "a fall, but not to clearly below the unrewarded control"),
        (-0.2, None, "a fall, as in the paper; no control tells whether any training would do that"),
        (0.7, 0.95, "no clear change"),
        (0.95, 0.7, "a rise, against the paper"),
    ],
)
def test_a_fall_is_judged_against_the_control(trained, control, verdict):
    control = None if control is None else tiles(control, seed=2)
    assert on_change(compare(tiles(trained), tiles(0.7, seed=1), control)) == verdict


@pytest.mark.parametrize(
    ("k", "gold_length", "verdict"),
    [
        (0.5, 1, "not shown: not clearly below -0.5"),
        (0.0, 1, "not shown: below -0.5, but not clearly below -0.8"),
        (0.0, 4, "not shown: below -0.8, but not clearly on opposite sides of Path"),
        (-0.5, 1, "opposed"),
    ],
)
def test_only_opposite_offsets_are_opposed(k, gold_length, verdict):
    acts = tiles(k)
    acts.values[:, 40:80, 1] += gold_length - 1
    assert on_opposition(compare(acts, acts)).startswith(verdict)


def test_what_differs_between_strata_is_no_noise():
    acts = tiles(0.0)
    stratum = acts.stimuli.frame["group"] % 2
    acts.values[:, :40, 5] += torch.tensor([3.0, -3.0]).repeat(20)
    assert compare(acts, acts)["overall"].sel(model="trained", measure="common_reference").isnull()
    acts = with_columns(acts, stratum=stratum)
    np.testing.assert_allclose(compare(acts, acts)["overall"].sel(model="trained"), [-0.8, 0.0], atol=0.04)


def test_trajectories_need_not_come_in_groups():
    acts = with_columns(tiles(0.0, noise=0.5, nuisance=0.0, layers=30), group=range(120))
    result = compare(acts, acts).sel(model="trained", measure="common_reference")
    assert abs(result["overall"]) < 0.06 and result["summary"].sel(statistic="mean") > 0.15
    with pytest.raises(mg.Unsupported, match="too few trajectories"):
        compare(*[tiles(0.0, groups=3)] * 2)


def test_raw_cosines_keep_their_paired_bootstrap():
    result = rewards.compare(tiles(-0.6, size=3.0), tiles(0.8, size=3.0, seed=1), n=60)
    common = result.sel(measure="common_reference")
    np.testing.assert_allclose(common["cosine"].mean("layer"), [-0.6, 0.8, -1.4], atol=0.04)
    assert (common["high"].sel(model="change") < -1.2).all() and (result["length_p"][:2] == 1 / 61).all()
    assert ((result["low"] <= result["cosine"]) & (result["cosine"] <= result["high"])).all()
    assert (compare(tiles(0.0), tiles(0.0))["bootstrap"].sel(model="change") == 0).all()
    with pytest.raises(mg.MfgeomError, match="same trajectories"):
        compare(tiles(0.0), tiles(0.0), tiles(0.0, groups=8))
