"""Exact confirmation of an attribution, since gradients miss saturated attention and paths that cancel.

1. Choose the top components on one half of the items.
2. On the other half, take them out together, take out each alone, and take out as many at random.
3. Report the share of the effect that goes with them.
"""

from collections.abc import Callable, Sequence

import numpy as np
import xarray as xr
from jaxtyping import Bool

from mfgeom.core.errors import MfgeomError
from mfgeom.stats.pvalues import p_value

RANDOM_SETS = 19
"""The fewest with which p can reach 0.05."""

Component = tuple[int, str]
"""A layer and a name."""


def second_half(count: int, seed: int) -> Bool[np.ndarray, " item"]:
    if count < 2:
        raise MfgeomError("Confirming needs at least two items or pairs a concept: one to choose on, one to test on.")
    return np.random.default_rng([seed, 2]).permutation(count) % 2 == 1


def confirmed(
    choosing: xr.DataArray,
    testing: xr.DataArray,
    candidates: Sequence[Component],
    count: int,
    without: Callable[[list[list[Component]]], np.ndarray],
    seed: int,
) -> xr.Dataset:
    """One concept's shares over `(layer, component)` on each half. `without` gives the exact effect without each set."""
    if not 0 < count < len(candidates):
        raise MfgeomError(f"`confirm` must be from 1 to {len(candidates) - 1} here, not {count}.")
    shares = choosing.to_series()
    top = [candidates[place] for place in np.argsort([-shares[cell] for cell in candidates], kind="stable")[:count]]
    generator = np.random.default_rng([seed, 3])
    random = [
        [candidates[i] for i in generator.choice(len(candidates), count, replace=False)] for _ in range(RANDOM_SETS)
    ]
    whole, *rest = without([[], top, *random, *([cell] for cell in top)])
    lost = whole - np.array(rest)
    exact = xr.full_like(testing, np.nan)
    for (layer, name), value in zip(top, lost[1 + RANDOM_SETS :], strict=True):
        exact.loc[{"layer": layer, "component": name}] = value
    chance = xr.DataArray(lost[1 : 1 + RANDOM_SETS] / whole, dims="random_set")
    found = {
        "exact": exact,
        "estimate": testing.where(exact.notnull()),
        "exact_effect": whole,
        "carried": lost[0] / whole,
    }
    return xr.Dataset(found | {"carried_random": chance, "carried_p": p_value(lost[0] / whole, chance, "random_set")})
