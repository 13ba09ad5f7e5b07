"""A table as it was read, which can say where in its source each row came from."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from mfgeom.core.errors import MfgeomError, excerpt, listing, unknown
from mfgeom.core.limits import MAX_ROWS, require_within
from mfgeom.data.tables.spelling import one_spelling, typos

Column = str | bool | None
"""A column's name; None to look for the usual names; False to use no column."""

_SPREADSHEET_ERROR = re.compile(r"#(N/A|ERROR!|DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!)")
SURROGATE = re.compile("[\ud800-\udfff]")
_WHOLE_NUMBER = re.compile(r"(0|-?[1-9][0-9]{0,14})(\.0+|(\.[0-9]+)?[eE]\+0[0-9])?")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f\ufffd]")


def key(name: object) -> str:
    """A name without the differences that come from typing it: case, spaces, hyphens and width."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", str(name)).casefold().strip())


def is_blank(cell: object) -> bool:
    return not cell.strip() if isinstance(cell, str) else pd.api.types.is_scalar(cell) and bool(pd.isna(cell))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def require_rows(count: int) -> None:
    require_within("rows", count, MAX_ROWS, "Use a sample of them.")


@dataclass(frozen=True)
class Table:
    """Raw cells. `locate` turns a label of the frame's index into words such as "row 7 of a.csv"."""

    frame: pd.DataFrame
    name: str
    locate: Callable[[Any], str]
    notes: list[str] = field(default_factory=list)
    padded: bool = False
    """Whether a space follows each separator, so that unquoted cells have lost any leading spaces."""
    exported: bool = False
    """Whether this is a CSV file with a byte-order mark, as `export_csv` writes."""

    def rows(self, keep: Any) -> "Table":
        """Some of the rows. Notes made on them reach this table too."""
        return replace(self, frame=self.frame[keep])

    def with_column(self, column: str, cells: Any) -> "Table":
        frame = self.frame.copy()
        frame[column] = cells
        return replace(self, frame=frame)

    def exploded(self, column: str, lists: pd.Series) -> tuple["Table", pd.Index]:
        """A row for each entry of these lists, which goes in `column`; and the row that each came from."""
        entries = lists.explode()
        require_rows(len(entries))
        frame = self.frame.loc[entries.index].reset_index(drop=True)
        longer = replace(self, frame=frame, locate=lambda row: self.locate(entries.index[row]))
        return longer.with_column(column, entries.to_numpy()), entries.index

    def without_empty_rows(self) -> "Table":
        empty = self.frame
        for position in range(self.frame.shape[1]):
            empty = empty[np.array([is_blank(cell) for cell in empty.iloc[:, position].tolist()], dtype=bool)]
        if len(empty) == len(self.frame):
            raise MfgeomError(f"{self.name} is empty: it has no rows of data. Add some.")
        blank = pd.Series(self.frame.index.isin(empty.index), self.frame.index)
        self.note(blank, "Skipped {}", "empty row")
        return self.rows(~blank)

    def note(self, rows: pd.Series, sentence: str, noun: str = "text") -> None:
        """If any of `rows` is true, say so, with their number in place of `{}`."""
        if rows.any():
            first = self.locate(rows.idxmax())
            self.notes.append(f"{sentence.format(counted(int(rows.sum()), noun))} (first: {first}).")

    def refuse(self, rows: pd.Series, cells: pd.Series, problem: str) -> None:
        """If any of `rows` is true, name the first one and its cell."""
        if rows.any():
            row = rows.idxmax()
            value = "" if is_blank(cells[row]) else f" {excerpt(str(cells[row]))}"
            raise MfgeomError(f"In {self.locate(row)}, the {cells.name!r} cell{value} {problem}")

    def find(self, role: str, given: Column, usual: Iterable[str], taken: Iterable[object] = ()) -> str | None:
        """The column that the user named for `role`, or else the first with a usual name."""
        if given is False:
            return None
        free = [name for name in self.frame if name not in set(taken)]
        for wanted in usual if given is None else [str(given)]:
            found = [name for name in free if name == given] or [n for n in free if key(n) == key(wanted)]
            if len(found) > 1:
                raise MfgeomError(f"{self.name} has more than one column named {found[0]!r}. Rename one.")
            if found:
                return str(found[0])
        if given is not None:
            raise MfgeomError(f"{self.name} lacks the column for `{role}`. {unknown('column', given, free)}")
        return None

    def missing(self, what: str, fix: str) -> MfgeomError:
        found = listing(map(repr, self.frame.columns), 12) or "none"
        is_grid = self.name.lower().endswith((".csv", ".tsv", ".txt", ".xlsx"))
        hint = " If those are data, add a header row above them." if is_grid else ""
        return MfgeomError(f"{self.name} is missing {what}. Its columns are: {found}.{hint} {fix}")

    def strings(self, column: str) -> pd.Series:
        """A column's cells as strings, exactly as written. None may be empty."""
        cells = self.frame[column].astype(object)
        self.refuse(cells.map(is_blank), cells, "is empty. Fill it in or remove the row.")
        plain = cells.map(lambda cell: isinstance(cell, str | int | float | np.number | np.bool_))
        self.refuse(~plain, cells, "is not text or a number. Put plain text there.")
        self.refuse(
            cells.map(lambda cell: bool(SURROGATE.search(str(cell)))),
            cells,
            "holds half of a character, as a cut-off emoji leaves. Remove it.",
        )
        strings = cells.map(_written).astype(object)
        broken = strings.map(lambda cell: bool(_SPREADSHEET_ERROR.fullmatch(cell)))
        self.refuse(broken, strings, "is a spreadsheet error. Mend the formula or remove the row.")
        return strings

    def texts(self, column: str, verbatim: bool | None = False) -> pd.Series:
        """Strings without what editors and web pages add unseen, and a model would read.

        With `verbatim` they stay as written, and with None not even their oddities are noted.
        """
        written = self.strings(column)
        if verbatim is None:
            return written
        texts = written if verbatim else written.map(tidy)
        self.note(texts != written, "Tidied the spaces, line ends or accents of {}; `verbatim` keeps them")
        self.note(texts.map(lambda text: "\n" in text), "Kept the line breaks inside {}")
        unprintable = texts.map(lambda text: bool(_CONTROL.search(text)))
        self.note(unprintable, "Kept the control or replacement characters inside {}")
        return texts

    def names(self, column: str, verbatim: bool = False) -> pd.Series:
        """Strings in which a name that is typed in several ways takes its commonest spelling."""
        written = self.strings(column)
        if verbatim:
            return written
        names = written.map({name: tidy(name).strip() for name in written.unique()})
        merged = names.map(one_spelling(names.value_counts()))
        self.note(merged != names, "Ignored the letter case or punctuation of {}", "name")
        for typo, meant in typos(merged.value_counts()).items():
            self.refuse(merged == typo, written, f"looks like a slip for {meant!r}. Correct it or rename it.")
        return merged

    def ids(self, column: str) -> pd.Series:
        """Integers if every id is one, so that `3` and `3.0` are one id but `007` and `7` are two."""
        ids = self.strings(column).map(str.strip)
        if all(_WHOLE_NUMBER.fullmatch(name) and float(name).is_integer() for name in ids.unique()):
            return ids.map(lambda name: int(float(name)))
        return ids

    def others(self, used: Iterable[object], reserved: Iterable[str]) -> pd.DataFrame:
        """The unused columns, with plain names. One that has a reserved name gains the prefix `source_`."""
        rest = self.frame.loc[:, ~self.frame.columns.isin(list(used))].rename(columns=key)
        rest = rest.rename(columns={name: f"source_{name}" for name in reserved})
        rest = rest.loc[:, ~rest.columns.duplicated()]
        typed = {name: _typed(_as_exported(cells) if self.exported else cells) for name, cells in rest.items()}
        return pd.DataFrame(typed, rest.index)


