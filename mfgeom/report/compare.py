"""A comparison report from the folders of finished runs."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError, listing
from mfgeom.core.storage.files import EARLIER, PathLike
from mfgeom.core.storage.results import load_result
from mfgeom.models.identity.checkpoints import Checkpoint
from mfgeom.report.folder import SUMMARY, require_usable, staged, written
from mfgeom.report.write import Report, write
from mfgeom.studies.comparison import Run, across_models
from mfgeom.studies.section import Section
from mfgeom.studies.trajectory import trajectory

_RESULTS = ("accuracy", "regime", "spectrum", "geometry_draws", "pooled_fragility")
_MUST_MATCH = ("data_hash", "protocol", "site", "pooling", "clip", "skip_tokens", "start_token", "estimator", "weights")


def compare(folders: Iterable[PathLike], out: PathLike) -> Report:
    """What `mfgeom compare` does.

    Runs whose folder names differ only in a point of training (`step2000`, `checkpoint-500`, `stage2-step10`,
    `main`) make a trajectory. Any others are compared as different models.

    Args:
        folders: The folders of finished runs. What else a pattern such as `sweep/*` matches is left out:
            plain files, and the sweep's own figures, tables and earlier runs.
        out: The folder for the comparison.

    Returns:
        The report that was written.
    """
    given = dict.fromkeys(Path(folder).resolve() for folder in folders)
    paths = [path for path in given if not _is_beside_runs(path, Path(out).resolve())]
    if len(paths) < 2 or Path(out).resolve() in paths:
        raise MfgeomError("A comparison needs the folders of at least two runs, and an output folder of its own.")
    require_usable(out)
    unique = len({path.name for path in paths}) == len(paths)
    names = [path.name if unique else f"{path.parent.name}/{path.name}" for path in paths]
    settings = [_settings(path) for path in paths]
    for key in _MUST_MATCH:
        values = {str(found.get(key) or None) for found in settings}
        if len(values) > 1:
            raise MfgeomError(
                f"These runs differ in {key} ({', '.join(sorted(values))}), so they cannot be compared. Run them alike."
            )
    runs = [_run(path, found) for path, found in zip(paths, settings, strict=True)]
    points = {point: run for name, run in zip(names, runs, strict=True) if (point := Checkpoint.named(name))}
    families = {point.family for point in points}
    shapes = {(run.dirs.layers, run.dirs.values.shape) for run in runs}
    if len(points) == len(runs) and len(families) == len(shapes) == 1:
        title = f"Geometry along {len(runs)} checkpoints"
        section = _trajectory(points)
    else:
        title = f"Geometry across {len(runs)} models"
        section = across_models(dict(zip(names, runs, strict=True)))
    shared = {key: settings[0][key] for key in _MUST_MATCH if key in settings[0]}
    listed = [f"{name}: {run.dirs.provenance.describe()}" for name, run in zip(names, runs, strict=True)]
    report = Report(title, f"Concepts: {listing(runs[0].dirs.concepts)}.", [section], {**shared, "runs": listed})
    with staged(out) as staging:
        write(report, staging)
    return report


def _is_beside_runs(path: Path, out: Path) -> bool:
    """Whether this is a file, or a folder that mfgeom wrote and that is not one model's run."""
    if path.is_file():
        return True
    if not path.is_dir() or (path / "directions.safetensors").is_file():
        return False
    is_comparison = path == out or (SUMMARY in written(path) and "directions.safetensors" not in written(path))
    return is_comparison or path.name in {EARLIER, *(name.partition("/")[0] for name in written(path.parent))}


def _trajectory(runs: dict[Checkpoint, Run]) -> Section:
    """Each stage counts its steps afresh, and `main` has none. Only their order is known then."""
    points = sorted(runs)
    if len({(point.is_final, point.stage, point.branch) for point in points}) == 1:
        return trajectory({point.step: runs[point] for point in points})
    places = dict(enumerate(points, start=1))
    return trajectory({n: runs[point] for n, point in places.items()}, {n: point.label for n, point in places.items()})


def _settings(folder: Path) -> dict[str, Any]:
    if not ((folder / SUMMARY).is_file() and (folder / "directions.safetensors").is_file()):
        raise MfgeomError(f"{folder} holds no finished run. Name a folder that `mfgeom run` wrote.")
    try:
        return dict(json.loads((folder / SUMMARY).read_bytes())["settings"])
    except (ValueError, KeyError, TypeError) as error:
        raise MfgeomError(f"{folder / SUMMARY} is damaged. Run that model again.") from error


def _run(folder: Path, settings: dict[str, Any]) -> Run:
    results = {name: load_result(folder / f"{name}.nc") for name in _RESULTS if (folder / f"{name}.nc").is_file()}
    return Run(Directions.load(folder / "directions.safetensors"), results, settings["model_layers"])
