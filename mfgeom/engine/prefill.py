"""The first step of generation, which runs the prompts. It runs nothing twice that it can copy in the cache.

1. An opening that all the prompts share, such as a system prompt, is run once for each condition.
2. The rest of each distinct prompt is run once for each condition.
3. Each sample of a prompt then gets its own copy of the cache.
"""

from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from mfgeom.engine.batch import Batch
from mfgeom.engine.forward import Pass
from mfgeom.models.text.tokens import common_length

Rows = Int[Tensor, " _row"]
FEWEST_SAVED = 256
"""Tokens. A pass of its own for the opening takes about as long as these."""


def distinct_prompts(run: Pass) -> tuple[Rows, Rows]:
    """The rows whose prompts must be run, and for every row the place among those of the one that it copies."""
    batch = run.batch
    if not (run.mode.cached and run.mode.share) or any(hook.function.by_prompt for hook in _edits(run)):
        return torch.arange(len(batch)), torch.arange(len(batch))
    places: dict[Any, int] = {}
    rows = zip(batch.known("condition").tolist(), batch.texts, strict=True)
    copies = [places.setdefault((condition, row._replace(place=(0, 0))), len(places)) for condition, row in rows]
    return torch.from_numpy(np.unique(copies, return_index=True)[1]), torch.tensor(copies)


def opening_length(run: Pass, batch: Batch) -> int:
    """How many leading tokens are the same in all rows, and are edited alike. 0 if sharing them would not pay."""
    if not run.mode.shift or any(hook.function.by_prompt for hook in _edits(run)):
        return 0
    ids = [row.ids[: row.prompt_length - 1] for row in batch.texts]
    length = common_length(min(ids), max(ids))
    columns = _padding(batch)[:, None] + torch.arange(length)
    for hook in _edits(run):
        if found := batch.of_condition(hook.condition):
            edited = hook.function.selected(found[1]).gather(1, columns[found[0]])
            length = min(length, int((edited == edited[:1]).all(0).cumprod(0).sum()))
    return length if length * (len(batch) - len(run.conditions)) >= FEWEST_SAVED else 0


def run_opening(run: Pass, batch: Batch, length: int, cache: Any) -> None:
    """Fill the cache's first `length` columns for every row, from one row of each condition that has no padding."""
    padding, condition = _padding(batch), batch.known("condition")
    unpadded = (padding == 0).nonzero()[:, 0]
    openers = unpadded[np.unique(condition[unpadded], return_index=True)[1]]
    run.batch = batch.take(openers).at(0, length)
    run.logits(torch.tensor([0]), torch.tensor([length - 1]), cache=cache)
    columns = (torch.arange(length) - padding[:, None]).clamp(min=0)
    for layer in cache.layers:
        layer.spread(condition, columns)


def _edits(run: Pass) -> list[Any]:
    return [*(run.users_hooks or ()), *run.hooks]


def _padding(batch: Batch) -> Int[Tensor, " batch"]:
    return (~batch.known("real")).sum(-1)
