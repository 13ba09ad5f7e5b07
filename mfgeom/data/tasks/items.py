"""Items: rows of a prompt table whose weighted log-probabilities add up to one score."""

import re

import numpy as np
import pandas as pd

from mfgeom.data.tables.table import Table, is_blank

ITEM = ["concept", "item"]


def with_items(frame: pd.DataFrame, table: Table, roles: dict[str, str]) -> pd.DataFrame:
    """Add `item` and `weight`, and `bias_weight` if the table has it. Either of the first two implies the other."""
    frame = frame.assign(item=_labels(table, roles["item"], frame["concept"]) if "item" in roles else by_prompt(frame))
    if "weight" in roles:
        frame["weight"] = _numbers(table, roles["weight"])
        idle = ~(frame["weight"] != 0).groupby(frame["item"]).transform("any")
        table.refuse(idle, table.frame[roles["weight"]], "is in an item whose weights are all zero. Give it some.")
        if "target" not in roles:
            frame["target"] = frame["weight"] > 0
    else:
        require_targets(table, frame, ITEM)
        frame["weight"] = equal_shares(frame)
    if "bias_weight" in roles:
        filled = ~table.frame[roles["bias_weight"]].map(is_blank).astype(bool)
        frame["bias_weight"] = _numbers(table.rows(filled), roles["bias_weight"]).reindex(frame.index, fill_value=0.0)
    return frame


def by_prompt(frame: pd.DataFrame) -> pd.Series:
    """One item for each prompt of each concept, numbered in order."""
    return frame.groupby(["concept", "prompt"], sort=False).ngroup()


def equal_shares(frame: pd.DataFrame) -> pd.Series:
    """An item's targets share +1, and its distractors share -1."""
    return np.where(frame["target"], 1, -1) / frame.groupby([*ITEM, "target"])["target"].transform("size")


def require_targets(table: Table, frame: pd.DataFrame, unit: list[str]) -> None:
    aimless = ~frame.groupby(unit)["target"].transform("any")
    table.refuse(aimless, frame[unit[-1]], "has no target, only distractors. Mark one continuation as true.")


def _labels(table: Table, column: str, concepts: pd.Series) -> pd.Series:
    """Labels of which each belongs to one concept."""
    labels = table.ids(column)
    if (concepts.groupby(labels).nunique() > 1).any():
        table.notes.append("Item labels repeat across concepts, so each now starts with its concept.")
        return concepts.astype(str) + "/" + labels.astype(str)
    return labels


def _numbers(table: Table, column: str) -> pd.Series:
    written = table.strings(column)
    numbers = written.map({text: _number(text) for text in written.unique()}).astype(float)
    table.refuse(~np.isfinite(numbers), written, "is not a finite number. Write one such as 1 or -0.5.")
    return numbers


def _number(text: str) -> float:
    """A decimal comma counts, unless three digits after it could make it a thousands separator."""
    try:
        return float(re.sub(r",(?![0-9]{3}\b)", ".", text.replace("\u2212", "-")))
    except ValueError:
        return np.nan
