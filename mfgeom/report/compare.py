"""A comparison report from the folders of finished runs."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError, listing
from mfgeom.core.files import PathLike
from mfgeom.core.results import load_result
from mfgeom.models.checkpoints import step_of
from mfgeom.report.folder import SUMMARY, require_usable, staged
from mfgeom.report.write import Report, write
from mfgeom.studies.comparison import Run, across_models
from mfgeom.studies.trajectory import trajectory

_RESULTS = ("accuracy", "regime", "spectrum", "geometry_draws", "pooled_fragility")
_MUST_MATCH = ("data_hash", "protocol", "site", "pooling", "start_token", "estimator", "weights")


def compare(folders: Iterable[PathLike], out: PathLike) -> Report:
    """What `mfgeom compare` does.

    Runs whose folder names differ only in a training step (`step2000`, `checkpoint-500`) make a trajectory.
    Any others are compared as different models.
    """
    paths = [Path(folder).resolve() for folder in folders]
    if len(set(paths)) < 2 or Path(out).resolve() in paths:
        raise MfgeomError("A comparison needs the folders of at least two runs, and an output folder of its own.")
    require_usable(out)
    unique = len({path.name for path in paths}) == len(paths)
    names = [path.name if unique else f"{path.parent.name}/{path.name}" for path in paths]
    settings = [_settings(path) for path in paths]
    for key in _MUST_MATCH:
        if len(values := {str(found.get(key)) for found in settings}) > 1:
            raise MfgeomError(
                f"These runs differ in {key} ({', '.join(sorted(values))}), so they cannot be compared. Run them alike."
            )
    runs = [_run(path, found) for path, found in zip(paths, settings, strict=True)]
    steps = {step: run for name, run in zip(names, runs, strict=True) if (step := step_of(name)) is not None}
    families = {re.split(r"step|checkpoint", name)[0] for name in names}
    shapes = {(run.dirs.layers, run.dirs.values.shape) for run in runs}
    if len(steps) == len(runs) and len(families) == len(shapes) == 1:
        title, section = f"Geometry along {len(runs)} checkpoints", trajectory(steps)
    else:
        title, section = (f"Geometry across {len(runs)} models", across_models(dict(zip(names, runs, strict=True))))
    shared = {key: settings[0][key] for key in _MUST_MATCH if key in settings[0]}
    listed = [f"{name}: {run.dirs.provenance.describe()}" for name, run in zip(names, runs, strict=True)]
    report = Report(title, f"Concepts: {listing(runs[0].dirs.concepts)}.", [section], {**shared, "runs": listed})
    with staged(out) as staging:
        write(report, staging)
    return report


def _settings(folder: Path) -> dict[str, Any]:
    if not ((folder / SUMMARY).is_file() and (folder / "directions.safetensors").is_file()):
        raise MfgeomError(f"{folder} holds no finished run. Name a folder that `mfgeom run` wrote.")
    return json.loads((folder / SUMMARY).read_bytes())["settings"]


def _run(folder: Path, settings: dict[str, Any]) -> Run:
    results = {name: load_result(folder / f"{name}.nc") for name in _RESULTS if (folder / f"{name}.nc").is_file()}
    return Run(Directions.load(folder / "directions.safetensors"), results, settings["model_layers"])
