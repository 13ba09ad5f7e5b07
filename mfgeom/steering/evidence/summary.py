"""`specificity`: from a sweep's or slopes' effects to intervals, p-values against the nulls, and a verdict."""

import operator
from functools import partial

import numpy as np
import xarray as xr
from scipy import stats

from mfgeom.core.protocol import TermName
from mfgeom.stats.pvalues import ALPHA, TIE, corrected_p
from mfgeom.steering.effects.kinds import expected_sign
from mfgeom.steering.evidence.nulls import ITEM_DRAWS, item_null, run_adjusted_tests, run_tests, units_of
from mfgeom.steering.evidence.replies import about_replies, doubts, is_damaged
from mfgeom.steering.evidence.terms import Term, Terms, summed
from mfgeom.steering.evidence.verdicts import verdicts, why_untested

KL_BUDGET = 0.25
POWER = 0.8


def specificity(
    effects: xr.Dataset, *, term: TermName | None = None, kl_budget: float = KL_BUDGET, alpha: float = ALPHA
) -> xr.Dataset:
    """Summarise `sweep` or `slopes`, and test each cell. docs/statistics.md defines the terms, tests and verdicts.

    Args:
        effects: The result of either.
        term: What to test: `"specificity"`, `"contrast"`, `"on_target"` or `"off_target"`. By default the first of
            these that the prompts support; the attribute `tested` says which.
        kl_budget: A sweep's cell with a higher mean KL, in nats, is `damage`. On a judged task, damage means broken
            replies instead.
        alpha: The level of the tests.

    Returns:
        Over `(layer, concept[, dose])`:

        - Each term with its 95% bounds (`..._low`, `..._high`), the full effect `matrix`, and `wrong_way`, the
          share of a concept's own items that move against the edit. A balanced table adds `bias`.
        - `p`: the largest of the tests' p-values, each corrected for every cell. It is one-sided: adding should
          raise the term, and ablating or a negative dose lower it. `p_by_null`, `p_uncorrected` and `p_floor`
          give the parts.
        - Where scores are margins between answers, or a lean toward a fixed answer does not cancel: the term with
          those held at zero, `adjusted`, with its bounds and `p_adjusted`. It must pass too.
        - `cell_verdict`, and over `concept` alone the `verdict`: `specific`, `effective` (no label test), `generic`,
          `damage`, `no evidence`, `untested` or `no prompts`. `why_untested` gives the reason for that verdict.
        - `units`, a concept's independent items; `least_p`, below which its p cannot go; and `detectable`, the
          smallest effect that the study would find four times in five.
        - For a sweep, `kl`, and `max_dose`, the largest dose up to which it stays inside the budget.
        - For a judged task, `efficiency` and the `length_change` in tokens; and for its sweep the judge's mean `score`,
          `perplexity`, `repetition`, and the shares of replies that are `broken` or `unrated`.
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
    sign = _expected_sign(effects)
    result = xr.Dataset(attrs={**effects.attrs, "tested": tested, "alpha": alpha})
    for name in ("on_target", "off_target", "specificity", "contrast"):
        result = result.assign(_with_bounds(name, found[name]))
    if "bias" in effects:
        result = result.assign(_with_bounds("bias", terms.estimates(effects["bias"])["on_target"]))
    result["matrix"] = terms.matrix(effects["effect"])
    result["wrong_way"] = _wrong_way(sign * effects["effect"], terms, tested)
    result["units"] = units_of(terms, tested)
    tests = {name: _tested(effects, terms, name, found[name], sign, alpha) for name in {tested, "on_target"}}
    result = result.assign(tests[tested].drop_vars("passes")).assign(p_on_target=tests["on_target"]["p"])
    unsure = doubts(effects, terms) if terms.is_judged else {}
    result["why_untested"] = why_untested(result.assign_coords(effects["concept"].coords), terms, unsure)
    for cells in unsure.values():
        result["p"] = result["p"].where(~cells)
    if "words" in effects:
        result = result.assign(_against_words(effects, terms, tested, sign))
    damage = xr.zeros_like(result["p"], dtype=bool)
    if terms.is_judged:
        result = result.assign(about_replies(effects, terms, found["on_target"].mean))
    if "size" in effects:
        result["size"] = effects["size"]
    if "kl" in effects:
        result = result.assign(_divergences(effects))
        damage = is_damaged(effects) if terms.is_judged else result["kl"] > kl_budget
        result = result if terms.is_judged else result.assign_attrs(kl_budget=kl_budget)
        if "dose" in effects.dims:
            size = abs(effects["dose"])
            result["max_dose"] = size.where(size < size.where(damage).min("dose").fillna(np.inf)).max("dose")
        # Breakage lowers a target's log-probability. An item's score is a choice, which an edit may well turn.
        if terms.axis == "row":
            damage = damage | ((sign > 0) & found["on_target"].surely(-1))
    passes = tests[tested]["passes"] & (sign * found["on_target"].mean > 0)
    moves = tests["on_target"]["passes"]
    result = result.assign(verdicts(result.assign(damage=damage), terms.own.any("prompt"), passes, moves))
    return result.transpose("layer", "concept", ..., missing_dims="ignore")


def _tested(effects: xr.Dataset, terms: Terms, term: str, found: Term, sign: xr.DataArray, alpha: float) -> xr.Dataset:
    """The term's tests, those of the term with its confounds held at zero, and whether it `passes` them all."""
    oriented = partial(operator.mul, sign)
    tests = run_tests(effects, terms, term, oriented, alpha)
    result = xr.Dataset({"p": xr.full_like(found.mean, np.nan)}) if tests is None else tests.drop_vars("threshold")
    result["passes"] = (result["p"] <= alpha) & found.surely(sign)
    if tests is not None:
        result["detectable"] = _detectable(found, tests["threshold"])
    if terms.needs_adjusting(term):
        adjusted, again = run_adjusted_tests(effects, terms, term, oriented, alpha)
        result = result.assign(_with_bounds("adjusted", adjusted))
        result["p_adjusted"] = again["p"].where(result["p"].notnull())
        result["passes"] = result["passes"] & (again["p"] <= alpha) & adjusted.surely(sign)
        if tests is not None:
            result["detectable"] = xr.ufuncs.maximum(result["detectable"], _detectable(adjusted, again["threshold"]))
    return result


