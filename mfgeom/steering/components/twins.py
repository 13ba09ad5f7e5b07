"""`patch_twins`: how much of a pair's effect lies where, and how much of that the direction holds.

1. Put each pair's two texts before one of its concept's prompts, and score both.
2. Run the negative again, with the positive's stream copied in at one layer and span of tokens.
3. Copy either the whole stream, or only its coordinate along the direction.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError, Unsupported
from mfgeom.core.layers import Layers, at_depths
from mfgeom.core.stimuli import Stimuli
from mfgeom.engine.batch import Batch, batch_at
from mfgeom.engine.sites import as_vectors
from mfgeom.hooks.capture import pooled_pieces
from mfgeom.hooks.reading import Reading, twin_keys
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model
from mfgeom.models.render import Row
from mfgeom.models.tokens import common_length
from mfgeom.stats.intervals import t_interval
from mfgeom.steering.experiment import Experiment
from mfgeom.steering.scoring import measure
from mfgeom.steering.task import Prompts, Task

SLOT = "{text}"
SPANS = ["difference", "after", "end", "all"]
PATCHES = ["stream", "direction"]


class _Donor(NamedTuple):
    concept: int
    values: Float[Tensor, "layer position width"]
    """The positive's stream, moved to the negative's positions."""
    spans: Int[Tensor, " position"]
    """Each position's place in `SPANS`, or -1 before the twins differ."""


def patch_twins(
    model: Model,
    dirs: Directions,
    stimuli: Stimuli,
    prompts: Prompts,
    layers: Layers | None = None,
    *,
    config: HookConfig | None = None,
) -> xr.Dataset:
    """Patch each pair's positive into its negative, exactly, and see how much of their difference in score returns.

    Args:
        model: From `load_model`.
        dirs: The directions.
        stimuli: Pairs of plain texts, best held out.
        prompts: A prompt table. Each pair takes the next of its concept's items, and its texts go in place of
            `{text}` in that item's prompts, or else before them.
        layers: By default, five depths.
        config: The template and protocol. By default the model's.

    Returns:
        `restored`, the patch's share of the pairs' effect, with 95% bounds `low` and `high` over pairs, over
        `(concept, layer, span, patch)`. The spans are the tokens from the first to the last `difference`, those
        `after` it, the prompt's `end` with the continuation, and `all` three. Twins of different lengths are
        lined up from the end. `effect` and `pair_effect` hold each `pair`'s own figures. A share means little
        where `mean_pair_effect` is near 0.

    >>> found = mg.steering.patch_twins(model, dirs.select("care"), acts.test.stimuli, mg.data.prompts(), [1])
    >>> found["restored"].dims
    ('concept', 'layer', 'span', 'patch')
    """
    layers = at_depths(dirs.layers, 0.1, 0.3, 0.5, 0.7, 0.9) if layers is None else layers
    experiment = Experiment.of(model, dirs, prompts, layers, config=config)
    info, config, dirs = experiment.info, experiment.config, experiment.dirs
    dirs.require_finite()
    table = _paired_prompts(experiment, stimuli)
    positives, negatives = (
        Task.of(
            info,
            table[["concept", side, "continuation", "chat", "item", "weight"]].rename(columns={side: "prompt"}),
            config,
        )
        for side in ("positive", "negative")
    )
    # A hook finds a row's donor by the row's label.
    negatives = replace(
        negatives,
        rows=[
            row._replace(label=f"{n}: {row.label}", difference=item)
            for n, (row, item) in enumerate(zip(negatives.rows, table["item"].tolist(), strict=True))
        ],
    )
    donors = _donors(experiment, positives.rows, negatives.rows, table["concept"].tolist())
    cells = list(itertools.product(range(len(dirs.layers)), range(len(SPANS)), PATCHES))
    conditions = [[(config.hook(dirs.layers[cell[0]]), _Patch(donors, dirs, *cell))] for cell in cells]
    found = measure(info, config, negatives, conditions, "Patching twins")
    by_pair = pd.get_dummies(table["item"]).to_numpy() * table[["weight"]].to_numpy()
    full = (measure(info, config, positives, [], "Scoring").baseline - found.baseline) @ by_pair
    coords = {"layer": list(dirs.layers), "span": SPANS, "patch": PATCHES}
    effect = (found.effect @ by_pair).reshape(*map(len, coords.values()), -1)
    about = table.drop_duplicates("item")["concept"].to_numpy(dtype=object)
    result = xr.Dataset(
        {"effect": ([*coords, "pair"], effect), "pair_effect": ("pair", full)}, coords | {"about": ("pair", about)}
    )
    return _summarised(result).assign_attrs(
        {k: v for k, v in experiment.blank.attrs.items() if k not in ("edit", "scale")}
    )


