"""The exact effect of an edit when some later heads and MLPs cannot see it in their input.

Each text runs twice in one batch. At a block with such components, the second copy takes the first one's stream
less the edit, and hands over those components' outputs. Everything else, their indirect input included, stays.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mfgeom.engine.batch import Batch, ByToken
from mfgeom.engine.conditions import Hook, HookFunction, TokenWise
from mfgeom.steering.components.anatomy import HEADS, SITES, Block, Component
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
    vectors: Sequence[Float[Tensor, " d_model"] | None] = (),
) -> Float[np.ndarray, " set"]:
    """The weighted effect on the task's rows, for a dose of 1 if the edit has a dose. Each set may have a vector."""
    kept, task = np.flatnonzero(weights), experiment.task
    task = replace(task, table=task.table.iloc[kept], rows=[task.rows[row] for row in kept])
    conditions = [
        _hidden_from(experiment.hook(0, concept, dose, vector), blocks, cells)
        for cells, vector in zip_longest(sets, vectors)
    ]
    found = measure(experiment.info, experiment.config, task, conditions, "Patching", copies=2)
    return found.effect @ weights[kept] / (dose if experiment.kind.has_dose else 1)


@dataclass(eq=False)
class _OnCopies(TokenWise):
    """A hook function for both copies. It tells the engine which tokens it changes, so that the rest are shared."""

    function: HookFunction
    changes: Callable[[Batch], Bool[Tensor, "batch position"]] = lambda batch: batch.known("real")

    def selected(self, batch: Batch) -> Bool[Tensor, "batch position"]:
        return self.changes(batch)

    def __call__(self, stream: ByToken, hook: Any = None) -> ByToken:
        result = self.function(stream, hook=hook)
        assert result is not None
        return result


def _second_copy(batch: Batch) -> Bool[Tensor, "batch position"]:
    chosen = batch.known("real").clone()
    chosen[: len(batch) // 2] = False
    return chosen


def _hidden_from(edit: Hook, blocks: Sequence[Block], cells: Sequence[Component]) -> list[Hook]:
    edited_at, change = edit
    assert isinstance(change, TokenWise)
    moved: list[ByToken] = []

    def edited(stream: ByToken, hook: Any) -> ByToken:
        result = change(stream, hook=hook)
        moved[:] = [(result - stream).chunk(2)[0]]
        return result

    def hidden(stream: ByToken, hook: Any) -> ByToken:
        first = stream.chunk(2)[0]
        return torch.cat([first, first - moved[0].to(first.device)])

    hooks: list[Hook] = [(edited_at, _OnCopies(edited, change.selected))]
    for block in blocks:
        if not (names := [name for layer, name in cells if layer == block.layer]):
            continue
        hooks.append((block.hook("resid_pre"), _OnCopies(hidden, _second_copy)))
        for site, part in _parts(block, names).items():
            hooks.append((block.hook(site), _OnCopies(partial(_handed_over, part))))
    return hooks


def _parts(block: Block, names: list[str]) -> dict[str, Any]:
    """For each site, the part of its output that belongs to these components."""
    parts: dict[str, Any] = {}
    if block.heads:
        parts[HEADS] = np.s_[:, :, [block.components.index(name) for name in names if name not in SITES]]
    elif "attention" in block.sublayers:
        parts["attn_out"] = _EVERYTHING if "attention" in names else _NOTHING
    if "mlp" in names:
        parts["mlp_out"] = _EVERYTHING
    return parts


def _handed_over(part: Any, stream: ByToken, hook: Any) -> ByToken:
    """Both copies go on with the first one's output, in which `part` is the second one's."""
    first, second = stream.chunk(2)
    first = first.clone()
    first[part] = second[part]
    return torch.cat([first, first])
