"""The report's figures of slopes, sweeps, judgement and components."""

from collections.abc import Sequence
from typing import Literal

import xarray as xr
from matplotlib.axes import Axes

from mfgeom.core.protocol import TermName
from mfgeom.plot.causal import against_controls, dose_response, effect_matrix
from mfgeom.plot.curves import lines, side_by_side
from mfgeom.plot.dots import dots
from mfgeom.plot.maps import head_map, slope_map
from mfgeom.plot.matrices import matrix


def read_and_used(accuracy: xr.DataArray | None, summary: xr.Dataset, *panels: Axes) -> None:
    if accuracy is not None and accuracy.sizes["concept"] == 1:
        ax = lines(accuracy.isel(concept=0), label="Held-out accuracy", reference=0.5, ax=panels[0])
        ax.set(title="Can be read", ylim=(min(0.4, float(accuracy.min()) - 0.05), 1.05))
    elif accuracy is not None:
        ax = matrix(accuracy.transpose("concept", "layer"), label="Held-out accuracy", between=(0.5, 1), ax=panels[0])
        ax.set(xlabel="Layer", title="Can be read")
    slope_map(summary, panels[-1]).set_title("Is used")


def slope_maps(summaries: dict[str, xr.Dataset], *panels: Axes) -> None:
    for ax, (title, summary) in zip(panels, summaries.items(), strict=True):
        slope_map(summary, ax).set_title(title)


def sweep_by_layer(summary: xr.Dataset, *panels: Axes) -> None:
    for index, layer in enumerate(summary["layer"].to_numpy().tolist()):
        has_matrix = len(panels) > summary.sizes["layer"]
        against_controls(summary, layer, panels[(1 + has_matrix) * index])
        if has_matrix:
            effect_matrix(summary, layer, panels[2 * index + 1])


def doses_by_layer(summary: xr.Dataset, *panels: Axes) -> None:
    layers = summary["layer"].to_numpy().tolist()
    beside: dict[str, list[TermName]] = {"specificity": ["off_target"], "contrast": ["contrast"]}
    second = beside.get(summary.attrs["tested"], [])
    terms: list[TermName | Literal["kl"]] = ["on_target", *second, "kl"]
    for index, ax in enumerate(panels):
        row, column = divmod(index, len(terms))
        dose_response(summary, terms[column], layers[row], "right" if index == len(terms) - 1 else None, ax)
        if second and column == 1:
            ax.sharey(panels[index - 1])
            ax.autoscale()


def judgement_by_layer(curves: dict[str, xr.DataArray], ax: Axes) -> None:
    lines(side_by_side(curves), label="Slope of the score (nats a dose)", reference=0, ax=ax)


def exact_effects(summaries: dict[str, xr.Dataset], *panels: Axes) -> None:
    for ax, (title, summary) in zip(panels, summaries.items(), strict=True):
        names = {"own items": "on_target", "others' items": "off_target", "lean": "bias"}
        shown = {label: name for label, name in names.items() if name in summary and summary[name].notnull().any()}
        middle = side_by_side({label: summary[name] for label, name in shown.items()})
        low = side_by_side({label: summary[f"{name}_low"] for label, name in shown.items()})
        high = side_by_side({label: summary[f"{name}_high"] for label, name in shown.items()})
        dots(middle, low=low, high=high, label="Change (nats)", reference=0, key="below", ax=ax).set_title(title)


def head_maps(result: xr.Dataset, concepts: Sequence[str], *panels: Axes) -> None:
    for concept, ax in zip(concepts, panels, strict=False):
        head_map(result, concept, ax)
    for ax in panels[len(concepts) :]:
        ax.set_axis_off()


def recalls(result: xr.Dataset, ax: Axes) -> None:
    bounds = {"low": result["low"], "high": result["high"], "reference": result.attrs["false_alarms"]}
    dots(result["estimate"], label="Recall", roles=["observed", "control"], ax=ax, **bounds).set_xlim(-0.02, 1.02)


def efficiency_by_layer(summaries: dict[str, xr.Dataset], ax: Axes) -> None:
    curves = side_by_side({name: own["efficiency"].isel(concept=0) for name, own in summaries.items()})
    lines(curves, label="Efficiency", reference=0, roles=["observed", "control"], ax=ax)
