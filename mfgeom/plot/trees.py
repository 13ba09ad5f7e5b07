"""Dendrograms."""

import xarray as xr
from matplotlib.axes import Axes
from scipy.cluster import hierarchy

from mfgeom.plot.style import COLOURS, MOST_LABELS, axes, ticks

MOST_SUPPORTED = 12


def dendrogram(tree: xr.Dataset, ax: Axes | None = None) -> Axes:
    """Draw a tree of concepts, with each clade's bootstrap support if it has any.

    Args:
        tree: From `mg.dendrogram`.
        ax: Where to draw. By default, a new figure.

    Returns:
        The Axes.
    """
    ax, linkage = axes(ax, (4.6, 3.4)), tree["linkage"].to_numpy()
    order = hierarchy.leaves_list(linkage)
    places = {int(leaf): (0.0, float(place)) for place, leaf in enumerate(order)}
    for merge, (left, right, height, _) in enumerate(linkage):
        (left_x, left_y), (right_x, right_y) = places[int(left)], places[int(right)]
        width = 1.3 if len(order) <= MOST_LABELS else 0.6
        ax.plot(
            [left_x, height, height, right_x], [left_y, left_y, right_y, right_y], color=COLOURS["observed"], lw=width
        )
        places[len(order) + merge] = (height, (left_y + right_y) / 2)
        if "support" in tree and len(order) <= MOST_SUPPORTED and merge < len(linkage) - 1:
            text = f"{float(tree['support'][merge]):.0%}"
            where = places[len(order) + merge]
            ax.annotate(text, where, (-3, 0), textcoords="offset points", ha="right", va="center", fontsize=7.5)
    ax.set_yticks(*ticks(tree["concept"].to_numpy()[order]), fontsize=9 if len(order) <= 12 else 7)
    ax.set(xlabel=f"Ward distance on {tree.attrs['distance']}", ylim=(len(order) - 0.5, -0.5))
    ax.set_xlim(left=0)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    return ax
