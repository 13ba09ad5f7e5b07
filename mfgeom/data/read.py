"""Reading contrast data in the shape that it already has.

1. The source becomes one table of raw cells (`sources`).
2. Each column gets a role (`columns`).
3. Rows become texts with a concept, a class and a group (`shapes`).
4. Rows are held out, unless the source says which (`holdout`).
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mfgeom.core.errors import MfgeomError, listing
from mfgeom.core.limits import MAX_CONCEPTS, require_within
from mfgeom.core.stimuli import COLUMNS, DEFAULT_CONCEPT, Stimuli
from mfgeom.data import shapes
from mfgeom.data.columns import SUFFIXES, TEXTS, Wanted
from mfgeom.data.holdout import with_split
from mfgeom.data.labels import are_splits, read_labels, read_splits
from mfgeom.data.sources import Reader, named_parts
from mfgeom.data.table import Column, Table, is_blank, stack

_CLASS_FILE = "file_name"


def read_stimuli(
    source: Any,
    *,
    text: str | None = None,
    label: str | None = None,
    positive_label: object = None,
    positive: str | None = None,
    negative: str | None = None,
    prompt: Column = None,
    concept: Column = None,
    group: Column = None,
    split: Column = None,
    suffixes: Any = None,
    seed: int = 0,
    verbatim: bool = False,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Stimuli:
    """Read pairs or labelled texts. Whatever was decided on the way is in the result's `notes`.

    Args:
        source: A CSV, TSV, xlsx, JSON, JSONL or Parquet file, a DataFrame or a Hugging Face Dataset. For one
            file a class, a folder or a mapping from label to file.
        text, label: The columns of labelled texts. More than two labels make a concept of each.
        positive_label: The label of the positive class. All other labels are negative.
        positive, negative: The columns of paired texts.
        prompt: A column to put before each text.
        concept, group, split: More columns. Like `prompt`, they are found by their usual names unless False.
        suffixes: A list or file of texts to cross with every pair. A `suffixes` column does the same.
        seed: For the split, when the source has none.
        verbatim: Keep texts exactly as written, and join their parts without a space.
        encoding: For text files that are not Unicode.
        sheet: For workbooks with data in several sheets.

    >>> read_stimuli(pd.DataFrame({"moral": ["She lied."], "neutral": ["She left."]})).texts
    ['She lied.', 'She left.']
    """
    wanted = Wanted(text, label, positive, negative, prompt, concept, group, split)
    reader = Reader(wanted.is_header, encoding, sheet)
    if (parts := named_parts(source)) and not are_splits(parts):
        classes = replace(reader, is_header=wanted.has_text)
        table = stack({name: classes.texts(part) for name, part in parts.items()}, _CLASS_FILE, "The data")
        wanted = replace(wanted, label=label or _CLASS_FILE)
    else:
        table = reader.table(parts or source)
    roles = wanted.resolve(table)
    table.notes.append(f"Columns: {', '.join(f'{role} from {name!r}' for role, name in roles.items())}.")
    if "positive" in roles:
        if positive_label is not None:
            raise MfgeomError(f"{table.name} holds pairs, not labels. Name the sides: `positive`, `negative`.")
        rows = _pairs(table, roles, _suffixes(table, suffixes, encoding, verbatim), seed, verbatim)
    elif suffixes is not None and suffixes is not False:
        raise MfgeomError("Suffixes are crossed with pairs of templates. Give `positive` and `negative` columns.")
    else:
        rows = _labelled(table, roles, positive_label, seed, verbatim)
    return Stimuli(rows.astype({"text": str, "split": str}), tuple(dict.fromkeys(table.notes)))


def _pairs(
    table: Table, roles: dict[str, str], crossed: tuple[str | None, pd.Series] | None, seed: int, verbatim: bool
) -> pd.DataFrame:
    shared = ["prompt"] if "prompt" in roles else []
    if crossed is None:
        pairs = _rows(table, roles, shapes.SIDES, verbatim)
    else:
        column, suffixes = crossed
        rest = replace(table, frame=table.frame.drop(columns=[column] if column else []))
        templates = rest.rows(~rest.frame[[roles[side] for side in shapes.SIDES]].map(is_blank).all(axis=1))
        pairs = shapes.cross(_rows(templates, roles, shapes.SIDES, verbatim), suffixes, table, verbatim)
        shared += ["template", "suffix"]
    return with_split(shapes.unpair(pairs), shared, seed, table.notes)


def _labelled(table: Table, roles: dict[str, str], wanted: object, seed: int, verbatim: bool) -> pd.DataFrame:
    rows = _rows(table, roles, ["text"], verbatim)
    rows["group"] = rows.get("group", np.arange(len(rows)))
    labels = read_labels(table, roles["label"], wanted is not None)
    shared = ["prompt"] if "prompt" in roles else []
    if labels.nunique() > 2 and wanted is None and "concept" not in roles:
        by_label = with_split(rows.assign(concept=labels, positive=True), shared, seed, table.notes)
        return shapes.against_the_rest(by_label, table)
    rows["positive"] = shapes.two_classes(labels, rows["concept"], wanted, table)
    lonely = rows.groupby("concept")["positive"].transform("nunique") == 1
    if lonely.any():
        Stimuli(rows[lonely]).require_both_classes(f", from {table.locate(lonely.idxmax())} on")
    return with_split(rows, shared, seed, table.notes)


def _rows(table: Table, roles: dict[str, str], texts: list[str], verbatim: bool) -> pd.DataFrame:
    """One row for each row of the table, with the texts and everything but the label."""
    reserved = [*COLUMNS, *roles, *(["pair"] if "positive" in roles and "group" in roles else [])]
    rows = table.others(roles.values(), reserved)
    if len(rows.columns):
        table.notes.append(f"Other columns are kept but not read: {listing(rows.columns)}.")
    for role in texts:
        rows[role] = table.texts(roles[role], verbatim)
    if "prompt" in roles:
        rows["prompt"] = table.texts(roles["prompt"], verbatim)
        rows = shapes.after_prompts(rows, texts, table, verbatim)
    rows["concept"] = table.names(roles["concept"], verbatim) if "concept" in roles else DEFAULT_CONCEPT
    require_within("concepts", rows["concept"].nunique(), MAX_CONCEPTS, "Check the concept column.")
    if "group" in roles:
        rows["group"] = table.ids(roles["group"])
    if "split" in roles:
        rows["split"] = read_splits(table, roles["split"])
        _require_whole_groups(rows, table)
    return rows


def _require_whole_groups(rows: pd.DataFrame, table: Table) -> None:
    if "group" in rows:
        astray = rows["split"] != rows.groupby(["concept", "group"])["split"].transform("first")
        problem = "names a group that is in both the train and the test split, which would leak. Put it in one."
        table.refuse(astray, rows["group"], problem)


def _suffixes(table: Table, source: Any, encoding: str | None, verbatim: bool) -> tuple[str | None, pd.Series] | None:
    """The table's suffix column, if it has one, and the suffixes to use."""
    column = table.find("suffixes", False if source is False else None, SUFFIXES)
    if source is not None and source is not False:
        names = (*SUFFIXES, *TEXTS)
        other = Reader(lambda header: not header.isdisjoint(names), encoding).texts(source)
        if (found := other.find("suffixes", None, names)) is None:
            raise other.missing("a `suffix` column", "Add one, or give a .txt file with one suffix a line.")
        suffixes = other.texts(found, verbatim)
        table.notes.extend(other.notes)
        return column, suffixes
    if column is None:
        return None
    filled = ~table.frame[column].map(is_blank).astype(bool)
    return column, table.rows(filled if filled.any() else ~filled).texts(column, verbatim)
