"""JSON and JSON Lines."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import pandas as pd

from mfgeom.core.errors import MfgeomError, excerpt, listing
from mfgeom.core.limits import MAX_ROWS
from mfgeom.data.tables.chats import holds_messages
from mfgeom.data.tables.labels import are_splits
from mfgeom.data.tables.table import Table, numbered, stack

_VALUE = re.compile(r"\S")


def read_json(text: str, name: str) -> Table:
    """One record after another, an array of records, or an object that holds records or columns."""
    values = list(islice(_values(re.sub(r"\r\n?", "\n", text), name), MAX_ROWS + 1))
    only = values[0][1] if len(values) == 1 else None
    if isinstance(only, list):
        return _array(only, name)
    if isinstance(only, dict) and any(isinstance(v, list | dict) for v in only.values()) and not _is_chat(only):
        return read_object(only, name)
    return _records(values, name, "line")


def _is_chat(record: dict[str, Any]) -> bool:
    return any(map(holds_messages, record.values()))


def read_object(document: dict[Any, Any], name: str) -> Table:
    lists: dict[Any, Any] = {field: value for field, value in document.items() if isinstance(value, list | tuple)}
    arrays: dict[Any, Any] = {field: value for field, value in lists.items() if value and isinstance(value[0], dict)}
    if arrays and are_splits(arrays):
        table = stack({f: _array(rows, f"{f!r} in {name}") for f, rows in arrays.items()}, "split", name)
    elif len(arrays) > 1 and "pairs" not in arrays:
        raise MfgeomError(f"{name} holds several lists of records: {listing(arrays)}. Keep one to a file.")
    elif arrays:
        arrays = {"pairs": arrays["pairs"]} if "pairs" in arrays else arrays
        table = _array(next(iter(arrays.values())), name)
    else:
        arrays = lists or {field: value for field, value in document.items() if isinstance(value, dict)}
        columns = pd.DataFrame({field: pd.Series(cells, dtype=object) for field, cells in arrays.items()})
        table = numbered(columns.set_axis(range(1, len(columns) + 1)), name, "record")
    if unread := [field for field in document if field not in arrays]:
        table.notes.append(f"Did not read these fields of {name}: {listing(unread)}.")
    return table


def _values(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value, with the line on which it starts."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    line, start, end = 1, 0, 0
    while found := _VALUE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            where = f"Line {getattr(error, 'lineno', line)} of {name}"
            near = excerpt(text[getattr(error, "pos", start) :][:30])
            raise MfgeomError(
                f"{where} is not valid JSON ({getattr(error, 'msg', error)}, at {near}). Mend it; JSON has "
                "no comments, code fences or commas after the last item."
            ) from error
        yield line, value


def _without_repeats(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(fields)) < len(fields):
        raise ValueError(f"a record repeats one of its keys: {listing(name for name, _ in fields)}")
    return record


def _array(items: Any, name: str) -> Table:
    return _records(list(enumerate(items, 1)), name, "record")


def _records(values: list[tuple[int, Any]], name: str, unit: str) -> Table:
    for number, value in values:
        if not isinstance(value, dict | str):
            raise MfgeomError(
                f"In {name}, {unit} {number} is {excerpt(json.dumps(value, default=str))}, not an object. "
                'Write each as {"text": ..., "label": ...} or the like.'
            )
    if len({number for number, _ in values}) < len(values):
        return _array([value for _, value in values], name)
    rows = [{"text": value} if isinstance(value, str) else value for _, value in values]
    return numbered(pd.DataFrame(rows, index=[number for number, _ in values], dtype=object), name, unit)
