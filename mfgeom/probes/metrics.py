"""How well directions separate their classes. Each result is over `(layer, concept)`."""

import itertools
from collections.abc import Callable, Iterator

import einops
import numpy as np
import xarray as xr
from jaxtyping import Bool, Float
from scipy import stats

from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.core.errors import Unsupported
from mfgeom.core.numerics import in_full_precision
from mfgeom.probes.design import Design
from mfgeom.probes.scores import bias_of, check_readable, own_scores

Scores = Float[np.ndarray, "*batch row"]
Measure = tuple[Float[np.ndarray, "*batch"], int]
"""A value for each set of scores, and how many rows or pairs it rests on."""
CHUNK_SCORES = 100_000


@in_full_precision
def accuracy(dirs: Directions, acts: Activations) -> xr.DataArray:
    """The share of a concept's rows that lie on the right side of its threshold.

    Args:
        dirs: The directions, with their thresholds.
        acts: Labelled activations, usually the held-out ones.

    Returns:
        The share over `(layer, concept)`. The coordinate `n` counts the rows.

    >>> mg.accuracy(dirs, acts.test).dims
    ('layer', 'concept')
    """
    return _measure(dirs, acts, "accuracy")["accuracy"]


@in_full_precision
def pair_accuracy(dirs: Directions, acts: Activations) -> xr.DataArray:
    """The share of pairs whose positive projects strictly above its twin, or one half if all rows tie.

    In a group of more than two rows, the `pair` column tells the twins. Without it, every positive is compared with
    every negative of its group, and the group counts as one pair.

    Args:
        dirs: The directions. They need no threshold.
        acts: Labelled activations, usually the held-out ones.

    Returns:
        The share over `(layer, concept)`. The coordinate `n` counts the pairs.

    >>> mg.pair_accuracy(dirs, acts.test).sel(concept="care")["n"].item()
    8
    """
    result = _measure(dirs, acts, "pair_accuracy")["pair_accuracy"].rename(n_pairs="n")
    if not result["n"].any():
        raise Unsupported("Pair accuracy needs pairs, and no group holds both classes. Use `accuracy` or `auc`.")
    return result


@in_full_precision
def auc(dirs: Directions, acts: Activations) -> xr.DataArray:
    """The area under the ROC curve of the projections.

    Args:
        dirs: The directions. They need no threshold.
        acts: Labelled activations, usually the held-out ones.

    Returns:
        The area over `(layer, concept)`, where chance is 0.5. The coordinate `n` counts the rows.

    >>> mg.auc(dirs, acts.test).dims
    ('layer', 'concept')
    """
    return _measure(dirs, acts, "auc")["auc"]


@in_full_precision
def separation(dirs: Directions, acts: Activations) -> xr.Dataset:
    """Accuracy, pair accuracy, AUC, and Youden's J at the trained threshold and at the best one.

    A high `j_best` beside a low `j_trained` means that the direction transfers and only its threshold does not.
    `j_best` is chosen on these very rows, so it is optimistic on few of them.

    Args:
        dirs: The directions, with their thresholds.
        acts: Labelled activations, usually the held-out ones.

    Returns:
        The five measures over `(layer, concept)`. The coordinates `n` and `n_pairs` count rows and pairs.
    """
    return _measure(dirs, acts, *_MEASURES)


def area_under_roc(scores: Scores, labels: Bool[np.ndarray, " row"]) -> Float[np.ndarray, "*batch"]:
    positives, negatives = labels.sum(), (~labels).sum()
    ranks = stats.rankdata(scores, axis=-1)[..., labels].sum(-1)
    return np.asarray((ranks - positives * (positives + 1) / 2) / (positives * negatives))


