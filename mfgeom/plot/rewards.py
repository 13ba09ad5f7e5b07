"""The reward-vector figures: cosines by layer, and a bank of concepts against two axes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from mfgeom.plot.curves import lines
from mfgeom.plot.dots import dots
from mfgeom.plot.style import GREY, Role, axes, legend, plain

LABEL_GAP = 0.055
"""The least distance between two labels, as a share of the axes' height."""


def reward_cosine(
    result: xr.Dataset, measure: str, no_structure: float, ax: Axes | None = None, orthogonal: float | None = None
) -> Axes:
    """Each model's noise-corrected cosine between Mold and Gold by layer, with its intervals.

    Args:
        result: From `rewards.compare`.
        measure: `one_vs_rest` or `common_reference`.
        no_structure: Where to draw the cosine of three classes that are equally far apart.
        ax: Where to draw. Default: a new figure.
        orthogonal: Where to draw the cosine of orthogonal offsets from Path, if at all.

    Returns:
        The axes.
    """
    models = result.sel(measure=measure, model=~_is_change(result))
    ax = _corrected_lines(models, "Corrected cosine", ax)
    handles, labels = list(ax.lines), list(models["model"].to_numpy())
    for level, name, dashes in ((no_structure, "no structure", ":"), (orthogonal, "orthogonal", "-.")):
        if level is not None:
            handles.append(ax.axhline(level, color="black", linestyle=dashes, linewidth=0.8))
            labels.append(name)
    legend(ax, handles, labels, below=True)
    ax.set_ylim(-1.03, 1.03)
    return ax


def reward_change(result: xr.Dataset, measure: str, ax: Axes | None = None) -> Axes:
    """The differences in one measure of `rewards.compare`, by layer."""
    changes = result.sel(measure=measure, model=_is_change(result))
    ax = _corrected_lines(changes, "Difference in corrected cosine", ax)
    controls = result["model"].sel(model=~_is_change(result))[1:]
    legend(ax, ax.lines, [f"minus {name}" for name in controls.to_numpy()], below=True)
    ax.axhline(0, color=GREY, linestyle=":", linewidth=1, zorder=0)
    return ax


def vector_slopes(result: xr.Dataset, ax: Axes | None = None) -> Axes:
    """One concept of `vector_effects`: the reward vector's slope by layer, beside its control's."""
    low, high = result["slope_low"], result["slope_high"]
    roles: list[Role] = ["observed", *["control"] * (result.sizes["vectors"] - 1)]  # type: ignore[list-item]
    return lines(result["slope"], low=low, high=high, label="Slope", reference=0, key="below", roles=roles, ax=ax)


def valence_by_layer(result: xr.Dataset, ax: Axes | None = None) -> Axes:
    """Each model's `rho` from `valence_order`, over the band of the first one's random directions."""
    ax = lines(result["rho"], label="Spearman's rho", key=None, roles=_roles(result), ax=ax)
    null = result.isel(model=0)
    band = ax.fill_between(null["layer"], null["random_low"], null["random_high"], color=GREY, alpha=0.2, lw=0)
    legend(ax, [*ax.lines, band], [*result["model"].to_numpy(), "random directions"])
    return ax


def battery_cosines(result: xr.Dataset, *panels: Axes) -> None:
    """Each model's `battery_alignment`, with a panel for Mold and one for Gold on one scale."""
    for axis, ax in zip(result["axis"].to_numpy(), panels, strict=True):
        own, roles = result.sel(axis=axis), _roles(result)
        dots(own["cosine"], low=own["low"], high=own["high"], reference=0, key="below", roles=roles, ax=ax)
        ax.set_xlabel(f"Cosine with {axis}")
    panels[0].sharex(panels[1])
    panels[1].autoscale(axis="x")


