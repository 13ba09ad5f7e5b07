"""The results of `steering.specificity`."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from mfgeom.core.errors import MfgeomError, require_choice
from mfgeom.core.protocol import TermName
from mfgeom.plot.curves import lines
from mfgeom.plot.dots import dots
from mfgeom.plot.matrices import matrix
from mfgeom.plot.style import COLOURS, GREY, MARKERS, KeyPlace, axes, colours, legend
from mfgeom.stats.intervals import mean_interval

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
    *,
    beside: Mapping[str, xr.Dataset] | None = None,
) -> Axes:
    """Draw a term against the dose, with a line for each concept and a grey band for the random directions.

    For a judged task, it is the change in the rating against the KL that was measured. The KL has the dose's sign.

    Args:
        summary: `specificity` of a sweep that adds.
        term: What to draw. By default, the term that was tested.
        layer: By default, the middle one.
        key: Where the legend goes, or None for no legend.
        ax: Where to draw. By default, a new figure.
        beside: For a judged task, further results of `score` by name, such as that under a system prompt.

    Returns:
        The Axes.
    """
    if "dose" not in summary.dims:
        raise MfgeomError("An ablation has no doses. Use `plot.against_controls` for it.")
    term = term or summary.attrs["tested"]
    require_choice("term", term, TERMS)
    here = _at(summary, layer).sortby("dose")
    if 0 not in here["dose"]:  # No dose has no effect.
        here = here.reindex(dose=sorted([0, *here["dose"].values]))
    here = here[[name for name in here if here[name].dtype.kind == "f"]].where(here["dose"] != 0, 0)
    if summary.attrs.get("task") == "judged" and term != "kl":
        return _against_kl(here, term, beside or {}, key, axes(ax))
    bounds: dict[str, Any] = {side: here[f"{term}_{side}"] for side in ("low", "high") if f"{term}_{side}" in here}
    reference = summary.attrs.get("kl_budget") if term == "kl" else 0.0
    ax = lines(
        here[term],
        "dose",
        label=label_of(summary, term),
        reference=reference,
        key=key if here.sizes["concept"] > 1 else None,
        ax=ax,
        **bounds,
    )
    if term == summary.attrs["tested"]:
        _null_band(ax, here, here["dose"])
    ax.set(xlabel=f"Dose ({summary.attrs.get('scale', 'as given')})", title=f"Layer {int(here['layer'])}")
    return ax


def label_of(summary: xr.Dataset, term: str) -> str:
    is_slope = "kl" not in summary and summary.attrs.get("edit") != "ablate"
    if summary.attrs.get("task") == "judged" and term != "kl":
        label = "Own rating less the others'" if term == "specificity" else "Change in the rating"
        return label + ", a dose" * is_slope
    return TERMS[term].replace("nats", "nats a dose") if is_slope else TERMS[term]


def _against_kl(here: xr.Dataset, term: str, beside: Mapping[str, xr.Dataset], key: KeyPlace | None, ax: Axes) -> Axes:
    """A small edit's effect goes with the square root of its KL, so the axis does too."""
    kl, count = here["kl"] * np.sign(here["dose"]), here.sizes["concept"]
    handles: dict[str, Any] = {}
    for place, colour in enumerate(colours(count)):
        own, x = here.isel(concept=place), kl.isel(concept=place)
        name = "the edit" if count == 1 else own["concept"].item()
        handles[name] = _point(
            ax, x, own[term], own[f"{term}_high"] - own[term], color=colour, fmt=f"-{MARKERS[place % len(MARKERS)]}"
        )
    for place, (name, own) in enumerate(beside.items()):
        change, _, highest = mean_interval(own["effect"])
        colour = COLOURS["null"] if name.startswith("random") else COLOURS["control"]
        handles[name] = _point(
            ax, own["kl"].mean(), change, highest - change, color=colour, fmt=MARKERS[(1 + place) % len(MARKERS)]
        )
    ax.set_xscale("function", functions=(lambda x: np.sign(x) * abs(x) ** 0.5, lambda x: np.sign(x) * x**2))
    if term == here.attrs["tested"] and (band := _null_band(ax, here, kl.mean("concept"))):
        handles["random directions"] = band
    ax.axhline(0, color=GREY, linestyle=":", linewidth=1, zorder=0)
    ax.set_xticks(_kl_ticks(*ax.get_xlim()))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.set(xlabel="KL from the unedited model (nats a reply; left of 0, subtracted)", ylabel=label_of(here, term))
    if key is not None and len(handles) > 1:
        legend(ax, handles.values(), handles, below=key == "below")
    return ax


def _kl_ticks(low: float, high: float) -> list[float]:
    """Round numbers that lie far enough apart on a square-root axis for their labels not to touch."""
    gap, sizes = (abs(low) ** 0.5 + abs(high) ** 0.5) / 10, [0.0]
    for size in (1, 4, 16, 64, 256, 2, 8, 32, 0.5, 0.1, 0.01):
        if all(abs(size**0.5 - taken**0.5) >= gap for taken in sizes):
            sizes.append(size)
    return sorted({sign * size for size in sizes for sign in (1, -1) if low <= sign * size <= high})


def _point(ax: Axes, x: xr.DataArray, y: xr.DataArray | float, error: xr.DataArray | float, **look: Any) -> Any:
    return ax.errorbar(np.atleast_1d(x), np.atleast_1d(y), np.atleast_1d(error), markersize=5, elinewidth=0.9, **look)


def _null_band(ax: Axes, here: xr.Dataset, x: xr.DataArray) -> Any:
    """From zero to each dose at which random directions were run."""
    if "null_low" not in here:
        return None
    random = here.sel(null="random")
    low, high = random["null_low"].min("concept"), random["null_high"].max("concept")
    known = low.notnull().to_numpy()
    return ax.fill_between(x[known], low[known], high[known], color=GREY, alpha=0.25, lw=0, zorder=0)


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
    dots(
        here[term],
        low=here[f"{term}_low"],
        high=here[f"{term}_high"],
        label=label_of(summary, term),
        reference=0,
        ax=ax,
    )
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
    ax = matrix(
        here["matrix"].transpose("concept", ...),
        label="Change in the rating" if summary.attrs.get("task") == "judged" else "Change in log-probability",
        ax=ax,
    )
    ax.set(xlabel="Prompts about", ylabel="Direction edited", title=f"Layer {int(here['layer'])}")
    return ax


def _at(summary: xr.Dataset, layer: int | None) -> xr.Dataset:
    if "layer" not in summary.dims:
        return summary
    layers = summary["layer"].to_numpy().tolist()
    chosen = layers[(len(layers) - 1) // 2] if layer is None else layer
    require_choice("layer", chosen, layers)
    return summary.sel(layer=chosen)
