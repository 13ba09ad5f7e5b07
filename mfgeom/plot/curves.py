"""Lines along layers, doses or training steps, with optional bands."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from mfgeom.core.results import stack
from mfgeom.plot.style import COLOURS, GREY, MARKERS, PALETTE, Role, axes, colours, legend, plain_log


def lines(
    values: xr.DataArray,
    x: str = "layer",
    *,
    low: xr.DataArray | None = None,
    high: xr.DataArray | None = None,
    label: str | None = None,
    reference: float | None = None,
    key: str | None = "right",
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
                "linestyle": "--" if index % 2 else "-",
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
    """Several named curves as one array for `lines`. One that lacks an axis of the others is constant along it."""
    parts = xr.broadcast(*(values.reset_coords(drop=True) for values in series.values()))
    return stack("series", dict(zip(series, parts, strict=True)))


def against_null(result: xr.Dataset, ax: Axes | None = None, key: str = "right", **more: xr.DataArray) -> Axes:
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
    blank = xr.full_like(result["mean_cosine"], float("nan"))
    curves = {
        "mean cosine": (result["mean_cosine"], result.get("low", blank), result.get("high", blank)),
        "label-flip null": (result["null_mean"], result["null_low"], result["null_high"]),
        **{name.replace("_", " "): (values, blank, blank) for name, values in more.items()},
    }
    middle, low, high = (side_by_side({name: parts[i] for name, parts in curves.items()}) for i in range(3))
    others: list[Role] = [next((role for role in COLOURS if role in name), "control") for name in more]
    return lines(middle, low=low, high=high, label="Cosine", key=key, roles=["observed", "null", *others], ax=ax)


def _title(name: object) -> str:
    return str(name).replace("_", " ").capitalize()
