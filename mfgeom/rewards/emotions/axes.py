"""A bank of emotions against one model's Mold and Gold vectors: their line, and the order of their valences."""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.geometry.means.bank import bank_draws, bank_scatter, ordering_test
from mfgeom.geometry.means.classes import bootstrap_means, class_means
from mfgeom.rewards.vectors.cosines import reward_vectors
from mfgeom.stats.intervals import central, interval


def emotion_line(
    acts: Activations, bank: Directions, layer: int, ratings: Mapping[str, float], n: int, seed: int
) -> xr.Dataset:
    """`bank_scatter`, with `bootstrap_slope`, `bootstrap_r` and `bootstrap_rho` from resampled trajectories.

    `slope` and `r` get a `_low` and a `_high`, and `null_r` a `_median` too.
    """
    acts = acts.at(layer)
    result = bank_scatter(bank, reward_vectors(class_means(acts)).directions(), layer, n=n, seed=seed)
    draws = bank_draws(bank, reward_vectors(bootstrap_means(acts, n, seed)).directions(), layer, ratings)
    slope, r = interval(result["slope"], draws["slope"]), interval(result["r"], draws["r"]).clip(-1, 1)
    added = {f"bootstrap_{name}": draws[name] for name in ("slope", "r", "rho")}
    added |= {"slope_low": slope["low"], "slope_high": slope["high"], "r_low": r["low"], "r_high": r["high"]}
    return result.assign(added | _band("null_r", result["null_r"]))


def valence_order(axes: Directions, bank: Directions, ratings: Mapping[str, float], n: int, seed: int) -> xr.Dataset:
    """`ordering_test` at every layer, with the band of random directions as `random_low`, `_median` and `_high`."""
    bank = bank.select(list(ratings))
    defined = (axes.values.isfinite().all(-1).all(-1) & bank.values.isfinite().all(-1).all(-1)).numpy()
    layers = np.array(axes.layers)[defined].tolist()
    tests = [ordering_test(bank, axes, layer, ratings, n=n, seed=seed) for layer in layers]
    result = xr.concat(tests, "layer", data_vars="all")
    band = _band("random", result["null_rho"].sel(null="random direction", drop=True))
    return result.assign(band).reindex(layer=list(axes.layers))


def _band(name: str, null: xr.DataArray) -> dict[str, xr.DataArray]:
    low, high = central(null)
    return {f"{name}_low": low, f"{name}_median": null.median("draw"), f"{name}_high": high}
