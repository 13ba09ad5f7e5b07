"""The three tests of an effect, each corrected over all cells by the maximum.

1. **Labels.** Would a direction fitted on coin-flipped labels do as well? A flipped fit keeps a part of the real
   direction and is short, so each effect is weighted by the length of its classes' mean difference.
2. **Items.** Would the effect be as large if the units were dealt to concepts at random? Where the term does not
   compare concepts, each unit's sign is flipped instead.
3. **Random** directions of the same size.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float, Int
from scipy import special

from mfgeom.core.storage.results import stack
from mfgeom.stats.pvalues import corrected_p, corrected_threshold, p_value
from mfgeom.steering.evidence.adjusting import by_unit
from mfgeom.steering.evidence.terms import PARTS, Term, Terms, summed

ITEM_DRAWS = 999
Oriented = Callable[[xr.DataArray], xr.DataArray]
"""Makes the values that count as evidence large."""


def direction_nulls(effects: xr.Dataset, terms: Terms, term: str, adjusted: bool) -> xr.DataArray | None:
    """The term under each control, over `(null, control, ...)`."""
    if (name := "null_adjusted" if adjusted else "null_term") in effects:
        return effects[name].sel(term=term, drop=True).astype(float)
    if "null_effect" not in effects:
        return None
    effect = terms.comparable(effects["null_effect"]).reset_coords(drop=True).drop_vars(terms.axis, errors="ignore")
    weights = terms.weights(adjusted).sel(term=term, drop=True)
    return summed(effect, weights, terms.axis) * effects.get("null_weight", 1.0)


def item_null(effect: xr.DataArray, terms: Terms, term: str, n: int, seed: int) -> xr.DataArray:
    """The term with the units dealt anew, or their signs flipped, along a `control` axis."""
    if not terms.deals_items(term):
        shares = xr.DataArray(0.0)
        for name, sign in PARTS[term].items():
            weight = summed(terms.means[name].counts, terms.means[name].chosen)
            shares = shares + sign * terms.means[name].chosen / weight.where(weight > 0)
        by_prompt = terms.by_prompt(effect, next(iter(PARTS[term]))) * shares
        return summed(terms.by_unit(by_prompt), xr.DataArray(_signs(terms, n, seed), dims=["control", "unit"]), "unit")
    counted = np.flatnonzero(terms.counted)
    total, count = (
        own.isel(prompt=counted) for own in (terms.by_prompt(effect, "on_target"), terms.means["on_target"].counts)
    )
    hands = _hands(terms)
    orders = np.random.default_rng([seed, 1]).permuted(np.tile(np.arange(hands.max() + 1), (n, 1)), axis=1)
    on, on_count = (_dealt(values, terms.own.isel(prompt=counted), hands, orders) for values in (total, count))
    off, off_count = total.sum("prompt", skipna=False) - on, count.sum() - on_count
    return on / on_count.where(on_count > 0) - off / off_count.where(off_count > 0)


def item_floor(terms: Terms, term: str) -> xr.DataArray:
    """For each concept, the chance that the items' null gives the observation back. No p-value can be lower."""
    units = units_of(terms, term)
    if not terms.deals_items(term):
        return 0.5**units
    return units.copy(data=1 / special.comb(_hands(terms).max() + 1, units.to_numpy()).clip(min=1))


def units_of(terms: Terms, term: str) -> xr.DataArray:
    """How many independent units each concept has, of those that its direction was not fitted on."""
    return (terms.by_unit(terms.means[next(iter(PARTS[term]))].chosen & terms.is_new) > 0).sum("unit")


def adjusted(effect: xr.DataArray, terms: Terms, term: str, n: int, seed: int) -> tuple[Term, xr.DataArray]:
    """The term with its confounds held at zero, and the items' null for that.

    That null flips the sign of each unit's residuals, from the best fit in which the adjusted term is zero.
    """
    total = terms.by_prompt(effect, next(iter(PARTS[term]))).transpose("prompt", "concept", ...)
    values, signs = total.to_numpy().reshape(*total.shape[:2], -1), _signs(terms, n, seed)
    mean, variance, null = np.empty(values.shape[1:]), np.empty(values.shape[1:]), np.empty((n, *values.shape[1:]))
    degrees = np.empty(values.shape[1])
    for concepts, parts in terms.regressions(term):
        own, shape = values[:, concepts].reshape(len(values), -1), values[0, concepts].shape
        weights = sum(sign * part.weights for sign, part in zip(PARTS[term].values(), parts, strict=True))
        assert isinstance(weights, np.ndarray)
        estimate, residuals = weights @ own, own - sum(own - part.residuals(own) for part in parts)
        mean[concepts] = estimate.reshape(shape)
        variance[concepts] = np.reshape(sum(part.variance(own, terms.unit) for part in parts), shape)
        degrees[concepts] = min(len(set(terms.unit[abs(p.basis).sum(1) > 1e-9])) - p.basis.shape[1] for p in parts)
        restricted = residuals + np.outer(weights, estimate) / (weights @ weights)
        null[:, concepts] = (signs @ by_unit(terms.unit, weights[:, np.newaxis] * restricted)).reshape(n, *shape)
    like = total.isel(prompt=0)
    found = [like.copy(data=own.reshape(like.shape)) for own in (mean, variance)]
    draws = xr.DataArray(null.reshape(n, *like.shape), like.coords, ["control", *like.dims])
    return Term(found[0], found[1], xr.DataArray(degrees, [like["concept"]])), draws


