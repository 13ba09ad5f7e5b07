"""Directions and the spans of other directions."""

from dataclasses import replace

import einops
import torch
import xarray as xr
from jaxtyping import Float
from scipy import stats
from torch import Tensor

from mfgeom.core.directions import Directions
from mfgeom.core.fitted import Fitted
from mfgeom.core.numerics import in_full_precision
from mfgeom.geometry.cosines import comparable, with_draws_of

RANK_TOLERANCE = 1e-5
"""Directions are float32, so a singular value this far under the largest is rounding error."""


@in_full_precision
def membership(dirs: Directions, basis: Directions) -> xr.DataArray:
    """The squared length of each direction's projection on the span of other directions.

    Args:
        dirs: The directions.
        basis: The directions that make the span. They need not be orthogonal.

    Returns:
        A share from 0 to 1, over `(layer, concept)`. `random_membership` gives its chance level.
    """
    dirs, basis = comparable(dirs, basis)
    inside = (dirs.values.double() @ orthonormal(basis.values).mT).square().sum(-1)
    return with_draws_of(dirs, basis).label(inside.clamp(max=1), "membership")


@in_full_precision
def project_onto(dirs: Directions, basis: Directions) -> Directions:
    """Keep the part of each direction that lies in the span of other directions.

    Args:
        dirs: The directions.
        basis: The directions that make the span.

    Returns:
        Unit directions without thresholds, controls or lengths. NaN where nothing is left.
    """
    return _part(dirs, basis, inside=True)


@in_full_precision
def project_out(dirs: Directions, basis: Directions) -> Directions:
    """Keep the part of each direction that is orthogonal to other directions.

    Args:
        dirs: The directions.
        basis: The directions whose span is removed.

    Returns:
        Unit directions without thresholds, controls or lengths. NaN where nothing is left.
    """
    return _part(dirs, basis, inside=False)


@in_full_precision
def random_membership(rank: int, d_model: int) -> tuple[float, float]:
    """The `membership` of a random direction, which is distributed as Beta(rank / 2, (d_model - rank) / 2).

    Args:
        rank: The dimensions of the span.
        d_model: Those of the whole space.

    Returns:
        Its mean and its 95th percentile.
    """
    if rank >= d_model:
        return 1.0, 1.0
    return rank / d_model, float(stats.beta.ppf(0.95, rank / 2, (d_model - rank) / 2))


def orthonormal(vectors: Float[Tensor, "*batch vector d_model"]) -> Float[Tensor, "*batch rank d_model"]:
    """An orthonormal basis of the span, padded with zero rows where the vectors are dependent."""
    precise = vectors.double()
    values, mixtures = torch.linalg.eigh((precise @ precise.mT).nan_to_num())
    kept = values > RANK_TOLERANCE**2 * values[..., -1:]
    scales = torch.where(kept, values.rsqrt(), 0)
    return (mixtures.mT @ precise) * einops.rearrange(scales, "... rank -> ... rank 1")


def _part(dirs: Directions, basis: Directions, inside: bool) -> Directions:
    dirs, basis = comparable(dirs, basis)
    axes = orthonormal(basis.values)
    projected = dirs.values.double() @ axes.mT @ axes
    part = projected if inside else dirs.values - projected
    length = torch.linalg.vector_norm(part, dim=-1, keepdim=True)
    values = (part / length.where(length > RANK_TOLERANCE, torch.nan)).float()
    return replace(
        dirs, values=values, bias=None, controls=None, lengths=None, fitted=dirs.fitted and Fitted(dirs.fitted.texts)
    )
