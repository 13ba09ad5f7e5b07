"""nnsight, used as an expert would use it.

Texts are tokenized once and sorted into batches made by hand. Padding is on the right, so no mask is needed and the
fused attention kernel runs. Weights take no gradients, a pass stops after the last module that is read, and only
scored positions are unembedded.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import pandas as pd
import torch
from nnsight import TransformersModel
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

NAME = "nnsight"
BATCH_ROWS = 32


@cache
def load(name: str, dtype: torch.dtype = torch.float32) -> Any:
    peer = TransformersModel(name, task="text-generation", dispatch=True, dtype=dtype, device="cpu")
    peer.requires_grad_(False)
    return peer


def blocks_of(peer: Any) -> Any:
    return peer.transformer.h if peer.config.model_type == "gpt2" else peer.model.layers


def with_start(peer: Any, texts: Sequence[str]) -> list[list[int]]:
    return [[peer.tokenizer.bos_token_id, *ids] for ids in peer.tokenizer(list(texts)).input_ids]


def sorted_batches(rows: Sequence[Sequence[int]], size: int = BATCH_ROWS) -> Iterator[tuple[list[int], Tensor]]:
    """The indices of rows of similar length, and their padded tokens."""
    order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
    for start in range(0, len(order), size):
        indices = order[start : start + size]
        yield indices, pad_sequence([torch.tensor(rows[index]) for index in indices], batch_first=True)


def mean_weights(spans: Sequence[tuple[int, int]], width: int) -> Tensor:
    """For each row, equal weights on the positions of its span."""
    starts, stops = torch.tensor(spans).T.unsqueeze(-1)
    return ((torch.arange(width) >= starts) & (torch.arange(width) < stops)) / (stops - starts)


@torch.no_grad()
def capture(peer: Any, rows: list[list[int]], spans: list[tuple[int, int]], size: int = BATCH_ROWS) -> Tensor:
    """Every block's mean output over each row's span, as (layer, row, d_model)."""
    blocks = blocks_of(peer)
    found = torch.empty(len(blocks), len(rows), peer.config.hidden_size)
    for indices, tokens in sorted_batches(rows, size):
        weights = mean_weights([spans[index] for index in indices], tokens.shape[1])
        with peer.trace(tokens, use_cache=False) as tracer:
            for layer, block in enumerate(blocks):
                found[layer, indices] = torch.einsum("bp,bpd->bd", weights, block.output.float())
            tracer.stop()
    return found


class Scored(NamedTuple):
    """A batch of sequences, and the tokens whose log-probabilities are wanted from it."""

    tokens: Tensor
    table_rows: Tensor
    """For each wanted token, the row of the prompt table that it counts toward."""
    sites: Tensor
    """The distinct (sequence, position) pairs to unembed."""
    site_of: Tensor
    wanted: Tensor

    def log_probs(self, peer: Any, normed: Tensor) -> Tensor:
        """From the final norm's output."""
        logits = normed[self.sites[:, 0], self.sites[:, 1]] @ peer.lm_head.weight.T
        return logits.float().log_softmax(-1)[self.site_of, self.wanted]

    def row_of_sequence(self) -> Tensor:
        """For each sequence, a row of the table that it scores."""
        rows = torch.zeros(len(self.tokens), dtype=torch.long)
        return rows.scatter(0, self.sites[self.site_of, 0], self.table_rows)


def scored_batches(peer: Any, table: pd.DataFrame, share: bool, size: int = BATCH_ROWS) -> list[Scored]:
    """With `share`, one sequence scores every continuation whose inputs it starts with. Gradients cannot share."""
    heads, tails = with_start(peer, table["prompt"]), peer.tokenizer(table["continuation"].tolist()).input_ids
    inputs = [head + tail[:-1] for head, tail in zip(heads, tails, strict=True)]
    sequences: list[list[int]] = []
    scored_by: list[list[int]] = []
    for row in sorted(range(len(table)), key=inputs.__getitem__, reverse=True):
        if not (share and sequences and sequences[-1][: len(inputs[row])] == inputs[row]):
            sequences.append(inputs[row])
            scored_by.append([])
        scored_by[-1].append(row)
    batches = []
    for indices, tokens in sorted_batches(sequences, size):
        reads = torch.tensor(
            [
                (row, place, position, token)
                for place, index in enumerate(indices)
                for row in scored_by[index]
                for position, token in enumerate(tails[row], len(heads[row]) - 1)
            ]
        )
        sites, site_of = reads[:, 1:3].unique(dim=0, return_inverse=True)
        batches.append(Scored(tokens, reads[:, 0], sites, site_of, reads[:, 3]))
    return batches
