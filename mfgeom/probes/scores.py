"""Reading activations along directions."""

from collections.abc import Iterator
from functools import cache

import einops
import numpy as np
import torch
import xarray as xr
from jaxtyping import Float, Int

from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError, listing
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.storage.tensors import chunks
from mfgeom.probes.design import Design, designs


@in_full_precision
def project(dirs: Directions, acts: Activations) -> xr.DataArray:
    """Every row's coordinate along every direction, without the bias.

    Args:
        dirs: The directions.
        acts: Activations of the same model and site. They need no labels.

    Returns:
        The coordinates over `(layer, concept, row)`, at the layers that both have.

    >>> mg.project(dirs, mg.capture(model, ["She kept her promise."])).dims
    ('layer', 'concept', 'row')
    """
    dirs = check_readable(dirs, acts)
    by_layer = [
        dirs.values[..., index, :, :] @ acts.values[acts.layers.index(layer)].T
        for index, layer in enumerate(dirs.layers)
    ]
    return dirs.label(torch.stack(by_layer, dim=-3), "projection", row=range(len(acts.stimuli)))


def check_readable(dirs: Directions, acts: Activations) -> Directions:
    """`dirs` at the layers that `acts` has too, if the two can be compared."""
    dirs.require_width(acts.values.shape[-1], "this set of activations")
    dirs.provenance.require_same_model(acts.provenance)
    dirs.provenance.require_same_pooling(acts.provenance)
    dirs.provenance.require_same_site(acts.provenance)
    return dirs.select(layers=shared_layers(dirs.layers, acts.layers))


def own_scores(
    dirs: Directions, acts: Activations
) -> Iterator[tuple[int, Design, Float[np.ndarray, "*draw layer row"]]]:
    """For each concept that both hold: its index in `dirs`, its rows, and their coordinates along it.

    Coordinates that differ by rounding alone, as after an ablation, are made equal, so that no one ranks them.
    """
    indices = {concept: index for index, concept in enumerate(dirs.concepts)}
    plans = [design for design in designs(acts) if design.concept in indices]
    if not plans:
        raise MfgeomError(
            f"The directions ({listing(dirs.concepts)}) and the activations ({listing(acts.stimuli.concepts)}) "
            "have no concept in common. Capture labelled stimuli of the same concepts, or use `project`."
        )
    layers = np.array([acts.layers.index(layer) for layer in dirs.layers])
    squares = acts.values[layers, :9].square()  # A few rows show how large each axis typically is.
    # The median is slow, and is needed only where even the largest squares could explain a spread.
    ceiling = _rounding(dirs, squares.amax(1), acts.provenance.dtype)
    rounding = cache(lambda: _rounding(dirs, squares.median(1).values, acts.provenance.dtype))
    for design in plans:
        index = indices[design.concept]
        along = _coordinates(dirs.values[..., index, :], acts.values, layers, design.rows)
        spread = np.ptp(along, axis=-1)
        if (spread <= ceiling[..., index]).any():
            flat = spread <= rounding()[..., index]
            along[flat] = along[flat][:, :1]
        yield index, design, along


def _coordinates(
    vectors: Float[torch.Tensor, "*draw layer d_model"],
    values: Float[torch.Tensor, "all_layers all_rows d_model"],
    layers: Int[np.ndarray, " layer"],
    rows: Int[np.ndarray, " row"],
) -> Float[np.ndarray, "*draw layer row"]:
    """Some rows' coordinates. Rows are read in place where they lie together, and else copied a few at a time."""
    pattern = "... layer d, layer row d -> ... layer row"
    if _are_consecutive(layers) and _are_consecutive(rows):
        block = values[layers[0] : layers[-1] + 1, rows[0] : rows[-1] + 1]
        return einops.einsum(vectors, block, pattern).double().numpy()
    parts = [
        einops.einsum(vectors[..., part, :], values[np.ix_(layers[part], rows)], pattern)
        for part in chunks(len(layers), len(rows) * values.shape[-1], 500_000)
    ]
    return torch.cat(parts, dim=-2).double().numpy()


def _are_consecutive(numbers: Int[np.ndarray, " n"]) -> bool:
    return bool((numbers[1:] - numbers[:-1] == 1).all())


def _rounding(
    dirs: Directions, squares: Float[torch.Tensor, "layer d_model"], dtype: str | None
) -> Float[np.ndarray, "*draw layer concept"]:
    """How far rounding can spread a coordinate: float32 sums over a row with these squares, and the model's precision.

    On real models an ablated coordinate spreads over a quarter of this, and an intact one over 40 times it or more.
    """
    precision = torch.finfo(getattr(torch, dtype or "float32")).eps
    stored = torch.stack([dirs.values[..., index, :, :].square() @ row for index, row in enumerate(squares)], dim=-2)
    summed = torch.finfo(torch.float32).eps * squares.sum(-1, keepdim=True).sqrt()
    return (8 * summed + 4 * precision * stored.sqrt()).numpy()


def bias_of(dirs: Directions) -> Float[np.ndarray, "*draw layer concept"]:
    if dirs.bias is None:
        raise MfgeomError(
            "These directions have no threshold, since they were not fitted here. "
            "Give them one with `mg.calibrate(dirs, acts.train)`, or use `pair_accuracy`."
        )
    return dirs.bias.double().numpy()


def shared_layers(first: tuple[int, ...], second: tuple[int, ...]) -> list[int]:
    shared = [layer for layer in first if layer in second]
    if not shared:
        raise MfgeomError(f"No layer is in both: one has {listing(first)} and the other {listing(second)}.")
    return shared
