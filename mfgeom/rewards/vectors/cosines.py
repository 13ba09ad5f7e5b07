"""The Mold and Gold vectors, and the paper's cosines between them."""

import itertools
from collections.abc import Mapping
from typing import Any

import xarray as xr

from mfgeom.core.errors import MfgeomError, listing
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.storage.results import stack
from mfgeom.core.vectors import Vectors
from mfgeom.geometry.cosines import cosine
from mfgeom.geometry.means.differences import centred, common_reference, one_vs_rest
from mfgeom.rewards.mazes.maze import TILES

NO_STRUCTURE = {"one_vs_rest": -0.5, "common_reference": 0.5}
"""What each cosine comes to when the class means differ by sampling noise alone."""
ORTHOGONAL = {"one_vs_rest": -0.8, "common_reference": 0.0}
"""What each comes to when Mold and Gold lie equally far from Path, at a right angle. Opposition is below this."""


@in_full_precision
def geometry(class_means: Mapping[str, Any] | Vectors) -> xr.Dataset:
    """The paper's cosines between the Mold and Gold vectors, by layer.

    A cosine is NaN where a vector is zero. Mind `NO_STRUCTURE`: three unrelated classes do not give 0.

    Args:
        class_means: The means of `mold`, `gold` and `path`: from `mg.class_means`, or one `[layer, d_model]` tensor
            for each, by name.

    Returns:
        - `one_vs_rest_cosine`: between Mold and Gold, each against the other two classes (its Equation 1).
        - `common_reference_cosine`: between Mold and Gold, each against Path (its Equation 3).
        - `centred_cosine` `(layer, pair)`: between the class means, less the mean of the three.

    >>> result = geometry({"mold": [[1, 0, 0]], "gold": [[0, 1, 0]], "path": [[0, 0, 1]]})
    >>> [round(result[f"{name}_cosine"].item(), 3) for name in NO_STRUCTURE]
    [-0.5, 0.5]
    """
    means = _of_tiles(class_means)
    among = cosine(centred(means).directions())
    pairs = {f"{a}-{b}": _between(among, a, b) for a, b in itertools.combinations(TILES, 2)}
    return xr.Dataset(
        {
            "one_vs_rest_cosine": _between(cosine(one_vs_rest(means).directions())),
            "common_reference_cosine": _between(cosine(common_reference(means, "path").directions())),
            "centred_cosine": stack("pair", pairs).transpose(..., "pair"),
        },
        attrs=among.attrs,
    )


@in_full_precision
def reward_vectors(class_means: Mapping[str, Any] | Vectors) -> Vectors:
    """The Mold and Gold vectors of Equation 1. From a maze-naive model, they are the control vectors.

    Args:
        class_means: The means of `mold`, `gold` and `path`, as for `geometry`.

    Returns:
        The vectors `mold` and `gold`: each class's mean minus the mean of the other two.
    """
    return one_vs_rest(_of_tiles(class_means)).select(TILES[:2])


def _of_tiles(class_means: Mapping[str, Any] | Vectors) -> Vectors:
    names = class_means.concepts if isinstance(class_means, Vectors) else tuple(class_means)
    if set(names) != set(TILES):
        raise MfgeomError(
            f"The classes must be exactly mold, gold and path, none of them empty; found: {listing(names) or 'none'}."
        )
    return (class_means if isinstance(class_means, Vectors) else Vectors.from_mapping(class_means)).select(TILES)


def _between(cosines: xr.DataArray, first: str = "mold", second: str = "gold") -> xr.DataArray:
    return cosines.sel(concept=first, other=second, drop=True)
