"""The terms of a summary: means of effects over sets of prompts. In a table with items, each item is one prompt.

Every term is a weighted sum of the effects, so a term of slopes is the slope of one weighted sum of scores.
Prompts that are not independent form one unit, and intervals and tests count the units.
"""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, get_args

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Bool, Float, Shaped

from mfgeom.core.errors import MfgeomError, listing, require_choice
from mfgeom.core.protocol import TermName
from mfgeom.core.stimuli import DEFAULT_CONCEPT
from mfgeom.stats.intervals import t_interval
from mfgeom.stats.pvalues import TIE
from mfgeom.steering.evidence.adjusting import MOST_LEAN, Regression, by_unit
from mfgeom.steering.evidence.confounds import lean_weights

TERMS = list(get_args(TermName))
"""The first that a table supports is the one tested by default."""
PARTS = {name: {name: 1} for name in TERMS} | {"specificity": {"on_target": 1, "off_target": -1}}
"""Each term as a sum of means, with their signs."""


class Term(NamedTuple):
    mean: xr.DataArray
    variance: xr.DataArray
    degrees: xr.DataArray
    """Of freedom."""
    errors: xr.DataArray | float = np.nan
    """Each unit's part in the mean's error. Their squares add up to the variance."""

    def bounds(self, level: float = 0.95) -> tuple[xr.DataArray, xr.DataArray]:
        return t_interval(self.mean, self.variance, self.degrees, level)

    def surely(self, sign: xr.DataArray | int) -> xr.DataArray:
        """Whether the whole interval lies on that side of zero."""
        low, high = self.bounds()
        return (sign * low > 0) & (sign * high > 0)

    def less(self, other: "Term") -> "Term":
        """A unit may have a part in both, as a prompt does whose replies two judges rate."""
        errors = xr.DataArray(self.errors - other.errors)
        degrees = xr.ufuncs.minimum(self.degrees, other.degrees)
        # Two terms that differ only by rounding must tie, however regular that rounding is.
        mean = xr.where(abs(self.mean - other.mean) <= TIE * abs(self.mean), 0.0, self.mean - other.mean)
        return Term(mean, (errors**2).sum("unit", skipna=False), degrees, errors)


class Mean(NamedTuple):
    """The sum over the `chosen` prompts of their rows' weighted effects, over the sum of their counts."""

    weights: Float[np.ndarray, " row"]
    counts: xr.DataArray
    chosen: xr.DataArray


