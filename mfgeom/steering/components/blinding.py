"""The exact effect of an edit when some later heads and MLPs cannot see it in their input.

Each text runs twice in one batch. At a block with such components, the second copy takes the first one's stream
less the edit, and hands over those components' outputs. Everything else, their indirect input included, stays.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from mfgeom.engine.batch import ByToken
from mfgeom.engine.conditions import Hook
from mfgeom.steering.components.anatomy import HEADS, SITES, Block
from mfgeom.steering.components.confirmation import Component
from mfgeom.steering.effects.experiment import Experiment
from mfgeom.steering.scores.scoring import measure

_EVERYTHING, _NOTHING = np.s_[:], np.s_[:0]


def effects_without(
    experiment: Experiment,
    concept: int,
    dose: float,
    weights: Float[np.ndarray, " row"],
    blocks: Sequence[Block],
    sets: list[list[Component]],
) -> Float[np.ndarray, " set"]:
    """The weighted effect on the task's rows, for a dose of 1 if the edit is an addition."""
    kept, task = np.flatnonzero(weights), experiment.task
    task = replace(task, table=task.table.iloc[kept], rows=[task.rows[row] for row in kept])
    conditions = [_blinded(experiment.hook(0, concept, dose), blocks, cells) for cells in sets]
    found = measure(experiment.info, experiment.config, task, conditions, "Patching", copies=2)
    return found.effect @ weights[kept] / (dose if experiment.edit == "add" else 1)


def _blinded(edit: Hook, blocks: Sequence[Block], cells: Sequence[Component]) -> list[Hook]:
    moved: list[ByToken] = []

    def edited(stream: ByToken, hook: Any) -> ByToken:
        result = edit[1](stream, hook=hook)
        assert result is not None
        moved[:] = [(result - stream).chunk(2)[0]]
        return result

    def hidden(stream: ByToken, hook: Any) -> ByToken:
        first = stream.chunk(2)[0]
        return torch.cat([first, first - moved[0].to(first.device)])

    hooks: list[Hook] = [(edit[0], edited)]
    for block in blocks:
        if not (names := [name for layer, name in cells if layer == block.layer]):
            continue
        hooks.append((block.hook("resid_pre"), hidden))
        if block.heads:
            heads = [block.components.index(name) for name in names if name not in SITES]
            hooks.append((block.hook(HEADS), partial(_handed_over, np.s_[:, :, heads])))
        elif "attention" in block.sublayers:
            part = _EVERYTHING if "attention" in names else _NOTHING
            hooks.append((block.hook("attn_out"), partial(_handed_over, part)))
        if "mlp" in names:
            hooks.append((block.hook("mlp_out"), partial(_handed_over, _EVERYTHING)))
    return hooks


def _handed_over(part: Any, stream: ByToken, hook: Any) -> ByToken:
    """Both copies go on with the first one's output, in which `part` is the second one's."""
    first, second = stream.chunk(2)
    first = first.clone()
    first[part] = second[part]
    return torch.cat([first, first])
