"""Estimates with their intervals, one row each."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from mfgeom.plot.style import GREY, MARKERS, KeyPlace, Role, axes, colours, legend, ticks


def dots(
    values: xr.DataArray,
    y: str = "concept",
    *,
    low: xr.DataArray | None = None,
    high: xr.DataArray | None = None,
    label: str = "",
    reference: float | None = None,
    key: KeyPlace = "right",
    roles: Sequence[Role] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A row for each entry of `y`, holding a dot for each entry of the other dimension, if there is one.

    Args:
        values: Over `y` and at most one more dimension.
        y: The dimension whose entries are the rows.
        low: The lower end of each dot's interval.
        high: Its upper end.
        label: The horizontal axis's label.
        reference: Where a dotted line stands.
        key: `right` or `below`.
        roles: What each series is, which sets its colour, as in `lines`.
        ax: Where to draw; by default a new figure.

    Returns:
        The axes.
    """
    ax = axes(ax)
    series = next((dim for dim in values.dims if dim != y), None)
    count = 1 if series is None else values.sizes[series]
    handles = []
    for index, colour in enumerate(colours(count, roles)):
        pick = {} if series is None else {series: index}
        rows = np.arange(values.sizes[y]) + 0.6 * ((index + 0.5) / count - 0.5)
        marker = MARKERS[index % len(MARKERS)]
        if low is not None and high is not None:
            ax.hlines(rows, low.isel(pick), high.isel(pick), color=colour, linewidth=1.2)
        handles += ax.plot(values.isel(pick), rows, marker, color=colour, markersize=4.5 if len(rows) < 40 else 2)
    if reference is not None:
        ax.axvline(reference, color=GREY, linestyle=":", linewidth=1, zorder=0)
    ax.set_yticks(*ticks(values[y].to_numpy()), fontsize=9 if values.sizes[y] <= 12 else 7)
    ax.set(xlabel=label, ylim=(values.sizes[y] - 0.5, -0.5))
    if series is not None:
        legend(ax, handles, values[series].to_numpy(), below=key == "below")
    return ax
