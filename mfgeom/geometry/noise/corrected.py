"""Cosines between mean-difference directions, with the sampling noise taken out.

1. Noise lengthens each estimated vector, which shrinks every cosine: subtract it from the squared lengths.
2. Concepts that share rows share noise, which inflates their product: subtract that too.
3. Divide. Standard errors follow from each group's influence on the result (the delta method).
"""

from dataclasses import replace

import einops
import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mfgeom.core.activations import Activations
from mfgeom.core.errors import MfgeomError
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.storage.tensors import chunks
from mfgeom.geometry.cosines import mean_cosine
from mfgeom.geometry.noise.contrasts import Contrast, contrast, is_real, shared_groups
from mfgeom.probes.design import Design, designs
from mfgeom.stats.intervals import t_interval

Links = list[tuple[int, int, Int[np.ndarray, " _link"], Int[np.ndarray, " _link"]]]
"""Each two concepts that share rows, with the groups of each that do: see `shared_groups`."""
Matrices = Float[Tensor, "layer concept concept"]


@in_full_precision
def corrected_cosine(acts: Activations) -> xr.DataArray:
    """Estimate the cosines between mean differences that unlimited pairs would give.

    Args:
        acts: Labelled activations, usually the training ones.

    Returns:
        The cosines over `(layer, concept, other)`, NaN where a direction cannot be told from noise.
        `corrected_interval` adds intervals.

    >>> noisy, _ = mg.planted(0.5, pairs=64, noise=1.0)
    >>> raw = mg.mean_cosine(mg.fit(noisy.train, mg.mean_diff))
    >>> corrected = mg.mean_cosine(mg.corrected_cosine(noisy.train))
    >>> raw.item() < 0.35, 0.4 < corrected.item() < 0.6
    (True, True)
    """
    return corrected_interval(acts)["estimate"].rename("corrected_cosine")


@in_full_precision
def corrected_interval(acts: Activations, level: float = 0.95) -> xr.Dataset:
    """The corrected cosine (`estimate`) with `low` and `high` bounds, the `raw` cosine and the `ceiling`.

    Args:
        acts: Labelled activations, usually the training ones.
        level: How often the intervals should cover.

    Returns:
        Those over `(layer, concept, other)`, with the intervals' half width as `error`. The ceiling is the raw
        cosine that two concepts would show if their true directions were identical. `mean_variance` is the
        sampling variance of each layer's mean cosine.
    """
    acts.stimuli.require_both_classes()
    plans = designs(acts)
    links = list(shared_groups(acts, plans))
    parts = []
    for layers in chunks(len(acts.layers), acts.values[0].numel(), 8_000_000):
        contrasts = [contrast(acts.values[layers], plan) for plan in plans]
        parts.append(_estimate(contrasts, plans, links))
    names, attrs = list(acts.stimuli.concepts), replace(acts.provenance, estimator="mean_diff").attrs()
    coords = {"layer": list(acts.layers), "concept": names, "other": names}
    *matrices, mean_variance = (torch.cat(part).numpy() for part in zip(*parts, strict=True))
    estimate, variance, raw, ceiling = (xr.DataArray(matrix, coords) for matrix in matrices)
    groups = np.array([plan.fewest_groups for plan in plans])
    degrees = xr.DataArray(np.minimum.outer(groups, groups) - 1, dims=("concept", "other"))
    low, high = t_interval(estimate, variance, degrees, level)
    results = {"estimate": estimate, "low": low, "high": high, "raw": raw, "ceiling": ceiling}
    clipped = {name: values.clip(-1, 1).assign_attrs(attrs) for name, values in results.items()}
    result = xr.Dataset(clipped, {"n": ("concept", groups)}, {**attrs, "level": level})
    return result.assign(error=high - estimate, mean_variance=("layer", mean_variance))


def corrected_mean(corrected: xr.Dataset) -> xr.Dataset:
    """The mean corrected cosine between different concepts. Unlike a raw one, it can be compared between sets.

    Args:
        corrected: The result of `corrected_interval`.

    Returns:
        By layer, the `estimate` with `low` and `high` bounds, their `variance` and `degrees` of freedom, and the mean
        `raw` cosine and `ceiling`. All cover only the `concepts` (a count) that can be told from noise.
    """
    known = corrected["estimate"].notnull()
    means = {name: mean_cosine(corrected[name].where(known)) for name in ("estimate", "raw", "ceiling")}
    counted = known.any("other")
    degrees = (corrected["n"] - 1).where(counted).min("concept")
    low, high = t_interval(means["estimate"], corrected["mean_variance"], degrees, corrected.attrs["level"])
    result = xr.Dataset({**means, "low": low.clip(-1, 1), "high": high.clip(-1, 1)}, attrs=corrected.attrs)
    return result.assign(variance=corrected["mean_variance"], degrees=degrees, concepts=counted.sum("concept"))


