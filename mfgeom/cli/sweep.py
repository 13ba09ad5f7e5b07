"""`mfgeom sweep` and `mfgeom compare`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from mfgeom.cli.options import SEVERAL, Columns, Flag, Reading, StudyOptions
from mfgeom.cli.show import show, table
from mfgeom.core.errors import MfgeomError

MODEL = Parameter(group="Model")


def sweep(
    *,
    models: Annotated[list[str] | None, SEVERAL, MODEL, Parameter(alias="--model")] = None,
    hooks: Annotated[list[Path] | None, SEVERAL, MODEL] = None,
    revisions: Annotated[list[str] | None, SEVERAL, MODEL] = None,
    out: Path = Path("mfgeom-sweep"),
    scheduler: str | None = None,
    drop_downloads: Flag = False,
    cache: bool = True,
    reading: Reading | None = None,
    study: StudyOptions | None = None,
    columns: Columns | None = None,
) -> None:
    """Analyse many models or revisions, one folder each, and compare them. Run it again to resume.

    Args:
        models: Hub ids or folders.
        hooks: Hook configs in TOML. One with `revisions` gives a job for each.
        revisions: Revisions to run of every model.
        out: The folder for the jobs and their comparison.
        scheduler: The address of a dask scheduler. Default: run here, one job at a time.
        drop_downloads: Delete each checkpoint that the sweep fetched, once its job ends.
        cache: Keep activations and partial sweeps on disk for later runs.
    """
    from mfgeom.report.folder import require_usable
    from mfgeom.report.jobs import run_many

    reading, study = reading or Reading(), study or StudyOptions()
    sources = [*((model, None) for model in models or []), *((None, file) for file in hooks or [])]
    configs = [reading.config(*source, revisions=tuple(revisions) if revisions else None) for source in sources]
    settings = study.settings(columns or Columns())
    require_usable(out)
    jobs = run_many(
        configs, out, study.chosen, settings, scheduler=scheduler, drop_downloads=drop_downloads, cache=cache
    )
    table(["job", "status", "error"], jobs[["name", "status", "error"]].itertuples(index=False))
    failed = jobs["status"] == "failed"
    if (~failed).sum() > 1:
        compare(*jobs["folder"][~failed], out=out)
    if failed.any():
        raise MfgeomError(f"{failed.sum()} of {len(jobs)} jobs failed. Run the same command again to retry only those.")


def compare(*folders: Path, out: Path = Path("mfgeom-comparison")) -> None:
    """Compare finished runs: along training if their names differ only in a step, otherwise across models.

    Args:
        folders: Folders that `mfgeom run` or `mfgeom sweep` wrote.
        out: The folder for the comparison.
    """
    from mfgeom.report.compare import compare as compare_runs

    show(compare_runs(folders, out), out)
