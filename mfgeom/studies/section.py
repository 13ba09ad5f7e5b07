"""What an analysis hands to the report."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import xarray as xr

from mfgeom.core.directions import Directions
from mfgeom.core.errors import Unsupported
from mfgeom.core.vectors import Vectors
from mfgeom.steering.monitors.monitor import Monitor


@dataclass(frozen=True)
class Figure:
    name: str
    caption: str
    draw: Callable[..., object]
    """Takes one Axes for each panel."""
    panels: tuple[int, int] = (1, 1)
    size: tuple[float, float] = (7.2, 3.0)


@dataclass(frozen=True)
class Headline:
    """A finding that matters, as one row of the table that opens the report."""

    question: str
    """What was asked: "Do the foundations share an axis?"."""
    number: str
    """The answer, with its interval or p-value."""
    control: str
    """What it is judged against, with that number."""
    verdict: str
    """What follows, in a few words, and no more than the control tests."""

    def __post_init__(self) -> None:
        """Each cell starts and ends as a sentence does."""
        for name in ("number", "control", "verdict"):
            text = getattr(self, name).removesuffix(".")
            object.__setattr__(self, name, f"{text[:1].upper()}{text[1:]}.")


@dataclass
class Section:
    name: str
    title: str
    method: str = ""
    findings: list[str] = field(default_factory=list)
    """Plain sentences computed from the results. The most important comes first."""
    results: dict[str, xr.Dataset | xr.DataArray] = field(default_factory=dict)
    """Saved as `<name>.nc`, and as CSV when small."""
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    """By caption."""
    figures: list[Figure] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)
    """Goes to summary.json; arrays become lists."""
    skipped: list[str] = field(default_factory=list)
    directions: dict[str, Directions | Vectors | Monitor] = field(default_factory=dict)
    """Saved as `<name>.safetensors`."""
    headlines: list[Headline] = field(default_factory=list)
    """The page opens with those of all sections. Give one or two, or none, and do not repeat them as findings."""
    replies: pd.DataFrame | None = None
    """Prompts and their replies under some conditions, to show side by side."""
    code: str = ""
    """Lines that the reader may want to run next."""

    @contextmanager
    def part(self, what: str) -> Iterator[None]:
        """A part that the stimuli may not support. If they do not, the report says why and the rest goes on."""
        try:
            yield
        except Unsupported as reason:
            self.skipped.append(f"{what}: {reason}")


def run_analyses(analyses: Mapping[str, Callable[[Any], Section]], study: Any) -> tuple[list[Section], dict[str, str]]:
    """The sections of the analyses that ran, and the reason for each one that the study cannot support."""
    sections, skipped = [], {}
    for name, analyse in analyses.items():
        try:
            sections.append(analyse(study))
        except Unsupported as reason:
            skipped[name] = str(reason)
    return sections, skipped
