"""Sections to files: netCDF and CSV results, figures, summary.json and one self-contained HTML page."""

import base64
import json
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import numpy as np
import xarray as xr
from matplotlib.figure import Figure as Canvas
from matplotlib.layout_engine import ConstrainedLayoutEngine

from mfgeom import plot
from mfgeom.core.display import progress
from mfgeom.core.provenance import public_name, versions
from mfgeom.core.storage.results import save_result
from mfgeom.data.exchange.tidy import export_csv
from mfgeom.plot.style import COLOURS, DPI
from mfgeom.report.folder import PAGE, SUMMARY
from mfgeom.report.glossary import Glossary
from mfgeom.studies.section import Figure, Section
from mfgeom.studies.wording import number

FORMAT_VERSION = 1
MOST_CSV_VALUES = 50_000


@dataclass
class Report:
    title: str
    subtitle: str
    sections: Sequence[Section]
    settings: Mapping[str, Any]
    """Shown at the end of the page, and stored in the summary and in every result."""
    notes: Sequence[str] = ()
    skipped: Mapping[str, str] = field(default_factory=dict)
    lead: str = ""
    """A sentence that comes before the verdicts: the answer in brief, or why some verdicts seem to disagree."""

    def summary(self) -> dict[str, Any]:
        return _plain(
            {
                "format_version": FORMAT_VERSION,
                "settings": {**self.settings, "versions": versions()},
                "lead": self.lead,
                "notes": self.notes,
                "skipped": self.skipped,
                "headlines": [
                    {"analysis": part.name, **asdict(row)} for part in self.sections for row in part.headlines
                ],
                **{
                    part.name: {**part.summary, "findings": part.findings, "skipped": part.skipped}
                    for part in self.sections
                },
            }
        )


def write(report: Report, folder: Path) -> None:
    """Write everything into an empty folder; `folder.staged` gives one."""
    recorded = {key: report.settings[key] for key in ("model", "revision", "protocol") if key in report.settings}
    figures = [figure for section in report.sections for figure in section.figures]
    for section in report.sections:
        for name, dirs in section.directions.items():
            dirs.save(folder / f"{name}.safetensors")
        for name, result in section.results.items():
            save_result(_without_paths(result.assign_attrs({**recorded, **result.attrs})), folder / f"{name}.nc")
            variables = result.values() if isinstance(result, xr.Dataset) else [result]
            if sum(variable.size for variable in variables) <= MOST_CSV_VALUES:
                export_csv(result, folder / "tables" / f"{name}.csv")
    images = {}
    with progress("Figures", len(figures), "figure") as bar:
        for figure in figures:
            images[figure.name] = _draw(figure, folder / "figures")
            bar.update()
    pages = jinja2.Environment(loader=jinja2.PackageLoader("mfgeom.report", "."), autoescape=True, trim_blocks=True)
    pages.filters["cell"] = lambda value: number(value) if isinstance(value, float) else value
    summary, glossary = report.summary(), Glossary()
    pages.filters["linked"] = glossary.link
    page = pages.get_template("report.html.jinja").render(
        report=report,
        glossary=glossary,
        images=images,
        colours=COLOURS,
        settings=summary["settings"],
        date=datetime.now(UTC).date(),
    )
    (folder / PAGE).write_text(page, encoding="utf-8")
    (folder / SUMMARY).write_text(json.dumps(summary, indent=1, allow_nan=False), encoding="utf-8")


def _without_paths(result: xr.Dataset | xr.DataArray) -> xr.Dataset | xr.DataArray:
    """A result that is built on those of mfgeom 0.1.0 may have inherited a model's whole path."""
    result = result.copy()
    for part in (result, *(result.data_vars.values() if isinstance(result, xr.Dataset) else ())):
        if "model" in part.attrs:
            part.attrs = {**part.attrs, "model": public_name(str(part.attrs["model"]))}
    return result


def _draw(figure: Figure, folder: Path) -> str:
    """Save a figure as PNG and PDF, and return the PNG as base64."""
    folder.mkdir(exist_ok=True)
    with matplotlib.rc_context(plot.style()), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        canvas = Canvas(figsize=figure.size, layout="constrained", dpi=DPI)
        figure.draw(*canvas.subplots(*figure.panels, squeeze=False).flat)
        ConstrainedLayoutEngine().execute(canvas)  # Once for both files, and without the trial drawing of `savefig`.
        canvas.set_layout_engine(None)
        canvas.savefig(folder / f"{figure.name}.png")
        canvas.savefig(folder / f"{figure.name}.pdf", metadata={"CreationDate": None})
    return base64.b64encode((folder / f"{figure.name}.png").read_bytes()).decode()


def _plain(value: Any) -> Any:
    """JSON values. Missing numbers become null."""
    if isinstance(value, xr.DataArray | np.ndarray | np.generic):
        value = np.asarray(value).tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
