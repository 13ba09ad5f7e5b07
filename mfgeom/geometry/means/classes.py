"""The mean activation of each concept's positive rows, and the same means under resampling.

`probes.design` resamples one concept's two classes. Contrasts among several classes need all of them redrawn
together, so here a group is taken across concepts: a group with a row of each class is drawn whole, and its
labels are shuffled only among its own rows.
"""

from typing import NamedTuple

import einops
import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from scipy.sparse import coo_array

from mfgeom.core.activations import Activations
from mfgeom.core.errors import MfgeomError
from mfgeom.core.fitted import Fitted
from mfgeom.core.limits import MAX_DRAWS, require_count
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.storage.tensors import allocate, chunks
from mfgeom.core.vectors import Vectors

MOST_DENSE_CLASSES = 32


class _Cells(NamedTuple):
    """A cell is the rows of one class in one group."""

    rows: Int[np.ndarray, " row"]
    of_row: Int[np.ndarray, " row"]
    labels: Int[np.ndarray, " cell"]
    groups: Int[np.ndarray, " cell"]


@in_full_precision
def class_means(acts: Activations) -> Vectors:
    """Each concept's mean over its positive rows, summed in float64.

    Args:
        acts: Activations in which each concept is a class.

    Returns:
        One vector for each layer and concept.
    """
    cells = _cells(acts)
    labels = torch.from_numpy(cells.labels[cells.of_row])
    sums = torch.zeros(len(acts.layers), len(acts.stimuli.concepts), acts.values.shape[-1]).double()
    for values, total in zip(acts.values, sums, strict=True):
        total.index_add_(0, labels, values[cells.rows].double())
    sizes = einops.rearrange(labels.bincount(), "concept -> concept 1")
    return Vectors(sums / sizes, acts.stimuli.concepts, acts.layers, acts.provenance, Fitted.on(acts.stimuli))


@in_full_precision
def bootstrap_means(acts: Activations, n: int = 200, seed: int = 0) -> Vectors:
    """Class means on resamples of the groups. Groups that hold different classes are resampled separately.

    The draws depend on the stimuli and the seed alone, so two models read on the same stimuli are paired.

    Args:
        acts: Activations in which each concept is a class.
        n: How many resamples.
        seed: For the random draws.

    Returns:
        Vectors with a leading `draw` axis.
    """
    require_count("bootstrap draws", n, MAX_DRAWS)
    cells, rng = _cells(acts), np.random.default_rng(seed)
    held = pd.Series(cells.labels).groupby(cells.groups).agg(frozenset)
    strata = pd.factorize(held)[0]
    counts = np.empty((n, len(strata)))
    for members in (np.flatnonzero(strata == stratum) for stratum in np.unique(strata)):
        counts[:, members] = rng.multinomial(len(members), np.full(len(members), 1 / len(members)), n)
    return _means(acts, cells, np.tile(cells.labels, (n, 1)), counts[:, cells.groups])


@in_full_precision
def permuted_means(acts: Activations, n: int = 200, seed: int = 0) -> Vectors:
    """Class means under shuffled labels: within each group of several classes, and among all other groups.

    Args:
        acts: Activations in which each concept is a class.
        n: How many shuffles.
        seed: For the random draws.

    Returns:
        Vectors with a leading `draw` axis: what the means are when the classes do not differ.
    """
    require_count("permutations", n, MAX_DRAWS)
    cells = _cells(acts)
    pools = np.where(np.bincount(cells.groups)[cells.groups] > 1, cells.groups, -1)
    # Sorting by the pool's number plus a random fraction shuffles the cells within each pool.
    shuffles = (pools + np.random.default_rng(seed).random((n, len(pools)))).argsort(-1)
    labels = np.empty(shuffles.shape, dtype=cells.labels.dtype)
    labels[:, pools.argsort(kind="stable")] = cells.labels[shuffles]
    return _means(acts, cells, labels, np.ones(labels.shape))


def _cells(acts: Activations) -> _Cells:
    frame, concepts = acts.stimuli.frame, acts.stimuli.concepts
    rows = np.flatnonzero(frame["positive"])
    labels = pd.Index(concepts).get_indexer(frame["concept"])[rows]
    sizes = np.bincount(labels, minlength=len(concepts))
    if not sizes.all():
        empty = sizes.argmin()
        raise MfgeomError(f"The class {concepts[empty]!r} is empty: it has no positive row. Add rows or drop it.")
    keys, of_row = np.unique(pd.factorize(frame["group"].iloc[rows])[0] * len(concepts) + labels, return_inverse=True)
    return _Cells(rows, of_row, keys % len(concepts), keys // len(concepts))


def _means(
    acts: Activations, cells: _Cells, labels: Int[np.ndarray, "draw cell"], counts: Float[np.ndarray, "draw cell"]
) -> Vectors:
    k, width = len(acts.stimuli.concepts), acts.values.shape[-1]
    means = allocate(len(labels), len(acts.layers), k, width)
    for part in chunks(len(labels), min(k, MOST_DENSE_CLASSES) * len(cells.rows), 32_000_000):
        grid = np.indices((part.stop - part.start, len(cells.rows)))
        draws, rows = einops.rearrange(grid, "index draw row -> index (draw row)")
        owners, weights = k * draws + labels[part, cells.of_row].ravel(), counts[part, cells.of_row].ravel()
        shares = (weights / np.bincount(owners, weights)[owners]).astype(np.float32)
        mixture = coo_array((shares, (owners, rows)), shape=(k * (part.stop - part.start), len(cells.rows)))
        dense = torch.from_numpy(mixture.toarray()) if k <= MOST_DENSE_CLASSES else None
        for index, values in enumerate(acts.values):
            # Taking off one row first loses no precision to the large offset that all rows share.
            offsets = values[cells.rows] - values[0]
            mixed = torch.from_numpy(mixture @ offsets.numpy()) if dense is None else dense @ offsets
            means[part, index] = einops.rearrange(mixed, "(draw concept) d -> draw concept d", concept=k) + values[0]
    return Vectors(means, acts.stimuli.concepts, acts.layers, acts.provenance)
