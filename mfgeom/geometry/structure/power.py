"""Could the group test have found anything? Plant groups of a known strength among the data's own cosines."""

from collections.abc import Sequence

import einops
import numpy as np
import xarray as xr

from mfgeom.core.activations import Activations
from mfgeom.core.errors import Unsupported
from mfgeom.core.limits import MAX_DRAWS, require_count
from mfgeom.core.numerics import in_full_precision
from mfgeom.geometry.cosines import mean_cosine, square
from mfgeom.geometry.noise.corrected import corrected_interval
from mfgeom.geometry.structure.groups import Groups, group_test, members, same_group
from mfgeom.stats.pvalues import ALPHA

GAPS = tuple(np.round(np.arange(0, 0.405, 0.01), 2).tolist())
ENOUGH_POWER = 0.8


@in_full_precision
def group_power(
    acts: Activations, groups: Groups, layer: int, *, gaps: Sequence[float] | None = None, n: int = 200, seed: int = 0
) -> xr.Dataset:
    """How often `group_test` detects true within-minus-between gaps, on mean-difference directions.

    Each simulation shuffles the concepts of the observed cosine matrix, which keeps its noise and all the ways in
    which the concepts differ. The gap is added to that, shrunk by each cosine's ceiling as noise would shrink it.
    Detection means p at most 0.05, or at its floor if that is higher.

    Args:
        acts: Labelled activations, usually the training ones.
        groups: The concepts of each group.
        layer: The layer to plant at.
        gaps: The gaps to try. By default they rise in steps of 0.01, to 0.4 or until three in a row are always found.
        n: How many simulations to run for each gap.
        seed: Seeds the shuffles.

    Returns:
        `power` over `gap` (NaN where no vectors have such cosines), and `detectable`, the first gap with 80% power.
    """
    require_count("simulations", n, MAX_DRAWS)
    corrected = corrected_interval(acts.at(layer)).isel(layer=0, drop=True)
    names = members(groups, corrected["raw"])
    estimate, raw, ceiling = (square(corrected[name], names) for name in ("estimate", "raw", "ceiling"))
    mean = float(mean_cosine(estimate))
    if np.isnan(mean) or raw.isnull().any():
        raise Unsupported(f"At layer {layer} too few directions can be told from noise, so no gap can be planted.")
    orders = np.random.default_rng(seed).permuted(np.tile(np.arange(len(names)), (n, 1)), axis=1)
    shuffle = einops.rearrange(orders, "draw a -> draw a 1"), einops.rearrange(orders, "draw b -> draw 1 b")
    # No gap shows through a direction that is all noise.
    seen, shrinkage = raw.to_numpy()[shuffle], ceiling.fillna(0).to_numpy()[shuffle]
    within, apart = same_group(groups), ~np.eye(len(names), dtype=bool)
    unit_gap = np.where(apart, within - within[apart].mean(), 0)

    power: dict[float, float] = {}
    level = np.nan
    for gap in GAPS if gaps is None else gaps:
        if gaps is None and list(power.values())[-3:] == [1, 1, 1]:
            break
        power[gap] = np.nan
        if np.linalg.eigvalsh(np.where(apart, mean + gap * unit_gap, 1.0)).min() < -1e-9:
            continue
        planted = raw.expand_dims(draw=n).copy(data=seen + gap * unit_gap * shrinkage)
        test = group_test(planted, groups, n=999, seed=seed)
        level = max(ALPHA, float(test["p_floor"][0]))
        power[gap] = float((test["p"] <= level + 1e-9).mean())
    curve = xr.DataArray(list(power.values()), {"gap": list(power)})
    detectable = curve["gap"].where(curve >= ENOUGH_POWER).min()
    attrs = {**corrected.attrs, "layer": layer, "level": level}
    return xr.Dataset({"power": curve, "detectable": detectable}, attrs=attrs)
