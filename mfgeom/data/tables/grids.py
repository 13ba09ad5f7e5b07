"""CSV, TSV and xlsx: grids of cells, whose header may lie below a title."""

import csv
import io
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from mfgeom.core.errors import MfgeomError, excerpt, listing, require_choice
from mfgeom.core.limits import MAX_FILE_BYTES, MAX_ROWS, require_within
from mfgeom.data.tables.columns import CONCEPTS, ENDINGS, LABELS, PAIRS, PROMPTS
from mfgeom.data.tables.formulas import restored
from mfgeom.data.tables.labels import is_flag
from mfgeom.data.tables.table import Table, counted, is_blank, key, numbered

IsHeader = Callable[[set[str]], bool]
"""Whether a row with these cells, passed through `key`, names the columns that a reader needs."""

Rows = Sequence[Sequence[Any]]
HEADER_WITHIN = 30
_QUOTING = "Put double quotes around any text that holds a separator or a quote, and double the quotes in it."


def read_delimited(text: str, name: str, is_header: IsHeader, exported: bool) -> Table:
    """With `exported`, cells lose the apostrophe that `export_csv` puts before what looks like a formula."""
    lines = io.StringIO(text, newline="").readlines()
    top = [next(csv.reader([line[:100_000]], **_dialect(line)), []) for line in lines[:HEADER_WITHIN]]
    start = _header_row(top, is_header, name)
    dialect = _dialect(lines[start])
    if _rows_are_padded(lines[start:], dialect):
        dialect["skipinitialspace"] = True
    rows = top[:start]
    try:
        for row in islice(csv.reader(lines[start:], strict=True, **dialect), MAX_ROWS + 2):
            rows.append(list(map(restored, row)) if exported else row)
    except csv.Error as error:
        raise MfgeomError(f"In row {len(rows) + 1} of {name}, a cell is malformed ({error}). {_QUOTING}") from error
    _require_width(rows, start, name)
    table = replace(_below_header(rows, start, name), exported=exported)
    if dialect.get("skipinitialspace"):
        table.notes.append(f"Skipped the spaces after the separators of {name}.")
        return replace(table, padded=True)
    return table


def read_workbook(file: Path, is_header: IsHeader, sheet: str | None) -> Table:
    sheets = _sheets(file)
    if sheet is None:
        usable = [title for title, rows in sheets.items() if _headers(rows, is_header)]
        if len(usable) > 1:
            raise MfgeomError(f"{file} has data in several sheets: {listing(usable)}. Choose one with `sheet`.")
        sheet = usable[0] if usable else max(sheets, key=lambda title: len(sheets[title]))
    require_choice("sheet", sheet, sheets)
    table = _below_header(sheets[sheet], _header_row(sheets[sheet], is_header, file.name), file.name)
    if len(sheets) > 1:
        table.notes.append(f"Read only the sheet {sheet!r} of {file.name}, out of: {listing(sheets)}.")
    return table


def require_unpacked_size(file: Path) -> None:
    with zipfile.ZipFile(file) as archive:
        size = sum(member.file_size for member in archive.infolist())
    require_within(f"unpacked bytes in {file}", size, MAX_FILE_BYTES, "Save a part of it.")


