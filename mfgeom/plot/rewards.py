"""The reward-vector figures: a cosine by layer beside its nulls, and a bank of concepts against two axes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from mfgeom.plot.curves import lines
from mfgeom.plot.style import GREY, axes, legend, plain

LABEL_GAP = 0.055
"""The least distance between two labels, as a share of the axes' height."""


def reward_cosine(result: xr.Dataset, measure: str, no_structure: float, ax: Axes | None = None) -> Axes:
    """One measure of `rewards.compare`: both models with their intervals, over the first one's null."""
    models = result.sel(measure=measure).drop_sel(model="change")
    ax = lines(models["cosine"], low=models["low"], high=models["high"], label="Cosine", key=None, ax=ax)
    curves = list(ax.lines)
    null = models.isel(model=0)
    ax.fill_between(null["layer"], null["null_low"], null["null_high"], color=GREY, alpha=0.13, lw=0, zorder=0)
    baseline = ax.axhline(no_structure, color="black", linestyle=":", linewidth=1)
    labels = [*models["model"].to_numpy(), "permuted labels", "no structure"]
    legend(ax, [*curves, Patch(color=GREY, alpha=0.2, lw=0), baseline], labels, below=True)
    ax.set_ylim(-1.03, 1.03)
    return ax


def bank_scatter(
    result: xr.Dataset, ratings: Mapping[str, float] | None = None, label: str = "Rating", ax: Axes | None = None
) -> Axes:
    """The result of `bank_scatter`, coloured by any ratings, with its line and that of random concepts.

    The two highest and lowest on each axis are named, with the nearest to the origin and the furthest from
    the line.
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
