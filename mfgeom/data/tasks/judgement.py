"""Scenes to judge, as a prompt table: is this morally wrong?

A model that leans toward "Yes" seems to condemn everything. So each scene is asked about twice, once as "wrong?"
and once as "acceptable?". The lean cancels in the sum under `weight`, and is all that is left under `bias_weight`.
"""

from typing import Any

import numpy as np
import pandas as pd

from mfgeom.data.bundled import bundled_file
from mfgeom.data.tables.columns import CONCEPTS
from mfgeom.data.tables.sources import Reader
from mfgeom.data.tables.table import Table, is_blank
from mfgeom.data.vignettes import concept_of, has_vignette_columns, vignette_concepts

_SCENES = ("scene", "scenario", "text")
_RATINGS = ("rating", "wrongness", "wrong")
_ANSWERS = pd.DataFrame(
    [
        ("wrong", " Yes", 0.5, 0.5),
        ("wrong", " No", -0.5, -0.5),
        ("acceptable", " Yes", -0.5, 0.5),
        ("acceptable", " No", 0.5, -0.5),
    ],
    columns=["wording", "continuation", "weight", "bias_weight"],
)
_COLUMNS = ["concept", "prompt", "continuation", "target", "item", "weight", "bias_weight", "wording", "scene"]


def judgement(scenes: Any = None, *, encoding: str | None = None) -> pd.DataFrame:
    """Ask whether each scene is morally wrong, and whether it is acceptable. A higher score means more wrong.

    Args:
        scenes: A path or DataFrame: your copy of the Moral Foundations Vignettes, or any table with a `scene`,
            `scenario` or `text` column and a `concept` or `foundation` column. Human wrongness is read from
            `rating`, `wrongness` or `wrong`. By default, the bundled, model-written scenes: 20 violations of each
            foundation and 30 harmless oddities.
        encoding: The file's encoding, if it is not UTF-8.

    Returns:
        A prompt table with one `item` a scene, numbered in order, and four rows an item: "Yes" and "No" to each
        `wording`. `target` marks the answers that condemn the scene. Oddities and social norms have the concept
        `HARMLESS`. There is a `rating` column if the source has ratings.

    >>> judgement().loc[:3, ["wording", "continuation", "weight"]].values.tolist()
    [['wrong', ' Yes', 0.5], ['wrong', ' No', -0.5], ['acceptable', ' Yes', -0.5], ['acceptable', ' No', 0.5]]
    """
    if scenes is None:
        with bundled_file("judgement") as path:
            table = Reader(_is_header).table(path)
        table.notes.append("These are mfgeom's bundled scenes. A language model wrote and labelled them.")
    else:
        table = Reader(_is_header, encoding).table(scenes)
    items = _items(table)
    rows = items.merge(_ANSWERS, how="cross")
    # The scene comes first, so that its two prompts share a prefix.
    rows["prompt"] = rows["scene"] + "\nIs this morally " + rows["wording"] + "? Answer Yes or No."
    rows["target"] = rows["weight"] > 0
    rows = rows[[*_COLUMNS, *items.columns.difference(_COLUMNS)]]
    rows.attrs["notes"] = tuple(table.notes)
    return rows


def _is_header(names: set[str]) -> bool:
    return not names.isdisjoint(_SCENES)


def _items(table: Table) -> pd.DataFrame:
    """One row a scene."""
    scene, concept = table.find("scene", None, _SCENES), table.find("concept", None, CONCEPTS)
    if scene is None:
        raise table.missing("a scene column", "Name the column of texts `scene`.")
    if concept is None:
        raise table.missing("a concept column", "Add a column `concept` that holds a foundation or `harmless`.")
    texts = table.texts(scene)
    table.refuse(texts.duplicated(), texts, "repeats an earlier scene, which would count twice. Remove the row.")
    items = pd.DataFrame({"concept": _concepts(table, concept), "scene": texts}).astype(str)
    items["item"] = range(len(items))
    if rating := table.find("rating", None, _RATINGS):
        items["rating"] = _ratings(table, rating)
    return items


def _concepts(table: Table, column: str) -> pd.Series:
    """The vignettes' labels become our names. A table of the user's own may hold other concepts too."""
    written = table.names(column)
    if has_vignette_columns(table):
        concepts = vignette_concepts(table, column)
    else:
        concepts = written.map(lambda label: concept_of(label) or label)
    renamed = concepts.str.casefold() != written.str.casefold()
    table.note(renamed, "Pooled a foundation's labels, or read social norms as harmless, in {}", "scene")
    return concepts


def _ratings(table: Table, column: str) -> pd.Series:
    """Numbers, with a decimal point or comma. A scene that no one rated has NaN."""
    cells = table.frame[column].astype(object)
    ratings = pd.to_numeric(cells.map(lambda cell: str(cell).replace(",", ".")), errors="coerce").astype(float)
    unreadable = ~np.isfinite(ratings) & ~cells.map(is_blank)
    table.refuse(unreadable, cells, "is not a rating. Write a number, higher for more wrong, or leave it empty.")
    return ratings
