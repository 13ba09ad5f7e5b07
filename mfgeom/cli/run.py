"""`mfgeom run`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from mfgeom.cli.options import Columns, Reading, StudyOptions
from mfgeom.cli.show import show
from mfgeom.core.errors import MfgeomError


def run(
    *,
    model: Annotated[str | None, Parameter(group="Model")] = None,
    hooks: Annotated[Path | None, Parameter(group="Model")] = None,
    revision: Annotated[str | None, Parameter(group="Model")] = None,
    out: Path = Path("mfgeom-report"),
    cache: bool = True,
    reading: Reading | None = None,
    study: StudyOptions | None = None,
    columns: Columns | None = None,
) -> None:
    """Analyse one model and write a report.

    Args:
        model: A hub id or a folder. Default: HuggingFaceTB/SmolLM2-135M.
        hooks: A hook config in TOML, which names a model and how to read it.
        revision: A branch, tag or commit on the hub.
        out: The folder for the report, results and figures.
        cache: Keep activations and partial sweeps on disk for later runs.
    """
    from mfgeom.report import runs

    study = study or StudyOptions()
    config = (reading or Reading()).config(model, hooks, revision=revision)
    report = runs.run(config, out, study.chosen, study.settings(columns or Columns()), cache=cache)
    show(report, out)
    if report.skipped and study.analyses and "all" not in map(str.lower, study.analyses):
        raise MfgeomError(
            " ".join(f"The analysis {name!r} could not run. {why}" for name, why in report.skipped.items())
        )