def _measure(dirs: Directions, acts: Activations, *names: str) -> xr.Dataset:
    """Several of `_MEASURES` from one pass over the scores."""
    dirs = check_readable(dirs, acts)
    results = np.full((len(names), *dirs.values.shape[:-1]), np.nan)
    counts = np.zeros((len(names), len(dirs.concepts)), dtype=int)
    biases = {name: bias_of(dirs) for name in names if name in _THRESHOLDED}
    for indices, design, scores in _alike_together(dirs, acts):
        missing = np.isnan(scores).any(-1)
        for name, result, count in zip(names, results, counts, strict=True):
            shift = einops.rearrange(biases[name][..., indices], "... -> ... 1") if name in biases else 0.0
            with np.errstate(invalid="ignore", divide="ignore"):
                found, count[indices] = _MEASURES[name](scores + shift, design)
            result[..., indices] = np.where(missing, np.nan, found)
    axes = dirs.label(results[0], names[0])
    variables = {name: (axes.dims, result, axes.attrs) for name, result in zip(names, results, strict=True)}
    count_names = ["n_pairs" if name == "pair_accuracy" else "n" for name in names]
    sizes = {name: ("concept", count) for name, count in zip(count_names, counts, strict=True)}
    return xr.Dataset(variables, axes.coords, axes.attrs).assign_coords(sizes)


def _alike_together(dirs: Directions, acts: Activations) -> Iterator[tuple[list[int], Design, Scores]]:
    """As `own_scores`, but neighbouring concepts whose rows are labelled and paired alike are stacked."""
    for _, alike in itertools.groupby(own_scores(dirs, acts), key=lambda found: _stack_of(*found)):
        indices, plans, blocks = zip(*alike, strict=True)
        yield list(indices), plans[0], np.stack(blocks, axis=-2)


def _stack_of(index: int, design: Design, scores: Scores) -> tuple[int, bytes, bytes, bytes]:
    """Equal for concepts that can be measured together, up to `CHUNK_SCORES` scores at a time."""
    concepts_that_fit = max(1, CHUNK_SCORES // scores.size)
    return index // concepts_that_fit, design.labels.tobytes(), design.groups.tobytes(), design.pairs.tobytes()


def _share_correct(scores: Scores, design: Design) -> Measure:
    return ((scores > 0) == design.labels).mean(-1), len(design.rows)


def _auc(scores: Scores, design: Design) -> Measure:
    return area_under_roc(scores, design.labels), len(design.rows)


def _share_of_pairs(scores: Scores, design: Design) -> Measure:
    twins = design.twins()
    positives, negatives = (np.bincount(twins, side) for side in (design.labels, ~design.labels))
    comparisons = positives * negatives
    # Sorted by pair and then by score, with positives first among ties, a positive follows the negatives it beats.
    order = np.lexsort(np.broadcast_arrays(~design.labels, scores, twins))
    is_positive, pair = design.labels[order], np.sort(twins)
    beaten = (~is_positive).cumsum(-1) - (negatives.cumsum() - negatives)[pair]
    wins = (is_positive * beaten / comparisons.clip(1)[pair]).sum(-1)
    count = int((comparisons > 0).sum())
    return np.where(np.ptp(scores, axis=-1) == 0, count / 2, wins) / np.float64(count), count


def _j_steps(labels: Bool[np.ndarray, " row"]) -> Float[np.ndarray, " row"]:
    """What calling each row positive adds to sensitivity + specificity - 1."""
    both = labels.any() and not labels.all()
    return np.where(labels, 1 / labels.sum(), -1 / (~labels).sum()) if both else np.full(len(labels), np.nan)


def _j_trained(scores: Scores, design: Design) -> Measure:
    return (scores > 0) @ _j_steps(design.labels), len(design.rows)


def _j_best(scores: Scores, design: Design) -> Measure:
    order = np.argsort(-scores, axis=-1)
    is_cut = np.diff(np.take_along_axis(scores, order, -1), append=-np.inf) < 0
    return (_j_steps(design.labels)[order].cumsum(-1) * is_cut).max(-1), len(design.rows)


_MEASURES: dict[str, Callable[[Scores, Design], Measure]] = {
    "accuracy": _share_correct,
    "pair_accuracy": _share_of_pairs,
    "auc": _auc,
    "j_trained": _j_trained,
    "j_best": _j_best,
}
_THRESHOLDED = ("accuracy", "j_trained")
