"""Do the positive texts cluster by concept when no label is given?"""

import warnings
from collections.abc import Sequence
from typing import Literal, get_args

import einops
import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Float, Int, Shaped

from mfgeom.core.activations import Activations
from mfgeom.core.errors import Unsupported, require_choice
from mfgeom.core.layers import Layers
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.storage.tensors import unit

Points = Literal["positives", "differences"]
ALGORITHMS = ["k-means", "spectral"]
MAX_POINTS = 2_000
"""Silhouettes and neighbour graphs are quadratic, so larger sets are sampled; the result records `points`."""


@in_full_precision
def taxonomy(
    acts: Activations,
    layers: Layers | None = None,
    *,
    of: Points = "positives",
    ks: Sequence[int] = range(2, 9),
    seed: int = 42,
) -> xr.Dataset:
    """Cluster unit-length rows by k-means and spectrally, choosing k by silhouette.

    Args:
        acts: Activations of two or more concepts.
        layers: By default, the middle third.
        of: `"positives"` clusters the positive texts, as in the paper. `"differences"` clusters each pair's
            difference, which removes topic and style.
        ks: The numbers of clusters to try.
        seed: For the clustering, and for the sample that is taken of more than 2,000 points.

    Returns:
        By layer and `algorithm`: the `silhouette` of every k, the chosen `k`, each point's `cluster`, and the adjusted
        mutual information `ami` against the concept and any `register` column.
    """
    require_choice("points", of, get_args(Points))
    count = len(acts.layers)
    acts = acts.at(acts.layers[count // 3 : 2 * count // 3 + 1] if layers is None else layers)
    points = _points(acts.stimuli.frame, of, seed)
    ks = [k for k in ks if k < len(points)]
    if len(acts.stimuli.concepts) < 2 or len(points) < 12:
        raise Unsupported(f"Clustering needs at least two concepts and 12 {of}.")
    factors = [name for name in ("concept", "register") if name in points and points[name].nunique() > 1]
    runs = []
    for values in acts.values:
        x = values[points["row"].tolist()] - (values[points["twin"].tolist()] if of == "differences" else 0)
        runs.append(_cluster(unit(x.double()).nan_to_num(), ks, seed))
    labels, silhouette = (np.stack(part) for part in zip(*runs, strict=True))
    best = np.nan_to_num(silhouette, nan=-1).argmax(-1)
    places = einops.rearrange(best, "layer algorithm -> layer algorithm 1 1")
    chosen = np.take_along_axis(labels, places, axis=2)[:, :, 0]
    ami = np.empty((*best.shape, len(factors)))
    for layer, algorithm in np.ndindex(best.shape):
        clusters = chosen[layer, algorithm]
        ami[layer, algorithm] = [adjusted_mutual_information(points[name], clusters) for name in factors]
    return xr.Dataset(
        {
            "silhouette": (("layer", "algorithm", "clusters"), silhouette),
            "k": (("layer", "algorithm"), np.array(ks)[best]),
            "ami": (("layer", "algorithm", "against"), ami),
            "cluster": (("layer", "algorithm", "point"), chosen),
        },
        coords={"layer": list(acts.layers), "algorithm": ALGORITHMS, "clusters": ks, "against": factors},
        attrs={**acts.provenance.attrs(), "of": of, "points": len(points)},
    ).assign_coords(row=("point", points["row"].to_numpy()))


def adjusted_mutual_information(
    labels: Sequence[object] | pd.Series | Shaped[np.ndarray, " point"], clusters: Int[np.ndarray, " point"]
) -> float:
    """0 for clusters unrelated to the labels, 1 for clusters that match them."""
    from sklearn.metrics import adjusted_mutual_info_score

    return float(adjusted_mutual_info_score(pd.factorize(np.asarray(labels))[0], clusters))


def _points(frame: pd.DataFrame, of: Points, seed: int) -> pd.DataFrame:
    frame = frame.assign(row=np.arange(len(frame)))
    points = frame[frame["positive"]]
    if of == "differences":
        twins = frame[~frame["positive"]].drop_duplicates(["concept", "group"])
        points = points.merge(twins[["concept", "group"]].assign(twin=twins["row"]), on=["concept", "group"])
    return points.sample(MAX_POINTS, random_state=seed) if len(points) > MAX_POINTS else points


def _cluster(
    x: Float[torch.Tensor, "point d_model"], ks: list[int], seed: int
) -> tuple[Int[np.ndarray, "algorithm k point"], Float[np.ndarray, "algorithm k"]]:
    from sklearn.cluster import KMeans
    from sklearn.manifold import spectral_embedding
    from sklearn.metrics import silhouette_score
    from sklearn.neighbors import kneighbors_graph

    if x.shape[1] > len(x):  # The points span few axes, and rotating onto those keeps every distance.
        x = torch.linalg.qr(x.T, mode="r").R.T
    distances = torch.cdist(x, x).fill_diagonal_(0).numpy()
    neighbours = kneighbors_graph(distances, 10, metric="precomputed", include_self=True)
    with warnings.catch_warnings():
        # Well-separated clusters make a graph of several parts, and repeated points make fewer clusters than k.
        warnings.filterwarnings("ignore", "Graph is not fully connected|Number of distinct clusters")
        embedding = spectral_embedding(
            (neighbours + neighbours.T) / 2, n_components=max(ks), drop_first=False, random_state=seed
        )
        k_means = [KMeans(k, n_init=10, random_state=seed).fit_predict(x.float().numpy()) for k in ks]
        spectral = [KMeans(k, n_init=10, random_state=seed).fit_predict(embedding[:, :k]) for k in ks]
    labels = np.array([k_means, spectral])
    scores = np.full(labels.shape[:2], np.nan)
    for place in np.ndindex(scores.shape):
        if labels[place].any():  # A single cluster has no silhouette.
            scores[place] = silhouette_score(distances, labels[place], metric="precomputed")
    return labels, scores
