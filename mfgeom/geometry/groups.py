"""Do concepts fall into predicted groups, such as the individualizing and the binding foundations?"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr

from mfgeom.core.errors import MfgeomError, Unsupported, require_choice
from mfgeom.geometry.cosines import off_diagonal, split_means, square
from mfgeom.stats.relabelling import contrast_test, relabellings

Groups = Mapping[str, Sequence[str]]


def group_test(cosines: xr.DataArray, groups: Groups, *, n: int = 10_000, seed: int = 0) -> xr.Dataset:
    """Test, one-sided, whether cosines are higher within groups than between them.

    Gives `statistic` (mean `within` minus mean `between`), `p`, and `p_floor`, the smallest p possible: 0.10
    for two groups of three. The test is exact up to 200,000 relabellings, and samples `n` beyond that.
    """
    names = members(groups, cosines)
    if len(names) == len(groups):
        raise Unsupported("The group test needs a group of at least two concepts.")
    cells = off_diagonal(square(cosines, names))
    rows, columns = np.triu_indices(len(names), 1)
    deals = relabellings([len(group) for group in groups.values()], n, seed, interchangeable=True)
    result = contrast_test(cells, "cell", deals, lambda labels: labels[:, rows] == labels[:, columns])
    within, between = split_means(cells, deals.labels[0, rows] == deals.labels[0, columns])
    return result.assign(within=within, between=between)


def group_gap(cosines: xr.DataArray, groups: Groups) -> xr.DataArray:
    """The statistic of `group_test` alone, for bootstrap draws."""
    cells = off_diagonal(square(cosines, members(groups, cosines)))
    label = np.repeat(np.arange(len(groups)), [len(group) for group in groups.values()])
    within, between = split_means(cells, (label[:, None] == label)[np.triu_indices(len(label), 1)])
    return within - between


def group_difference(values: xr.DataArray, groups: Groups, *, n: int = 10_000, seed: int = 0) -> xr.Dataset:
    """Test, two-sided, the second group's mean of a value over `concept` minus the first group's."""
    names = members(groups, values)
    if len(groups) != 2:
        raise Unsupported(f"A difference needs exactly two groups, not {len(groups)}.")
    deals = relabellings([len(group) for group in groups.values()], n, seed, interchangeable=True)
    return contrast_test(values.sel(concept=names), "concept", deals, lambda labels: labels == 1, two_sided=True)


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
