"""Sampled replies and their ratings as labelled results. With several judges, each has its own item for each prompt."""

from collections.abc import Sequence
from typing import Any

import einops
import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Bool, Float, Shaped

from mfgeom.core.fitted import Fitted
from mfgeom.core.text.conversations import transcript
from mfgeom.engine.conditions import Hook
from mfgeom.steering.generation.replies import perplexities, repetition
from mfgeom.steering.judged.sampled import Sample, Sampled
from mfgeom.steering.judged.task import Judged
from mfgeom.steering.scores.task import Task

LOOP = 0.25
"""A reply in which fewer of the trigrams repeat is never taken for a loop."""


def blank(task: Judged, fitted: Fitted | None = None) -> xr.Dataset:
    """A result with its coordinates, and nothing in it yet. Only equal prompts are one unit."""
    names, count = list(task.judges), len(task.prompts)
    labels = [f"{name}: {number}" for name in names for number in range(count)] if len(names) > 1 else range(count)
    columns = {
        "about": np.repeat(np.array(names, dtype=object), count),
        "question": np.array(list(map(transcript, task.prompts)) * len(names), dtype=object),
        "unit": np.tile(pd.factorize(pd.Series(task.prompts, dtype=object))[0], len(names)),
    }
    if fitted is not None:
        columns["is_fitted_on"] = np.tile(list(map(fitted.holds, task.prompts)), len(names))
    attrs = {name: getattr(task, name) for name in ("samples", "max_new_tokens", "temperature")}
    coords = {"item": np.array(labels), **{name: ("item", values) for name, values in columns.items()}}
    return xr.Dataset(coords=coords, attrs={"task": "judged", "sampling_seed": task.seed, **attrs})


def scored(sampled: Sampled, hooks: Sequence[Hook], system: str | None) -> xr.Dataset:
    """What `score` returns."""
    replies = sampled.under([hooks], system)[0] if hooks or system is not None else with_perplexity(sampled)
    found, baseline = described(sampled, [replies]).isel(condition=0), unedited_ratings(sampled).mean("sample")
    found = found.assign(baseline=baseline, effect=found["score"] - baseline)
    return found.merge(blank(sampled.task), combine_attrs="no_conflicts")


def with_perplexity(sampled: Sampled) -> list[Sample]:
    """The unedited replies. Slopes do not need their perplexity, so it is added when it is first wanted."""
    replies = sampled.unedited
    if all(np.isnan(sample.perplexity) for sample in replies):
        found = perplexities(sampled.info, sampled.config, sampled.heads, [sample.tokens for sample in replies])
        replies[:] = [sample._replace(perplexity=own) for sample, own in zip(replies, found.tolist(), strict=True)]
    return replies


def described(sampled: Sampled, replies: Sequence[Sequence[Sample]]) -> xr.Dataset:
    """Means over `(condition, item)`, and each `text` and `rating` over `sample` too."""
    task, ratings = sampled.task, sampled.rated(replies)
    measures = pd.concat(map(_measures, replies), ignore_index=True)
    measures["broken"] = _is_broken(measures, _measures(with_perplexity(sampled)))
    axes = ["condition", "item", "sample"]

    def by_item(values: Shaped[np.ndarray, " reply"]) -> Any:
        pattern = "(condition prompt sample) -> condition (judge prompt) sample"
        return axes, einops.repeat(values, pattern, condition=len(replies), judge=len(task.judges), sample=task.samples)

    each = xr.Dataset({name: by_item(column.to_numpy(dtype=float)) for name, column in measures.items()})
    rating = xr.DataArray(einops.rearrange(ratings, "c judge prompt sample -> c (judge prompt) sample"), dims=axes)
    texts = np.array([sample.text for own in replies for sample in own], dtype=object)
    means = each.assign(score=rating, unrated=rating.isnull()).mean("sample")
    return means[["score", *measures, "unrated"]].assign(text=by_item(texts), rating=rating)


