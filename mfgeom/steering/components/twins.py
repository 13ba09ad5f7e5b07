"""`patch_twins`: how much of a pair's effect lies where, and how much of that the direction holds.

1. Put each pair's two texts before one of its concept's prompts, and score both.
2. Run the negative again, with the positive's stream copied in at one layer and span of tokens.
3. Copy either the whole stream, or only its coordinate along the direction.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import einops
import numpy as np
import pandas as pd
import xarray as xr

from mfgeom.core.directions import Directions
from mfgeom.core.errors import Unsupported
from mfgeom.core.layers import Layers, at_depths
from mfgeom.core.stimuli import Stimuli
from mfgeom.hooks.reading import twin_keys
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model, uses_model
from mfgeom.models.text.rows import numbered
from mfgeom.stats.intervals import t_interval
from mfgeom.steering.components.donors import PATCHES, SPANS, Patch, donors_of
from mfgeom.steering.effects.experiment import Experiment
from mfgeom.steering.scores.scoring import measure
from mfgeom.steering.scores.task import Prompts, Task
from mfgeom.steering.scores.units import Units

SLOT = "{text}"
_ABOUT_EDITS = ("edit", "scale", "edited_positions")


@uses_model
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
    positives, negatives = _task(experiment, table, "positive"), _task(experiment, table, "negative")
    donors = donors_of(experiment, positives.rows, negatives.rows, table["concept"].tolist())
    conditions = [
        [(config.hook(layer), Patch(donors, dirs, place, span, patch))]
        for (place, layer), span, patch in itertools.product(enumerate(dirs.layers), SPANS, PATCHES)
    ]
    patched = measure(info, config, negatives, conditions, "Patching twins")
    full = measure(info, config, positives, [], "Scoring").baseline - patched.baseline
    pairs = Units(table)
    coords = {"layer": list(dirs.layers), "span": SPANS, "patch": PATCHES}
    on_grid = "(layer span patch) pair -> layer span patch pair"
    effect = einops.rearrange(pairs.total(patched.effect), on_grid, span=len(SPANS), patch=len(PATCHES))
    about = table.drop_duplicates("item")["concept"].to_numpy(dtype=object)
    variables = {"effect": ([*coords, "pair"], effect), "pair_effect": ("pair", pairs.total(full))}
    attrs = {name: value for name, value in experiment.blank.attrs.items() if name not in _ABOUT_EDITS}
    return _summarised(xr.Dataset(variables, coords | {"about": ("pair", about)})).assign_attrs(attrs)


def _task(experiment: Experiment, table: pd.DataFrame, side: str) -> Task:
    """One twin's rows. A hook finds a row's donor by the row's number, and no two rows are run as one."""
    columns = ["concept", "continuation", "chat", "item", "weight"]
    task = Task.of(experiment.info, table[columns].assign(prompt=table[side]), experiment.config)
    return replace(task, rows=numbered(task.rows, range(len(task.rows))))


def _paired_prompts(experiment: Experiment, stimuli: Stimuli) -> pd.DataFrame:
    """One item for each pair, with a column of prompts for each twin."""
    terms, units, source = experiment.terms, experiment.units, experiment.task.table
    if "messages" in source or "messages" in stimuli.frame:
        raise Unsupported("Twins are put into prompts as plain text, so neither may be a conversation.")
    weights = units.weights() * terms.means["on_target"].weights[units.of_row]
    scored = source.assign(weight=weights, chat=source.get("chat", True))
    prompt_of_row = terms.of_prompt[units.of_row]
    parts: list[pd.DataFrame] = []
    for concept in experiment.dirs.concepts:
        prompts = np.flatnonzero(terms.own.sel(concept=concept))
        for (positive, negative), prompt in zip(_twins(stimuli, concept), itertools.cycle(prompts), strict=False):
            rows = scored[(prompt_of_row == prompt) & (weights != 0)]
            texts = {"positive": _filled(rows["prompt"], positive), "negative": _filled(rows["prompt"], negative)}
            parts.append(rows.assign(concept=concept, item=len(parts), **texts))
    if not parts:
        raise Unsupported("Patching needs pairs of a concept that has a direction and prompts, and there are none.")
    return pd.concat(parts, ignore_index=True)


def _twins(stimuli: Stimuli, concept: str) -> Iterator[tuple[str, str]]:
    """The first positive and the first negative of each pair that has both."""
    frame = stimuli.frame.assign(twins=twin_keys(stimuli))
    for _, rows in frame[frame["concept"] == concept].groupby("twins"):
        positives, negatives = rows["text"][rows["positive"]], rows["text"][~rows["positive"]]
        if len(positives) and len(negatives):
            yield positives.iloc[0], negatives.iloc[0]


def _filled(prompts: pd.Series, text: str) -> list[str]:
    return [prompt.replace(SLOT, text) if SLOT in prompt else f"{text} {prompt}" for prompt in prompts]


def _summarised(result: xr.Dataset) -> xr.Dataset:
    """A ratio of two means, with the interval of the delta method."""
    names = list(dict.fromkeys(result["about"].to_numpy()))
    own = result["about"].reset_coords(drop=True) == xr.DataArray(names, {"concept": names})
    effect, full, count = result["effect"].where(own), result["pair_effect"].where(own), own.sum("pair")
    mean_full = full.mean("pair")
    restored = effect.mean("pair") / mean_full
    squares = ((effect - restored * full) ** 2).sum("pair")
    variance = squares / (count * (count - 1)).where(count > 1) / mean_full**2
    low, high = t_interval(restored, variance, count - 1)
    result = result.assign(restored=restored, low=low, high=high, mean_pair_effect=mean_full)
    return result.transpose("concept", ...)
