"""Reading activations along directions."""

from collections.abc import Iterator

import einops
import numpy as np
import torch
import xarray as xr
from jaxtyping import Float

from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError, listing
from mfgeom.core.tensors import chunks
from mfgeom.probes.design import Design, designs


def project(dirs: Directions, acts: Activations) -> xr.DataArray:
    """Every row's coordinate along every direction, over `(layer, concept, row)`, without the bias."""
    dirs = check_readable(dirs, acts)
    by_layer = [
        dirs.values[..., index, :, :] @ acts.values[acts.layers.index(layer)].T
        for index, layer in enumerate(dirs.layers)
    ]
    return dirs.label(torch.stack(by_layer, dim=-3), "projection", row=range(len(acts.stimuli)))


def check_readable(dirs: Directions, acts: Activations) -> Directions:
    """`dirs` at the layers that `acts` has too, if the two can be compared."""
    dirs.require_width(acts.values.shape[-1], "this set of activations")
    dirs.provenance.require_same_weights(acts.provenance)
    dirs.provenance.require_same_site(acts.provenance)
    return dirs.select(layers=shared_layers(dirs.layers, acts.layers))


def own_scores(
    dirs: Directions, acts: Activations
) -> Iterator[tuple[int, Design, Float[np.ndarray, "*draw layer row"]]]:
    """For each concept that both hold: its index in `dirs`, its rows, and their coordinates along it.

    Coordinates that differ by rounding alone, as after an ablation, are made equal, so that no one ranks them.
    """
    plans = [design for design in designs(acts) if design.concept in dirs.concepts]
    if not plans:
        raise MfgeomError(
            f"The directions ({listing(dirs.concepts)}) and the activations ({listing(acts.stimuli.concepts)}) "
            "have no concept in common. Capture labelled stimuli of the same concepts, or use `project`."
        )
    layers = torch.tensor([acts.layers.index(layer) for layer in dirs.layers])
    rounding = _rounding(dirs, acts.values[layers, :9], acts.provenance.dtype)
    for design in plans:
        index, rows = dirs.concepts.index(design.concept), torch.from_numpy(design.rows)
        scores = [
            einops.einsum(
                dirs.values[..., part, index, :],
                acts.values[layers[part, None], rows],
                "... layer d, layer row d -> ... layer row",
            )
            for part in chunks(len(layers), len(rows) * acts.values.shape[-1], 500_000)
        ]
        along = torch.cat(scores, dim=-2).double().numpy()
        flat = np.ptp(along, axis=-1) <= rounding[..., index]
        along[flat] = along[flat][:, :1]
        yield index, design, along


def _rounding(
    dirs: Directions, sample: Float[torch.Tensor, "layer row d_model"], dtype: str | None
) -> Float[np.ndarray, "*draw layer concept"]:
    """How far rounding can spread a coordinate: float32 sums over a typical row, and the model's own precision.

    On real models an ablated coordinate spreads over a quarter of this, and an intact one over 40 times it or more.
    """
    precision = torch.finfo(getattr(torch, dtype or "float32")).eps
    typical = sample.square().median(1).values
    stored = torch.stack([dirs.values[..., index, :, :].square() @ row for index, row in enumerate(typical)], dim=-2)
    summed = torch.finfo(torch.float32).eps * typical.sum(-1, keepdim=True).sqrt()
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