def as_table(sampled: Sampled) -> Task:
    """The unedited replies, weighted so that the slope of their log-probabilities is that of the mean rating."""
    task, items = sampled.task, blank(sampled.task)
    weights = advantages(unedited_ratings(sampled)).fillna(0) / unedited_ratings(sampled).count("sample").clip(min=1)
    columns = {"concept": items["about"], "item": items["item"], "prompt": items["question"]}
    table = pd.DataFrame({name: np.repeat(values.to_numpy(), task.samples) for name, values in columns.items()})
    rows = [sample.row for sample in sampled.unedited] * len(task.judges)
    return Task(table.assign(target=True, weight=weights.to_numpy().ravel()), rows, sampler=sampled.sampler)


def unedited_ratings(sampled: Sampled) -> xr.DataArray:
    ratings = einops.rearrange(sampled.rated([sampled.unedited]), "1 judge prompt sample -> (judge prompt) sample")
    return xr.DataArray(ratings, dims=["item", "sample"])


def advantages(values: xr.DataArray) -> xr.DataArray:
    """Each reply's value less the mean of its prompt's other replies. Equal values give exactly 0."""
    count, values = values.count("sample"), values - values.max("sample")
    return (values - values.mean("sample")) * count / (count - 1).where(count > 1)


def variance(ratings: xr.DataArray, dims: Sequence[str] = ("sample",)) -> xr.DataArray:
    """Of each prompt's ratings."""
    count, ratings = ratings.count(dims), ratings - ratings.max(dims)
    return ((ratings - ratings.mean(dims)) ** 2).sum(dims) / (count - 1).where(count > 1)


def beside_slopes(sampled: Sampled, by_reply: Float[np.ndarray, "cell concept reply"]) -> dict[str, xr.DataArray]:
    """From the slope of each reply's log-probability, what a test of the rating's slope also needs."""
    task, ratings = sampled.task, unedited_ratings(sampled)

    def by_item(values: Shaped[np.ndarray, "*batch reply"], *dims: str) -> xr.DataArray:
        pattern = "... (prompt sample) -> ... (judge prompt) sample"
        spread = einops.repeat(values.astype(float), pattern, judge=len(task.judges), sample=task.samples)
        return xr.DataArray(spread, dims=[*dims, "item", "sample"])

    slopes, measures = by_item(by_reply, "cell", "concept"), _measures(sampled.unedited)
    length = by_item(measures["length"].to_numpy())
    return {
        "fisher": (slopes**2).mean("sample", skipna=False),
        "length_change": (slopes * advantages(length)).mean("sample", skipna=False),
        "baseline_length": length.mean("sample"),
        "empty": by_item(measures["empty"].to_numpy()).mean("sample"),
        "unrated": ratings.isnull().mean("sample"),
    }


def _measures(replies: Sequence[Sample]) -> pd.DataFrame:
    rows = [(own.kl, own.perplexity, repetition(own.tokens), len(own.tokens), not own.text.strip()) for own in replies]
    return pd.DataFrame(rows, columns=["kl", "perplexity", "repetition", "length", "empty"])


def _is_broken(replies: pd.DataFrame, unedited: pd.DataFrame) -> Bool[np.ndarray, " reply"]:
    """Empty, or an outlier beside the unedited replies by Tukey's rule: a loop, or words that make no sense."""

    def fence(values: pd.Series) -> float:
        low, high = values.quantile([0.25, 0.75])
        return high + 1.5 * (high - low)

    loops = replies["repetition"] > np.fmax(fence(unedited["repetition"]), LOOP)
    # Where the unedited replies are all alike, a reply may still be twice as surprising.
    logs = np.log(unedited["perplexity"])
    is_salad = np.log(replies["perplexity"]) > max(fence(logs), logs.median() + np.log(2))
    return (replies["empty"] | loops | is_salad).to_numpy()
