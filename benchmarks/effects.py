"""The exact sweep and the map of slopes beside nnsight. A cell is one direction at one layer and dose."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import pandas as pd
import torch
from torch import Tensor

import mfgeom as mg
from benchmarks import peer
from benchmarks.common import (
    MODEL,
    Row,
    block_seconds,
    fitted,
    per_dose,
    relative_error,
    require_close,
    some_prompts,
    timed,
)

LAYERS, DOSES = [8, 15, 22], [0.1, 0.2, 0.4]
SWEEP_ROWS = 16
"""The peer's batch. Larger ones waste more on padding."""


def rows() -> Iterator[Row]:
    (model, acts, dirs), other, table = fitted(MODEL), peer.load(MODEL), some_prompts()
    vectors = per_dose(dirs)
    cells = [(layer, dose * vector) for layer in LAYERS for vector, dose in product(vectors[layer], DOSES)]
    mg.steering.sweep(model, dirs, table[:3], layers=LAYERS, doses=[0.1], controls=0)
    peer_sweep(other, table[:3], cells[:1], resume=False)

    ours = timed(partial(mg.steering.sweep, model, dirs, table, layers=LAYERS, doses=DOSES, controls=0), 2)
    whole, resumed = (timed(partial(peer_sweep, other, table, cells, resume)) for resume in (False, True))
    found = ours.value["effect"].to_numpy().reshape(len(cells), -1)
    notes = [require_close("relative error", relative_error(found, part.value), 1e-3) for part in (whole, resumed)]
    above = sum(29 - layer for layer, _ in cells) / 30
    inputs = [ids[:-1] for ids in peer.with_start(other, table["prompt"] + table["continuation"])]
    limit = block_seconds(other, inputs) * (1 + above)
    job = f"Exact sweep, {len(cells)} cells of 24 prompts"
    yield Row(job, *ours[:2], peer.NAME, whole.seconds, limit, notes[0], 4.9)
    yield Row(
        "The same, if the peer skips the blocks below each edit", *ours[:2], peer.NAME, resumed.seconds, None, notes[1]
    )

    count = vectors.shape[:2].numel()
    every_cell = whole.seconds * count / len(cells)
    note = f"peer runs {count} cells; its time is scaled up from the sweep's"
    ours = timed(partial(mg.steering.slopes, model, dirs, table, controls=0), 3)
    yield Row("Map of slopes, 30 layers, 6 concepts", *ours[:2], peer.NAME, every_cell, None, note, 40)
    tested = timed(lambda: mg.steering.specificity(mg.steering.slopes(model, dirs, table, acts=acts)), 3)
    yield Row("The map with 999 nulls and the summary", *tested[:2], peer.NAME, every_cell, None, "likewise", 25)
    theirs = timed(partial(peer_slopes, other, table, vectors), 2)
    note = require_close("relative error", relative_error(ours.value["effect"].to_numpy(), theirs.value), 1e-3)
    yield Row("The map, if the peer takes gradients too", *ours[:2], peer.NAME, theirs.seconds, None, note, 2.5)


@torch.no_grad()
def peer_sweep(other: Any, table: pd.DataFrame, cells: list[tuple[int, Tensor]], resume: bool) -> Tensor:
    """Each cell's change in each continuation's log-probability."""
    blocks, effects = peer.blocks_of(other), torch.zeros(len(cells), len(table))
    for batch in peer.scored_batches(other, table, share=True, size=SWEEP_ROWS):
        streams = {}
        with other.trace(batch.tokens, use_cache=False) as tracer:
            for layer in LAYERS:
                streams[layer] = blocks[layer].output
            baseline = batch.log_probs(other, other.model.norm.output).save()
            tracer.stop()
        for effect, (layer, vector) in zip(effects, cells, strict=True):
            with other.trace(batch.tokens, use_cache=False) as tracer:
                for below in range(layer + 1 if resume else 0):
                    blocks[below].skip(streams[layer].clone())
                blocks[layer].output[:, 1:] += vector
                effect.index_add_(0, batch.table_rows, batch.log_probs(other, other.model.norm.output) - baseline)
                tracer.stop()
    return effects


def peer_slopes(other: Any, table: pd.DataFrame, vectors: Tensor) -> Tensor:
    """Each continuation's slope, over (layer, concept, row), from one backward pass a batch."""
    slopes = torch.zeros(*vectors.shape[:2], len(table))
    for batch in peer.scored_batches(other, table, share=False):
        streams = []
        with other.trace(batch.tokens, use_cache=False) as tracer:
            for block in peer.blocks_of(other):
                streams.append(block.output.requires_grad_())
            total = batch.log_probs(other, other.model.norm.output).sum().save()
            tracer.stop()
        summed = torch.stack([gradient[:, 1:].float().sum(1) for gradient in torch.autograd.grad(total, streams)])
        slopes[..., batch.row_of_sequence()] = vectors @ summed.mT
    return slopes