def _paired_prompts(experiment: Experiment, stimuli: Stimuli) -> pd.DataFrame:
    """One item for each pair, with a column of prompts for each twin."""
    terms, units, source = experiment.terms, experiment.units, experiment.task.table
    if "messages" in source or "messages" in stimuli.frame:
        raise Unsupported("Twins are put into prompts as plain text, so neither may be a conversation.")
    frame = stimuli.frame.assign(twins=twin_keys(stimuli)).drop_duplicates(["twins", "positive"])
    sides = frame.pivot(index=["twins", "concept"], columns="positive", values="text").dropna().reset_index()
    pairs = sides[sides["concept"].isin(experiment.dirs.concepts)] if {True, False} <= set(sides) else sides[:0]
    scored = source.assign(
        weight=units.weights() * terms.means["on_target"].weights[units.of_row], chat=source.get("chat", True)
    )
    parts: list[pd.DataFrame] = []
    for concept, own in pairs.groupby("concept", sort=False):
        prompts = np.flatnonzero(terms.own.sel(concept=concept))
        for positive, negative, prompt in zip(own[True], own[False], itertools.cycle(prompts), strict=False):
            rows = scored[(terms.of_prompt[units.of_row] == prompt) & (scored["weight"] != 0)]
            filled = {
                side: [asked.replace(SLOT, text) if SLOT in asked else f"{text} {asked}" for asked in rows["prompt"]]
                for side, text in (("positive", positive), ("negative", negative))
            }
            parts.append(rows.assign(concept=concept, item=len(parts), **filled))
    if not parts:
        raise Unsupported("Patching needs pairs of a concept that has a direction and prompts, and there are none.")
    return pd.concat(parts, ignore_index=True)


def _donors(
    experiment: Experiment, positives: Sequence[Row], negatives: Sequence[Row], concepts: Sequence[str]
) -> dict[str, _Donor]:
    readings = [Reading(row, np.arange(len(row.ids) - 1)) for row in positives]
    config, dirs = experiment.config.replace(pooling="none"), experiment.dirs
    first = np.cumsum([0, *(len(reading.positions) for reading in readings)])
    values = torch.empty(len(dirs.layers), first[-1], dirs.values.shape[-1])
    for piece in pooled_pieces(experiment.info, readings, config, dirs.layers, precise=True):
        values[:, piece.ids] = piece.values
    donors = {}
    for start, positive, negative, concept in zip(first, positives, negatives, concepts, strict=False):
        ours, theirs = negative.ids[: negative.prompt_length], positive.ids[: positive.prompt_length]
        shared = common_length(ours, theirs)
        if ours == theirs:
            raise MfgeomError(f"The twins of {negative.label!r} are the same tokens. Remove that pair.")
        after = len(ours) - min(common_length(ours[::-1], theirs[::-1]), min(len(ours), len(theirs)) - shared)
        position = torch.arange(len(negative.ids) - 1)
        spans = torch.where(position < shared, -1, (position >= after).long())
        spans[position >= len(ours) - 1] = SPANS.index("end")
        source = (position + len(theirs) - len(ours)).clamp(min(shared, len(positive.ids) - 2), len(positive.ids) - 2)
        donors[negative.label] = _Donor(dirs.concepts.index(concept), values[:, int(start) + source], spans)
    return donors


class _Patch(NamedTuple):
    donors: dict[str, _Donor]
    dirs: Directions
    layer: int
    span: int
    patch: str

    def __call__(self, stream: Tensor, hook: object) -> Tensor:
        batch: Batch = batch_at(hook, stream)
        result = as_vectors(stream).float().clone()
        for row, label in enumerate(batch.labels):
            donor = self.donors[label]
            chosen = (donor.spans >= 0 if SPANS[self.span] == "all" else donor.spans == self.span).nonzero()[:, 0]
            change = donor.values[self.layer, chosen].to(result) - result[row, chosen]
            if self.patch == "direction":
                direction = self.dirs.values[self.layer, donor.concept].to(result)
                change = torch.outer(change @ direction, direction)
            result[row, chosen] += change
        return result.to(stream.dtype).view_as(stream)

    def __repr__(self) -> str:
        return f"patch {self.patch}"


def _summarised(result: xr.Dataset) -> xr.Dataset:
    """A ratio of two means, with the interval of the delta method."""
    names = list(dict.fromkeys(result["about"].to_numpy()))
    own = result["about"].reset_coords(drop=True) == xr.DataArray(names, {"concept": names})
    effect, full, count = result["effect"].where(own), result["pair_effect"].where(own), own.sum("pair")
    restored = effect.mean("pair") / full.mean("pair")
    variance = (
        ((effect - restored * full) ** 2).sum("pair") / (count * (count - 1)).where(count > 1) / full.mean("pair") ** 2
    )
    low, high = t_interval(restored, variance, count - 1)
    return result.assign(restored=restored, low=low, high=high, mean_pair_effect=full.mean("pair")).transpose(
        "concept", ...
    )