class Terms:
    """From the coordinates of a result. As in the paper, a prompt with two targets counts twice in their mean."""

    def __init__(self, result: xr.Dataset) -> None:
        self.result, self.axis = result, "item" if "item" in result.dims else "row"
        self.about, self.is_judged = result["about"].to_numpy(), result.attrs.get("task") == "judged"
        size, prompts = result.sizes[self.axis], len(self.about)
        if self.axis == "item":
            self.of_prompt, target = np.arange(size), np.ones(size, dtype=bool)
        else:
            self.of_prompt, target = result["of_prompt"].to_numpy(), result["target"].to_numpy().astype(bool)
        self.unit = pd.factorize(result["unit"].to_numpy())[0] if "unit" in result.coords else np.arange(prompts)
        targets, distractors = (np.bincount(self.of_prompt, own, prompts) for own in (target, ~target))
        concepts = result["concept"].to_numpy()
        owned = _owned(self.about, result["topic"].to_numpy() if "topic" in result.coords else concepts)
        self.own = own = xr.DataArray(owned, {"concept": concepts}, ["concept", "prompt"])
        self.is_new = ~self._flag("is_fitted_on")
        # If the directions were fitted on everything, the terms still describe that, but nothing is tested.
        self.counted = xr.DataArray(self.is_new | ~(owned & self.is_new).any(), dims="prompt")
        count = xr.DataArray(targets, dims="prompt")
        gaps = np.where(target, 1 / targets[self.of_prompt], -1 / distractors.clip(1)[self.of_prompt])
        self.means = {
            "on_target": Mean(target.astype(float), count, own & self.counted),
            "off_target": Mean(target.astype(float), count, ~own & self.counted),
            "contrast": Mean(gaps, xr.ones_like(count), own & self.counted & (distractors > 0)),
        }

    def deals_items(self, term: str) -> bool:
        """Whether the items' null deals them to concepts. If every prompt has every judge, it flips signs instead."""
        return term == "specificity" and not self.is_judged

    def require_some(self) -> None:
        if not self.own.any():
            raise MfgeomError(
                f"There are no prompts for any of the concepts {listing(self.own['concept'].to_numpy())}: the prompts "
                f"are about {listing(dict.fromkeys(self.about))}. Give prompts whose `concept` matches a direction, "
                "or drop that column to score every direction on every prompt."
            )

    def weights(self, adjusted: bool = False) -> xr.DataArray:
        """Each row's or item's weight in each term, over `(term, concept, axis)`. NaN if the table lacks it."""
        found = {}
        for name, mean in self.means.items():
            total = (mean.counts * mean.chosen).sum("prompt")
            shares = (mean.chosen / total.where(total > 0)).transpose("concept", "prompt").to_numpy().copy()
            for concepts, (regression,) in self.regressions(name) if adjusted else ():
                shares[concepts] = regression.weights
            found[name] = shares[:, self.of_prompt] * mean.weights
        found["specificity"] = found["on_target"] - found["off_target"]
        coords = {"term": TERMS, "concept": self.own["concept"]}
        return xr.DataArray(np.stack([found[name] for name in TERMS]), coords, ["term", "concept", self.axis])

    def choose(self, term: str | None) -> str:
        has = {name: mean.chosen.any("prompt") for name, mean in self.means.items()}
        supported = [name for name in TERMS if xr.concat([has[part] for part in PARTS[name]], "part").all("part").any()]
        if term is not None:
            require_choice("term", term, TERMS)
            if term not in supported:
                raise MfgeomError(f"These prompts do not support the term {term!r}. Choose from: {listing(supported)}.")
        # Other judges show one direction's side effects. They are no rivals unless they have directions too.
        is_alone = self.is_judged and self.own.any("prompt").sum() < 2
        return term or ("on_target" if is_alone else supported[0])

    def estimates(self, effect: xr.DataArray) -> dict[str, Term]:
        found = {name: self._estimate(self.by_prompt(effect, name), mean) for name, mean in self.means.items()}
        return found | {"specificity": found["on_target"].less(found["off_target"])}

    def comparable(self, effect: xr.DataArray, scaled: bool = True) -> xr.DataArray:
        """Effects on judges' ratings, in a form that can be averaged. Any others are returned as they are.

        An item without a rating counts as 0, and its judge's other items count for that much more.
        Judges have their own scales, so each one's effects are put in the units of the concept's own judge.
        """
        if not self.is_judged:
            return effect
        effect = effect.reset_coords(drop=True).drop_vars("item", errors="ignore")
        judge = pd.factorize(self.about)[0]
        members = xr.DataArray(np.eye(judge.max() + 1)[judge], dims=["item", "judge"])
        if effect.isnull().any():
            counted = members * self.counted.to_numpy()[:, np.newaxis]
            share = summed(effect.notnull(), counted, "item") / counted.sum("item")
            effect = effect.fillna(0) / share.where(share > 0).isel(judge=xr.DataArray(judge, dims="item"))
        if not (scaled and judge.any()):
            return effect
        spreads = self.result["variance"].to_series().groupby(judge).transform("mean").to_numpy() ** 0.5
        spread = xr.DataArray(np.where(spreads > 0, spreads, 1.0), dims="item")
        return effect / spread * spread.where(self.own.rename(prompt="item")).mean("item").fillna(1.0)

    def by_prompt(self, effect: xr.DataArray, name: str, scaled: bool = True) -> xr.DataArray:
        """Each prompt's weighted sum of effects under one of the `means`."""
        effect = self.comparable(effect, scaled).reset_coords(drop=True).transpose(self.axis, ...)
        total = by_unit(self.of_prompt, (effect.to_numpy().T * self.means[name].weights).T)
        return xr.DataArray(total, effect.isel({self.axis: 0}, drop=True).coords, ["prompt", *effect.dims[1:]])

    def by_unit(self, values: xr.DataArray) -> xr.DataArray:
        values = values.transpose("prompt", ...)
        sums = by_unit(self.unit, values.to_numpy().astype(float))
        return xr.DataArray(sums, values.isel(prompt=0).coords, ["unit", *values.dims[1:]])

    def matrix(self, effect: xr.DataArray) -> xr.DataArray:
        """The mean effect of editing each `concept` on the targets of the prompts about each `other` concept."""
        names = list(dict.fromkeys(self.about.tolist()))
        is_about = np.equal.outer(self.about, np.array(names, dtype=object))
        chosen = xr.DataArray(is_about, {"other": names}, ["prompt", "other"]) & self.counted
        return summed(self.by_prompt(effect, "on_target", scaled=False), chosen) / summed(
            self.means["on_target"].counts, chosen
        )

    def needs_adjusting(self, term: str) -> bool:
        """Whether its scores are margins, or move with a lean toward a fixed answer."""
        name = next(iter(PARTS[term]))
        return bool(self._margins(name).any() or self._leans(name).size)

    def regressions(self, term: str) -> Iterator[tuple[Bool[np.ndarray, " concept"], list[Regression]]]:
        """The concepts that have the same prompts, and for them the regression of each of the term's `PARTS`."""
        first = next(iter(PARTS[term]))
        margins = self._margins(first)
        baseline = self.by_prompt(self.result["baseline"], first).to_numpy() if margins.any() else 0.0
        confounds, counts = (
            np.column_stack([margins * baseline, self._leans(first)]),
            self.means[first].counts.to_numpy(),
        )
        _, firsts, kinds = np.unique(self.own.to_numpy(), axis=0, return_index=True, return_inverse=True)
        for kind, concept in enumerate(firsts):
            chosen = [self.means[name].chosen.isel(concept=concept).to_numpy() for name in PARTS[term]]
            yield kinds.ravel() == kind, [Regression.of(counts, confounds, own) for own in chosen]

    def leans_one_way(self, term: str) -> xr.DataArray:
        """For each concept, whether too few of its items have another answer for a lean to be told from an effect."""
        name = next(iter(PARTS[term]))
        mean, leans = self.means[name], xr.DataArray(self._leans(name), dims=["prompt", "answer"])
        return (abs(summed(leans, mean.chosen)) > (MOST_LEAN + 1e-9) * summed(mean.counts, mean.chosen)).any("answer")

    def _flag(self, name: str) -> Bool[np.ndarray, " prompt"]:
        coords = self.result.coords
        return coords[name].to_numpy().astype(bool) if name in coords else np.zeros(len(self.about), dtype=bool)

    def _margins(self, name: str) -> Bool[np.ndarray, " prompt"]:
        if self.axis == "item":
            return self._flag("is_margin") & (name != "contrast")
        return self.means[name].chosen.any("concept").to_numpy() & (name == "contrast")

    def _leans(self, name: str) -> Float[np.ndarray, "prompt _answer"]:
        if self.axis == "row":
            return _as_matrix(
                lean_weights(self.result["continuation"].to_numpy(), self.means[name].weights, self.of_prompt)
            )
        return self._items_leans

    @cached_property
    def _items_leans(self) -> Float[np.ndarray, "prompt _answer"]:
        written = (
            self.result["lean_weights"].to_numpy() if "lean_weights" in self.result.coords else [""] * len(self.about)
        )
        return _as_matrix([json.loads(own or "{}") for own in written])

    def _estimate(self, total: xr.DataArray, of: Mean) -> Term:
        """A unit's residuals are summed first. Units of unequal sizes count as fewer of one size."""
        sizes = self.by_unit(of.chosen)
        prompts = sizes.sum("unit").where(of.chosen.any("prompt"))
        weight = summed(of.counts, of.chosen).where(prompts > 0)
        mean = summed(total, of.chosen) / weight
        errors = self.by_unit((total - mean * of.counts) * of.chosen) / weight
        errors = errors / (1 - sizes / prompts).where(sizes < prompts) ** 0.5
        return Term(mean, (errors**2).sum("unit", skipna=False), prompts**2 / (sizes**2).sum("unit") - 1, errors)


def summed(values: xr.DataArray, weights: xr.DataArray, dim: str = "prompt") -> xr.DataArray:
    return xr.dot(values, weights.astype(float), dim=dim, optimize=True)


def _as_matrix(leans: list[dict[str, float]]) -> Float[np.ndarray, "prompt _answer"]:
    answers = sorted({answer for own in leans for answer in own})
    return np.array([[own.get(answer, 0.0) for answer in answers] for own in leans]).reshape(len(leans), len(answers))


def _owned(
    about: Shaped[np.ndarray, " prompt"], concepts: Shaped[np.ndarray, " concept"]
) -> Bool[np.ndarray, "concept prompt"]:
    """Prompts that name no concept belong to every direction, and a direction with no name owns every prompt."""
    own = np.equal.outer(concepts.astype(object), about.astype(object)).astype(bool)
    if (about == DEFAULT_CONCEPT).all():
        own[:] = True
    own[(concepts == DEFAULT_CONCEPT) & ~own.any(-1)] = True
    return own