def _detectable(term: Term, threshold: xr.DataArray) -> xr.DataArray:
    """The true effect whose estimate would clear the nulls and its own interval in four studies of five."""
    half_width = term.bounds()[1] - term.mean
    return xr.ufuncs.maximum(threshold, half_width) + stats.norm.ppf(POWER) * term.variance**0.5


def _expected_sign(effects: xr.Dataset) -> xr.DataArray:
    """The way in which an edit moves the scores if the model uses the direction."""
    if "dose" in effects.coords:
        return xr.ufuncs.sign(effects["dose"])
    return xr.DataArray(expected_sign(effects.attrs))


def _with_bounds(name: str, term: Term) -> dict[str, xr.DataArray]:
    low, high = term.bounds()
    return {name: term.mean, f"{name}_low": low, f"{name}_high": high}


def _wrong_way(effect: xr.DataArray, terms: Terms, tested: str) -> xr.DataArray:
    name = "contrast" if tested == "contrast" else "on_target"
    chosen = terms.means[name].chosen
    by_prompt, count = terms.by_prompt(effect, name), chosen.sum("prompt")
    is_wrong = (by_prompt < 0).where(by_prompt.notnull())
    return summed(is_wrong, chosen) / count.where(count > 0)


def _against_words(effects: xr.Dataset, terms: Terms, tested: str, sign: xr.DataArray) -> dict[str, xr.DataArray]:
    """The same items see both directions, so their difference is tested item by item."""
    lead = effects["effect"] - effects["words"]
    # Two directions that differ only by rounding must tie, however regular that rounding is.
    size = abs(effects["effect"]).max(terms.axis)
    lead = lead.where(~(abs(lead) <= 10 * TIE * size), 0.0)
    found = terms.estimates(lead)[tested]
    null = item_null(lead, terms, tested, ITEM_DRAWS, int(effects.attrs.get("seed", 0)))
    return _with_bounds("beyond_words", found) | {
        "words": terms.estimates(effects["words"])[tested].mean,
        "p_words": corrected_p(sign * found.mean, sign * null, "control"),
    }


def _divergences(effects: xr.Dataset) -> dict[str, xr.DataArray]:
    axis = "item" if "item" in effects.dims else "prompt"
    found = {"kl": effects["kl"].mean(axis)}
    if "null_kl" in effects:
        found["null_kl"] = effects["null_kl"].mean(["control", axis])
    return found