def numbered(frame: pd.DataFrame, name: str, unit: str = "row", notes: Iterable[str] = ()) -> Table:
    """A table whose index holds the numbers that its rows have in the source."""
    require_rows(len(frame))
    table = Table(frame.rename(columns=str), name, lambda row: f"{unit} {row} of {name}", list(notes))
    return table.without_empty_rows()


def stack(tables: Mapping[str, Table], column: str, name: str) -> Table:
    """Tables one below the other, with a new column that holds each one's key."""
    require_rows(sum(len(table.frame) for table in tables.values()))
    parts = []
    for label, table in tables.items():
        part = table.frame.rename(columns=key).astype(object)
        if part.columns.has_duplicates:
            twice = part.columns[part.columns.duplicated()][0]
            raise MfgeomError(f"{table.name} has more than one column named {twice!r}. Rename one.")
        parts.append(part.rename(columns={column: f"source_{column}"}).assign(**{column: label}))
    places = [(table, row) for table in tables.values() for row in table.frame.index]
    notes = [note for table in tables.values() for note in table.notes]
    frame, padded = pd.concat(parts, ignore_index=True), any(table.padded for table in tables.values())
    return Table(frame, name, lambda n: places[n][0].locate(places[n][1]), notes, padded)


def _typed(cells: pd.Series) -> pd.Series:
    try:
        return cells.infer_objects()
    except UnicodeEncodeError:  # Half of a character, which pandas' string type cannot hold.
        return cells


def _as_exported(cells: pd.Series) -> pd.Series:
    """Numbers or truth values, if writing those gives exactly these strings. Empty cells are missing."""
    written = set(cells) - {""}
    for kind in (int, float, {"True": True, "False": False}.__getitem__):
        with suppress(ValueError, KeyError, TypeError):
            values = {text: kind(text) for text in written}
            if all(str(value) == text for text, value in values.items()):
                return cells.map(values)
    return cells.where(cells != "")


def _written(cell: object) -> str:
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)


def tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").replace("\r\n", "\n").strip(" \t")
