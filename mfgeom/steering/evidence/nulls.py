"""The three tests of an effect, each corrected over all cells by the maximum.

1. **Labels.** Would a direction fitted on coin-flipped labels do as well? A flipped fit keeps a part of the real
   direction and is short, so each effect is weighted by the length of its classes' mean difference.
2. **Items.** Would the effect be as large if items were dealt to concepts at random? Where the term does not
   compare concepts, each item's sign is flipped instead.
3. **Random** directions of the same length.
"""

from collections.abc import Callable

import numpy as np
import xarray as xr
from jaxtyping import Int

from mfgeom.core.storage.results import stack
from mfgeom.stats.pvalues import corrected_p, p_value
from mfgeom.steering.evidence.terms import Terms, summed

ITEM_DRAWS = 999


def direction_nulls(effects: xr.Dataset, terms: Terms, term: str) -> xr.DataArray | None:
    """The term under each control, over `(null, control, ...)`."""
    if "null_term" in effects:
        return effects["null_term"].sel(term=term, drop=True).astype(float)
    if "null_effect" not in effects:
        return None
    effect = effects["null_effect"].reset_coords(drop=True).drop_vars(terms.axis, errors="ignore")
    return summed(effect, terms.weights().sel(term=term, drop=True), terms.axis) * effects.get("null_weight", 1.0)


def item_null(effect: xr.DataArray, terms: Terms, term: str, n: int, seed: int) -> xr.DataArray:
    """The term with the items dealt anew, or their signs flipped, along a `control` axis."""
    generator, prompts = np.random.default_rng([seed, 1]), len(terms.about)
    if term != "specificity":
        mean = terms.means[term]
        signs = xr.DataArray(generator.choice([-1.0, 1.0], (n, prompts)), dims=["control", "prompt"])
        weight = summed(mean.counts, mean.chosen)
        return summed(terms.by_prompt(effect, term) * mean.chosen, signs) / weight.where(weight > 0)
    total, count = terms.by_prompt(effect, "on_target"), terms.means["on_target"].counts
    orders = generator.permuted(np.tile(np.arange(prompts), (n, 1)), axis=1)
    on, on_count = (_dealt(values, terms.own, orders) for values in (total, count))
    off, off_count = total.sum("prompt", skipna=False) - on, count.sum() - on_count
    return on / on_count.where(on_count > 0) - off / off_count.where(off_count > 0)


def _dealt(values: xr.DataArray, own: xr.DataArray, orders: Int[np.ndarray, "control prompt"]) -> xr.DataArray:
    """Each concept's sum over the prompts that each order deals to it. A concept costs only as much as it owns."""
    values = values.broadcast_like(own).transpose("concept", "prompt", ...)
    sums = [part[orders[:, is_own]].sum(1) for part, is_own in zip(values.to_numpy(), own.to_numpy(), strict=True)]
    return xr.DataArray(np.stack(sums), values.isel(prompt=0).coords, ["concept", "control", *values.dims[2:]])


def run_tests(
    effects: xr.Dataset, terms: Terms, term: str, oriented: Callable[[xr.DataArray], xr.DataArray]
) -> xr.Dataset | None:
    """`p` and its parts, or None without controls. `oriented` makes the values that count as evidence large."""
    nulls = direction_nulls(effects, terms, term)
    if nulls is None:
        return None
    observed = terms.estimates(effects["effect"])[term].mean
    draws = {}
    for place, name in enumerate(nulls["null"].to_numpy()):
        # Directions may carry fewer flips than a sweep asked for, or none.
        own = nulls.isel(null=place, drop=True).dropna("control", how="all")
        if own.sizes["control"]:
            draws[str(name)] = own.reset_coords(drop=True)
    count = effects.sizes["control"] if "null_term" in effects else ITEM_DRAWS
    seed = int(effects.attrs.get("seed", 0))
    draws["items"] = item_null(effects["effect"], terms, term, count, seed).reset_coords(drop=True)
    # A sweep's controls may run at some doses only.
    seen = oriented(observed.where(nulls.notnull().any(["null", "control"])))

    def for_each(measure: Callable[[xr.DataArray], xr.DataArray]) -> xr.DataArray:
        return stack("null", {name: measure(own) for name, own in draws.items()})

    corrected = for_each(lambda own: corrected_p(seen, oriented(own), "control"))
    return xr.Dataset(
        {
            "p": corrected.max("null"),
            "p_by_null": corrected,
            "p_uncorrected": for_each(lambda own: p_value(seen, oriented(own), "control")),
            "p_floor": for_each(lambda own: xr.DataArray(1 / (own.sizes["control"] + 1))),
            "null_low": for_each(lambda own: own.min("control")),
            "null_high": for_each(lambda own: own.max("control")),
        }
    )
