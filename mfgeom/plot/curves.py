"""Lines along layers, doses or training steps, with optional bands."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from mfgeom.core.storage.results import stack
from mfgeom.plot.style import COLOURS, GREY, MARKERS, PALETTE, KeyPlace, Role, axes, colours, legend, plain_log

DASHES = ["-", "--", "-.", (0, (1, 1))]
"""Lines of one role have one colour, so these tell them apart."""


class Series(NamedTuple):
    """A curve for `banded`: what it is, its values, and the edges of its band if it has one."""

    role: Role
    values: xr.DataArray
    low: xr.DataArray | None = None
    high: xr.DataArray | None = None


def lines(
    values: xr.DataArray,
    x: str = "layer",
    *,
    low: xr.DataArray | None = None,
    high: xr.DataArray | None = None,
    label: str | None = None,
    reference: float | None = None,
    key: KeyPlace | None = "right",
    log: bool = False,
    gaps: bool = True,
    roles: Sequence[Role] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """One line along `x` for each entry of the other dimension, if there is one.

    Args:
        values: Over `x` and at most one more dimension. More lines than colours are drawn faintly, without a key.
        x: The dimension along the horizontal axis.
        low: The lower edge of a band around each line.
        high: Its upper edge.
        label: The vertical axis's label; by default the name of `values`.
        reference: The height of a dotted line.
        key: `right`, `below` or None. A line with no values is left out of it.
        log: Whether the vertical axis is logarithmic.
        gaps: Whether missing values break a line.
        roles: What each line is, which sets its colour: `observed`, `corrected`, `control`, `null` or `ceiling`.
        ax: Where to draw; by default a new figure.

    Returns:
        The axes.
    """
    ax = axes(ax)
    series = next((dim for dim in values.dims if dim != x), None)
    count = 1 if series is None else values.sizes[series]
    handles = []
    for index, colour in enumerate(colours(count, roles)):
        pick = {} if series is None else {series: index}
        look: dict[str, Any] = {"color": COLOURS["observed"], "alpha": 0.35, "linewidth": 0.6}
        if count <= len(PALETTE):
            look = {
                "color": colour,
                "marker": MARKERS[index],
                "markersize": 3,
                "linestyle": _dashes(index, roles),
            }
            if low is not None and high is not None:
                ax.fill_between(values[x], low.isel(pick), high.isel(pick), color=look["color"], alpha=0.15, lw=0)
        line = values.isel(pick) if gaps else values.isel(pick).dropna(x)
        handles += ax.plot(line[x], line, **look)
    if reference is not None:
        ax.axhline(reference, color=GREY, linestyle=":", linewidth=1, zorder=0)
    if log and (values > 0).any():
        ax.set_yscale("log")
        plain_log(ax.yaxis, float(values.max() / values.where(values > 0).min()))
    if values[x].dtype.kind in "iu":
        ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    ax.set(xlabel=_title(x), ylabel=label or _title(values.name or ""))
    if series is not None and key is not None and count <= len(PALETTE):
        drawn = values.notnull().any(x).to_numpy()
        legend(ax, compress(handles, drawn), values[series].to_numpy()[drawn], below=key == "below")
    return ax


def side_by_side(series: dict[str, xr.DataArray]) -> xr.DataArray:
    """Stack named curves for `lines` or `dots`. One that lacks an axis of the others is constant along it.

    Args:
        series: The curves, by the name that the legend shows.

    Returns:
        One array, with the further axis `series`.
    """
    parts = xr.broadcast(*(values.reset_coords(drop=True) for values in series.values()))
    return stack("series", dict(zip(series, parts, strict=True)))


def banded(curves: Mapping[str, Series], x: str = "layer", key: KeyPlace | None = "below", **options: Any) -> Axes:
    """Named curves in the colours of their roles. The other arguments are those of `lines`."""
    middle = side_by_side({name: curve.values for name, curve in curves.items()})
    blank = xr.full_like(middle.isel(series=0, drop=True), float("nan"), dtype=float)
    low = side_by_side({name: blank if curve.low is None else curve.low for name, curve in curves.items()})
    high = side_by_side({name: blank if curve.high is None else curve.high for name, curve in curves.items()})
    return lines(middle, x, low=low, high=high, key=key, roles=[curve.role for curve in curves.values()], **options)


def against_null(result: xr.Dataset, ax: Axes | None = None, key: KeyPlace = "right", **more: xr.DataArray) -> Axes:
    """The result of `regime`: the mean cosine and its null by layer, with any `more` named curves.

    Args:
        result: What `regime` returns, with `low` and `high` if there is an interval.
        ax: Where to draw; by default a new figure.
        key: `right` or `below`.
        **more: Further curves. One with a role in its name, such as `ceiling`, gets that role's colour; any other
            is drawn as a control.

    Returns:
        The axes.
    """
    curves = {
        "mean cosine": Series("observed", result["mean_cosine"], result.get("low"), result.get("high")),
        "label-flip null": Series("null", result["null_mean"], result["null_low"], result["null_high"]),
    }
    for name, values in more.items():
        named_roles = [role for role in COLOURS if role in name]
        curves[name.replace("_", " ")] = Series(named_roles[0] if named_roles else "control", values)
    return banded(curves, label="Cosine", key=key, ax=ax)


def _dashes(index: int, roles: Sequence[Role] | None) -> Any:
    """A null starts out dashed, so that a line under it still shows."""
    if roles is None:
        return DASHES[index % 2]
    first = 1 if roles[index] == "null" else 0
    earlier = roles[:index].count(roles[index])
    return DASHES[(first + earlier) % len(DASHES)]


def _title(name: object) -> str:
    return str(name).replace("_", " ").capitalize()
