"""Pooled fragility: how much Gaussian noise on the pooled test vectors a probe withstands.

The noise never enters the model. For noise inside the forward pass, see `in_pass_fragility`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

import einops
import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from scipy.special import ndtr

from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError, require_choice
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.protocol import PROTOCOLS, NoiseScale
from mfgeom.core.storage.tensors import allocate
from mfgeom.probes.adam import adam_probe
from mfgeom.probes.design import Design, designs
from mfgeom.probes.estimators import Estimator
from mfgeom.probes.fitting import fit, protocol_probe
from mfgeom.probes.scores import bias_of, own_scores
from mfgeom.stats.intervals import central

THRESHOLD = 0.6
PAPER_SIGMAS = (0.1, 0.3, 1.0, 3.0, 10.0)
PAPER_SEEDS = range(42, 52)


@in_full_precision
def pooled_fragility(
    acts: Activations,
    estimator: Estimator = adam_probe,
    *,
    scale: NoiseScale = "raw",
    threshold: float = THRESHOLD,
    n: int = 200,
    seed: int = 0,
) -> xr.Dataset:
    """The sigma at which expected test accuracy falls to `threshold`, in closed form.

    Fits on `acts.train` and tests on `acts.test`. A test row at signed distance m from the boundary stays
    right with probability Phi(m / sigma), so no noise is sampled and no grid caps the result. With
    `scale="rms"`, activations are divided by their training root mean square and the probe is refitted.

    A probe that is not above the threshold even without noise withstands none. It counts as a sigma of 0 in every
    summary and resample, so one such layer makes the geometric mean 0: read the median then.

    Args:
        acts: Activations with both splits.
        estimator: What fits the probes.
        scale: `raw`, or `rms`.
        threshold: The accuracy at which a probe counts as broken.
        n: How many resamples of the test groups the 95% intervals come from.
        seed: Seeds the resamples.

    Returns:
        `critical_sigma` over `(layer, concept)`, NaN where the clean probe fails, with `low` and `high`. Over layers:
        the geometric `mean_sigma` (`mean_low`, `mean_high`), the `median_sigma` (`median_low`, `median_high`), and
        the share that `failed`.
    """
    if not 0.5 < threshold < 1:
        raise MfgeomError(f"The threshold must lie between chance (0.5) and 1, not {threshold}.")
    dirs, test = _probes(acts, estimator, scale)
    sigma = np.full((1 + n, len(dirs.layers), len(dirs.concepts)), np.nan)
    bias = bias_of(dirs)
    for index, design, scores in own_scores(dirs, test):
        margins = (scores + bias[:, [index]]) * (2 * design.labels - 1)
        weights = np.concatenate([design.whole().weights, design.bootstrapped(n, seed).weights])
        by_layer = [critical_sigma(row, weights, threshold) for row in margins]
        sigma[..., index] = np.nan_to_num(np.stack(by_layer, axis=-1))
    point = dirs.label(sigma[0], "critical_sigma")
    draws = point.expand_dims(draw=n).copy(data=sigma[1:])
    named = {"critical_sigma": point.where(point > 0), "failed": (point == 0).mean("layer")}
    named["low"], named["high"] = (bound.where(point > 0) for bound in central(draws))
    for name, over_layers in {"mean": _geometric_mean, "median": _median}.items():
        named[f"{name}_sigma"] = over_layers(point)
        named[f"{name}_low"], named[f"{name}_high"] = central(over_layers(draws))
    return xr.Dataset(named, attrs={**point.attrs, "scale": scale, "threshold": threshold})


def average_for(*results: xr.Dataset) -> str:
    """Which average over layers these results compare on: `median` if a failed probe makes a mean 0, else `mean`."""
    failed = any((result["mean_sigma"] == 0).any() for result in results)
    return "median" if failed and all("median_sigma" in result for result in results) else "mean"


def critical_sigma(
    margins: Float[np.ndarray, " row"], weights: Float[np.ndarray, "draw row"], threshold: float = THRESHOLD
) -> Float[np.ndarray, " draw"]:
    """The first sigma at which the weighted mean of Phi(margin / sigma) reaches the threshold, to about 1e-4."""
    largest = np.abs(margins).max()
    if not largest > 0:
        return np.full(len(weights), np.nan)
    # Phi(z) <= 0.5 + 0.4 z, so accuracy is under the threshold at the grid's top.
    grid = np.geomspace(1e-7, 0.5 / (threshold - 0.5), 800) * largest
    return first_crossing(weights @ ndtr(np.divide.outer(margins, grid)), grid, threshold)


def first_crossing(
    accuracy: Float[np.ndarray, "*batch sigma"], sigmas: Float[np.ndarray, " sigma"], threshold: float
) -> Float[np.ndarray, "*batch"]:
    """Where accuracy first drops under the threshold, interpolated in log sigma. NaN if that is off the grid."""
    after = (accuracy < threshold).argmax(-1)
    place = einops.rearrange(np.asarray(after), "... -> ... 1")
    above = np.take_along_axis(accuracy, place - 1, -1)[..., 0]
    below = np.take_along_axis(accuracy, place, -1)[..., 0]
    with np.errstate(invalid="ignore", divide="ignore"):
        share = np.where(after > 0, (above - threshold) / (above - below), np.nan)
    return np.asarray(sigmas[after - 1] * (sigmas[after] / sigmas[after - 1]) ** share)


@in_full_precision
def grid_fragility(
    acts: Activations,
    *,
    scale: NoiseScale = "raw",
    sigmas: Sequence[float] = PAPER_SIGMAS,
    threshold: float = THRESHOLD,
) -> xr.Dataset:
    """Pooled fragility exactly as published: seeded probes, a grid of sigmas and ten noise seeds.

    Args:
        acts: Activations with both splits.
        scale: `raw`, or `rms`, as for `pooled_fragility`.
        sigmas: The grid of standard deviations.
        threshold: The accuracy under which a probe counts as broken.

    Returns:
        The `accuracy` at each sigma, and `critical_sigma` over `(layer, concept)`, NaN where the grid ends too early.
        `mean_sigma` and `median_sigma` count those layers as the grid's top, as the paper does, and `censored` gives
        their share. `mean_low` and `mean_high` cover the noise seeds only.
    """
    dirs, test = _probes(acts, protocol_probe(PROTOCOLS["paper"]), scale)
    grid = np.sort(np.asarray(sigmas, dtype=float))
    correct = np.full((len(dirs.layers), len(dirs.concepts), len(PAPER_SEEDS), len(grid)), np.nan)
    bias = bias_of(dirs)
    for index, design, scores in own_scores(dirs, test):
        clean = einops.rearrange(scores + bias[:, [index]], "layer row -> layer 1 1 row")
        noise = einops.einsum(grid, _noise_along(dirs, index, design), "sigma, layer seed row -> layer seed sigma row")
        noisy = clean + noise
        correct[:, index] = np.where(np.isnan(noisy).any(-1), np.nan, ((noisy > 0) == design.labels).mean(-1))
    by_seed = dirs.label(correct, "accuracy", noise_seed=PAPER_SEEDS, sigma=grid.tolist())
    picks = np.random.RandomState(42).randint(len(PAPER_SEEDS), size=(1000, len(PAPER_SEEDS)))
    shares = np.equal.outer(picks, np.arange(len(PAPER_SEEDS))).mean(1)
    resampled = xr.dot(xr.DataArray(shares, dims=["draw", "noise_seed"]), by_seed, dim="noise_seed")
    low, high = central(grid_summary(resampled, threshold)["mean_sigma"])
    accuracy = by_seed.mean("noise_seed")
    result = grid_summary(accuracy, threshold).assign(accuracy=accuracy, mean_low=low, mean_high=high)
    return result.assign_attrs(by_seed.attrs, scale=scale, threshold=threshold)


def grid_summary(accuracy: xr.DataArray, threshold: float = THRESHOLD) -> xr.Dataset:
    """The paper's reading of accuracies over `(layer, sigma)`: the first sigma strictly under the threshold."""
    sigma = accuracy["sigma"].where(accuracy < threshold - 1e-9).min("sigma")
    measured = accuracy.notnull().all("sigma")
    capped = sigma.fillna(accuracy["sigma"].max()).where(measured)
    return xr.Dataset(
        {
            "critical_sigma": sigma,
            "mean_sigma": capped.mean("layer"),
            "median_sigma": capped.median("layer"),
            "censored": sigma.isnull().where(measured).mean("layer"),
        }
    )