def _sheets(file: Path) -> dict[str, list[list[Any]]]:
    try:
        require_unpacked_size(file)
        sheets = pd.read_excel(file, None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    except MfgeomError:
        raise
    except Exception as error:  # A damaged workbook fails in zipfile, zlib, the XML parser or openpyxl.
        raise MfgeomError(f"{file} is empty, damaged or not an xlsx file ({error}). Save it again.") from error
    # Empty cells arrive as "", and only errors such as #N/A as NaN.
    return {title: cells.to_numpy(object, na_value="#ERROR!").tolist() for title, cells in sheets.items()}


def _dialect(line: str) -> dict[str, Any]:
    sniffer = csv.Sniffer()
    sniffer.preferred = list("\t;,|")
    try:
        dialect = sniffer.sniff(line[:1000].rstrip("\r\n"), "\t;,|")
    except csv.Error:  # One column, so no separator.
        return {}
    return {"delimiter": dialect.delimiter, "skipinitialspace": dialect.skipinitialspace}


def _rows_are_padded(lines: list[str], dialect: dict[str, Any]) -> bool:
    """Whether, below a header without them, a space follows every separator.

    Endings start with a space of their own, so it takes one before a cell of another kind.
    """
    parsed = (next(csv.reader([line[:100_000]], **dialect), []) for line in lines[:200])
    header, *rows = filter(_filled, parsed)
    endings = {*ENDINGS, *PAIRS, *PAIRS.values()}
    cells = [cell for row in rows for cell in _filled(row[1:])]
    is_padded = bool(cells) and all(cell.startswith(" ") for cell in cells)
    is_known = {*PROMPTS, *LABELS, *CONCEPTS, "weight"} - endings
    return is_padded and not is_known.isdisjoint(map(key, header[1:]))


def _filled(row: Sequence[Any]) -> list[Any]:
    return [cell for cell in row if not is_blank(cell)]


def _headers(rows: Rows, is_header: IsHeader) -> list[int]:
    return [n for n, row in enumerate(rows[:HEADER_WITHIN]) if is_header(set(map(key, _filled(row))))]


def _header_row(rows: Rows, is_header: IsHeader, name: str) -> int:
    """The first row that names the needed columns. Without one, the row to quote as the columns found."""
    widths = [len(_filled(row)) for row in rows[:HEADER_WITHIN]]
    if not any(widths):
        raise MfgeomError(f"{name} is empty, or has no header in its first {HEADER_WITHIN} rows. Add one.")
    for start in _headers(rows, is_header):
        if start and widths[start - 1] >= max(widths[start], 2) and not str(rows[start - 1][0]).startswith("#"):
            raise MfgeomError(
                f"Row {start} of {name} looks like data, but lies above the header in row {start + 1}. "
                "Move the header to the top, or put an empty row between a title and the header."
            )
        return start
    start = next(n for n, width in enumerate(widths) if width >= min(max(widths), 2))
    cells = [str(cell).strip() for cell in _filled(rows[start])]
    if any(cell.endswith((".", "!", "?")) or (is_flag(cell) and not cell.isalpha()) for cell in cells):
        raise MfgeomError(
            f"No row of {name} names the needed columns, and row {start + 1} looks like data: "
            f"{listing(map(excerpt, cells))}. If it is, add a header row that names the columns. "
            "If it is the header, check the column names that you passed."
        )
    return start


def _require_width(rows: Rows, start: int, name: str) -> None:
    """Refuse a row that a bare separator has shifted. Empty cells at the end of every row are harmless."""
    named = max(n for n, cell in enumerate(rows[start], 1) if cell.strip() or n == 1)
    data = [(n, row) for n, row in enumerate(rows[start + 1 :], start + 2) if "".join(row).strip()]
    allowed = max(len(rows[start]), min((len(row) for _, row in data), default=0))
    for number, row in data:
        if len(row) > allowed or "".join(row[named:]).strip():
            raise MfgeomError(
                f"Row {number} of {name} has {len(row)} cells, but the header in row {start + 1} names "
                f"{counted(named, 'column')}: {listing(rows[start][:named])}. {_QUOTING}"
            )


def _below_header(rows: Rows, start: int, name: str) -> Table:
    header = {n: str(cell).strip() for n, cell in enumerate(rows[start]) if not is_blank(cell)}
    cells = {}
    for n in header:
        cells[n] = [row[n] if n < len(row) else "" for row in rows[start + 1 :]]
    frame = pd.DataFrame(cells, range(start + 2, len(rows) + 1), dtype=object).rename(columns=header)
    titles = [excerpt(" ".join(map(str, _filled(row)))) for row in rows[:start] if _filled(row)]
    notes = [f"Skipped what lies above the header in row {start + 1} of {name}: {listing(titles)}."]
    table = numbered(frame, name, notes=notes if titles else [])
    if len(header) > 1:
        repeats = table.frame.isin(header.values()).all(axis=1) & (table.frame.iloc[:, 0] == frame.columns[0])
        table.refuse(repeats, table.frame.iloc[:, 0], "starts a copy of the header. Remove that row.")
    return table
