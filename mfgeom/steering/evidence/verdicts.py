"""From tests and intervals to one word for each cell and each concept. docs/statistics.md has the table."""

import numpy as np
import xarray as xr

from mfgeom.steering.evidence.terms import Term


def verdicts(result: xr.Dataset, terms: dict[str, Term], sign: xr.DataArray) -> dict[str, xr.DataArray]:
    """`result` holds the p-values and `damage`. `sign` is the way in which each edit should move the scores."""
    alpha, damage = result.attrs["alpha"], result["damage"]
    on_target, tested = terms["on_target"], terms[result.attrs["tested"]]
    enough_draws = "p_floor" in result and bool(result["p_floor"].max() <= alpha)
    is_tested = result["p"].notnull() & enough_draws
    beats_nulls = (result["p"] <= alpha) & tested.surely(sign)
    for_cell = {
        "no prompts": on_target.prompts == 0,
        "damage": damage,
        "untested": ~is_tested,
        "specific": beats_nulls & (sign * on_target.mean > 0),
        "generic": (result["p_on_target"] <= alpha) & on_target.surely(sign),
    }
    cell_verdict = _first_true(for_cell, result["p"])
    cells = [dim for dim in cell_verdict.dims if dim != "concept"]
    all_tested_are_damaged = (damage | ~is_tested).all(cells) & is_tested.any(cells)
    for_concept = {
        **{name: (cell_verdict == name).any(cells) for name in ("no prompts", "specific", "generic")},
        "damage": damage.all(cells) | all_tested_are_damaged | (damage & beats_nulls).any(cells),
        "untested": ~is_tested.any(cells),
    }
    return {"cell_verdict": cell_verdict, "verdict": _first_true(for_concept, result["concept"])}


def _first_true(cases: dict[str, xr.DataArray], like: xr.DataArray) -> xr.DataArray:
    masks = [case.broadcast_like(like).transpose(*like.dims).to_numpy() for case in cases.values()]
    return xr.DataArray(np.select(masks, list(cases), "no evidence"), like.coords, like.dims)