def bank_scatter(
    result: xr.Dataset, ratings: Mapping[str, float] | None = None, label: str = "Rating", ax: Axes | None = None
) -> Axes:
    """Draw a bank of concepts against two axes, with its line and that of random concepts.

    The two highest and lowest on each axis are named, with the nearest to the origin and the furthest from the line.

    Args:
        result: From `mg.bank_scatter`.
        ratings: Numbers to colour the concepts by.
        label: The colour bar's label.
        ax: Where to draw. By default, a new figure.

    Returns:
        The Axes.
    """
    ax = axes(ax, (4.8, 4.2))
    x, y = result["cosine"].transpose("axis", "concept").to_numpy()
    names = result["concept"].to_numpy().tolist()
    points = ax.scatter(x, y, s=14, edgecolors=GREY, linewidths=0.3, zorder=2, **_colours(names, ratings or {}))
    if ratings:
        ax.figure.colorbar(points, ax=ax, label=plain(label), location="top", shrink=0.5, aspect=25, anchor=(1, 0))
    reach = 1.08 * max(abs(x).max(), abs(y).max())
    along = np.array([x.min(), x.max()])
    fitted = ax.plot(along, float(result["intercept"]) + float(result["slope"]) * along, color="black", lw=1)
    random = ax.plot(along, float(result["axis_cosine"]) * along, color="black", lw=1, linestyle=":")
    legend(ax, [*fitted, *random], ["least squares", "random concepts"], below=True)
    first, second = (f"Cosine with {plain(name)}" for name in result["axis"].to_numpy())
    # The extra width is for the names, which stand in a column on each side.
    ax.set(xlim=(-1.8 * reach, 1.8 * reach), ylim=(-reach, reach), xlabel=first, ylabel=second)
    ax.locator_params(nbins=5)
    named = {names.index(name) for name in result["extreme"].isel(rank=slice(2)).to_numpy().ravel()}
    named |= {int(np.hypot(x, y).argmin()), int(np.nan_to_num(abs(result["residual"].to_numpy())).argmax())}
    for left in (True, False):
        side = sorted((index for index in named if (x[index] < 0) == left), key=lambda index: y[index])
        _name_column(ax, [(names[index], x[index], y[index]) for index in side], left)
    return ax


def _is_change(result: xr.Dataset) -> xr.DataArray:
    return result["model"].str.startswith("change")


def _corrected_lines(result: xr.Dataset, label: str, ax: Axes | None) -> Axes:
    low, high = result["corrected_low"], result["corrected_high"]
    roles = _roles(result, "corrected")
    return lines(result["corrected"], low=low, high=high, label=label, key=None, roles=roles, ax=ax)


def _roles(result: xr.Dataset, first: Role = "observed") -> list[Role]:
    """Whatever follows the first model is a control."""
    return [first if index == 0 else "control" for index in range(result.sizes["model"])]


def _colours(names: list[str], ratings: Mapping[str, float]) -> dict[str, Any]:
    if not ratings:
        return {"color": GREY}
    return {"c": [ratings.get(name, np.nan) for name in names], "cmap": "RdBu", "plotnonfinite": True}


def _name_column(ax: Axes, points: list[tuple[str, float, float]], left: bool) -> None:
    """Each name stands as near its point's height as the others allow."""
    bottom, top = ax.get_ylim()
    steps = LABEL_GAP * np.arange(len(points))
    wanted = np.array([(y - bottom) / (top - bottom) for *_, y in points])
    heights = np.maximum.accumulate(wanted - steps).clip(0.03, 0.97 - steps.max(initial=0)) + steps
    for (name, x, y), height in zip(points, heights, strict=True):
        ax.annotate(
            plain(name),
            (x, y),
            (0.015 if left else 0.985, height),
            textcoords="axes fraction",
            ha="left" if left else "right",
            va="center",
            fontsize=7,
            arrowprops={"arrowstyle": "-", "color": GREY, "lw": 0.4, "relpos": (int(left), 0.5), "shrinkA": 1},
        )
