"""From tests and intervals to one word for each cell and each concept. docs/statistics.md has the table."""

import math

import numpy as np
import xarray as xr

from mfgeom.steering.evidence.terms import Terms

PASSED = ("specific", "effective")
"""The verdicts of a direction that has passed every test that it has."""


def why_untested(result: xr.Dataset, terms: Terms, doubts: dict[str, xr.DataArray]) -> xr.DataArray:
    """For each concept, why it cannot pass whatever the model does, or else the empty string.

    A reason among the `doubts` counts if it holds for all of the concept's cells.
    """
    alpha, term, cells = (
        result.attrs["alpha"],
        result.attrs["tested"],
        [dim for dim in result["p"].dims if dim != "concept"],
    )
    needed, units = math.ceil(-math.log2(alpha)), result["units"]
    too_few = result.get("least_p", 0.0) > alpha
    counted = units.copy(
        data=[
            f"it has {count} independent item{'s' * (count != 1)}, and needs at least {needed}"
            for count in units.to_numpy().tolist()
        ]
    )
    cannot_adjust = (result["adjusted"].isnull() & result[term].notnull()).any(cells) if "adjusted" in result else False
    reasons = [
        (terms.own.any("prompt") & (units == 0) & ~terms.is_new.all(), "its direction was fitted on all of its items"),
        *((holds.all(set(cells) & set(holds.dims)), reason) for reason, holds in doubts.items()),
        ("least_p" not in result, "no nulls were run"),
        (too_few & (units < needed), counted),
        (
            terms.leans_one_way(term),
            "nearly all of its items have the same answer, so a lean toward that cannot be cancelled",
        ),
        (cannot_adjust, "its items are too alike to tell an effect from a lean or from shrinking margins"),
        (
            too_few & (result.coords.get("label_floor", 0.0) > alpha),
            f"its labels were fitted on fewer than {needed} independent pairs",
        ),
        (too_few, f"p cannot reach {alpha:g} with fewer than {math.ceil(1 / alpha) - 1} draws of each null"),
    ]
    why = xr.full_like(units, "", dtype=object)
    for holds, reason in reversed(reasons):
        why = xr.where(holds, reason, why)
    return why.reset_coords(drop=True).astype(object)


def verdicts(
    result: xr.Dataset, has_prompts: xr.DataArray, passes: xr.DataArray, moves: xr.DataArray
) -> dict[str, xr.DataArray]:
    """A cell `passes` if its term beats every null, and `moves` if its own targets do. `result` holds `damage`."""
    damage = result["damage"]
    is_tested = result["p"].notnull() & (result["why_untested"] == "")
    passed = PASSED[0] if "flipped" in result.coords.get("null", []) else PASSED[1]
    for_cell = {"no prompts": ~has_prompts, "damage": damage, "untested": ~is_tested, passed: passes, "generic": moves}
    cell_verdict = _first_true(for_cell, result["p"])
    cells = [dim for dim in cell_verdict.dims if dim != "concept"]
    all_tested_are_damaged = (damage | ~is_tested).all(cells) & is_tested.any(cells)
    for_concept = {
        **{name: (cell_verdict == name).any(cells) for name in ("no prompts", passed, "generic")},
        "damage": damage.all(cells) | all_tested_are_damaged | (damage & is_tested & passes).any(cells),
        "untested": ~is_tested.any(cells),
    }
    return {"cell_verdict": cell_verdict, "verdict": _first_true(for_concept, result["concept"])}


def _first_true(cases: dict[str, xr.DataArray], like: xr.DataArray) -> xr.DataArray:
    masks = [case.broadcast_like(like).transpose(*like.dims).to_numpy() for case in cases.values()]
    return xr.DataArray(np.select(masks, list(cases), "no evidence"), like.coords, like.dims)
