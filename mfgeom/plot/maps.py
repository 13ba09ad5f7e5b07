"""Where a direction is used: by layer, and by head."""

import numpy as np
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from mfgeom.core.errors import require_choice
from mfgeom.plot.causal import label_of
from mfgeom.plot.curves import lines
from mfgeom.plot.matrices import matrix
from mfgeom.plot.style import GREY, legend, plain
from mfgeom.stats.pvalues import ALPHA


def slope_map(summary: xr.Dataset, ax: Axes | None = None) -> Axes:
    """The tested term by concept and layer. A black dot marks each `specific` or `effective` cell.

    One concept is drawn as a curve with its 95% interval, over the range of the random directions.

    Args:
        summary: `specificity` of `slopes`, or of a sweep at one dose.
        ax: Where to draw. By default, a new figure.

    Returns:
        The Axes.
    """
    term = summary.attrs["tested"]
    label, passed = label_of(summary, term), summary["cell_verdict"].isin(["specific", "effective"])
    if summary.sizes["concept"] == 1:
        one = summary.isel(concept=0)
        ax = lines(one[term], low=one[f"{term}_low"], high=one[f"{term}_high"], label=label, reference=0, ax=ax)
        key: dict[str, Artist] = {"the direction": ax.lines[0], "its 95% interval": ax.collections[0]}
        if "null_low" in one:
            low, high = (one[f"null_{side}"].sel(null="random") for side in ("low", "high"))
            key["random directions"] = ax.fill_between(one["layer"], low, high, color=GREY, alpha=0.2, lw=0, zorder=0)
        dots = ax.plot(one["layer"], one[term].where(passed.isel(concept=0)), "o", color="black", markersize=5)
        key |= {"passes every test": dots[0]} if passed.any() else {}
        legend(ax, key.values(), key)
        return ax
    ax = matrix(summary[term].transpose("concept", "layer"), label=label, ax=ax)
    _mark(ax, passed.transpose("concept", "layer"))
    ax.set_xlabel("Layer")
    return ax


def head_map(result: xr.Dataset, concept: str | None = None, ax: Axes | None = None) -> Axes:
    """One concept's shares by component and layer. A dot marks each one with a corrected p of at most 0.05.

    Args:
        result: From `writers` or `readers`.
        concept: By default, the first.
        ax: Where to draw. By default, a new figure.

    Returns:
        The Axes.
    """
    names = result["concept"].to_numpy().tolist()
    concept = names[0] if concept is None else concept
    require_choice("concept", concept, names)
    here = result.sel(concept=concept).transpose("component", "layer", ...)
    ax = matrix(here["share"], label="Gap (activation units)" if "gap" in here else "Slope (nats a dose)", ax=ax)
    if "p" in here:
        _mark(ax, here["p"] <= ALPHA)
    ax.set(xlabel="Layer", title=plain(concept))
    return ax


def _mark(ax: Axes, cells: xr.DataArray) -> None:
    """A cell that shows its number gets the dot in a corner."""
    rows, columns = np.nonzero(cells.to_numpy())
    shift = 0.33 if ax.texts else 0.0
    ax.scatter(columns + shift, rows - shift, s=9, color="black", edgecolors="white", linewidths=0.4)
