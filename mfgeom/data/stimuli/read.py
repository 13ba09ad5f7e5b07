"""Reading contrast data in the shape that it already has.

1. The source becomes one table of raw cells (`sources`).
2. Each column gets a role (`columns`), and a doubtful guess is refused (`doubts`).
3. Rows become texts with a concept, a class and a group (`shapes`).
4. Rows are held out, unless the source says which (`holdout`).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mfgeom.core.errors import MfgeomError, listing
from mfgeom.core.limits import MAX_CONCEPTS, require_within
from mfgeom.core.stimuli import COLUMNS, DEFAULT_CONCEPT, Stimuli
from mfgeom.core.text.conversations import transcript, with_messages
from mfgeom.core.text.splits import TEST_SHARE
from mfgeom.data.stimuli import shapes
from mfgeom.data.stimuli.holdout import twin_key, with_split
from mfgeom.data.stimuli.parts import read_parts
from mfgeom.data.stimuli.shapes import RECORD
from mfgeom.data.tables import chats
from mfgeom.data.tables.columns import SUFFIXES, TEXTS, Wanted
from mfgeom.data.tables.doubts import require_clear_reading
from mfgeom.data.tables.labels import are_splits, one_label_a_row, read_labels, read_splits
from mfgeom.data.tables.questions import with_letters
from mfgeom.data.tables.sources import Reader, named_parts
from mfgeom.data.tables.table import Column, Table, is_blank, key

HoldOut = Callable[..., pd.DataFrame]


def read_stimuli(
    source: Any,
    *,
    text: str | None = None,
    label: str | None = None,
    positive_label: object = None,
    label_separator: str | bool | None = None,
    positive: str | None = None,
    negative: str | None = None,
    choices: str | Sequence[str] | None = None,
    answer: str | None = None,
    prompt: Column = None,
    concept: Column = None,
    group: Column = None,
    split: Column = None,
    system: Column = None,
    suffixes: Any = None,
    seed: int = 0,
    test_share: float = TEST_SHARE,
    verbatim: bool = False,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Stimuli:
    """Read pairs or labelled texts. Whatever was decided on the way is in the result's `notes`.

    Columns are found by their usual names. A keyword names another, and False ignores one that is optional.
    Any text or prompt may be a conversation.

    Args:
        source: A CSV, TSV, xlsx, JSON, JSONL or Parquet file, a DataFrame or a Hugging Face Dataset; or a
            folder or mapping of several, whose names are the labels unless they have labels of their own.
            A text file may be compressed as .gz.
        text: The column of labelled texts.
        label: The column of their labels. More than two labels make a concept of each.
        positive_label: The label of the positive class. All other labels are negative.
        label_separator: What joins several labels, or concepts, in one cell. The text then counts for each. By
            default `,` or `|` does, if each part is also a label by itself. False keeps cells whole.
        positive: The column of each pair's positive text.
        negative: The column of each pair's negative text. A cell may list several.
        choices: For questions with options, the column that lists them, or a list of one column for each.
        answer: The column of the right option: its letter, or its index from 0.
        prompt: A column to put before each text.
        concept: The column that names each row's concept.
        group: A column whose rows are split and resampled together.
        split: The column that says train or test.
        system: A column of system prompts. A row that has one becomes a conversation.
        suffixes: A list or file of texts to cross with every pair. A `suffixes` column does the same.
        seed: For the split, when the source has none.
        test_share: How much that split holds out. Take a half if the held-out pairs are to be the task of a test.
        verbatim: Keep texts exactly as written, and join their parts without a space.
        encoding: For text files that are not Unicode.
        sheet: For workbooks with data in several sheets.

    Returns:
        The stimuli, with the source's other columns in their `frame`.

    >>> read_stimuli(pd.DataFrame({"moral": ["She lied."], "neutral": ["She left."]})).texts
    ['She lied.', 'She left.']
    """
    if not 0 < test_share < 1:
        raise MfgeomError(f"test_share must lie between 0 and 1, not {test_share}.")
    wanted = Wanted(text, label, positive, negative, prompt, concept, group, split, system, choices, answer)
    reader = Reader(wanted.is_header, encoding, sheet)
    parts = named_parts(source)
    if parts and not are_splits(parts):
        table, wanted = read_parts(parts, reader, wanted, positive_label)
    else:
        table = reader.table(parts or source)
    table, wanted = with_letters(table, wanted) or (table, wanted)
    saved_order = list(table.frame)
    is_saved = saved_order[: len(COLUMNS)] == COLUMNS
    if is_saved:  # A frame of stimuli, whose texts are complete.
        wanted = replace(wanted, system=system or False)
        verbatim = verbatim or table.exported
    roles = wanted.resolve(table)
    if "text" in roles and key(roles["text"]) == "text":
        table = chats.with_saved(table, roles["text"], "text", named=text is not None)
        roles = wanted.resolve(table)
    if not is_saved:
        require_clear_reading(table, roles, wanted)
    if prompt is False:  # Under its own name, `Stimuli` would take the column as the prompt.
        table = replace(table, frame=table.frame.rename(columns=lambda name: _set_aside(name, roles)))
    table.notes.append(f"Columns: {', '.join(f'{role} from {name!r}' for role, name in roles.items())}.")

    table, roles = _one_entry_a_cell(table, roles, False if is_saved else label_separator)

    # The number of a pair means nothing outside its file, but a group's name does.
    by_name = "group" in roles and (group is not None or not key(roles["group"]).startswith("pair"))
    hold_out = partial(with_split, seed=seed, share=test_share, notes=table.notes, by_name=by_name)
    if "positive" in roles:
        if positive_label is not None:
            raise MfgeomError(f"{table.name} holds pairs, not labels. Name the sides: `positive`, `negative`.")
        rows = _pairs(table, roles, _suffixes(table, suffixes, encoding, verbatim), hold_out, verbatim)
    elif suffixes is not None and suffixes is not False:
        raise MfgeomError("Suffixes are crossed with pairs of templates. Give `positive` and `negative` columns.")
    else:
        rows = _labelled(table, roles, positive_label, hold_out, verbatim, find_twins=group is not False)
    rows = _without_repeats(rows)
    if is_saved:
        as_saved = [name for name in saved_order if name in rows]
        rows = rows[[*as_saved, *rows.columns.difference(saved_order, sort=False)]]
    return Stimuli(rows.astype({"text": str, "split": str}), tuple(dict.fromkeys(table.notes)))


def _one_entry_a_cell(
    table: Table, roles: dict[str, str], separator: str | bool | None
) -> tuple[Table, dict[str, str]]:
    """A row for each label, concept or answer of a cell that holds several. `RECORD` then tells the source's rows."""
    longer = table.with_column(RECORD, np.arange(len(table.frame)))
    for role in (role for role in ("label", "concept", *shapes.SIDES) if role in roles):
        if role in shapes.SIDES:
            lists = longer.frame[roles[role]].astype(object).map(chats.as_list)
            longer = longer.exploded(roles[role], lists)[0]
        elif found := one_label_a_row(longer, roles[role], separator):
            longer = found[0]
    if len(longer.frame) == len(table.frame):
        return replace(longer, frame=longer.frame.drop(columns=RECORD)), roles
    return longer, roles | {"record": RECORD}


