"""Tokenizing prompts with their continuations, and packing them into batches for scoring."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import einops
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mfgeom.core.errors import MfgeomError, excerpt
from mfgeom.engine.batch import Layout, batches
from mfgeom.models.config import HookConfig
from mfgeom.models.info import ModelInfo
from mfgeom.models.tokens import encode, require_fits, token_ids, tokenizer_of

_UNSPACED_SCRIPTS = "\u0e00"
"""From Thai on, Unicode's scripts mostly put no spaces between words."""


class Scored(NamedTuple):
    prompt: list[int]
    continuation: list[int]


class ScoringBatch(NamedTuple):
    """Sequences to run, the sites (positions) to unembed, and what to read there."""

    layout: Layout
    sites: Int[Tensor, "2 site"]
    rows: list[int]
    """Rows of the prompt table that this batch scores."""
    reads: Int[Tensor, "3 read"]
    """For each scored token: its place in `rows`, its site and its id."""
    prompt_ends: Int[Tensor, " row"]
    """For each of `rows`, the site that predicts its first token."""

    def repeated_sites(self, copies: int) -> tuple[Int[Tensor, " all"], Int[Tensor, " all"]]:
        offsets = torch.arange(copies, device=self.sites.device)[:, None] * len(self.layout.tokens)
        return (self.sites[0] + offsets).flatten(), self.sites[1].repeat(copies)

    def totals(self, log_probs: Float[Tensor, "copy site vocabulary"]) -> Float[Tensor, "copy row"]:
        """Each row's log-probability: the sum over its tokens."""
        row, site, token = self.reads
        return log_probs.new_zeros(len(log_probs), len(self.rows)).index_add_(1, row, log_probs[:, site, token])


def tokenize(info: ModelInfo, prompts: pd.DataFrame, config: HookConfig) -> list[Scored]:
    """A continuation's tokens are those that it has after its prompt, in the joined text.

    After a chat template it opens the assistant's turn, and is tokenized alone. The paper tokenizes it alone
    too, and scores only its first token.
    """
    texts, endings = prompts["prompt"].tolist(), prompts["continuation"].tolist()
    if config.is_paper or config.chat_template:
        heads = [item.ids for item in encode(info, texts, config)]
        tails = [ids[:1] if config.is_paper else ids for ids in token_ids(tokenizer_of(info, config), endings)]
    else:
        heads, tails = _split_joined(info, texts, endings, config)
    for text, ending, head, tail in zip(texts, endings, heads, tails, strict=True):
        if not tail:
            raise MfgeomError(f"The continuation {ending!r} of {excerpt(text)} is empty once tokenized. Fill it in.")
        require_fits(info, text + ending, len(head) + len(tail) - 1)
    return [Scored(head, tail) for head, tail in zip(heads, tails, strict=True)]


def scoring_batches(
    info: ModelInfo, scored: Sequence[Scored], config: HookConfig, share: bool = False
) -> Iterator[ScoringBatch]:
    """One pass over a prompt scores all its one-token continuations, and the start of its longer ones."""
    inputs = [tuple(item.prompt + item.continuation[:-1]) for item in scored]
    sequences: list[tuple[int, ...]] = []
    riders: list[list[int]] = []
    for row in sorted(range(len(inputs)), key=inputs.__getitem__, reverse=True):
        if not sequences or sequences[-1][: len(inputs[row])] != inputs[row]:
            sequences.append(inputs[row])
            riders.append([])
        riders[-1].append(row)
    for chosen in batches([len(sequence) for sequence in sequences], info.batch_tokens(config), share):
        sites: dict[tuple[int, int], int] = {}
        rows: list[int] = []
        reads, ends = [], []
        for place, row in ((place, row) for place, index in enumerate(chosen) for row in riders[index]):
            last = len(scored[row].prompt) - 1
            for column, token in enumerate(scored[row].continuation, last):
                reads.append((len(rows), sites.setdefault((place, column), len(sites)), token))
            rows.append(row)
            ends.append(sites[place, last])
        layout = Layout.pad([sequences[index] for index in chosen], info.device, config.start_policy == "one")
        site_table, read_table, end_table = (
            torch.tensor(part, device=info.device) for part in (list(sites), reads, ends)
        )
        yield ScoringBatch(layout, site_table.T, rows, read_table.T, end_table)


def log_probabilities(logits: Float[Tensor, "all vocabulary"], copies: int) -> Float[Tensor, "copy site vocabulary"]:
    return einops.rearrange(logits.log_softmax(-1), "(copy site) v -> copy site v", copy=copies)


def divergence(
    baseline: Float[Tensor, "site vocabulary"], edited: Float[Tensor, "copy site vocabulary"]
) -> Float[Tensor, "copy site"]:
    """KL(baseline || edited) in nats, from log-probabilities."""
    return (baseline - edited).mul_(baseline.exp()).sum(-1).clamp(min=0)


def _split_joined(
    info: ModelInfo, texts: list[str], endings: list[str], config: HookConfig
) -> tuple[list[list[int]], list[list[int]]]:
    # A prompt's trailing space belongs to the next word's token.
    alone = encode(info, [text.rstrip(" ") for text in texts], config)
    joined = encode(info, [text + ending for text, ending in zip(texts, endings, strict=True)], config, room=-1)
    heads, tails = [], []
    for text, ending, head, whole in zip(texts, endings, alone, joined, strict=True):
        seam = text[-1] + ending[0]
        if (seam.isalpha() and max(seam) < _UNSPACED_SCRIPTS) or whole.ids[: len(head.ids)] != head.ids:
            raise MfgeomError(
                f"The continuation {ending!r} merges with the last token of its prompt (...{text[-30:]!r}), so "
                "it has no probability of its own. Start it with a space, or end the prompt at a word boundary."
            )
        heads.append(head.ids)
        tails.append(whole.ids[len(head.ids) :])
    return heads, tails
