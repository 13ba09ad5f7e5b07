"""`capture`: from texts to pooled activations.

1. Tokenize each distinct text once.
2. Batch texts of similar length under a token budget.
3. Pool inside the hooks, and stop after the last wanted one.
4. Put the rows back in input order.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mfgeom.core.activations import Activations
from mfgeom.core.layers import Layers, choose_layers
from mfgeom.core.progress import progress
from mfgeom.core.provenance import Provenance
from mfgeom.core.stimuli import Stimuli
from mfgeom.core.tensors import allocate
from mfgeom.engine.batch import Layout, batches
from mfgeom.engine.forward import can_share, read, require_hook_points
from mfgeom.hooks.pooling import Pooler
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model, ModelInfo, info_of
from mfgeom.models.tokens import Encoded, encode, token_texts, tokenizer_of


class Piece(NamedTuple):
    """The activations of some of the distinct texts (or their tokens), and which those are."""

    ids: Int[np.ndarray, " row"]
    values: Float[Tensor, "layer row width"]
    norms: Float[Tensor, "layer row"]


def capture(
    model: Model,
    stimuli_or_texts: Stimuli | str | Iterable[str],
    config: HookConfig | None = None,
    layers: Layers | None = None,
) -> Activations:
    """Run texts through the model, under any hooks that are active, and pool each layer's activations.

    `config` defaults to the one that the model was loaded with. With `pooling="none"`, each token becomes
    a row, and `.stimuli.frame` gains the columns `row`, `position` and `token`. A character that spans several
    tokens is in the last one's `token`, and the others' is empty.
    """
    info = info_of(model)
    config = config or info.config
    stimuli = as_stimuli(stimuli_or_texts)
    chosen = layers_to_read(info, config, layers)
    ids, texts = pd.factorize(stimuli.frame["text"])
    encoded = encode(info, list(texts), config)
    if config.pooling == "none":
        stimuli, ids = _one_row_a_token(stimuli, ids, encoded, tokenizer_of(info, config))
    pieces = run_batches(info, encoded, config, chosen)
    return assemble(pieces, ids, stimuli, chosen, stamp(info.identity(), config))


def as_stimuli(source: Stimuli | str | Iterable[str]) -> Stimuli:
    if isinstance(source, Stimuli):
        return source
    if isinstance(source, pd.DataFrame):
        return Stimuli(source)
    return Stimuli.from_texts([source] if isinstance(source, str) else list(source))


def layers_to_read(info: ModelInfo, config: HookConfig, layers: Layers | None) -> tuple[int, ...]:
    chosen = choose_layers(config.layers if layers is None else layers, info.layers, "the model")
    require_hook_points(info, config, chosen)
    return chosen


def stamp(identity: Provenance, config: HookConfig) -> Provenance:
    """A model's identity, with how the config reads it."""
    return replace(
        identity,
        site=config.site,
        hook_name=config.hook_name,
        pooling=config.pooling,
        skip_tokens=config.skip_tokens or None,
        start_token=config.start_policy,
        chat_template=str(config.chat_template),
        protocol=config.protocol,
    )


def run_batches(
    info: ModelInfo, encoded: Sequence[Encoded], config: HookConfig, layers: Sequence[int]
) -> Iterator[Piece]:
    first_row, share = _first_rows(encoded), can_share(info, config)
    # A causal model never looks ahead, so whatever a template puts after the text need not be run.
    encoded = [item._replace(ids=item.ids[: item.stop]) for item in encoded]
    with progress("Capturing", len(encoded), "text") as bar:
        for indices in batches([len(item.ids) for item in encoded], info.batch_tokens(config), share):
            batch = [encoded[index] for index in indices]
            layout = Layout.pad([item.ids for item in batch], info.device, config.start_policy == "one")
            pooler = Pooler(batch, config, layers)
            read(info, layout, pooler.hooks, max(layers), config.hook(max(layers)), share)
            rows = _ranges(first_row, indices) if config.pooling == "none" else np.array(indices)
            yield Piece(rows, pooler.values, pooler.norms)
            bar.update(len(batch))


def assemble(
    pieces: Iterable[Piece],
    ids: Int[np.ndarray, " row"],
    stimuli: Stimuli,
    layers: tuple[int, ...],
    provenance: Provenance,
) -> Activations:
    """Write each piece to every row of `stimuli` whose entry in `ids` it holds."""
    order = np.argsort(ids, kind="stable")
    first = np.concatenate([[0], np.cumsum(np.bincount(ids))])
    values, norms = None, torch.empty(len(layers), len(ids))
    for piece in pieces:
        if values is None:
            values = allocate(len(layers), len(ids), piece.values.shape[-1])
        rows = order[_ranges(first, piece.ids)]
        source = np.repeat(np.arange(len(piece.ids)), first[piece.ids + 1] - first[piece.ids])
        values[:, rows], norms[:, rows] = piece.values[:, source], piece.norms[:, source]
    assert values is not None
    acts = Activations(values, stimuli, layers, replace(provenance, data_hash=stimuli.data_hash), norms)
    acts.require_finite()
    return acts


def _first_rows(encoded: Sequence[Encoded]) -> Int[np.ndarray, " boundary"]:
    return np.cumsum([0, *(item.stop - item.start for item in encoded)])


def _ranges(first: Int[np.ndarray, " boundary"], indices: Any) -> Int[np.ndarray, " row"]:
    """The ranges `first[i]:first[i + 1]` of these indices, one after another."""
    indices = np.asarray(indices)
    counts = first[indices + 1] - first[indices]
    return np.arange(counts.sum()) + np.repeat(first[indices] - (np.cumsum(counts) - counts), counts)


def _one_row_a_token(
    stimuli: Stimuli, ids: Int[np.ndarray, " row"], encoded: Sequence[Encoded], tokenizer: Any
) -> tuple[Stimuli, Int[np.ndarray, " token"]]:
    first = _first_rows(encoded)
    token_ids = _ranges(first, ids)
    tokens = [text for item in encoded for text in token_texts(tokenizer, item.ids[item.start : item.stop])]
    positions = np.concatenate([np.arange(item.start, item.stop) for item in encoded])
    rows = np.repeat(np.arange(len(ids)), np.diff(first)[ids])
    frame = stimuli.frame.iloc[rows].assign(
        row=rows, position=positions[token_ids], token=[tokens[index] for index in token_ids]
    )
    return Stimuli(frame, stimuli.notes), token_ids