def corrected_gap(first: xr.Dataset, second: xr.Dataset) -> xr.Dataset:
    """One set's mean corrected cosine minus that of another set, which has texts of its own.

    Args:
        first: A result of `corrected_mean`.
        second: Another.

    Returns:
        The `estimate` by layer, with `low` and `high` bounds at the first set's level.
    """
    gap, degrees = first["estimate"] - second["estimate"], xr.ufuncs.minimum(first["degrees"], second["degrees"])
    low, high = t_interval(gap, first["variance"] + second["variance"], degrees, first.attrs["level"])
    return xr.Dataset({"estimate": gap, "low": low, "high": high})


def pairs_needed(corrected: xr.Dataset, precision: float = 0.05) -> xr.DataArray:
    """How many pairs a concept needs for its corrected cosines to have a given precision.

    Errors are taken to fall with the square root of the sample. At first they fall faster, so for more pairs than you
    have this errs on the safe side.

    Args:
        corrected: The result of `corrected_interval`.
        precision: The half width that the intervals should have.

    Returns:
        The pairs over `(layer, concept, other)`, NaN on the diagonal.
    """
    if not precision > 0:
        raise MfgeomError(f"The precision must be above 0, not {precision}.")
    have = np.minimum.outer(corrected["n"].to_numpy(), corrected["n"].to_numpy())
    needed = xr.ufuncs.ceil((corrected["error"] / precision) ** 2 * have)
    return needed.where(corrected["concept"] != corrected["other"]).rename("pairs_needed")


def _estimate(
    contrasts: list[Contrast], plans: list[Design], links: Links
) -> tuple[Matrices, Matrices, Matrices, Matrices, Float[Tensor, " layer"]]:
    """The corrected cosines, their variances, the raw cosines, their ceilings, and the variance of the mean."""
    vectors = torch.stack([item.vector for item in contrasts], dim=1)
    signal = torch.stack([item.signal for item in contrasts], dim=1)
    real = torch.stack([is_real(item, plan) for item, plan in zip(contrasts, plans, strict=True)], dim=1)
    signal = signal.where(real, torch.nan)
    observed = vectors @ vectors.mT
    products = observed.clone()
    products.diagonal(dim1=1, dim2=2).copy_(signal)
    for a, b, first, second in links:
        shared = (contrasts[a].residuals[:, first] * contrasts[b].residuals[:, second]).sum((1, 2))
        products[:, a, b] = products[:, b, a] = observed[:, a, b] - shared
    lengths, raw_lengths = _outer_root(signal), _outer_root(observed.diagonal(dim1=1, dim2=2))
    estimate = products / lengths

    influence = []
    for a, item in enumerate(contrasts):
        along = einops.einsum(item.residuals, vectors, "layer group d, layer concept d -> layer group concept")
        # A group moves a cosine through the two vectors' product, and through its own vector's length.
        through_product = along / lengths[:, [a]]
        through_length = along[..., [a]] * einops.rearrange(estimate[:, a] / signal[:, [a]], "layer c -> layer 1 c")
        influence.append(through_product - through_length)
    variance = torch.stack([part.square().sum(1) for part in influence], dim=1)
    for a, b, first, second in links:
        variance[:, a, b] += 2 * (influence[a][:, first, b] * influence[b][:, second, a]).sum(1)
    variance = (variance + variance.mT).clamp(min=0)
    return estimate, variance, observed / raw_lengths, lengths / raw_lengths, _mean_variance(influence, real, links)


def _mean_variance(
    influence: list[Float[Tensor, "layer _group concept"]], real: Bool[Tensor, "layer concept"], links: Links
) -> Float[Tensor, " layer"]:
    """A group moves the mean through every cosine of its concept."""
    totals = [part.nansum(-1) for part in influence]
    variance = torch.stack([total.square().sum(-1) for total in totals]).sum(0)
    for a, b, first, second in links:
        variance += 2 * (totals[a][:, first] * totals[b][:, second]).sum(-1)
    count = real.sum(-1)
    return variance.clamp(min=0) / (count * (count - 1) / 2) ** 2


def _outer_root(squares: Float[Tensor, "layer concept"]) -> Matrices:
    return einops.einsum(squares, squares, "layer a, layer b -> layer a b").sqrt()
