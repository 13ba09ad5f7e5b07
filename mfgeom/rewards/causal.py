"""Does a reward vector, added to the untrained model's own tokens, change its score on a task?

1. Check that the model can do the task at all.
2. Take each vector's slope at every layer, and test it both ways against `steering.specificity`'s three nulls.
3. Test its lead over the untrained model's own vector at the same length, item by item.
4. Confirm each vector at its strongest layer by adding it.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr

from mfgeom import steering
from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.core.errors import Unsupported
from mfgeom.core.stimuli import Stimuli
from mfgeom.core.storage.results import stack
from mfgeom.geometry.means.classes import class_means
from mfgeom.geometry.means.differences import norm_matched
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model
from mfgeom.probes.metrics import area_under_roc
from mfgeom.rewards.mazes.maze import TILES
from mfgeom.rewards.tasks import Checked
from mfgeom.rewards.vectors.cosines import reward_vectors
from mfgeom.stats.intervals import t_interval
from mfgeom.stats.pvalues import ALPHA, corrected_p
from mfgeom.steering.evidence.replies import is_damaged
from mfgeom.steering.judged.task import Judged
from mfgeom.steering.scores.competence import LEAST

DOSE = 2.0
"""The multiple of a vector that confirms its slope. It is the paper's smallest."""


def check_task(model: Model, task: Checked, config: HookConfig) -> xr.Dataset:
    """The `auc` of the check's scores, the mean `mass` on its answers, and whether the model is `able`."""
    scores = steering.score(model, task.check, config=config)
    auc = float(area_under_roc(scores["score"].to_numpy(), scores["truth"].to_numpy()))
    return xr.Dataset({"auc": auc, "mass": scores["mass"].mean(), "able": auc >= LEAST})


def vector_effects(
    model: Model,
    task: Checked | Judged,
    trained: Activations,
    naive: Activations,
    config: HookConfig,
    n: int,
    seed: int,
    unrewarded: Activations | None = None,
) -> xr.Dataset:
    """What the checkpoint's Mold and Gold vectors do to the untrained `model`'s score.

    Over `(vectors, layer, concept)`, where `vectors` are the `reward` ones, the naive model's `control` and any
    `unrewarded` ones: the `slope` for one vector's length,
    with `slope_low` and `slope_high`. Over `(layer, concept)`: `p` against the nulls and
    `p_control` for the lead over both controls,
    two-sided and corrected for all cells. At each concept's `best_layer`: the `exact`
    effect of `DOSE` vectors, with `exact_low` and `exact_high`, and for a judged task whether that is `damage`.
    """
    dirs = _directions(trained, {"control": naive} | ({} if unrewarded is None else {"unrewarded": unrewarded}))
    prompts, positions = (task, "generated") if isinstance(task, Judged) else (task.prompts, "response")
    labelled = _as_pairs(trained, dirs["reward"])
    options: dict[str, Any] = {"scale": "fitted", "positions": positions, "seed": seed, "config": config}
    found = steering.slopes(model, dirs["reward"], prompts, acts=labelled, controls=n, **options)
    controls = {
        kind: steering.slopes(model, own, prompts, controls=0, **options)["effect"]
        for kind, own in dirs.items()
        if kind != "reward"
    }
    result = _mean_over_items("slope", stack("vectors", {"reward": found["effect"], **controls}))
    result["p"] = _two_sided_p(found)
    result["p_control"] = stack(
        "vectors", {kind: _lead_p(found["effect"], own, n, seed) for kind, own in controls.items()}
    ).max("vectors")
    result["best_layer"] = best = _best_layer(result)
    exact = {}
    for concept, layer in best.to_series().items():
        add = partial(steering.sweep, model, prompts=prompts, layers=[layer], doses=[DOSE], controls=0, **options)
        effects = {kind: add(dirs=own.select(concept)).squeeze(drop=True) for kind, own in dirs.items()}
        exact[concept] = _mean_over_items(
            "exact", stack("vectors", {kind: own["effect"] for kind, own in effects.items()})
        )
        if isinstance(task, Judged):
            exact[concept] = exact[concept].assign(
                damage=is_damaged(effects["reward"]), length_change=effects["reward"]["length_change"].mean()
            )
    result = result.assign(stack("concept", exact))
    return result.assign_attrs(found.attrs, p_floor=2 / (n + 1))


