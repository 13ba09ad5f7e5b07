"""Is the axis that concepts share explained by another family of concepts, such as emotions?"""

from collections.abc import Mapping, Sequence

import einops
import numpy as np
import xarray as xr
from jaxtyping import Float

from mfgeom.core.directions import Directions
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.storage.results import stack
from mfgeom.geometry.cosines import comparable, mean_cosine, square, with_draws_of
from mfgeom.geometry.spans.subspace import orthonormal


@in_full_precision
def mean_cosine_without(dirs: Directions, spans: Mapping[str, Directions]) -> xr.DataArray:
    """The mean cosine between concepts once each of several spans is projected out.

    Args:
        dirs: The directions.
        spans: The directions of each span, by name. One with a `draw` axis, such as `label_flips` gives, is removed
            draw by draw and the results are averaged.

    Returns:
        The mean cosine over `(span, layer)`. The first span, `none`, removes nothing.
    """
    results = {"none": mean_cosine(dirs)}
    for name, span in spans.items():
        after = remaining_cosine(dirs, span)
        results[name] = after.mean("draw") if span.has_draws and not dirs.has_draws else after
    return stack("span", results, join="inner")


def remaining_cosine(dirs: Directions, span: Directions) -> xr.DataArray:
    """`mean_cosine(project_out(dirs, span))`, without ever forming the projected vectors."""
    dirs, span = comparable(dirs, span)
    layers = []
    for index in range(len(dirs.layers)):
        vectors = dirs.values[..., index, :, :].double()
        along = vectors @ orthonormal(span.values[..., index, :, :]).mT
        layers.append(_normalised((vectors @ vectors.mT - along @ along.mT).numpy()))
    return mean_cosine(with_draws_of(dirs, span).label(np.stack(layers, axis=-3), "cosine", other=dirs.concepts))


def partial_cosine(cosines: xr.DataArray, concepts: Sequence[str], without: Sequence[str]) -> xr.DataArray:
    """The cosines among some concepts with the span of others removed, from a cosine matrix alone.

    Noisy directions remove only part of the span that they stand for. Applied to `corrected_cosine`, this estimates
    what removing the true span would leave.

    Args:
        cosines: A matrix that holds both sets of concepts, raw or corrected.
        concepts: The concepts to keep.
        without: The concepts whose span is removed. One that cannot be told from noise is passed over.

    Returns:
        The cosines among `concepts`. NaN where those of `without` are too nearly parallel to separate.
    """
    matrix, k = square(cosines, [*concepts, *without]), len(concepts)
    values = matrix.to_numpy()
    removed = np.where(np.eye(len(without)), 1, np.nan_to_num(values[..., k:, k:]))
    along = np.nan_to_num(values[..., :k, k:])
    smallest = np.linalg.eigvalsh(removed)[..., :1]
    usable = einops.rearrange(smallest > 0.02, "... 1 -> ... 1 1")
    explained = along @ np.linalg.pinv(removed, hermitian=True) @ along.mT
    partial = np.where(usable, _normalised(values[..., :k, :k] - explained), np.nan)
    return matrix.isel(concept=slice(k), other=slice(k)).copy(data=partial)


def axis_cosine(cosines: xr.DataArray, first: Sequence[str], second: Sequence[str]) -> xr.DataArray:
    """The cosine between two families' shared axes, each the mean of its directions.

    Args:
        cosines: A matrix that holds both families, raw or corrected. Concepts with no direction are left out.
        first: The concepts of one family.
        second: Those of the other.

    Returns:
        The cosine by layer.
    """
    across, *within = (
        cosines.sel(concept=list(rows), other=list(columns)).mean(["concept", "other"])
        for rows, columns in ((first, second), (first, first), (second, second))
    )
    lengths = [product.where(product > 0) ** 0.5 for product in within]
    return (across / (lengths[0] * lengths[1])).clip(-1, 1)


def _normalised(gram: Float[np.ndarray, "*batch concept concept"]) -> Float[np.ndarray, "*batch concept concept"]:
    squares = np.diagonal(gram, axis1=-2, axis2=-1)
    lengths = np.sqrt(np.where(squares > 1e-6, squares, np.nan))
    return (gram / einops.einsum(lengths, lengths, "... a, ... b -> ... a b")).clip(-1, 1)
