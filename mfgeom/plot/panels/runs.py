"""Figures that set several runs side by side."""

from collections.abc import Mapping, Sequence

import xarray as xr
from matplotlib.axes import Axes

from mfgeom.plot.curves import Series, banded, lines
from mfgeom.plot.matrices import matrix
from mfgeom.plot.style import KeyPlace


def by_depth(labelled: Mapping[str, xr.DataArray], log: bool, *panels: Axes) -> None:
    """A panel for each measure, with a line for each model."""
    for ax, (label, values) in zip(panels, labelled.items(), strict=True):
        key: KeyPlace | None = "right" if ax is panels[-1] else None
        lines(values, "relative_depth", label=label, log=log, gaps=False, key=key, ax=ax)


def correlations(values: xr.DataArray, ax: Axes) -> None:
    """The result of `matrix_agreement`."""
    matrix(values, label="Correlation", limit=1, ax=ax)


def trajectory(
    result: xr.Dataset, x: str, shown: Sequence[Sequence[str]], labels: Mapping[str, str], *panels: Axes
) -> None:
    """Quantities along the training axis `x`, with their intervals. `shown` names those of each panel."""
    for ax, names in zip(panels, shown, strict=True):
        curves = {}
        for name in names:
            own = result.sel(quantity=name)
            series = Series("null" if name == "null" else "observed", own["estimate"], own["low"], own["high"])
            curves[labels.get(name, "Label-flip null").lower()] = series
        label = "Dimensions" if "effective_dim" in names else labels[names[0]]
        banded(curves, x, label=label, key="below" if len(names) > 1 else None, ax=ax)
