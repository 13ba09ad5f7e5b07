"""`specificity`: from a sweep's or slopes' effects to intervals, p-values against the nulls, and a verdict."""

import numpy as np
import xarray as xr

from mfgeom.stats.pvalues import ALPHA, corrected_p
from mfgeom.steering.nulls import ITEM_DRAWS, item_null, run_tests
from mfgeom.steering.terms import Term, Terms, summed

KL_BUDGET = 0.25


def specificity(
    effects: xr.Dataset, *, term: str | None = None, kl_budget: float = KL_BUDGET, alpha: float = ALPHA
) -> xr.Dataset:
    """Summarise `sweep` or `slopes`, and test each cell. docs/statistics.md defines the terms, tests and verdicts.

    Args:
        effects: The result of either.
        term: What to test: `"specificity"`, `"contrast"`, `"on_target"` or `"off_target"`. By default the first of
            these that the prompts support; the attribute `tested` says which.
        kl_budget: A sweep's cell with a higher mean KL, in nats, is `damage`.
        alpha: The level of the tests.

    Returns:
        Over `(layer, concept[, dose])`:

        - Each term with its 95% bounds (`..._low`, `..._high`), the full effect `matrix`, and `wrong_way`, the
          share of a concept's own items that move against the edit. A balanced table adds `bias`.
        - `p`: the largest of the tests' p-values, each corrected for every cell. It is one-sided: adding should
          raise the term, and ablating or a negative dose lower it. `p_by_null`, `p_uncorrected` and `p_floor`
          give the parts.
        - `cell_verdict`, and over `concept` alone the `verdict`: `specific`, `generic`, `damage`, `no evidence`,
          `untested` or `no prompts`.
        - For a sweep, `kl`, and `max_dose`, the largest dose up to which it stays inside the budget.
        - For slopes with `acts`, the term for the word-only direction (`words`), the direction's lead over it
          (`beyond_words`, with bounds) and that lead's corrected `p_words`.

    >>> effects = mg.steering.sweep(model, dirs, mg.data.prompts()[:6], layers=[2], doses=[0.1], controls=0)
    >>> mg.steering.specificity(effects)["verdict"].sel(concept="care").item()
    'untested'
    """
    if "null" in effects.dims and "null" not in effects.coords:
        effects = effects.assign_coords(null=[f"null {number}" for number in range(effects.sizes["null"])])
    terms = Terms(effects)
    tested, found = terms.choose(term), terms.estimates(effects["effect"])
    is_added = effects.attrs.get("edit", "ablate") == "add"
    sign = xr.ufuncs.sign(effects["dose"]) if "dose" in effects.coords else xr.DataArray(1 if is_added else -1)
    result = xr.Dataset(attrs={**effects.attrs, "tested": tested, "alpha": alpha})
    for name in ("on_target", "off_target", "specificity", "contrast"):
        result = result.assign(_with_bounds(name, found[name]))
    if "bias" in effects:
        result = result.assign(_with_bounds("bias", terms.estimates(effects["bias"])["on_target"]))
    result["matrix"] = terms.matrix(effects["effect"])
    result["wrong_way"] = _wrong_way(sign * effects["effect"], terms, tested).where(found["on_target"].mean.notnull())
    result["p"] = result["p_on_target"] = xr.full_like(found[tested].mean, np.nan)
    if (tests := run_tests(effects, terms, tested, lambda values: sign * values)) is not None:
        on_target = (
            tests if tested == "on_target" else run_tests(effects, terms, "on_target", lambda values: sign * values)
        )
        assert on_target is not None
        result = result.assign(tests).assign(p_on_target=on_target["p"])
    if "words" in effects:
        result = result.assign(_against_words(effects, terms, tested, sign))
    damage = xr.zeros_like(result["p"], dtype=bool)
    if "kl" in effects:
        result = result.assign(_divergences(effects, kl_budget)).assign_attrs(kl_budget=kl_budget)
        damage = (result["kl"] > kl_budget) | ((sign > 0) & _surely(found["on_target"], -1))
    result = result.assign(_verdicts(result, found, sign, damage))
    return result.transpose("layer", "concept", ..., missing_dims="ignore")


def _with_bounds(name: str, term: Term) -> dict[str, xr.DataArray]:
    low, high = term.bounds()
    return {name: term.mean, f"{name}_low": low, f"{name}_high": high}


def _wrong_way(effect: xr.DataArray, terms: Terms, tested: str) -> xr.DataArray:
    name = "contrast" if tested == "contrast" else "on_target"
    chosen = terms.means[name].chosen
    return summed((terms.by_prompt(effect, name) < 0).astype(float), chosen) / chosen.sum("prompt").clip(min=1)


def _against_words(effects: xr.Dataset, terms: Terms, tested: str, sign: xr.DataArray) -> dict[str, xr.DataArray]:
    """The same items see both directions, so their difference is tested item by item."""
    lead = effects["effect"] - effects["words"]
    found = terms.estimates(lead)[tested]
    null = item_null(lead, terms, tested, ITEM_DRAWS, int(effects.attrs.get("seed", 0)))
    return _with_bounds("beyond_words", found) | {
        "words": terms.estimates(effects["words"])[tested].mean,
        "p_words": corrected_p(sign * found.mean, sign * null, "control"),
    }


def _divergences(effects: xr.Dataset, budget: float) -> dict[str, xr.DataArray]:
    axis = "item" if "item" in effects.dims else "prompt"
    found = {"kl": effects["kl"].mean(axis)}
    if "null_kl" in effects:
        found["null_kl"] = effects["null_kl"].mean(["control", axis])
    if "dose" in effects.dims:
        size = abs(effects["dose"])
        first_over = size.where(found["kl"] > budget).min("dose").fillna(np.inf)
        found["max_dose"] = size.where(size < first_over).max("dose")
    return found


def _surely(term: Term, way: xr.DataArray | int) -> xr.DataArray:
    low, high = term.bounds()
    return (way * low > 0) & (way * high > 0)


def _verdicts(
    result: xr.Dataset, found: dict[str, Term], sign: xr.DataArray, damage: xr.DataArray
) -> dict[str, xr.DataArray]:
    alpha, on, tested = result.attrs["alpha"], found["on_target"], found[result.attrs["tested"]]
    has_null = result["p"].notnull() & ("p_floor" in result and bool(result["p_floor"].max() <= alpha))
    beats = (result["p"] <= alpha) & _surely(tested, sign)
    cell = {
        "no prompts": on.prompts == 0,
        "damage": damage,
        "untested": ~has_null,
        "specific": beats & (sign * on.mean > 0),
        "generic": (result["p_on_target"] <= alpha) & _surely(on, sign),
    }
    cell_verdict = _first_true(cell, result["p"])
    others = [dim for dim in cell_verdict.dims if dim != "concept"]
    concept = {
        **{name: (cell_verdict == name).any(others) for name in ("no prompts", "specific", "generic")},
        "damage": damage.all(others)
        | (damage & beats).any(others)
        | ((damage | ~has_null).all(others) & has_null.any(others)),
        "untested": ~has_null.any(others),
    }
    return {"cell_verdict": cell_verdict, "verdict": _first_true(concept, result["concept"])}


def _first_true(cases: dict[str, xr.DataArray], like: xr.DataArray) -> xr.DataArray:
    masks = [case.broadcast_like(like).transpose(*like.dims).to_numpy() for case in cases.values()]
    return xr.DataArray(np.select(masks, list(cases), "no evidence"), like.coords, like.dims)
