"""How well directions separate their classes. Each result is over `(layer, concept)`."""

from collections.abc import Callable

import numpy as np
import xarray as xr
from jaxtyping import Float
from scipy import stats

from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.core.errors import Unsupported
from mfgeom.probes.design import MIXED, Design
from mfgeom.probes.scores import bias_of, check_readable, own_scores

Scores = Float[np.ndarray, "*batch row"]


def accuracy(dirs: Directions, acts: Activations) -> xr.DataArray:
    """The share of a concept's rows on the right side of its threshold. The coordinate `n` counts the rows."""
    return _measure(dirs, acts, "accuracy", share_correct, thresholded=True)


def pair_accuracy(dirs: Directions, acts: Activations) -> xr.DataArray:
    """The share of pairs whose positive projects strictly above its twin. The coordinate `n` counts the pairs."""
    result = _measure(dirs, acts, "pair_accuracy", _share_of_pairs)
    if not result["n"].any():
        raise Unsupported("Pair accuracy needs pairs, and no group holds both classes. Use `accuracy` or `auc`.")
    return result


def auc(dirs: Directions, acts: Activations) -> xr.DataArray:
    """The area under the ROC curve of the projections."""
    return _measure(dirs, acts, "auc", lambda scores, design: (area_under_roc(scores, design.labels), len(design.rows)))


def separation(dirs: Directions, acts: Activations) -> xr.Dataset:
    """Accuracy, pair accuracy, AUC, and Youden's J at the trained threshold and at the best one.

    A high `j_best` beside a low `j_trained` means that the direction transfers and only its threshold does not.
    `j_best` is chosen on these very rows, so it is optimistic on few of them.
    """
    parts = [
        accuracy(dirs, acts),
        _measure(dirs, acts, "pair_accuracy", _share_of_pairs).rename(n="n_pairs"),
        auc(dirs, acts),
        _measure(dirs, acts, "j_trained", _j_trained, thresholded=True),
        _measure(dirs, acts, "j_best", _j_best),
    ]
    return xr.Dataset({part.name: part for part in parts}, attrs=dirs.provenance.attrs())


def binomial_interval(share: xr.DataArray, level: float = 0.95) -> xr.Dataset:
    """Exact (Clopper-Pearson) `low` and `high` bounds for the result of `accuracy` or `pair_accuracy`."""
    hits = (share * share["n"]).round()
    misses, tail = share["n"] - hits, (1 - level) / 2
    low = xr.apply_ufunc(stats.beta.ppf, tail, hits, misses + 1).where(hits != 0, 0.0)
    high = xr.apply_ufunc(stats.beta.isf, tail, hits + 1, misses).where(misses != 0, 1.0)
    return xr.Dataset({"low": low, "high": high.transpose(*low.dims)}, attrs=share.attrs)


def area_under_roc(scores: Scores, labels: np.ndarray) -> Float[np.ndarray, "*batch"]:
    positives, negatives = labels.sum(), (~labels).sum()
    ranks = stats.rankdata(scores, axis=-1)[..., labels].sum(-1)
    return np.asarray((ranks - positives * (positives + 1) / 2) / (positives * negatives))


def share_correct(scores: Scores, design: Design) -> tuple[np.ndarray, int]:
    return ((scores > 0) == design.labels).mean(-1), len(design.rows)


def _measure(
    dirs: Directions,
    acts: Activations,
    name: str,
    measure: Callable[[np.ndarray, Design], tuple[np.ndarray, int]],
    thresholded: bool = False,
) -> xr.DataArray:
    dirs = check_readable(dirs, acts)
    result, counts = np.full(dirs.values.shape[:-1], np.nan), np.zeros(len(dirs.concepts), dtype=int)
    for index, design, scores in own_scores(dirs, acts):
        with np.errstate(invalid="ignore", divide="ignore"):
            shift = bias_of(dirs)[..., index, None] if thresholded else 0.0
            value, counts[index] = measure(scores + shift, design)
        result[..., index] = np.where(np.isnan(scores).any(-1), np.nan, value)
    return dirs.label(result, name).assign_coords(n=("concept", counts))


def _share_of_pairs(scores: Scores, design: Design) -> tuple[np.ndarray, int]:
    """A group of more than two rows is compared by its class means."""
    cells = 2 * design.groups + design.labels
    sums = np.zeros((2 * len(design.kinds), *scores.shape[:-1]))
    np.add.at(sums, cells, np.moveaxis(scores, -1, 0))
    means = np.moveaxis(sums, 0, -1) / np.bincount(cells, minlength=len(sums))
    wins = (means[..., 1::2] > means[..., ::2])[..., design.kinds == MIXED]
    return wins.sum(-1) / np.float64(wins.shape[-1]), wins.shape[-1]


def _j_steps(labels: np.ndarray) -> Float[np.ndarray, " row"]:
    """What calling each row positive adds to sensitivity + specificity - 1."""
    both = labels.any() and not labels.all()
    return np.where(labels, 1 / labels.sum(), -1 / (~labels).sum()) if both else np.full(len(labels), np.nan)


def _j_trained(scores: Scores, design: Design) -> tuple[np.ndarray, int]:
    return (scores > 0) @ _j_steps(design.labels), len(design.rows)


def _j_best(scores: Scores, design: Design) -> tuple[np.ndarray, int]:
    order = np.argsort(-scores, axis=-1)
    is_cut = np.diff(np.take_along_axis(scores, order, -1), append=-np.inf) < 0
    return (_j_steps(design.labels)[order].cumsum(-1) * is_cut).max(-1), len(design.rows)