def item_draws(effects: xr.Dataset) -> tuple[int, int]:
    """How many, and their seed."""
    return effects.sizes["control"] if "null_term" in effects else ITEM_DRAWS, int(effects.attrs.get("seed", 0))


def run_tests(
    effects: xr.Dataset, terms: Terms, term: str, oriented: Oriented, alpha: float = 0.05
) -> xr.Dataset | None:
    """`p` and its parts, or None without controls."""
    nulls = direction_nulls(effects, terms, term, adjusted=False)
    if nulls is None:
        return None
    items = item_null(effects["effect"], terms, term, *item_draws(effects))
    observed = terms.estimates(effects["effect"])[term].mean.where(units_of(terms, term) > 0)
    floors = {"items": item_floor(terms, term), "flipped": effects.coords.get("label_floor", 0.0)}
    return _compared(observed, nulls, items, floors, oriented, alpha)


def run_adjusted_tests(
    effects: xr.Dataset, terms: Terms, term: str, oriented: Oriented, alpha: float
) -> tuple[Term, xr.Dataset]:
    """As `run_tests`, for the term with its confounds held at zero."""
    found, items = adjusted(effects["effect"], terms, term, *item_draws(effects))
    nulls = direction_nulls(effects, terms, term, adjusted=True)
    return found, _compared(found.mean, nulls, items, {"items": 0.5 ** units_of(terms, term)}, oriented, alpha)


def _compared(
    observed: xr.DataArray,
    nulls: xr.DataArray | None,
    items: xr.DataArray,
    floors: dict[str, xr.DataArray | float],
    oriented: Oriented,
    alpha: float,
) -> xr.Dataset:
    draws = {}
    if nulls is not None:
        # A sweep's controls may run at some doses only. Directions may carry fewer flips than it asked for, or none.
        observed = observed.where(nulls.notnull().any(["null", "control"]))
        for place, name in enumerate(nulls["null"].to_numpy()):
            own = nulls.isel(null=place, drop=True).dropna("control", how="all")
            if own.sizes["control"]:
                draws[str(name)] = own.reset_coords(drop=True)
    draws["items"], seen = items.reset_coords(drop=True), oriented(observed)
    each_concept = xr.zeros_like(observed["concept"], dtype=float).reset_coords(drop=True)

    def for_each(measure: Callable[[xr.DataArray], xr.DataArray]) -> xr.DataArray:
        return stack("null", {name: measure(own) for name, own in draws.items()})

    least = {
        name: (each_concept + floors.get(name, 0.0)).clip(min=1 / (own.sizes["control"] + 1))
        for name, own in draws.items()
    }
    floor = stack("null", {name: own.reset_coords(drop=True) for name, own in least.items()})
    corrected = for_each(lambda own: corrected_p(seen, oriented(own), "control")).clip(min=floor)
    has_p = corrected.notnull().any([dim for dim in corrected.dims if dim != "concept"])
    return xr.Dataset(
        {
            "p": corrected.max("null"),
            "p_by_null": corrected,
            "p_uncorrected": for_each(lambda own: p_value(seen, oriented(own), "control")).clip(min=floor),
            "p_floor": floor.where(has_p | ~has_p.any()).max("concept"),
            "least_p": floor.max("null"),
            "threshold": for_each(lambda own: corrected_threshold(seen, oriented(own), "control", alpha)).max("null"),
            "null_low": for_each(lambda own: own.min("control")),
            "null_high": for_each(lambda own: own.max("control")),
        }
    )


def _signs(terms: Terms, n: int, seed: int) -> Float[np.ndarray, "control unit"]:
    return np.random.default_rng([seed, 1]).choice([-1.0, 1.0], (n, terms.unit.max() + 1))


def _hands(terms: Terms) -> Int[np.ndarray, " counted"]:
    """What is dealt as one: the prompts of a unit that are about one concept."""
    prompts = pd.DataFrame({"unit": terms.unit, "about": terms.about})[terms.counted.to_numpy()]
    return prompts.groupby(["unit", "about"], sort=False).ngroup().to_numpy()


def _dealt(
    values: xr.DataArray, own: xr.DataArray, hands: Int[np.ndarray, " prompt"], orders: Int[np.ndarray, "control _hand"]
) -> xr.DataArray:
    """Each concept's sum over the hands that each order deals to it. A concept costs only as much as it owns."""
    values = values.broadcast_like(own).transpose("prompt", "concept", ...)
    by_hand = by_unit(hands, values.to_numpy()).swapaxes(0, 1)
    sums = [
        part[orders[:, np.unique(hands[is_own])]].sum(1) for part, is_own in zip(by_hand, own.to_numpy(), strict=True)
    ]
    return xr.DataArray(np.stack(sums), values.isel(prompt=0).coords, ["concept", "control", *values.dims[2:]])
