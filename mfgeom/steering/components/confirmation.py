"""Exact confirmation of an attribution, since gradients miss saturated attention and paths that cancel.

1. Hold back half of the items, or fewer if they are many, and choose the top components on the rest.
2. On those held back, take them out together, take out each alone, and take out as many at random.
3. Do the same with the top components of directions that were fitted on flipped labels.
4. Report the share of the effect that goes with them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Float

from mfgeom.core.errors import MfgeomError, Unsupported
from mfgeom.stats.pvalues import p_value
from mfgeom.steering.components.anatomy import Component

RANDOM_SETS = 19
"""The fewest with which p can reach 0.05."""

MOST_TESTED = 32
"""By default, the items a concept that confirmation runs on. Each costs about 70 passes."""


class Flipped(NamedTuple):
    """Directions that were fitted on flipped labels, at their own lengths."""

    shares: xr.DataArray
    """Over `(draw, layer, component)`, to choose each one's top components by."""
    lost: Callable[[list[list[Component]]], Float[np.ndarray, " draw"]]
    """How much of each one's exact effect goes with its own set of components."""


def confirmed(
    choosing: xr.DataArray,
    testing: xr.DataArray,
    candidates: Sequence[Component],
    count: int,
    without: Callable[[list[list[Component]]], Float[np.ndarray, " set"]],
    flipped: Flipped | None,
    seed: int,
) -> xr.Dataset:
    """From one concept's shares on the two parts. `without` gives the exact effect without each set of components."""
    if len(candidates) < 2:
        raise Unsupported("Confirming needs at least two heads or MLPs to choose from. Choose another layer.")
    if not 0 < count < len(candidates):
        raise MfgeomError(f"`confirm` must be from 1 to {len(candidates) - 1} here, not {count}.")
    top = _top(choosing, candidates, count)
    generator = np.random.default_rng([seed, 3])
    picks = [generator.choice(len(candidates), count, replace=False) for _ in range(RANDOM_SETS)]
    random = [[candidates[place] for place in places] for places in picks]
    alone = [[cell] for cell in top]
    effects = without([[], top, *random, *alone])
    whole, lost = effects[0], effects[0] - effects[1:]
    lost_with_top, lost_at_random, lost_alone = lost[0], lost[1 : 1 + RANDOM_SETS], lost[1 + RANDOM_SETS :]
    exact = xr.full_like(testing, np.nan)
    for (layer, name), value in zip(top, lost_alone, strict=True):
        exact.loc[{"layer": layer, "component": name}] = value
    carried, chance = lost_with_top / whole, xr.DataArray(lost_at_random / whole, dims="random_set")
    p_labels = xr.DataArray(np.nan)
    if flipped is not None:
        losses = flipped.lost([_top(own, candidates, count) for own in flipped.shares])
        p_labels = p_value(_way(choosing) * lost_with_top, _way(flipped.shares) * losses)
    return xr.Dataset(
        {
            "exact": exact,
            "estimate": testing.where(exact.notnull()),
            "exact_effect": whole,
            "carried": carried,
            "carried_random": chance,
            "carried_p": xr.ufuncs.maximum(p_value(carried, chance, "random_set"), p_labels),
        }
    )


def _way(shares: xr.DataArray) -> xr.DataArray:
    return xr.where(shares.sum(["layer", "component"]) >= 0, 1.0, -1.0)


def _top(shares: xr.DataArray, candidates: Sequence[Component], count: int) -> list[Component]:
    """Those that push hardest the way that the whole goes, be that up or down."""
    push = (_way(shares) * shares).transpose("layer", "component").to_series()
    return sorted(candidates, key=lambda cell: -push[cell])[:count]
