"""Cosines between directions, and the summaries that follow from them."""

import einops
import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool

from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError, Unsupported
from mfgeom.core.numerics import in_full_precision
from mfgeom.probes.scores import shared_layers


@in_full_precision
def cosine(a: Directions, b: Directions | None = None) -> xr.DataArray:
    """Signed cosines between directions.

    Args:
        a: The directions along `concept`.
        b: Those along `other`, of the same width. By default, `a` again.

    Returns:
        The cosines over `(layer, concept, other)`, at the layers that both have, keeping any `draw` axis.

    >>> round(mg.cosine(dirs).sel(layer=2, concept="care", other="care").item(), 3)
    1.0
    """
    a, b = (a, a) if b is None else comparable(a, b)
    first = a.values.double()
    second = first if b is a else b.values.double()
    values = (first @ second.mT).clamp(-1, 1)
    return with_draws_of(a, b).label(values, "cosine", other=b.concepts)


@in_full_precision
def matched_cosine(a: Directions, b: Directions) -> xr.DataArray:
    """The cosine between each concept's direction in one set and in another.

    Args:
        a: One set of directions.
        b: The other, which must hold all of the first one's concepts.

    Returns:
        The cosines over `(layer, concept)`, at the layers that both have, keeping any `draw` axis.
    """
    a, b = comparable(a, b.select(a.concepts))
    values = einops.einsum(a.values, b.values, "... layer concept d, ... layer concept d -> ... layer concept")
    return with_draws_of(a, b).label(values.clamp(-1, 1), "cosine")


@in_full_precision
def mean_cosine(source: Directions | xr.DataArray) -> xr.DataArray:
    """The mean cosine between different concepts.

    Args:
        source: Directions, or their cosines with each other.

    Returns:
        The mean by layer, and by draw if there are draws. A concept with no direction there (NaN) is left out, and
        the mean is NaN if fewer than two remain.

    >>> mg.mean_cosine(dirs).dims
    ('layer',)
    """
    k = len(source.concepts) if isinstance(source, Directions) else source.sizes["concept"]
    if k < 2:
        raise Unsupported("Cosines between concepts need at least two concepts, and there is one.")
    if isinstance(source, xr.DataArray):
        return off_diagonal(source).mean("cell", keep_attrs=True).rename("mean_cosine")
    # The squared length of the sum of k unit vectors is k plus all their cosines, so no matrix is needed.
    total = torch.linalg.vector_norm(source.values.nansum(-2), dim=-1, keepdim=True).double().square()
    known = source.values[..., 0].isfinite().sum(-1, keepdim=True)
    mean = ((total - known) / (known * (known - 1))).where(known > 1, torch.nan)
    first = source.select(source.concepts[0])
    return first.label(mean, "mean_cosine").isel(concept=0, drop=True)


def off_diagonal(cosines: xr.DataArray) -> xr.DataArray:
    """Each pair of different concepts once, along a `cell` axis."""
    rows, columns = (xr.DataArray(index, dims="cell") for index in np.triu_indices(cosines.sizes["concept"], 1))
    return square(cosines).isel(concept=rows, other=columns)


def split_means(cells: xr.DataArray, chosen: Bool[np.ndarray, " cell"]) -> tuple[xr.DataArray, xr.DataArray]:
    """The mean of the chosen cells of `off_diagonal`, and the mean of the others."""
    return cells.isel(cell=chosen).mean("cell", skipna=False), cells.isel(cell=~chosen).mean("cell", skipna=False)


def square(cosines: xr.DataArray, concepts: list[str] | None = None) -> xr.DataArray:
    """The matrix among `concepts` (default: all), with both axes last and in one order."""
    names = cosines["concept"].to_numpy().tolist() if concepts is None else concepts
    if not set(names) <= set(cosines["other"].to_numpy().tolist()):
        raise MfgeomError("This needs the cosines of one set of directions with itself, as `cosine(dirs)` gives.")
    return cosines.sel(concept=names, other=names).transpose(..., "concept", "other")


def comparable(a: Directions, b: Directions) -> tuple[Directions, Directions]:
    """Both at their shared layers. They may come from different checkpoints, but must live in one space."""
    a.require_width(b.values.shape[-1], "the other set")
    a.provenance.require_same_weights(b.provenance)
    if a.has_draws and b.has_draws and len(a.values) != len(b.values):
        raise MfgeomError(f"One set has {len(a.values)} draws and the other {len(b.values)}. Use the same number.")
    layers = shared_layers(a.layers, b.layers)
    return a.select(layers=layers), b.select(layers=layers)


def with_draws_of(a: Directions, b: Directions) -> Directions:
    """`a`, viewed with `b`'s draw axis if only `b` has one, so that it can label a result of the two."""
    if b.has_draws and not a.has_draws:
        return Directions(a.values.expand(len(b.values), -1, -1, -1), a.concepts, a.layers, a.provenance)
    return a
