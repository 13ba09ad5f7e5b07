"""Writing files so that a killed run leaves either the old file or the new one."""

import hashlib
import json
import os
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import date
from itertools import count
from pathlib import Path

from platformdirs import user_cache_path

from mfgeom.core.errors import MfgeomError

PathLike = str | os.PathLike[str]
EARLIER = "earlier"
"""The folder, inside an output folder, for whatever a later run displaced."""


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block ends without an error."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        scratch.touch()
        usual = scratch.stat().st_mode
        yield scratch
        with suppress(OSError):  # Some file systems have no modes.
            scratch.chmod(usual)  # safetensors makes its files private, whatever the umask.
        scratch.replace(target)
    finally:
        with suppress(OSError):
            scratch.unlink()


def set_aside(folder: Path, names: Iterable[str], what: str) -> Path:
    """Move these files or folders to a new folder within `folder`, tell the user, and return that folder."""
    numbered = (folder / EARLIER / f"{date.today()}-{number}" for number in count(1))
    aside = next(path for path in numbered if not path.exists())
    print(f"Moved the {what} in {folder} to {aside}", file=sys.stderr)
    for name in names:
        (aside / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).replace(aside / name)
    return aside


def hash_file(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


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
