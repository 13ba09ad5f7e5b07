"""Writing files so that a killed run leaves either the old file or the new one."""

import hashlib
import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from mfgeom.core.errors import MfgeomError

PathLike = str | os.PathLike[str]


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block ends without an error."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def existing_file(path: PathLike) -> Path:
    file = Path(path).expanduser()
    if not file.is_file():
        cause = "is a folder, not a file" if file.is_dir() else "was not found: there is no such file"
        raise MfgeomError(f"{file} {cause}. Check the path.")
    return file


def cache_folder() -> Path:
    """`$MFGEOM_CACHE`, or else the user's cache folder. Everything in it can be deleted."""
    return Path(os.environ.get("MFGEOM_CACHE") or user_cache_path("mfgeom"))


@contextmanager
def cache_or_scratch(cache: bool) -> Iterator[Path]:
    """The cache folder, or else an empty one that lasts as long as the block."""
    if cache:
        yield cache_folder()
    else:
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)


def digest(*parts: object) -> str:
    """A short, stable hash of JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]
