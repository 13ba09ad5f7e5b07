"""`capture`: from texts to pooled activations.

1. Tokenize each distinct text once, and find the tokens to read.
2. Pool inside the hooks, and stop after the last wanted one.
3. Put the rows back in input order.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mfgeom.core.activations import Activations
from mfgeom.core.layers import Layers
from mfgeom.core.provenance import Provenance
from mfgeom.core.stimuli import Stimuli
from mfgeom.core.storage.tensors import allocate
from mfgeom.core.text.positions import Positions, as_selection
from mfgeom.engine.forward import Pass
from mfgeom.engine.loop import Job, passes
from mfgeom.engine.sites import layers_to_read
from mfgeom.hooks.pooling import Pooler
from mfgeom.hooks.reading import Reading, Texts, as_stimuli, readings_of, stamp
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model, ModelInfo, info_of, uses_model
from mfgeom.models.text.tokens import token_texts


class Piece(NamedTuple):
    """The activations of some of the distinct texts (or their tokens), and which those are."""

    ids: Int[np.ndarray, " row"]
    values: Float[Tensor, "layer row width"]
    norms: Float[Tensor, "layer row"]


@uses_model
def capture(
    model: Model,
    stimuli_or_texts: Texts,
    config: HookConfig | None = None,
    layers: Layers | None = None,
    *,
    positions: Positions | None = None,
) -> Activations:
    """Run texts through the model, under any hooks that are active, and pool each layer's activations.

    Args:
        model: From `load_model`.
        stimuli_or_texts: `Stimuli`, a text, a conversation, or a list of either.
        config: The site, pooling and template. By default, those that the model was loaded with.
        layers: The layers to read. By default the config's, or all.
        positions: The tokens to read: a name such as `"response"`, `"prompt_end"` or `"first_difference"`,
            indices, a slice or a boolean mask. By default the config's, or else the response if there is one,
            or else the text's own tokens.

    Returns:
        One vector for each layer and text. With `pooling="none"`, each token is a row, and `.stimuli.frame` gains
        the columns `row`, `position` and `token`. A character that spans several tokens is in the last one's.

    >>> chat = [{"role": "user", "content": "Tea or soup?"}, {"role": "assistant", "content": "Tea."}]
    >>> len(mg.capture(model, [chat, "Rain fell."], layers=[1, 2], positions="prompt_end").stimuli)
    2
    """
    info, stimuli = info_of(model), as_stimuli(stimuli_or_texts)
    config, mask = config or info.config, None
    selection = None if positions is None else as_selection(positions)
    if isinstance(selection, str):
        config = config.replace(positions=selection)
    else:
        mask = selection
    chosen = layers_to_read(info, config, layers)
    readings, ids = readings_of(info, stimuli, config, mask)
    if config.pooling == "none":
        stimuli, ids = _one_row_a_token(stimuli, ids, readings, info.tokenizer())
    pieces = pooled_pieces(info, readings, config, chosen)
    return assemble(pieces, ids, stimuli, chosen, stamp(info.identity(), config, mask), info.device)


def pooled_pieces(
    info: ModelInfo, readings: Sequence[Reading], config: HookConfig, layers: Sequence[int], precise: bool = False
) -> Iterator[Piece]:
    """With `precise`, the arithmetic is that of scores."""
    first_row = _first_rows(readings)

    def read(run: Pass) -> Piece:
        pooler = Pooler(run, readings, config, layers)
        run.read(pooler.hooks)
        ids = _ranges(first_row, run.rows) if config.pooling == "none" else np.array(run.rows)
        return Piece(ids, pooler.values, pooler.norms)

    rows, spans = [reading.row for reading in readings], [reading.span for reading in readings]
    job = Job("Capturing", rows, spans, precise=precise)
    return passes(info, config, job, read)


def assemble(
    pieces: Iterable[Piece],
    ids: Int[np.ndarray, " row"],
    stimuli: Stimuli,
    layers: tuple[int, ...],
    provenance: Provenance,
    device: torch.device,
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
    acts = Activations(values, stimuli, layers, replace(provenance, data_hash=stimuli.data_hash), norms, str(device))
    acts.require_finite()
    return acts


def _first_rows(readings: Sequence[Reading]) -> Int[np.ndarray, " boundary"]:
    return np.cumsum([0, *(len(reading.positions) for reading in readings)])


def _ranges(first: Int[np.ndarray, " boundary"], indices: Any) -> Int[np.ndarray, " row"]:
    """The ranges `first[i]:first[i + 1]` of these indices, one after another."""
    indices = np.asarray(indices)
    counts = first[indices + 1] - first[indices]
    return np.arange(counts.sum()) + np.repeat(first[indices] - (np.cumsum(counts) - counts), counts)


def _one_row_a_token(
    stimuli: Stimuli, ids: Int[np.ndarray, " row"], readings: Sequence[Reading], tokenizer: Any
) -> tuple[Stimuli, Int[np.ndarray, " token"]]:
    first = _first_rows(readings)
    token_ids = _ranges(first, ids)
    tokens = []
    for reading in readings:
        tokens += token_texts(tokenizer, [reading.row.ids[place] for place in reading.positions])
    positions = np.concatenate([reading.positions for reading in readings])
    rows = np.repeat(np.arange(len(ids)), np.diff(first)[ids])
    frame = stimuli.frame.iloc[rows].assign(
        row=rows, position=positions[token_ids], token=[tokens[index] for index in token_ids]
    )
    return Stimuli(frame, stimuli.notes), token_ids
