"""`specificity`: from a sweep's effects to intervals, p-values against the nulls, and a verdict."""

import numpy as np
import xarray as xr

from mfgeom.steering.terms import Term, effect_matrix, terms

KL_BUDGET = 0.25
ALPHA = 0.05


def specificity(effects: xr.Dataset, *, kl_budget: float = KL_BUDGET, alpha: float = ALPHA) -> xr.Dataset:
    """Summarise `sweep` over `(layer, concept[, dose])`.

    - `on_target`, `off_target`, `specificity` (their difference) and `contrast` (targets minus distractors),
      each with 95% bounds over prompts (`..._low`, `..._high`); `kl`; and the full effect `matrix`.
    - `p`: one-sided, against the harder of the nulls, and corrected for every cell of the sweep by the maximum
      statistic. `p_by_null`, `p_uncorrected` and `p_floor` give the parts. Adding should raise the targets, and
      ablating or a negative dose should lower them.
    - `verdict` for each concept, from `cell_verdict`: `specific`, `generic`, `damage` or `no evidence`
      (docs/statistics.md defines them); `untested` without enough controls, and `no prompts`.
    - `max_dose`: the largest dose up to which the mean KL stays inside `kl_budget` (nats).

    With prompts for one concept only there is no off-target, so the contrast is tested, or failing that the
    on-target effect. The attribute `tested` says which.
    """
    found = terms(effects["effect"], effects)
    tested = next(name for name in ("specificity", "contrast", "on_target") if found[name].mean.notnull().any())
    sign = xr.ufuncs.sign(effects["dose"]) if "dose" in effects.dims else xr.DataArray(-1)
    result = xr.Dataset(attrs={**effects.attrs, "tested": tested, "kl_budget": kl_budget, "alpha": alpha})
    for name, term in found.items():
        low, high = term.bounds()
        result = result.assign({name: term.mean, f"{name}_low": low, f"{name}_high": high})
    result["kl"], result["matrix"] = effects["kl"].mean("prompt"), effect_matrix(effects)
    result["p"] = result["p_on_target"] = xr.full_like(result["kl"], np.nan)
    floor = xr.DataArray(1.0)
    if "null_effect" in effects:
        null = terms(effects["null_effect"], effects)
        result = result.assign(_against_nulls(sign * found[tested].mean, sign * null[tested].mean))
        result["p_on_target"] = _against_nulls(sign * found["on_target"].mean, sign * null["on_target"].mean)["p"]
        result = result.assign(
            null_low=null[tested].mean.min("control"),
            null_high=null[tested].mean.max("control"),
            null_kl=effects["null_kl"].mean(["control", "prompt"]),
        )
        floor = result["p_floor"].max()
    result = result.assign(_verdicts(result, found, found[tested], sign, testable=bool(floor <= alpha)))
    if "dose" in effects.dims:
        size = abs(effects["dose"])
        first_over = size.where(result["kl"] > kl_budget).min("dose").fillna(np.inf)
        result["max_dose"] = size.where(size < first_over).max("dose")
    return result.transpose("layer", "concept", ..., missing_dims="ignore")


def _against_nulls(observed: xr.DataArray, null: xr.DataArray) -> dict[str, xr.DataArray]:
    """Standardise each cell with the observed value counted as one more draw, and compare with the maxima."""
    cells = list(observed.dims)
    count = null.notnull().sum("control")
    mean = (null.sum("control") + observed) / (count + 1)
    spread = (((null - mean) ** 2).sum("control") + (observed - mean) ** 2) ** 0.5
    spread = spread.where(spread > 1e-9, np.inf).where(count > 0)
    score, null_score = (observed - mean) / spread, (null - mean) / spread
    maxima = null_score.fillna(-np.inf).max(cells)
    draws = xr.ufuncs.isfinite(maxima).sum("control")
    corrected = (((maxima >= score).sum("control") + 1) / (draws + 1)).where(score.notnull())
    return {
        "p": corrected.max("null"),
        "p_by_null": corrected,
        "p_uncorrected": (((null >= observed).sum("control") + 1) / (count + 1)).where(score.notnull()),
        "p_floor": 1 / (draws.where(draws > 0) + 1),
    }


def _verdicts(
    result: xr.Dataset, found: dict[str, Term], tested: Term, sign: xr.DataArray, testable: bool
) -> dict[str, xr.DataArray]:
    def surely(term: Term, way: xr.DataArray | int) -> xr.DataArray:
        low, high = term.bounds()
        return (way * low > 0) & (way * high > 0)

    alpha, on = result.attrs["alpha"], found["on_target"]
    has_null = result["p"].notnull() & testable
    damage = (result["kl"] > result.attrs["kl_budget"]) | ((sign > 0) & surely(on, -1))
    beats = (result["p"] <= alpha) & surely(tested, sign)
    cell = {
        "no prompts": on.prompts == 0,
        "damage": damage,
        "untested": ~has_null,
        "specific": beats & (sign * on.mean > 0),
        "generic": (result["p_on_target"] <= alpha) & surely(on, sign),
    }
    cell_verdict = _first_true(cell, result["kl"])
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
