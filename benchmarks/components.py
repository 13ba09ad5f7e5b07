"""`readers` and `writers` for every head and MLP, beside patching each through nnsight and `attribution_patch`.

A patched pass serves all six concepts at once, since each has its own rows. It costs the same for every component,
so the peer patches a sample and its time is scaled up.
"""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor
from transformer_lens.tools.analysis.attribution_patching import attribution_patch

import mfgeom as mg
from benchmarks import peer
from benchmarks.common import MODEL, Row, fitted, per_dose, relative_error, require_close, some_prompts, timed

SAMPLE = [(3, 1), (9, None), (14, 4), (20, None), (24, 7), (29, None)]
"""Layers and heads. None is the MLP."""
HEADS, D_HEAD, LAST = 9, 64, 29
DOSE, PAIRS = 0.005, 4
ATTRIBUTION = "`attribution_patch`"


def rows() -> Iterator[Row]:
    (model, _, dirs), other = fitted(MODEL), peer.load(MODEL)
    yield readers_row(model, dirs, other)
    pairs = pairs_of_equal_length(other)
    ours = timed(
        partial(mg.steering.writers, model, dirs, pairs, LAST, controls=0, config=mg.HookConfig(clip=False)), 3
    )
    directions = dirs.values[LAST, [dirs.concepts.index(name) for name in pairs.frame["concept"]]]
    ids, job = peer.with_start(other, pairs.texts), f"`writers`, {(LAST + 1) * (HEADS + 1)} components, 24 pairs"

    theirs = timed(partial(peer_ablations, other, ids, directions))
    # Only the last MLP has no later component to act through, so only its total effect is its share.
    share = ours.value["share"].sel(layer=LAST, component="mlp").to_numpy()
    lost = theirs.value[-1] - theirs.value[-2]
    note = require_close("last MLP's relative error", relative_error(share, by_concept(lost[::2] - lost[1::2])), 1e-3)
    seconds = theirs.seconds / len(theirs.value) * (LAST + 1) * (HEADS + 1)
    yield Row(job, *ours[:2], f"{peer.NAME} patching", seconds, None, f"{note}; scaled up from {len(SAMPLE)}", 50)

    theirs = timed(lambda: [attributed(model, *ids[row : row + 2], directions[row]) for row in range(0, len(ids), 2)])
    note = require_close("last MLP's relative error", relative_error(share, by_concept(theirs.value)), 1e-3)
    yield Row(job, *ours[:2], ATTRIBUTION, theirs.seconds, None, note, 2)

    prompts = pd.DataFrame({"concept": pairs.frame["concept"], "prompt": pairs.texts})
    ours = timed(
        partial(mg.steering.readers, model, dirs, prompts, 0, controls=0, metric=lambda logits: logits[:, 0]), 2
    )
    note = "not compared: the peer follows the twins' difference, not a direction"
    yield Row("`readers` on the same pairs", *ours[:2], ATTRIBUTION, theirs.seconds, None, note, 2)


def readers_row(model: Any, dirs: mg.Directions, other: Any) -> Row:
    table = some_prompts().query("target").drop_duplicates("prompt").reset_index(drop=True)
    ours = timed(partial(mg.steering.readers, model, dirs, table, 0, controls=0), 3)
    (batch,) = peer.scored_batches(other, table, share=False)
    added = DOSE * per_dose(dirs)[0, [dirs.concepts.index(name) for name in table["concept"]]][batch.row_of_sequence()]
    baseline, moved = patched(other, batch), {layer: heads_after(other, batch, layer, added) for layer, _ in SAMPLE}
    theirs = timed(lambda: [patched(other, batch, layer, head, added, moved[layer]) for layer, head in SAMPLE])
    expected = torch.stack([by_concept((scores - baseline) / DOSE) for scores in theirs.value])
    found = np.stack([share_of(ours.value, *component) for component in SAMPLE])
    note = f"{require_close('relative error', relative_error(found, expected), 0.05)}; scaled up from {len(SAMPLE)}"
    count = LAST * (HEADS + 1)
    seconds = theirs.seconds / len(SAMPLE) * count
    return Row(
        f"`readers`, {count} components, 24 prompts", *ours[:2], f"{peer.NAME} patching", seconds, None, note, 50
    )