def _without_repeats(rows: pd.DataFrame) -> pd.DataFrame:
    """A record's text stands once in each concept. It is positive there if any of its labels makes it so."""
    if RECORD not in rows:
        return rows
    same = [RECORD, "concept", "text"]
    rows = rows.assign(positive=rows.groupby(same)["positive"].transform("any"))
    return rows.drop_duplicates(same).drop(columns=RECORD)


def _set_aside(name: str, roles: dict[str, str]) -> str:
    return "source_prompt" if key(name) == "prompt" and name not in roles.values() else name


def _pairs(
    table: Table, roles: dict[str, str], crossed: tuple[str | None, pd.Series] | None, hold_out: HoldOut, verbatim: bool
) -> pd.DataFrame:
    shared = ["prompt"] if "prompt" in roles else []
    if crossed is None:
        pairs = rows_of(table, roles, shapes.SIDES, verbatim)
    else:
        column, suffixes = crossed
        rest = replace(table, frame=table.frame.drop(columns=[column] if column else []))
        templates = rest.rows(~rest.frame[[roles[side] for side in shapes.SIDES]].map(is_blank).all(axis=1))
        pairs = shapes.cross(rows_of(templates, roles, shapes.SIDES, verbatim), suffixes, table, verbatim)
        shared += ["template", "suffix"]
    return hold_out(with_messages(shapes.unpair(pairs), "text"), shared)


def _labelled(
    table: Table, roles: dict[str, str], wanted: object, hold_out: HoldOut, verbatim: bool, find_twins: bool
) -> pd.DataFrame:
    rows = with_messages(rows_of(table, roles, ["text"], verbatim), "text")
    labels = read_labels(table, roles["label"], wanted is not None)
    if find_twins and not roles.keys() & {"group", "split"}:
        others = rows.drop(columns=["text", "concept", "messages", RECORD, *roles], errors="ignore")
        hold_out = partial(hold_out, key=twin_key(others, rows["text"], labels))
    rows["group"] = rows.get("group", rows.get(RECORD, np.arange(len(rows))))
    shared = ["prompt"] if "prompt" in roles else []
    if labels.nunique() > 2 and wanted is None and "concept" not in roles:
        return shapes.against_the_rest(hold_out(rows.assign(concept=labels, positive=True), shared), table)
    rows["positive"] = shapes.two_classes(labels, rows["concept"], wanted, table)
    rows = _without_repeats(rows)
    lonely = rows.groupby("concept")["positive"].transform("nunique") == 1
    if lonely.any():
        Stimuli(rows[lonely]).require_both_classes(f", from {table.locate(lonely.idxmax())} on")
    return hold_out(rows, shared)


def rows_of(table: Table, roles: dict[str, str], texts: list[str], verbatim: bool) -> pd.DataFrame:
    """One row for each row of the table, with the texts and everything but the label."""
    reserved = [
        *COLUMNS,
        "messages",
        *roles.keys() - {"record"},
        *(["pair"] if "positive" in roles and "group" in roles else []),
    ]
    rows = table.others(roles.values(), reserved)
    if len(rows.columns):
        table.notes.append(f"Other columns are kept but not read: {listing(rows.columns)}.")
    for role in texts:
        rows[role] = chats.contents(table, roles[role], verbatim)
        if "prompt" not in roles and not verbatim:
            rows[role] = chats.series(map(chats.from_dialogue, rows[role]), rows[role])
    if "record" in roles:
        rows[RECORD] = table.frame[RECORD]
    if "prompt" in roles:
        rows["prompt"] = chats.contents(table, roles["prompt"], verbatim)
        rows = shapes.after_prompts(rows, texts, table, verbatim)
    if "system" in roles:
        rows = shapes.under_systems(rows, texts, table, roles, verbatim)
    if "prompt" in roles:
        rows["prompt"] = rows["prompt"].map(transcript).astype(str)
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
