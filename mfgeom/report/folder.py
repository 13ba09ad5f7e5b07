"""An output folder that holds exactly one run, and whatever else the user keeps there.

1. A new run is staged in full, in a folder of its own.
2. The old run is moved aside, with any other file in the way. Only files that the new run repeats are replaced.
3. A manifest lists the new files with their hashes, which later show what the user has edited.
4. The new files are moved in, `summary.json` last.

So a kill can leave part of one run, never parts of two, and a folder with a summary is complete.
"""

import json
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath

from filelock import FileLock, Timeout

from mfgeom.core.errors import MfgeomError, listing
from mfgeom.core.storage.files import PathLike, atomic, hash_file, set_aside

MANIFEST = ".mfgeom-manifest.json"
FORMAT_VERSION = 2
SUMMARY = "summary.json"
PAGE = "report.html"
_STAGING = ".mfgeom-staging-"
_LOCK = ".mfgeom-lock"
_READ_BACK = (".json", ".nc", ".safetensors")
"""The kinds of file that a comparison reads."""


def require_usable(out: PathLike) -> None:
    """Refuse, before any work, a folder where a run could not go or would displace someone else's report."""
    folder = Path(out)
    require_writable(folder)
    ours = written(folder)
    names = (PAGE, SUMMARY, "directions.safetensors")
    if foreign := [name for name in names if name not in ours and (folder / name).exists()]:
        raise MfgeomError(
            f"{folder} already holds {listing(foreign)}, which mfgeom did not write. Move it, or choose another --out."
        )
    for part in {(folder / name).parent for name in ours}:
        if part.is_dir():
            require_writable(part)


def require_writable(folder: Path) -> None:
    """Try a write, since permission bits say nothing of read-only mounts or quotas. Nothing is left behind."""
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.is_symlink() or path.exists())
        if not nearest.is_dir():
            kind = "a file" if nearest.exists() else "a broken link"
            raise MfgeomError(f"{nearest} is {kind}, so the output cannot go to {folder}. Choose another --out.")
        missing = [part for part in folder.absolute().parts[len(nearest.absolute().parts) :] if part != ".."]
        with tempfile.TemporaryDirectory(prefix=".mfgeom-trial-", dir=nearest) as trial:
            Path(trial, *missing).mkdir(parents=True, exist_ok=True)
            Path(trial, *missing, SUMMARY).write_bytes(b"{}")
    except OSError as error:
        raise MfgeomError(f"Nothing can be written to {folder} ({error.strerror}). Choose another --out.") from error


@contextmanager
def staged(out: PathLike) -> Iterator[Path]:
    """Yield an empty folder, whose files take the previous run's place in `out` when the block ends."""
    folder = Path(out)
    folder.mkdir(parents=True, exist_ok=True)
    private = folder / f"{_STAGING}{uuid.uuid4().hex}"
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, private, ignore_errors=True)
        with FileLock(folder / _LOCK):
            _remove_abandoned(folder)
            (private / "files").mkdir(parents=True)
            stack.enter_context(FileLock(private / _LOCK))
        yield private / "files"
        with FileLock(folder / _LOCK):
            _publish(private / "files", folder)


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def is_complete(folder: Path) -> bool:
    """Whether all of a run's files are there, and those that mfgeom reads back are undamaged."""
    ours = written(folder)
    if SUMMARY not in ours or not all((folder / name).is_file() for name in ours):
        return False
    return all(ours[name] in (None, hash_file(folder / name)) for name in ours if name.endswith(_READ_BACK))


def written(folder: Path) -> dict[str, str | None]:
    """The files that mfgeom wrote here, with their hashes. Version 1 of the manifest recorded none."""
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        version = int(manifest["format_version"])
        if version > FORMAT_VERSION:
            raise MfgeomError(f"{folder} was written by a newer mfgeom. Upgrade, or choose another --out.")
        hashes = dict.fromkeys(manifest["files"]) if version == 1 else dict(manifest["files"])
        return {name: hashes[name] for name in hashes if not Path(name).anchor and ".." not in Path(name).parts}
    except FileNotFoundError:
        return {}
    except MfgeomError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise MfgeomError(
            f"{folder / MANIFEST} is damaged, so the old run cannot be told apart. Choose another --out."
        ) from error


def _remove_abandoned(folder: Path) -> None:
    """A living run holds the lock of its staging folder. A killed one has lost it."""
    for staging in folder.glob(f"{_STAGING}*"):
        with suppress(Timeout, OSError):
            with FileLock(staging / _LOCK, timeout=0):
                pass
            shutil.rmtree(staging)


def _publish(staging: Path, folder: Path) -> None:
    new = {name: hash_file(staging / name) for name in files_in(staging)}
    old = written(folder)
    present = [name for name in old if (folder / name).is_file()]
    # The page alone holds the date, so it does not count.
    if old.keys() == new.keys() and all(old[name] == new[name] for name in new if name != PAGE):
        displaced, what = [name for name in present if hash_file(folder / name) != old[name]], "edited files"
    else:
        displaced, what = present, "earlier run"
    displaced += _in_the_way(folder, [name for name in new if name not in present])
    if displaced:
        aside = set_aside(folder, sorted(displaced, key=lambda name: name != SUMMARY), what if old else "files")
        if old and what == "earlier run":
            shutil.copyfile(folder / MANIFEST, aside / MANIFEST)
    (folder / SUMMARY).unlink(missing_ok=True)
    with atomic(folder / MANIFEST) as scratch:
        scratch.write_text(json.dumps({"format_version": FORMAT_VERSION, "files": new}), encoding="utf-8")
    for name in sorted(new, key=lambda name: name == SUMMARY):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(folder / name)


def _in_the_way(folder: Path, names: list[str]) -> list[str]:
    """Whatever has one of these names already, and files that have the name of one of their folders."""
    parents = {str(parent) for name in names for parent in PurePosixPath(name).parents}
    taken = [name for name in names if (folder / name).exists()]
    return taken + [name for name in parents if (folder / name).is_file()]