def share_of(result: xr.Dataset, layer: int, head: int | None) -> np.ndarray:
    return result["share"].sel(layer=layer).isel(component=HEADS if head is None else head).to_numpy()


def by_concept(values: Any) -> Tensor:
    """The mean over each concept's prompts or pairs, which lie side by side."""
    return torch.as_tensor(values).reshape(6, -1).mean(-1)


def columns_of(head: int) -> slice:
    return slice(head * D_HEAD, (head + 1) * D_HEAD)


def after_start(added: Tensor, batch: peer.Scored) -> Tensor:
    return added.unsqueeze(1) * (torch.arange(batch.tokens.shape[1]) > 0).unsqueeze(-1)


@torch.no_grad()
def heads_after(other: Any, batch: peer.Scored, layer: int, added: Tensor) -> Tensor:
    """A layer's heads' outputs when their input is edited. One pass serves all nine, so it is not timed."""
    block = other.model.layers[layer]
    with other.trace(batch.tokens, use_cache=False) as tracer:
        block.input_layernorm.input = block.input_layernorm.input + after_start(added, batch)
        heads = block.self_attn.o_proj.input.save()
        tracer.stop()
    return heads


@torch.no_grad()
def patched(
    other: Any, batch: peer.Scored, layer: int = 0, head: int | None = None, added: Any = None, moved: Any = None
) -> Tensor:
    """Each row's score when one component alone sees the edit."""
    block = other.model.layers[layer]
    with other.trace(batch.tokens, use_cache=False) as tracer:
        if head is not None:
            block.self_attn.o_proj.input[..., columns_of(head)] = moved[..., columns_of(head)]
        elif added is not None:
            block.post_attention_layernorm.input = block.post_attention_layernorm.input + after_start(added, batch)
        log_probs = batch.log_probs(other, other.model.norm.output).save()
        tracer.stop()
    return torch.zeros(len(batch.tokens)).index_add(0, batch.table_rows, log_probs)


def pairs_of_equal_length(other: Any) -> mg.Stimuli:
    """Four for each concept, the positive twin first. `attribution_patch` takes no others."""
    frame = mg.data.foundations().frame
    frame = frame.assign(length=[len(ids) for ids in peer.with_start(other, frame["text"])], split="test")
    frame = frame[frame.groupby(["concept", "group"])["length"].transform("nunique") == 1]
    return mg.Stimuli(frame.groupby("concept").head(2 * PAIRS).drop(columns="length"))


@torch.no_grad()
def peer_ablations(other: Any, ids: list[list[int]], directions: Tensor) -> Tensor:
    """Each text's projection at the last layer with each sampled component zeroed, and then with none."""
    found = torch.zeros(len(SAMPLE) + 1, len(ids))
    for indices, tokens in peer.sorted_batches(ids, 24):
        weights = peer.mean_weights([(1, len(ids[index])) for index in indices], tokens.shape[1])
        for projections, (layer, head) in zip(found, [*SAMPLE, (None, None)], strict=True):
            with other.trace(tokens, use_cache=False) as tracer:
                if head is not None:
                    other.model.layers[layer].self_attn.o_proj.input[..., columns_of(head)] = 0
                elif layer is not None:
                    other.model.layers[layer].mlp.output[:] = 0
                stream = other.model.layers[LAST].output
                projections[indices] = torch.einsum("bp,bpd,bd->b", weights, stream, directions[indices])
                tracer.stop()
    return found


def attributed(model: Any, positive: list[int], negative: list[int], direction: Tensor) -> float:
    """The last MLP's effect on one pair's gap. The weights take no gradients."""
    streams: list[Tensor] = []
    model.original_model.requires_grad_(False)
    hooks = [
        ("hook_embed", lambda stream, hook: stream.requires_grad_()),
        (f"blocks.{LAST}.hook_resid_post", lambda stream, hook: streams.append(stream)),
    ]
    with model.hooks(fwd_hooks=hooks), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Full backward hook")
        twins = torch.tensor([positive]), torch.tensor([negative])
        scores = attribution_patch(model, *twins, lambda logits: streams[-1][0, 1:].mean(0) @ direction).node_scores
    return sum(score for node, score in scores.items() if (node.kind, node.layer) == ("mlp_out", LAST))
