"""The cosines between Mold and Gold, with their intervals and their nulls."""

import itertools
from collections.abc import Mapping
from typing import Any

import xarray as xr

from mfgeom.core.activations import Activations
from mfgeom.core.errors import MfgeomError, listing
from mfgeom.core.results import stack
from mfgeom.core.vectors import Vectors
from mfgeom.geometry.classes import bootstrap_means, class_means, permuted_means
from mfgeom.geometry.cosines import cosine
from mfgeom.geometry.differences import centred, common_reference, one_vs_rest, over_layers
from mfgeom.rewards.maze import TILES
from mfgeom.stats.intervals import central, interval
from mfgeom.stats.pvalues import p_value

NO_STRUCTURE = {"one_vs_rest": -0.5, "common_reference": 0.5}
"""What each cosine comes to when the class means differ by sampling noise alone."""


def geometry(class_means: Mapping[str, Any] | Vectors) -> xr.Dataset:
    """The paper's cosines over `layer`, from the `[layer, d_model]` means of `mold`, `gold` and `path`.

    - `one_vs_rest_cosine`: between Mold and Gold, each against the other two classes (its Equation 1).
    - `common_reference_cosine`: between Mold and Gold, each against Path (its Equation 3).
    - `centred_cosine` `(layer, pair)`: between the class means, less the mean of the three.

    A cosine is NaN where a vector is zero. Mind `NO_STRUCTURE`: three unrelated classes do not give 0.

    >>> import torch
    >>> result = geometry(dict(zip(["mold", "gold", "path"], torch.eye(3)[:, None])))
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


def reward_vectors(class_means: Mapping[str, Any] | Vectors) -> Vectors:
    """The Mold and Gold vectors of Equation 1. From a maze-naive model, they are the control vectors."""
    return one_vs_rest(_of_tiles(class_means)).select(TILES[:2])


def compare(trained: Activations, naive: Activations, n: int = 500, seed: int = 0) -> xr.Dataset:
    """Both cosines by layer in both models, and their `change`, over `(model, measure, layer)`.

    - `cosine` has a 95% interval `low` to `high`, from the `bootstrap` draws of the trajectories. Both models
      get the same draws. The interval leaves out how much training runs differ from each other.
    - `null` holds the cosines with the class labels permuted, 95% of them from `null_low` to `null_high`,
      and `p` is its share at or below `cosine`.
    - `summary` is each curve's `mean` and `minimum`, likewise with `summary_low`, `summary_high`,
      `summary_null` and `summary_p`; `argmin` is the minimum's layer. The lowest of many noisy layers is too
      low, so judge a minimum by its own null.
    - `length_p` `(model, layer)`: whether the Mold and Gold vectors are longer than permuted labels make
      them.

    Permuted labels keep the real differences as noise, so where those are large the null is wide, and `p` is
    conservative. It asks whether any classes would do. Only the interval of `change` speaks to training.
    """
    if trained.stimuli.data_hash != naive.stimuli.data_hash or trained.values.shape != naive.values.shape:
        raise MfgeomError(
            "Both models must be read on the same trajectories, at the same layers and width, not "
            f"{trained!r} and {naive!r}."
        )
    sides = {"trained": trained, "naive": naive}
    means = {name: class_means(acts) for name, acts in sides.items()}
    draws = _curves({name: bootstrap_means(acts, n, seed) for name, acts in sides.items()})
    permuted = {name: permuted_means(acts, n, seed) for name, acts in sides.items()}
    estimate, null = _curves(means), _curves(permuted)
    by_layer = _tested(estimate, draws, null).rename(estimate="cosine")
    overall = _tested(*map(_summary, (estimate, draws, null))).drop_vars("bootstrap")
    overall = overall.rename({name: f"summary_{name}" for name in overall}).rename(summary_estimate="summary")
    result = xr.merge([by_layer, overall, over_layers(estimate)[["argmin", "layers"]]], combine_attrs="drop")
    result["length_p"] = stack("model", {name: _length_p(means[name], permuted[name]) for name in sides})
    return result.assign_attrs(trained.provenance.attrs(), naive=naive.provenance.describe(), p_floor=1 / (n + 1))


def _of_tiles(class_means: Mapping[str, Any] | Vectors) -> Vectors:
    names = class_means.concepts if isinstance(class_means, Vectors) else tuple(class_means)
    if set(names) != set(TILES):
        raise MfgeomError(
            f"The classes must be exactly mold, gold and path, none of them empty; found: {listing(names) or 'none'}."
        )
    return (class_means if isinstance(class_means, Vectors) else Vectors.from_mapping(class_means)).select(TILES)


def _between(cosines: xr.DataArray, first: str = "mold", second: str = "gold") -> xr.DataArray:
    return cosines.sel(concept=first, other=second, drop=True)


def _curves(means: Mapping[str, Vectors]) -> xr.DataArray:
    results = {model: geometry(own) for model, own in means.items()}
    curves = {
        model: stack("measure", {name: result[f"{name}_cosine"] for name in NO_STRUCTURE})
        for model, result in results.items()
    }
    return stack("model", {**curves, "change": curves["trained"] - curves["naive"]})


def _summary(curves: xr.DataArray) -> xr.DataArray:
    return over_layers(curves)[["mean", "minimum"]].to_dataarray("statistic")


def _length_p(means: Vectors, permuted: Vectors) -> xr.DataArray:
    length, null = ((reward_vectors(part).lengths() ** 2).sum("concept") for part in (means, permuted))
    return p_value(length, null).where(length > 0)


def _tested(estimate: xr.DataArray, draws: xr.DataArray, null: xr.DataArray) -> xr.Dataset:
    p = p_value(-estimate, -null)
    bounds = interval(estimate, draws)
    limit = xr.where(estimate["model"] == "change", 2.0, 1.0)
    testable = estimate.notnull() & (estimate["model"] != "change")
    low, high = central(null)
    return bounds.clip(-limit, limit).assign(
        bootstrap=draws, null=null, null_low=low, null_high=high, p=p.where(testable)
    )