def _noise_along(dirs: Directions, index: int, design: Design) -> Float[np.ndarray, "layer seed row"]:
    """Each seed's noise matrix is reused for every sigma, layer and concept."""
    shape = (len(design.rows), dirs.values.shape[-1])
    along = [
        dirs.values[:, index] @ torch.randn(shape, generator=torch.Generator().manual_seed(seed)).T
        for seed in PAPER_SEEDS
    ]
    return torch.stack(along, dim=1).double().numpy()


def _probes(acts: Activations, estimator: Estimator, scale: NoiseScale) -> tuple[Directions, Activations]:
    require_choice("noise scale", scale, get_args(NoiseScale))
    acts.test.stimuli.require_both_classes(" in the test split")
    if scale == "rms":
        values, is_train = allocate(*acts.values.shape), acts.stimuli.in_split("train")
        for design in designs(acts):
            for source, target in zip(acts.values, values, strict=True):
                rms = source[design.rows[is_train[design.rows]]].square().mean().sqrt().clamp(min=1e-8)
                target[design.rows] = source[design.rows] / rms
        acts = replace(acts, values=values)
    return fit(acts.train, estimator, controls=0), acts.test


def _geometric_mean(sigma: xr.DataArray) -> xr.DataArray:
    with np.errstate(divide="ignore"):
        return xr.ufuncs.exp(xr.ufuncs.log(sigma).mean("layer", skipna=False))


def _median(sigma: xr.DataArray) -> xr.DataArray:
    return sigma.median("layer", skipna=False)
