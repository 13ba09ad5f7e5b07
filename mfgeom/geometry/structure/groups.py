"""Do concepts fall into predicted groups, such as the individualizing and the binding foundations?"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr
from jaxtyping import Bool

from mfgeom.core.errors import MfgeomError, Unsupported, require_choice
from mfgeom.geometry.cosines import off_diagonal, split_means, square
from mfgeom.stats.pvalues import ALPHA
from mfgeom.stats.relabelling import contrast_test, relabellings

Groups = Mapping[str, Sequence[str]]


def group_test(cosines: xr.DataArray, groups: Groups, *, n: int = 10_000, seed: int = 0) -> xr.Dataset:
    """Test, one-sided, whether cosines are higher within groups than between them.

    The test is exact up to 200,000 relabellings, and sampled beyond that.

    Args:
        cosines: The cosines of a set of directions with itself.
        groups: The concepts of each group.
        n: How many relabellings to sample, if they cannot all be listed.
        seed: Seeds that sample.

    Returns:
        - `statistic`: the mean cosine `within` groups minus that `between` them. Over all splits it runs from
          `lowest` to `highest`.
        - `rank`: this split's place among all `splits` (an attribute), 1 being the largest. Ties count against it.
        - `p`, and `p_floor`, the smallest p possible: 0.10 for two groups of three.
        - `verdict`: `supported` if p is at most 0.05, `undecided` if it never could be, and else `no evidence`.

    >>> mg.group_test(mg.cosine(dirs).sel(layer=2), mg.data.MFT_GROUPS)["p_floor"].item()
    0.1
    """
    names = members(groups, cosines)
    if len(names) == len(groups):
        raise Unsupported("The group test needs a group of at least two concepts.")
    cells = off_diagonal(square(cosines, names))
    rows, columns = np.triu_indices(len(names), 1)
    deals = relabellings([len(group) for group in groups.values()], n, seed, interchangeable=True)
    result = contrast_test(cells, "cell", deals, lambda labels: labels[:, rows] == labels[:, columns])
    within, between = split_means(cells, deals.labels[0, rows] == deals.labels[0, columns])
    rank = (result["p"] / deals.floor).round()
    return _judged(result).assign(within=within, between=between, rank=rank).assign_attrs(splits=round(1 / deals.floor))


def group_gap(cosines: xr.DataArray, groups: Groups) -> xr.DataArray:
    """The statistic of `group_test` alone, for bootstrap draws.

    Args:
        cosines: The cosines of a set of directions with itself.
        groups: The concepts of each group.

    Returns:
        The mean cosine within groups minus that between them, over the cosines' other axes.
    """
    cells = off_diagonal(square(cosines, members(groups, cosines)))
    together = same_group(groups)
    within, between = split_means(cells, together[np.triu_indices(len(together), 1)])
    return within - between


def group_difference(values: xr.DataArray, groups: Groups, *, n: int = 10_000, seed: int = 0) -> xr.Dataset:
    """Test, two-sided, the second group's mean of a value over `concept` minus the first group's.

    Args:
        values: One value for each concept.
        groups: The concepts of each of two groups.
        n: How many relabellings to sample, if they cannot all be listed.
        seed: Seeds that sample.

    Returns:
        The `statistic`, with `p`, `p_floor` and `verdict` as in `group_test`.
    """
    names = members(groups, values)
    if len(groups) != 2:
        raise Unsupported(f"A difference needs exactly two groups, not {len(groups)}.")
    deals = relabellings([len(group) for group in groups.values()], n, seed, interchangeable=True)
    test = contrast_test(values.sel(concept=names), "concept", deals, lambda labels: labels == 1, two_sided=True)
    return _judged(test)


def same_group(groups: Groups) -> Bool[np.ndarray, "concept concept"]:
    """Whether each two of `members` are in one group."""
    label = np.repeat(np.arange(len(groups)), [len(group) for group in groups.values()])
    return np.equal.outer(label, label)


def members(groups: Groups, result: xr.DataArray) -> list[str]:
    """The grouped concepts, group by group, checked against those of a result."""
    if len(groups) < 2 or not all(groups.values()):
        raise Unsupported("The test needs at least two groups of concepts, none of them empty.")
    names = [name for group in groups.values() for name in group]
    known = result["concept"].to_numpy().tolist()
    for name, count in Counter(names).items():
        require_choice("concept", name, known)
        if count > 1:
            raise MfgeomError(f"Concept {name!r} is listed more than once. Put it in one group.")
    return names


def _judged(test: xr.Dataset) -> xr.Dataset:
    """A test that could not have rejected decides nothing, either way."""
    verdict = xr.where(test["p"] <= ALPHA, "supported", "no evidence")
    verdict = xr.where(test["p"].isnull() | (test["p_floor"] > ALPHA), "undecided", verdict)
    # As a coordinate, so that the variables are all numbers and can be rounded together.
    return test.assign_coords(verdict=verdict)
