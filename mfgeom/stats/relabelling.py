"""Permutation tests over concepts: exact where the relabellings can be listed, sampled where they cannot."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float, Int

from mfgeom.core.limits import MAX_PERMUTATIONS, require_count
from mfgeom.core.storage.tensors import chunks
from mfgeom.stats.pvalues import as_extreme

MAX_EXACT = 200_000


class Relabellings(NamedTuple):
    labels: Int[np.ndarray, "relabelling concept"]
    """The first row is the observed labelling."""
    exact: bool
    floor: float
    """The smallest p-value that the test can give."""


def relabellings(sizes: Sequence[int], n: int, seed: int, interchangeable: bool) -> Relabellings:
    """Ways to deal concepts into groups of these sizes: all of them, or the observed one and `n` at random.

    If groups of equal size are `interchangeable` (swapping them leaves the statistic unchanged), the observed
    split always ties with its mirror images, which raises the floor: 3 against 3 gives 2/20, not 1/20.
    """
    require_count("permutations", n, MAX_PERMUTATIONS)
    total = math.factorial(sum(sizes)) // math.prod(map(math.factorial, sizes))
    if total <= MAX_EXACT:
        mirrors = math.prod(map(math.factorial, Counter(sizes).values())) if interchangeable else 1
        orders = np.array(list(_deals(tuple(range(sum(sizes))), tuple(sizes))))
        return Relabellings(np.repeat(np.arange(len(sizes)), sizes)[orders.argsort(-1)], True, mirrors / total)
    observed = np.repeat(np.arange(len(sizes), dtype=np.int16), sizes)
    shuffled = np.random.default_rng(seed).permuted(np.tile(observed, (n, 1)), axis=1)
    return Relabellings(np.vstack([observed, shuffled]), False, 1 / (n + 1))


def contrast_test(
    values: xr.DataArray,
    dim: str,
    deals: Relabellings,
    chosen: Callable[[Int[np.ndarray, "relabelling concept"]], Bool[np.ndarray, "relabelling entry"]],
    two_sided: bool = False,
) -> xr.Dataset:
    """Test the mean of the `chosen` entries along `dim` minus the mean of the others, under relabelling.

    Args:
        values: The entries, such as cosines, along `dim`.
        dim: The axis of the entries.
        deals: The result of `relabellings`.
        chosen: Maps labellings `[relabelling, concept]` to masks `[relabelling, dim]`.
        two_sided: Whether a contrast of either sign counts.

    Returns:
        The `statistic`, its `p` and `p_floor`, and the `lowest` and `highest` statistic of any relabelling.
    """
    data = values.transpose(..., dim).to_numpy().astype(np.float64)
    side = np.abs if two_sided else np.positive
    observed = _contrast(data, chosen(deals.labels[:1]))
    size = abs(data).max(-1, keepdims=True)  # Rounding goes with the entries, however small their contrast.
    hits, lowest, highest = np.zeros(data.shape[:-1]), observed[..., 0], observed[..., 0]
    for part in chunks(len(deals.labels), data.shape[-1] + hits.size, 4_000_000):
        null = _contrast(data, chosen(deals.labels[part]))
        hits += as_extreme(side(observed), side(null), size).sum(-1)
        lowest, highest = np.minimum(lowest, null.min(-1)), np.maximum(highest, null.max(-1))
    statistic = values.isel({dim: 0}, drop=True).copy(data=observed[..., 0])
    return xr.Dataset(
        {
            "statistic": statistic,
            "p": statistic.copy(data=hits / len(deals.labels)).where(statistic.notnull()),
            "p_floor": xr.full_like(statistic, deals.floor),
            "lowest": statistic.copy(data=lowest),
            "highest": statistic.copy(data=highest),
        },
        attrs={**values.attrs, "method": "exact" if deals.exact else "sampled", "relabellings": len(deals.labels)},
    )


def _contrast(
    data: Float[np.ndarray, "*batch entry"], masks: Bool[np.ndarray, "relabelling entry"]
) -> Float[np.ndarray, "*batch relabelling"]:
    count = masks[0].sum()
    return data @ np.where(masks, 1 / count, -1 / (masks.shape[1] - count)).T


def _deals(items: tuple[int, ...], sizes: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    if len(sizes) == 1:
        yield items
        return
    for first in itertools.combinations(items, sizes[0]):
        rest = tuple(item for item in items if item not in first)
        yield from (first + others for others in _deals(rest, sizes[1:]))
