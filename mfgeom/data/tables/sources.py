"""Turning a file, a folder, a DataFrame or a Dataset into one table."""

import codecs
import gzip
import io
import json
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from mfgeom.core.errors import MfgeomError, listing
from mfgeom.core.limits import MAX_FILE_BYTES, require_within
from mfgeom.core.storage.files import PathLike, existing_file
from mfgeom.data.tables.grids import IsHeader, read_delimited, read_workbook
from mfgeom.data.tables.labels import are_splits
from mfgeom.data.tables.records import read_json, read_object
from mfgeom.data.tables.table import Table, key, numbered, require_rows, stack

EXTENSIONS = (".csv", ".tsv", ".txt", ".xlsx", ".json", ".jsonl", ".ndjson", ".parquet")


@dataclass(frozen=True)
class Reader:
    """How to read sources: which row is a header, and what the user said about encoding and sheet."""

    is_header: IsHeader
    encoding: str | None = None
    sheet: str | None = None

    def table(self, source: Any) -> Table:
        if parts := named_parts(source):
            if not are_splits(parts):
                raise MfgeomError(f"Expected one table or its splits, but got the parts {listing(parts)}.")
            return stack({split: self.table(part) for split, part in parts.items()}, "split", "The data")
        if isinstance(source, str | os.PathLike):
            return self._file(_within_limit(source))
        if isinstance(source, Mapping):
            return read_object(dict(source), "the data")
        if isinstance(source, list | tuple):
            return read_object({"records" if source and isinstance(source[0], dict) else "text": source}, "the list")
        return _in_memory(source)

    def texts(self, source: Any) -> Table:
        """As `table`, but a .txt file has one text a line and no header."""
        if not (isinstance(source, str | os.PathLike) and _unpacked_name(Path(source)).suffix.lower() == ".txt"):
            return self.table(source)
        file = _within_limit(source)
        lines = [line.removesuffix("\n") for line in io.StringIO(self._decode(file), newline=None)]
        return numbered(pd.DataFrame({"text": lines}, range(1, len(lines) + 1), dtype=object), file.name, "line")

    def _file(self, file: Path) -> Table:
        match _unpacked_name(file).suffix.lower():
            case ".csv" | ".tsv" | ".txt":
                return read_delimited(self._decode(file), file.name, self.is_header, _has_mark(file))
            case ".json" | ".jsonl" | ".ndjson":
                return read_json(self._decode(file), file.name)
            case ".xlsx" | ".parquet" if _is_packed(file):
                raise MfgeomError(f"{file} is compressed twice, since its format compresses itself. Unpack it first.")
            case ".xlsx":
                return read_workbook(file, self.is_header, self.sheet)
            case ".parquet":
                return _parquet(file)
        raise MfgeomError(f"{file} is not in a known format. Save it as one of: {listing(EXTENSIONS)}.")

    def _decode(self, file: Path) -> str:
        """UTF-8, or what a byte-order mark says. Code pages cannot be told apart, so none is guessed."""
        data = _contents(file, MAX_FILE_BYTES + 1)
        require_within(f"unpacked bytes in {file}", len(data), MAX_FILE_BYTES, "Use a sample of its rows.")
        try:
            return data.decode(self.encoding or json.detect_encoding(data)).removeprefix("\ufeff")
        except LookupError as error:
            raise MfgeomError(f"Unknown encoding {self.encoding!r}. Try utf-8 or cp1252.") from error
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise MfgeomError(
                f"Line {line} of {file} is not {error.encoding.upper()} text. Save the file as UTF-8 "
                '(in Excel, "CSV UTF-8"), or name its `encoding`, such as cp1252 for Western Windows.'
            ) from error


def named_parts(source: Any) -> dict[str, Any]:
    """The files of a folder by stem, or the files or tables of a mapping. Empty for a single table."""
    if isinstance(source, str | os.PathLike) and Path(source).expanduser().is_dir():
        return _folder(Path(source).expanduser())
    if isinstance(source, Mapping) and all(
        isinstance(part, str | os.PathLike | pd.DataFrame) or hasattr(part, "to_pandas") for part in source.values()
    ):
        return {str(label): part for label, part in source.items()}
    return {}


def _folder(folder: Path) -> dict[str, Any]:
    """All but hidden files and documentation must be data, so that no class is left out unseen."""
    files: dict[str, Any] = {}
    for file in sorted(folder.iterdir()):
        if file.name.startswith((".", "~$")) or key(file.stem) in ("readme", "license", "licence"):
            continue
        name = _unpacked_name(file)
        if file.is_dir() or name.suffix.lower() not in EXTENSIONS or name.stem in files:
            raise MfgeomError(
                f"{folder} is a folder, so it must hold one file a class, but it also holds {file.name}. "
                "Move that away, or give the path of one file."
            )
        files[name.stem] = file
    if not files:
        raise MfgeomError(f"The folder {folder} is empty. Put one file a class in it, or give a file's path.")
    return files


def _is_packed(file: Path) -> bool:
    return file.suffix.lower() == ".gz"


def _unpacked_name(file: Path) -> Path:
    return file.with_suffix("") if _is_packed(file) else file


def _contents(file: Path, most: int) -> bytes:
    try:
        with gzip.open(file) if _is_packed(file) else file.open("rb") as opened:
            return opened.read(most if _is_packed(file) else min(most, file.stat().st_size))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise MfgeomError(f"{file} is cut short, damaged or not a gzip file ({error}). Fetch it again.") from error


def _has_mark(file: Path) -> bool:
    return _contents(file, 3) == codecs.BOM_UTF8


def _within_limit(path: PathLike) -> Path:
    file = existing_file(path)
    require_within(f"bytes in {file}", file.stat().st_size, MAX_FILE_BYTES, "Use a sample of its rows.")
    return file


def _parquet(file: Path) -> Table:
    try:
        with parquet.ParquetFile(file) as opened:
            require_rows(opened.metadata.num_rows)
            frame = opened.read().to_pandas(ignore_metadata=True, integer_object_nulls=True)
    except (pa.ArrowException, OSError) as error:
        raise MfgeomError(f"{file} is empty, damaged or not a Parquet file ({error}). Save it again.") from error
    frame = frame.loc[:, ~frame.columns.str.startswith("__index_level_")]
    return numbered(frame.set_axis(range(1, len(frame) + 1)), file.name)


def _in_memory(source: Any) -> Table:
    if not (hasattr(source, "__len__") and (isinstance(source, pd.DataFrame) or hasattr(source, "to_pandas"))):
        raise MfgeomError(f"Cannot read a {type(source).__name__}. Give a path, a DataFrame or a Dataset.")
    require_rows(len(source))
    frame = source if isinstance(source, pd.DataFrame) else source.to_pandas()
    named = [level for level in frame.index.names if level is not None and level not in frame]
    frame = (frame.reset_index(named) if named else frame).reset_index(drop=True)
    features = getattr(source, "features", {}) if frame is not source else {}
    for column, feature in features.items():
        if hasattr(feature, "names"):  # A ClassLabel stores numbers, and -1 for no label.
            frame[column] = frame[column].map(dict(enumerate(feature.names)))
    return numbered(frame, "the data", "the row at position")