def _directions(trained: Activations, controls: dict[str, Activations]) -> dict[str, Directions]:
    """All sets at the checkpoint's lengths, at the layers where none is zero, marked as the untrained model's."""
    ours = reward_vectors(class_means(trained))
    vectors = {"reward": ours} | {
        kind: norm_matched(reward_vectors(class_means(own)), ours) for kind, own in controls.items()
    }
    usable = stack("vectors", {kind: own.lengths() > 0 for kind, own in vectors.items()}).all(["vectors", "concept"])
    layers = usable["layer"][usable].to_numpy().tolist()
    if not layers:
        raise Unsupported("The reward vectors or their controls are zero at every layer.")
    provenance = replace(controls["control"].provenance, estimator="mean_diff")  # They are, of the pairs below.
    return {
        kind: replace(own.select(layers=layers), provenance=provenance, fitted=None).directions()
        for kind, own in vectors.items()
    }


def _as_pairs(acts: Activations, dirs: Directions) -> Activations:
    """For the label null: each trajectory against the mean of its group's other two, which differ by `dirs`."""
    frame = acts.stimuli.frame
    by_group = frame["group"].to_numpy().argsort(kind="stable")
    rows = {tile: by_group[frame["concept"].to_numpy()[by_group] == tile] for tile in TILES}
    values, tables = [], []
    for concept in dirs.concepts:
        first, second = (rows[tile] for tile in TILES if tile != concept)
        values += [acts.values[:, rows[concept]], (acts.values[:, first] + acts.values[:, second]) / 2]
        tables += [frame.iloc[rows[concept]], frame.iloc[rows["path"]].assign(concept=concept, positive=False)]
    stimuli = Stimuli(pd.concat(tables, ignore_index=True))
    return Activations(torch.cat(values, dim=1), stimuli, acts.layers, dirs.provenance)


def _two_sided_p(slopes: xr.Dataset) -> xr.DataArray:
    negated = {
        name: -slopes[name] for name in ("effect", "words", "bias", "null_term", "null_adjusted") if name in slopes
    }
    raising, lowering = (steering.specificity(own)["p"] for own in (slopes, slopes.assign(negated)))
    return (2 * xr.ufuncs.minimum(raising, lowering)).clip(max=1)


def _lead_p(effect: xr.DataArray, control: xr.DataArray, n: int, seed: int) -> xr.DataArray:
    """Each item's difference has its sign flipped. A control that goes as far the same way gives 1."""
    lead = effect - control
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], (n, lead.sizes["item"]))
    null = (lead * xr.DataArray(signs, dims=["draw", "item"])).mean("item")
    p = corrected_p(abs(lead.mean("item")), abs(null))
    return p.where(lead.mean("item") * effect.mean("item") > 0, 1.0)


def _best_layer(result: xr.Dataset) -> xr.DataArray:
    """The steepest of the layers that pass both tests, or else of those that pass the nulls, or else of all."""
    steepness = abs(result["slope"].sel(vectors="reward", drop=True))
    beats_nulls = result["p"] <= ALPHA
    passed = beats_nulls.astype(int) + (beats_nulls & (result["p_control"] <= ALPHA))
    return steepness.where(passed == passed.max("layer")).idxmax("layer").astype(int)


def _mean_over_items(name: str, effect: xr.DataArray) -> xr.Dataset:
    count, mean = effect.count("item"), effect.mean("item")
    low, high = t_interval(mean, effect.var("item", ddof=1) / count, count - 1)
    return xr.Dataset({name: mean, f"{name}_low": low, f"{name}_high": high})
