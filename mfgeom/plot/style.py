"""One look for every figure, and users' text kept as text."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.font_manager import get_font_names
from matplotlib.rcsetup import cycler
from matplotlib.ticker import LogLocator, NullFormatter
from matplotlib.transforms import ScaledTranslation

from mfgeom.core.errors import MfgeomError
from mfgeom.core.storage.files import PathLike, atomic

DPI = 200
Role = Literal["observed", "corrected", "control", "null", "ceiling"]
KeyPlace = Literal["right", "below"]
GREY = "#777777"
COLOURS: dict[Role, str] = {
    "observed": "#0072B2",
    "corrected": "#009E73",
    "control": "#E69F00",
    "null": GREY,
    "ceiling": "#000000",
}
"""Each has one meaning in every figure. They are from Okabe and Ito's colour-blind-safe palette."""
PALETTE = ["#CC6677", "#332288", "#88CCEE", "#882255", "#999933", "#AA4499", "#8C510A", "#BBAAEE"]
"""For things of one kind, such as concepts or models. None of these is the colour of a role."""
MARKERS = ["o", "s", "^", "D", "v", "P", "X", "*"]
LONGEST_LABEL = 32
MOST_LABELS = 30
_OTHER_SCRIPTS = ["Noto Sans", "Noto Sans CJK JP", "Arial Unicode MS", "Microsoft YaHei", "Noto Emoji", "Symbola"]


def style() -> dict[Any, Any]:
    """Get the look of the reports' figures. PDF text stays editable TrueType, as journals ask.

    Returns:
        Settings for `matplotlib.rc_context`.
    """
    return {
        "font.family": ["DejaVu Sans", *(name for name in _OTHER_SCRIPTS if name in get_font_names())],
        "font.size": 9,
        "axes.titlesize": 10,
        "axes.titlelocation": "left",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.prop_cycle": cycler(color=PALETTE),
        "lines.linewidth": 1.4,
        "pdf.fonttype": 42,
        "ps.fonttype": 42,  # The PDF writer reads this too, and otherwise embeds the font again for a minus sign.
    }


def colours(count: int, roles: Sequence[Role] | None = None) -> list[str]:
    """The colours of `count` series: those of their `roles`, or else of `PALETTE`. A lone one is observed."""
    if roles is None:
        return [COLOURS["observed"]] if count == 1 else [PALETTE[index % len(PALETTE)] for index in range(count)]
    if len(roles) != count:
        raise MfgeomError(f"There are {count} series and {len(roles)} roles. Give one role for each series.")
    return [COLOURS[role] for role in roles]


def axes(ax: Axes | None, size: tuple[float, float] = (6.4, 3.4)) -> Axes:
    """`ax`, or a new pyplot figure's axes."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    # The first figure starts the backend. Inside the context, a notebook's settings would be undone on the way out.
    figure = pyplot.figure(figsize=size, layout="constrained")
    with rc_context(style()):
        return figure.subplots()


def save(ax: Axes, path: PathLike) -> None:
    """Write a figure.

    Args:
        ax: Any Axes of the figure, as every plotting function returns.
        path: The file to write. Its ending, such as `.png` or `.pdf`, names the format.
    """
    with rc_context(style()), atomic(path) as scratch:
        ax.get_figure(root=True).savefig(scratch, format=Path(path).suffix[1:], dpi=DPI)  # type: ignore[union-attr]


def plain(text: object) -> str:
    """A label that matplotlib will not read as maths. A long one loses its middle, marked by an ellipsis."""
    label = " ".join(str(text).split())
    if len(label) > LONGEST_LABEL:
        label = f"{label[: LONGEST_LABEL // 2]}\u2026{label[-(LONGEST_LABEL // 2 - 1) :]}"
    return label.replace("$", r"\$")


def legend(ax: Axes, handles: Iterable[Any], labels: Iterable[object], below: bool = False) -> None:
    """A legend outside the axes, where it can cover no data."""
    names = [plain(label) for label in labels]
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1.01, 1)}
    if below:
        longest = max(map(len, names), default=0)
        columns = max(1, min(3, 44 // (longest + 5)))  # About 44 characters fit across, and a marker takes 5.
        # The ticks and the axis's label take this many inches, however tall the axes are.
        lowered = ax.transAxes + ScaledTranslation(0, -0.48, ax.figure.dpi_scale_trans)
        place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": lowered}
        place |= {"ncols": columns, "columnspacing": 1.0}
    ax.legend(list(handles), names, borderaxespad=0, frameon=False, fontsize=8, **place)


def plain_log(axis: Axis, ratio: float) -> None:
    """Label a log axis whose values span this ratio as 2, 5, 10, and not in powers."""
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if ratio < 300 else (1,)))
    axis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())


def ticks(labels: Iterable[object], most: int = MOST_LABELS) -> tuple[list[int], list[str]]:
    """Tick positions and labels, thinned to as many as can be read."""
    names = [plain(label) for label in labels]
    step = math.ceil(len(names) / most)
    return list(range(0, len(names), step)), names[::step]
