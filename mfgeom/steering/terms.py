"""Means of a sweep's effects over sets of prompts, with standard errors that treat a prompt as one unit."""

from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy import stats


class Term(NamedTuple):
    mean: xr.DataArray
    variance: xr.DataArray
    prompts: xr.DataArray

    def bounds(self, level: float = 0.95) -> tuple[xr.DataArray, xr.DataArray]:
        margin = self.variance**0.5 * xr.apply_ufunc(stats.t.ppf, (1 + level) / 2, self.prompts - 1)
        return self.mean - margin, self.mean + margin


def terms(effect: xr.DataArray, effects: xr.Dataset) -> dict[str, Term]:
    """On-target, off-target, their difference, and target minus distractor, for each concept of `effects`.

    As in the paper, means are over target continuations, so a prompt with two targets counts twice.
    """
    own = (effects["about"] == effects["concept"]).reset_coords(drop=True)
    total, count = _by_prompt(effect, effects, effects["target"].to_numpy())
    other_total, other_count = _by_prompt(effect, effects, ~effects["target"].to_numpy())
    on, off = (_mean(total, count, mask) for mask in (own, ~own))
    gap = total / count - other_total / other_count.where(other_count > 0, 1)
    return {
        "on_target": on,
        "off_target": off,
        "specificity": Term(on.mean - off.mean, on.variance + off.variance, xr.ufuncs.minimum(on.prompts, off.prompts)),
        "contrast": _mean(gap, xr.ones_like(count), own & (other_count > 0)),
    }


def effect_matrix(effects: xr.Dataset) -> xr.DataArray:
    """The mean effect of editing each `concept` on the targets of the prompts about each `other` concept."""
    names = list(dict.fromkeys(effects["about"].to_numpy().tolist()))
    chosen = (effects["about"] == xr.DataArray(names, {"other": names})).reset_coords(drop=True)
    total, count = _by_prompt(effects["effect"], effects, effects["target"].to_numpy())
    return xr.dot(total, chosen, dim="prompt") / xr.dot(count, chosen, dim="prompt")


def _by_prompt(effect: xr.DataArray, effects: xr.Dataset, rows: np.ndarray) -> tuple[xr.DataArray, xr.DataArray]:
    """The sum of the effects of these rows, and their number, for each prompt."""
    effect = effect.reset_coords(drop=True).transpose("row", ...)
    owner, size = effects["of_prompt"].to_numpy()[rows], effects.sizes["prompt"]
    total = np.zeros((size, *effect.shape[1:]))
    np.add.at(total, owner, effect.to_numpy()[rows])
    labelled = xr.DataArray(total, effect.isel(row=0, drop=True).coords, ["prompt", *effect.dims[1:]])
    return labelled, xr.DataArray(np.bincount(owner, minlength=size), dims="prompt")


def _mean(total: xr.DataArray, count: xr.DataArray, chosen: xr.DataArray) -> Term:
    def summed(values: xr.DataArray) -> xr.DataArray:
        return xr.dot(values, chosen.astype(float), dim="prompt")

    prompts = chosen.sum("prompt")
    weight = summed(count).where(prompts > 0)
    mean = summed(total) / weight
    squares = summed(total**2) - 2 * mean * summed(total * count) + mean**2 * summed(count**2)
    return Term(mean, squares.clip(min=0) / weight**2 * prompts / (prompts - 1).where(prompts > 1), prompts)
