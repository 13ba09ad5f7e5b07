"""The results of `steering.specificity`."""

from typing import Literal

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from mfgeom.core.choices import TermName
from mfgeom.core.errors import MfgeomError, require_choice
from mfgeom.plot.curves import lines
from mfgeom.plot.dots import dots
from mfgeom.plot.matrices import matrix
from mfgeom.plot.style import COLOURS, KeyPlace, axes, legend

TERMS = {
    "specificity": "Specificity (nats)",
    "on_target": "On-target effect (nats)",
    "off_target": "Off-target effect (nats)",
    "contrast": "Target minus distractor (nats)",
    "kl": "KL from baseline (nats)",
}


def dose_response(
    summary: xr.Dataset,
    term: TermName | Literal["kl"] | None = None,
    layer: int | None = None,
    key: KeyPlace | None = "right",
    ax: Axes | None = None,
) -> Axes:
    """Draw a term against the dose, with a line for each concept.

    Args:
        summary: `specificity` of a sweep that adds.
        term: What to draw. By default, the term that was tested.
        layer: By default, the middle one.
        key: Where the legend goes, or None for no legend.
        ax: Where to draw. By default, a new figure.

    Returns:
        The Axes.
    """
    if "dose" not in summary.dims:
        raise MfgeomError("An ablation has no doses. Use `plot.against_controls` for it.")
    term = term or summary.attrs["tested"]
    require_choice("term", term, TERMS)
    here = _at(summary, layer).sortby("dose")
    bounds = {side: here[f"{term}_{side}"] for side in ("low", "high") if f"{term}_{side}" in here}
    reference = summary.attrs["kl_budget"] if term == "kl" else 0.0
    ax = lines(here[term], "dose", label=TERMS[term], reference=reference, key=key, ax=ax, **bounds)  # type: ignore[arg-type]
    ax.set(xlabel=f"Dose ({summary.attrs['scale']})", title=f"Layer {int(here['layer'])}")
    return ax


def against_controls(summary: xr.Dataset, layer: int | None = None, ax: Axes | None = None) -> Axes:
    """Draw each concept's tested effect and its interval, over the range of its controls.

    Args:
        summary: From `specificity`, at one dose, as in `summary.sel(dose=0.2)`.
        layer: By default, the middle one.
        ax: Where to draw. By default, a new figure.

    Returns:
        The Axes.
    """
    here, term = _at(summary, layer), summary.attrs["tested"]
    if "dose" in here.dims:
        raise MfgeomError("Choose one dose first, as in `summary.sel(dose=0.2)`.")
    ax = axes(ax)
    dots(here[term], low=here[f"{term}_low"], high=here[f"{term}_high"], label=TERMS[term], reference=0, ax=ax)
    if "null_low" in here:
        rows, nulls = np.arange(here.sizes["concept"]), here["null"].to_numpy().tolist()
        handles, height = [ax.lines[0]], 0.75 / len(nulls)
        for place, null in enumerate(nulls):
            low, high = (here[f"null_{side}"].sel(null=null) for side in ("low", "high"))
            middle = rows - 0.375 + (place + 0.5) * height
            look = {"color": COLOURS["null"], "alpha": 0.6 - 0.2 * place}
            handles.append(ax.barh(middle, high - low, height, low, zorder=0, linewidth=0, **look))  # type: ignore[arg-type]
        ax.use_sticky_edges = False
        legend(ax, handles, ["observed", *nulls], below=True)
    ax.set_title(f"Layer {int(here['layer'])}")
    return ax


def effect_matrix(summary: xr.Dataset, layer: int | None = None, ax: Axes | None = None) -> Axes:
    """Draw the effect of editing each concept on each concept's targets.

    Args:
        summary: From `specificity`, at one dose, as in `summary.sel(dose=0.2)`.
        layer: By default, the middle one.
        ax: Where to draw. By default, a new figure.

    Returns:
        The Axes.
    """
    here = _at(summary, layer)
    ax = matrix(here["matrix"].transpose("concept", ...), label="Change in log-probability", ax=ax)
    ax.set(xlabel="Prompts about", ylabel="Direction edited", title=f"Layer {int(here['layer'])}")
    return ax


def _at(summary: xr.Dataset, layer: int | None) -> xr.Dataset:
    if "layer" not in summary.dims:
        return summary
    layers = summary["layer"].to_numpy().tolist()
    chosen = layers[(len(layers) - 1) // 2] if layer is None else layer
    require_choice("layer", chosen, layers)
    return summary.sel(layer=chosen)
