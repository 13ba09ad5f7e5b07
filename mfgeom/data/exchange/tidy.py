"""Results as long CSV tables."""

import json
from typing import Any

import pandas as pd
import xarray as xr

from mfgeom.core.errors import MfgeomError
from mfgeom.core.storage.files import PathLike, atomic
from mfgeom.core.text.conversations import Turn, as_messages, is_conversation
from mfgeom.data.tables.formulas import inert


def export_csv(result: xr.DataArray | xr.Dataset | pd.DataFrame, path: PathLike) -> None:
    """Write one row for each observation, with a column for each dimension. A missing value is an empty cell.

    Variables with the same dimensions get a column each. If their dimensions differ, the columns are
    `variable` and `value`, and each row leaves empty the dimensions that its variable lacks. A string that a
    spreadsheet would run as a formula gains a leading apostrophe, and a conversation is written as JSON. The
    readers undo both.

    Args:
        result: A result, or a frame such as `Stimuli.frame` or a prompt table.
        path: The file to write.

    >>> mg.export_csv(mg.mean_cosine(dirs), "cosines.csv")
    >>> list(pd.read_csv("cosines.csv"))
    ['layer', 'mean_cosine']
    """
    frame = _table(result)
    safe = pd.DataFrame({n: _inert(frame.iloc[:, n]) for n in range(frame.shape[1])})
    header = [_plain("_".join(map(str, name)) if isinstance(name, tuple) else str(name)) for name in frame]
    with atomic(path) as scratch:
        safe.to_csv(scratch, header=header, index=False, encoding="utf-8-sig", lineterminator="\r\n")


def _table(result: xr.DataArray | xr.Dataset | pd.DataFrame) -> pd.DataFrame:
    if isinstance(result, pd.DataFrame):
        numbered = result.index.names == [None] and pd.api.types.is_integer_dtype(result.index)
        return result.reset_index(drop=numbered, allow_duplicates=True)
    if isinstance(result, xr.DataArray):
        named = result.name is not None and result.name not in result.coords
        return _long(result.to_dataset(name=result.name if named else "value"))
    if not isinstance(result, xr.Dataset) or not result.data_vars:
        raise MfgeomError("There is nothing to export. Pass a DataArray, a Dataset with variables or a DataFrame.")
    if len({frozenset(variable.dims) for variable in result.data_vars.values()}) == 1:
        return _long(result[list(result.data_vars)])
    # As objects, whole numbers stay whole beside empty cells, and booleans stay apart from numbers.
    parts = [
        _long(variable.to_dataset(name="value")).astype(object).assign(variable=name)
        for name, variable in result.data_vars.items()
    ]
    stacked = pd.concat(parts, ignore_index=True)
    return stacked[["variable", *stacked.columns.drop(["variable", "value"]), "value"]]


def _long(dataset: xr.Dataset) -> pd.DataFrame:
    if dataset.sizes:
        frame = dataset.to_dataframe()
        frame = frame.drop(columns=frame.columns.intersection(frame.index.names)).reset_index()
    else:
        frame = dataset.expand_dims("row").to_dataframe().reset_index(drop=True)
    return frame[[*frame.columns.drop(list(dataset.data_vars)), *dataset.data_vars]]


def _inert(column: pd.Series) -> pd.Series:
    if pd.api.types.is_numeric_dtype(column):
        return column
    cells = [cell if isinstance(cell, float | int) else _plain(cell) for cell in column.tolist()]
    return pd.Series(cells, column.index, dtype=object)


def _plain(cell: Any) -> object:
    if isinstance(cell, str):
        return inert(cell)
    if is_conversation(cell):
        messages = as_messages(cell) if isinstance(cell[0], Turn) else list(map(dict, cell))
        return json.dumps(messages, ensure_ascii=False, default=_listed)
    if isinstance(cell, dict):
        return json.dumps(cell, ensure_ascii=False, default=_listed)
    return cell


def _listed(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)
