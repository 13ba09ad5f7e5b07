"""Ward dendrograms of concepts, with bootstrap support for their clades."""

import numpy as np
import xarray as xr
from jaxtyping import Float
from scipy.cluster import hierarchy

from mfgeom.core.errors import MfgeomError, Unsupported
from mfgeom.geometry.cosines import square


def dendrogram(cosines: xr.DataArray, draws: xr.DataArray | None = None, *, paper: bool = False) -> xr.Dataset:
    """Build the Ward tree of the concepts at one layer.

    Args:
        cosines: One layer's cosines of a set of directions with itself.
        draws: The same layer's cosines for each bootstrap draw.
        paper: Use the paper's distance, 1 - cos. Ward's method assumes Euclidean distances, so the default is sqrt(2 -
            2 cos).

    Returns:
        SciPy's `linkage` matrix and each merge's `members`. With `draws`, `support` is the share of them that hold
        each clade.
    """
    matrix = square(cosines)
    if matrix.ndim != 2:
        raise MfgeomError("A dendrogram is of one layer. Choose it first, as in `cosines.sel(layer=15)`.")
    if matrix.sizes["concept"] < 2 or matrix.isnull().any():
        raise Unsupported("A dendrogram needs at least two concepts, each with a direction at this layer.")
    linkage = _ward(matrix.to_numpy(), paper)
    clades = _clades(linkage)
    k = len(linkage) + 1
    tree = xr.Dataset(
        {
            "linkage": (("merge", "field"), linkage),
            "members": (("merge", "concept"), [[leaf in clade for leaf in range(k)] for clade in clades]),
        },
        coords={"concept": matrix["concept"], "field": ["left", "right", "height", "size"]},
        attrs={**cosines.attrs, "distance": "1 - cos" if paper else "sqrt(2 - 2 cos)"},
    )
    if draws is None:
        return tree
    resampled = square(draws, matrix["concept"].to_numpy().tolist()).dropna("draw").to_numpy()
    found = [set(_clades(_ward(draw, paper))) for draw in resampled]
    support = []
    for clade in clades:
        support.append(np.mean([clade in of_draw for of_draw in found]))
    return tree.assign(support=("merge", support))


def clade_names(tree: xr.Dataset) -> list[list[str]]:
    """List the concepts under each merge of a tree.

    Args:
        tree: From `dendrogram`.

    Returns:
        Their names for each merge, in the order of merging.
    """
    return [tree["concept"].to_numpy()[row].tolist() for row in tree["members"].to_numpy()]


def _ward(matrix: Float[np.ndarray, "concept concept"], paper: bool) -> Float[np.ndarray, "merge 4"]:
    distance = (1 - matrix[np.triu_indices(len(matrix), 1)]).clip(0)
    return hierarchy.linkage(distance if paper else np.sqrt(2 * distance), "ward")


def _clades(linkage: Float[np.ndarray, "merge 4"]) -> list[frozenset[int]]:
    nodes = [frozenset([leaf]) for leaf in range(len(linkage) + 1)]
    for left, right in linkage[:, :2].astype(int).tolist():
        nodes.append(nodes[left] | nodes[right])
    return nodes[len(linkage) + 1 :]
