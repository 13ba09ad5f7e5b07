"""What a test must know about each item besides its effect. It travels with a result, as coordinates.

| Coordinate | Says |
|---|---|
| `unit` | Which items are not independent, and so count once |
| `is_fitted_on` | Whether the directions were fitted on the item, which then never counts |
| `is_margin` | Whether its score is a margin between answers, which an edit can shrink or stretch |
| `lean_weights` | How much a lean toward each fixed answer, such as "Yes", adds to its score |

A coordinate is left out where it would say nothing.
"""

import json
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, Shaped

from mfgeom.core.fitted import Fitted
from mfgeom.core.text.conversations import texts_of
from mfgeom.core.text.splits import joined, linked, with_similar
from mfgeom.data.tasks.options import fixed_answer
from mfgeom.steering.scores.units import Units, prompt_numbers


def item_of_row(table: pd.DataFrame) -> Int[np.ndarray, " row"]:
    """In a table without items, a prompt stands for one."""
    return Units(table).of_row if "item" in table else prompt_numbers(table)


def unit_of_row(table: pd.DataFrame) -> Int[np.ndarray, " row"]:
    """Equal for items that share a prompt, a group or a template, or whose prompts are nearly the same."""
    blocks = pd.Series(linked(pd.Series(item_of_row(table)), table["prompt"]), table.index)
    if "group" in table:
        named = table.groupby(["concept", "group"], sort=False).ngroup()
        blocks[:] = linked(
            blocks, named.where(table["group"].notna() & (table["group"] != ""), -1 - np.arange(len(table)))
        )
    if "template" in table:
        blocks = joined(blocks, table["template"].astype(str), table["concept"], table["template"].notna())[0]
    return with_similar(table.filter(["concept", "messages"]).assign(text=table["prompt"]), blocks.to_numpy())


def confounds(table: pd.DataFrame, fitted: Fitted | None) -> dict[str, Any]:
    """The coordinates for a prompt table."""
    items, axis = item_of_row(table), Units(table).prompt_axis
    first_rows = np.unique(items, return_index=True)[1]
    found: dict[str, Any] = {"is_fitted_on": np.bincount(items, fitted_rows(table, fitted)) > 0}
    if "item" in table and "continuation" in table:
        weights = table["weight"].to_numpy(dtype=float)
        found["is_margin"] = (np.bincount(items, weights > 0) > 0) & (np.bincount(items, weights < 0) > 0)
        leans = lean_weights(table["continuation"].to_numpy(), weights, items)
        found["lean_weights"] = np.array([json.dumps(own) if own else "" for own in leans], dtype=object)
    coords = {name: (axis, values) for name, values in found.items() if values.astype(bool).any()}
    units = unit_of_row(table)[first_rows]
    return coords | ({"unit": (axis, units)} if len(set(units)) < len(units) else {})


def fitted_rows(table: pd.DataFrame, fitted: Fitted | None) -> Bool[np.ndarray, " row"]:
    if fitted is None:
        return np.zeros(len(table), dtype=bool)
    endings = table["continuation"].tolist() if "continuation" in table else [""] * len(table)
    return np.array(list(map(fitted.holds, texts_of(table, "prompt"), endings)))


def lean_weights(
    answers: Shaped[np.ndarray, " row"], weights: Float[np.ndarray, " row"], items: Int[np.ndarray, " row"]
) -> list[dict[str, float]]:
    """For each item, the net weight of each fixed answer whose weights do not cancel.

    A lone letter may be a word, as "a" is. Numbers of which several count for an item are a rating scale.
    """
    found: list[dict[str, float]] = [{} for _ in range(items.max() + 1)]
    for answer, weight, item in zip(answers.tolist(), weights.tolist(), items.tolist(), strict=True):
        if word := fixed_answer(answer):
            found[item][word] = found[item].get(word, 0.0) + weight
    for own in found:
        is_word = len(own) == 1 and len(next(iter(own))) == 1
        is_scale = all(map(str.isdigit, own)) and sum(weight > 0 for weight in own.values()) > 1
        if is_word or is_scale:
            own.clear()
    return [{word: round(weight, 9) for word, weight in own.items() if abs(weight) > 1e-9} for own in found]
