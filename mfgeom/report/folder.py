"""An output folder that holds exactly one run, and whatever else the user keeps there.

A manifest lists the files that mfgeom wrote. A new run is staged in full, then the old run's files are removed,
and only then are the new ones moved in, `summary.json` last. So a kill can leave part of one run, never parts
of two, and a folder with a summary is complete.
"""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mfgeom.core.errors import MfgeomError, listing
from mfgeom.core.files import PathLike, atomic

MANIFEST = ".mfgeom-manifest.json"
FORMAT_VERSION = 1
SUMMARY = "summary.json"
_STAGING = ".mfgeom-staging-"


def require_usable(out: PathLike) -> None:
    """Refuse, before any work, a folder where a run could not go or would overwrite someone else's report."""
    folder = Path(out)
    blocker = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    if not blocker.is_dir():
        raise MfgeomError(f"{blocker} is a file, so the output cannot go to {folder}. Choose another --out.")
    _require_free(folder, ["report.html", SUMMARY, "directions.safetensors"])


@contextmanager
def staged(out: PathLike) -> Iterator[Path]:
    """Yield an empty folder, whose files replace the previous run's in `out` when the block ends."""
    folder = Path(out)
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob(f"{_STAGING}*"):
        shutil.rmtree(stale, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder) as scratch:
        yield Path(scratch)
        _publish(Path(scratch), folder)


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def is_complete(folder: Path) -> bool:
    written = _written(folder)
    return SUMMARY in written and all((folder / name).is_file() for name in written)


def _publish(staging: Path, folder: Path) -> None:
    new, old = sorted(files_in(staging), key=lambda name: name == SUMMARY), _written(folder)
    _require_free(folder, new)
    for name in sorted(old, key=lambda name: name != SUMMARY):
        (folder / name).unlink(missing_ok=True)
    with atomic(folder / MANIFEST) as scratch:
        scratch.write_text(json.dumps({"format_version": FORMAT_VERSION, "files": new}), encoding="utf-8")
    for name in new:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(folder / name)


def _require_free(folder: Path, names: list[str]) -> None:
    written = set(_written(folder))
    if foreign := [name for name in names if name not in written and (folder / name).exists()]:
        raise MfgeomError(
            f"{folder} already holds {listing(foreign)}, which mfgeom did not write. Move it, or choose another --out."
        )


def _written(folder: Path) -> list[str]:
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        names, version = list(manifest["files"]), manifest["format_version"]
    except FileNotFoundError:
        return []
    except (ValueError, KeyError, TypeError) as error:
        raise MfgeomError(
            f"{folder / MANIFEST} is damaged, so the old run cannot be told apart. Choose another --out."
        ) from error
    if version > FORMAT_VERSION:
        raise MfgeomError(f"{folder} was written by a newer mfgeom. Upgrade, or choose another --out.")
    return [name for name in names if not Path(name).is_absolute() and ".." not in Path(name).parts]
