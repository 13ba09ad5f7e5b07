"""Choosing held-out rows for a source that marks none."""

import pandas as pd

from mfgeom.core.errors import listing
from mfgeom.core.splits import assign_split, linked


def with_split(rows: pd.DataFrame, shared: list[str], seed: int, notes: list[str]) -> pd.DataFrame:
    """Add a seeded split, unless there is one, in which rows that share a prompt or template stay together.

    `shared` names such columns, best first. The first that lets every concept be split is used.
    """
    if "split" not in rows:
        blocks, kept = rows["group"].to_numpy(), "Rows of one group"
        for column in shared:
            joined = pd.Series(linked(rows["group"], rows[column]))
            if joined.groupby(rows["concept"].to_numpy()).nunique().min() > 1:
                blocks, kept = joined.to_numpy(), f"Rows that share a {column}"
                break
            notes.append(f"All rows of a concept share a {column}, so it appears in both splits.")
        rows = rows.assign(split=assign_split(rows.assign(group=blocks), seed))
        notes.append(
            f"No split was given, so about a fifth of each concept and class is held out, with seed {seed}. "
            f"{kept} stay on one side, and so do near duplicates."
        )
    tested = set(rows["concept"][rows["split"] == "test"])
    if untested := [concept for concept in rows["concept"].unique() if concept not in tested]:
        notes.append(f"No row is held out for: {listing(untested)}.")
    return rows
