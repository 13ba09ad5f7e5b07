"""Choosing held-out rows for a source that marks none."""

from functools import lru_cache

import numpy as np
import pandas as pd
from jaxtyping import Int
from scipy.stats import chi2

from mfgeom.core.errors import listing
from mfgeom.core.stimuli import COLUMNS, Stimuli
from mfgeom.core.text.splits import TEST_EVERY, TEST_SHARE, assign_split, joined, questions, split_by_name, tied_blocks
from mfgeom.data.tables.table import is_blank

_MOST_TWINS = 10
_SHARED = ("prompt", "template", "suffix")


def with_split(
    rows: pd.DataFrame,
    shared: list[str],
    seed: int,
    share: float,
    notes: list[str],
    by_name: bool = False,
    key: str | None = None,
) -> pd.DataFrame:
    """Add a seeded split, unless there is one, in which rows that share a prompt or template stay together.

    `shared` names such columns, best first. Each concept takes the first that lets it be split. Rows that share
    a value of the column `key` stay together as well. With `by_name`, a group's name decides its side.
    """
    if "split" not in rows:
        blocks, kept = _blocks(rows, shared, key, notes)
        if by_name:
            split, moved = split_by_name(rows, blocks, seed, share)
            how = "by the names of the groups, so that files with the same groups split alike"
            if moved:
                notes.append(f"Moved to the other side, so that each class has rows in both: {listing(moved)}.")
        else:
            split, how = assign_split(rows.assign(group=blocks), seed, share), "in each concept and class"
            kept.append("nearly the same words")
        rows = rows.assign(split=split)
        amount = "a fifth" if share == TEST_SHARE else f"{share:.0%}"
        notes.append(
            f"No split was given, so about {amount} is held out, with seed {seed}, {how}. "
            f"Rows stay on one side if they share any of: {listing(kept)}."
        )
    tested = set(rows["concept"][rows["split"] == "test"])
    if untested := [concept for concept in rows["concept"].unique() if concept not in tested]:
        notes.append(f"No row is held out for: {listing(untested)}.")
    return rows


@lru_cache(4)
def blocks_of(stimuli: Stimuli) -> Int[np.ndarray, " row"]:
    """Equal for rows that a split would keep on one side. They are not independent, so their labels flip together."""
    frame, key = stimuli.frame, None
    if not frame.duplicated(["concept", "group"]).any():
        others = frame.drop(columns=[*COLUMNS, "messages", *_SHARED], errors="ignore")
        once = ~frame["text"].duplicated()
        key = twin_key(others[once], frame["text"][once], frame["positive"][once])
    blocks = _blocks(frame, [name for name in _SHARED if name in frame], key, [])[0]
    return tied_blocks(frame.assign(group=blocks))


def _blocks(rows: pd.DataFrame, shared: list[str], key: str | None, notes: list[str]) -> tuple[pd.Series, list[str]]:
    """The blocks of rows that stay on one side, and the names of what ties them."""
    blocks, kept = rows["group"], ["group"]
    if key:
        blocks = joined(blocks, _values(rows[key]), rows["concept"])[0]
        notes.append(f"Rows that share a {key!r} are twins, and stay on one side. `group=False` parts them.")
    links = {"question": questions(rows)} if "messages" in rows else {}
    left = pd.Series(True, rows.index)
    for name, values in (links | {column: rows[column] for column in shared}).items():
        blocks, still_left = joined(blocks, values, rows["concept"], left)
        if (left & ~still_left).any():
            kept.append(name)
        left = still_left
        if not left.any():
            break
        notes.append(f"All rows of a concept share a {name}, so it appears in both splits.")
    return blocks, kept


def twin_key(others: pd.DataFrame, texts: pd.Series, labels: pd.Series) -> str | None:
    """The column, if any, whose values each tie a few rows with different labels, as a town ties claims about it.

    Chance gives such ties too. So the column must be named like an id, or its values must be words of the
    texts, or its ties must be more evenly labelled than chance would make them.
    """
    found = []
    for column in others:
        values = _values(others[column])
        sizes = values.groupby(values).transform("size")
        tied = sizes > 1
        ties = values[tied].nunique()
        is_small = sizes.max() <= max(len(values) / TEST_EVERY, 2) and tied.sum() <= _MOST_TWINS * ties
        if ties < 3 or not is_small:
            continue
        mixed = (labels[tied].groupby(values[tied]).transform("nunique") > 1).mean()
        in_text = np.mean([value.casefold() in text.casefold() for value, text in zip(values, texts, strict=True)])
        is_id = str(column).rpartition("_")[2] in ("id", "key")
        if mixed >= 0.5 and (is_id or in_text >= 0.5 or _is_even(values[tied], labels[tied])):
            found.append((mixed, ties, str(column)))
    return max(found)[2] if found else None


def _values(column: pd.Series) -> pd.Series:
    """Strings, with one of its own for each empty cell."""
    return pd.Series([f"\0{n}" if is_blank(cell) else str(cell).strip() for n, cell in enumerate(column)], column.index)


def _is_even(values: pd.Series, labels: pd.Series) -> bool:
    """Pearson's statistic, tested in its lower tail."""
    cells = pd.DataFrame({"value": values, "label": labels}).value_counts()
    margins = [cells.groupby(level).transform("sum") for level in ("value", "label")]
    statistic = len(values) * ((cells**2 / margins[0] / margins[1]).sum() - 1)
    freedom = (values.nunique() - 1) * (labels.nunique() - 1)
    return bool(freedom >= 4 and chi2.cdf(max(statistic, 0), freedom) < 0.01)
