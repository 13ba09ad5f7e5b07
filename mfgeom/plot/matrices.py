"""Heat maps."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps, colors
from matplotlib.axes import Axes

from mfgeom.core.errors import MfgeomError
from mfgeom.plot.style import MOST_LABELS, axes, plain_log, ticks

MOST_ANNOTATED = 8


def matrix(
    values: xr.DataArray,
    *,
    label: str = "",
    limit: float | None = None,
    log: bool = False,
    between: tuple[float, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A two-dimensional result as a heat map. Missing cells are grey.

    Args:
        values: The result.
        label: Of the colour bar.
        limit: The scale runs from minus this to this. By default, the largest size.
        log: Use a logarithmic scale, up to `limit`.
        between: Use a plain scale between these two values.
        ax: Where to draw. By default, a new figure.

    Returns:
        The Axes.
    """
    if values.ndim != 2:
        raise MfgeomError(f"A heat map has two dimensions, not {values.dims}. Choose the rest with `.sel(...)`.")
    ax, data = axes(ax, (5.2, 4.2)), values.to_numpy()
    finite = abs(data[np.isfinite(data)])
    limit = limit or float(finite.max(initial=0)) or 1.0
    norm: Any = colors.LogNorm(finite.min(initial=limit / 2), limit) if log else colors.Normalize(-limit, limit)
    norm = norm if between is None else colors.Normalize(*between)
    shades = colormaps["cividis" if log or between else "RdBu_r"].with_extremes(bad="#E4E4E4")
    image = ax.imshow(data, cmap=shades, norm=norm, aspect="auto", interpolation="nearest")
    bar = ax.figure.colorbar(image, ax=ax, label=label, fraction=0.05, pad=0.03)
    if log:
        plain_log(bar.ax.yaxis, norm.vmax / norm.vmin)
    rows, columns = (values[dim].to_numpy() for dim in values.dims)
    slant: dict[str, Any] = (
        {} if columns.dtype.kind in "iuf" else {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    )
    size = 9 if max(data.shape) <= 12 else 7
    ax.set_xticks(*ticks(columns, MOST_LABELS if slant else 16), fontsize=size, **slant)
    ax.set_yticks(*ticks(rows), fontsize=size)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    if max(data.shape) <= MOST_ANNOTATED:
        for row, column in np.argwhere(np.isfinite(data)):
            dark = np.dot(shades(norm(data[row, column]))[:3], [0.3, 0.6, 0.1]) < 0.5
            text = f"{data[row, column]:.2f}"
            ax.text(column, row, text, ha="center", va="center", fontsize=7.5, color="white" if dark else "black")
    return ax


def cosine_matrix(cosines: xr.DataArray, ax: Axes | None = None) -> Axes:
    """Draw cosines as a heat map from -1 to 1.

    Args:
        cosines: One layer of `cosine` or `corrected_cosine`.
        ax: Where to draw. By default, a new figure.

    Returns:
        The Axes.
    """
    return matrix(cosines, label="Cosine", limit=1, ax=ax)


def fragility_map(result: xr.Dataset, ax: Axes | None = None) -> Axes:
    """Draw the critical sigma by layer of injection and of readout.

    A plus marks a cell that the largest sigma does not bring down.

    Args:
        result: From `steering.in_pass_fragility`.
        ax: Where to draw. By default, a new figure.

    Returns:
        The Axes.
    """
    unit = "RMS units" if result.attrs["scale"] == "rms" else "raw"
    ax = matrix(result["critical_sigma"], label=f"Critical sigma ({unit})", log=True, ax=ax)
    rows, columns = np.nonzero(result["censored"].to_numpy())
    ax.scatter(columns, rows, marker="+", color="black", s=25, linewidths=0.8)
    ax.set(xlabel="Layer read", ylabel="Layer of injection")
    return ax
