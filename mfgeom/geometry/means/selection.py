"""Choosing a layer by how well each class's vector tells that class from the others on held-out rows."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool, Float

from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.core.errors import Unsupported
from mfgeom.core.numerics import in_full_precision
from mfgeom.probes.metrics import area_under_roc
from mfgeom.probes.scores import project

BINS = 50
MEASURES = ("auroc", "cohens_d", "overlap")


@in_full_precision
def layer_scores(dirs: Directions, acts: Activations) -> xr.Dataset:
    """Score how well each class's direction tells that class from the others.

    Args:
        dirs: One direction for each class.
        acts: Held-out activations of the classes. Only positive rows count.

    Returns:
        Over `(layer, concept)`: the `auroc` and `cohens_d` of the projections, and `overlap`, the mass that the two
        sides' histograms of cosines share in 50 bins. On few rows it is too low, since most bins are empty.
    """
    dirs.require_single()
    acts = acts.select(acts.stimuli.frame["positive"])
    scores = project(dirs, acts)
    lengths = torch.linalg.vector_norm(acts.at(scores["layer"].to_numpy()).values, dim=-1).numpy()
    table = np.full((len(MEASURES), *scores.shape[:2]), np.nan)
    for column, concept in enumerate(dirs.concepts):
        own = (acts.stimuli.frame["concept"] == concept).to_numpy()
        if min(own.sum(), (~own).sum()) < 2:
            raise Unsupported(f"Scoring layers needs two held-out rows of the class {concept!r} and two of others.")
        for row, along in enumerate(scores.to_numpy()[:, column]):
            if np.isfinite(along).all():
                overlap = histogram_overlap(along / lengths[row], own)
                table[:, row, column] = area_under_roc(along, own), cohens_d(along, own), overlap
    frame = scores.isel(row=0, drop=True)
    return xr.Dataset(
        {name: frame.copy(data=part) for name, part in zip(MEASURES, table, strict=True)}, attrs=scores.attrs
    )


def steering_layer(scores: xr.Dataset) -> xr.DataArray:
    """Choose a layer to steer at: the floor of the mean of the three layers that are best by each measure.

    Args:
        scores: From `layer_scores`.

    Returns:
        A layer for each concept.
    """
    chosen = []
    for concept in scores["concept"].to_numpy():
        own = scores.sel(concept=concept)
        size = abs(own["cohens_d"])
        best = [_best(merit, size) for merit in (own["auroc"], size, -own["overlap"])]
        chosen.append(sum(best) // 3)
    return xr.DataArray(chosen, {"concept": scores["concept"].to_numpy()}, name="steering_layer")


def readout_layer(scores: xr.Dataset) -> int:
    """Choose one layer to read all concepts at.

    Args:
        scores: From `layer_scores`.

    Returns:
        The layer with the highest mean AUROC over the concepts. Ties go to the larger effect size.
    """
    return _best(*(part.mean("concept", skipna=False) for part in (scores["auroc"], abs(scores["cohens_d"]))))


def depth_layer(layers: Sequence[int], numerator: int, denominator: int) -> int:
    """Choose the layer at a fixed share of the depth.

    Args:
        layers: The layers, in order.
        numerator: The share's numerator, as in 5 for five sixths.
        denominator: Its denominator.

    Returns:
        The layer at that share, rounded down.

    >>> depth_layer(range(36), 5, 6), depth_layer(range(30), 2, 3)
    (30, 20)
    """
    return layers[len(layers) * numerator // denominator]


def cohens_d(scores: Float[np.ndarray, " row"], own: Bool[np.ndarray, " row"]) -> float:
    sides = scores[own], scores[~own]
    pooled = math.sqrt(sum(side.var() * len(side) for side in sides) / (len(scores) - 2))
    with np.errstate(divide="ignore", invalid="ignore"):
        return float((sides[0].mean() - sides[1].mean()) / np.float64(pooled))


def histogram_overlap(values: Float[np.ndarray, " row"], own: Bool[np.ndarray, " row"]) -> float:
    edges = np.histogram_bin_edges(values, BINS)
    shares = [np.histogram(side, edges)[0] / len(side) for side in (values[own], values[~own])]
    return float(np.minimum(*shares).sum())


def _best(merit: xr.DataArray, size: xr.DataArray) -> int:
    """AUROC and overlap saturate, so ties go to the larger effect size."""
    if merit.isnull().all():
        raise Unsupported("The classes do not differ at any layer, so no layer can be chosen.")
    return int(size.fillna(0).where(merit >= merit.max() - 1e-12).idxmax("layer"))
