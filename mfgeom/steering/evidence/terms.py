"""The terms of a summary: means of effects over sets of prompts, where a prompt or an item is one unit of evidence.

Every term is a weighted sum of the effects, so a term of slopes is the slope of one weighted sum of scores.
"""

from typing import NamedTuple, get_args

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float, Shaped

from mfgeom.core.choices import TermName
from mfgeom.core.errors import MfgeomError, listing, require_choice
from mfgeom.core.stimuli import DEFAULT_CONCEPT
from mfgeom.stats.intervals import t_interval

TERMS = list(get_args(TermName))
"""The first that a table supports is the one tested by default."""


class Term(NamedTuple):
    mean: xr.DataArray
    variance: xr.DataArray
    prompts: xr.DataArray

    def bounds(self, level: float = 0.95) -> tuple[xr.DataArray, xr.DataArray]:
        return t_interval(self.mean, self.variance, self.prompts - 1, level)

    def surely(self, sign: xr.DataArray | int) -> xr.DataArray:
        """Whether the whole interval lies on that side of zero."""
        low, high = self.bounds()
        return (sign * low > 0) & (sign * high > 0)


class Mean(NamedTuple):
    """The sum over the `chosen` prompts of their rows' weighted effects, over the sum of their counts."""

    weights: Float[np.ndarray, " unit"]
    counts: xr.DataArray
    chosen: xr.DataArray


class Terms:
    """From the coordinates of a result. As in the paper, a prompt with two targets counts twice in their mean."""

    def __init__(self, result: xr.Dataset) -> None:
        self.axis = "item" if "item" in result.dims else "row"
        self.about = result["about"].to_numpy()
        size = result.sizes[self.axis]
        if self.axis == "item":  # Each item counts as a prompt with one target.
            self.of_prompt, target = np.arange(size), np.ones(size, dtype=bool)
        else:
            self.of_prompt, target = result["of_prompt"].to_numpy(), result["target"].to_numpy().astype(bool)
        targets = np.bincount(self.of_prompt, target, len(self.about))
        distractors = np.bincount(self.of_prompt, ~target, len(self.about))
        concepts = result["concept"].to_numpy()
        owned = _owned(self.about, result["topic"].to_numpy() if "topic" in result.coords else concepts)
        self.own = own = xr.DataArray(owned, {"concept": concepts}, ["concept", "prompt"])
        count = xr.DataArray(targets, dims="prompt")
        gaps = np.where(target, 1 / targets[self.of_prompt], -1 / distractors.clip(1)[self.of_prompt])
        self.means = {
            "on_target": Mean(target.astype(float), count, own),
            "off_target": Mean(target.astype(float), count, ~own),
            "contrast": Mean(gaps, xr.ones_like(count), own & xr.DataArray(distractors > 0, dims="prompt")),
        }

    def require_some(self) -> None:
        if not self.own.any():
            raise MfgeomError(
                f"There are no prompts for any of the concepts {listing(self.own['concept'].to_numpy())}: the prompts "
                f"are about {listing(dict.fromkeys(self.about))}. Give prompts whose `concept` matches a direction, "
                "or drop that column to score every direction on every prompt."
            )

    def weights(self) -> xr.DataArray:
        """Each unit's weight in each term, over `(term, concept, unit)`. NaN where the table lacks the term."""
        found = {}
        for name, mean in self.means.items():
            total = (mean.counts * mean.chosen).sum("prompt")
            shares = (mean.chosen / total.where(total > 0)).transpose("concept", "prompt").to_numpy()
            found[name] = shares[:, self.of_prompt] * mean.weights
        found["specificity"] = found["on_target"] - found["off_target"]
        coords = {"term": TERMS, "concept": self.own["concept"]}
        return xr.DataArray(np.stack([found[name] for name in TERMS]), coords, ["term", "concept", self.axis])

    def choose(self, term: str | None) -> str:
        weights = self.weights()
        supported = [name for name in TERMS if weights.sel(term=name).notnull().any()]
        if term is not None:
            require_choice("term", term, TERMS)
            if term not in supported:
                raise MfgeomError(f"These prompts do not support the term {term!r}. Choose from: {listing(supported)}.")
        return term or supported[0]

    def estimates(self, effect: xr.DataArray) -> dict[str, Term]:
        found = {name: _estimate(self.by_prompt(effect, name), mean) for name, mean in self.means.items()}
        on, off = found["on_target"], found["off_target"]
        prompts = xr.ufuncs.minimum(on.prompts, off.prompts)
        return found | {"specificity": Term(on.mean - off.mean, on.variance + off.variance, prompts)}

    def by_prompt(self, effect: xr.DataArray, name: str) -> xr.DataArray:
        """Each prompt's weighted sum of effects under one of the `means`."""
        effect = effect.reset_coords(drop=True).transpose(self.axis, ...)
        total = np.zeros((len(self.about), *effect.shape[1:]))
        np.add.at(total, self.of_prompt, (effect.to_numpy().T * self.means[name].weights).T)
        return xr.DataArray(total, effect.isel({self.axis: 0}, drop=True).coords, ["prompt", *effect.dims[1:]])

    def matrix(self, effect: xr.DataArray) -> xr.DataArray:
        """The mean effect of editing each `concept` on the targets of the prompts about each `other` concept."""
        names = list(dict.fromkeys(self.about.tolist()))
        is_about = np.equal.outer(self.about, np.array(names, dtype=object))
        chosen = xr.DataArray(is_about, {"other": names}, ["prompt", "other"])
        return summed(self.by_prompt(effect, "on_target"), chosen) / summed(self.means["on_target"].counts, chosen)


def summed(values: xr.DataArray, weights: xr.DataArray, dim: str = "prompt") -> xr.DataArray:
    return xr.dot(values, weights.astype(float), dim=dim, optimize=True)


def _owned(
    about: Shaped[np.ndarray, " prompt"], concepts: Shaped[np.ndarray, " concept"]
) -> Bool[np.ndarray, "concept prompt"]:
    """Prompts that name no concept belong to every direction, and a direction with no name owns every prompt."""
    own = np.equal.outer(concepts.astype(object), about.astype(object)).astype(bool)
    if (about == DEFAULT_CONCEPT).all():
        own[:] = True
    own[(concepts == DEFAULT_CONCEPT) & ~own.any(-1)] = True
    return own


def _estimate(total: xr.DataArray, of: Mean) -> Term:
    prompts = of.chosen.sum("prompt")
    weight = summed(of.counts, of.chosen).where(prompts > 0)
    mean = summed(total, of.chosen) / weight
    squares = summed((total - mean * of.counts) ** 2, of.chosen)
    return Term(mean, squares / weight**2 * prompts / (prompts - 1).where(prompts > 1), prompts)
