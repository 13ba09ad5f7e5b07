"""What is run for a task, and which log-probabilities make up each of its scores."""

import itertools
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import einops
import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mfgeom.core.errors import MfgeomError
from mfgeom.engine.conditions import Hook, are_known, users_hooks
from mfgeom.engine.forward import Pass
from mfgeom.models.info import ModelInfo
from mfgeom.models.text.rows import Row
from mfgeom.steering.scores.task import Metric, Task


class Sequences(NamedTuple):
    """What is run. One pass over a text scores every continuation that its tokens are the start of."""

    rows: list[Row]
    scored: list[list[int]]
    """For each sequence, the task's rows that it scores."""

    @classmethod
    def of(
        cls,
        info: ModelInfo,
        rows: Sequence[Row],
        apart: Sequence[Hashable] | None = None,
        conditions: Sequence[Sequence[Hook]] = (),
    ) -> "Sequences":
        """Rows with different entries in `apart` never share a sequence.

        An unknown hook may look at later tokens, so under one only rows that run the very same tokens do.
        """
        is_causal = are_known(itertools.chain(users_hooks(info), *conditions))
        families: dict[Hashable, list[int]] = {}
        for index, row in enumerate(rows):
            head = row.ids[: row.prompt_length], row.roles[: row.prompt_length], row.reply_start, row.difference
            is_long = len(row.ids) > (info.rope_switch or len(row.ids))
            family = head, row.place, is_long if is_causal else row.ids[:-1], None if apart is None else apart[index]
            families.setdefault(family, []).append(index)
        found = cls([], [])
        for members in families.values():
            # In this order, a text comes right after the longer ones that start with it.
            longest: tuple[int, ...] = ()
            for index in sorted(members, key=lambda index: rows[index].ids[:-1], reverse=True):
                inputs = rows[index].ids[:-1]
                if longest[: len(inputs)] != inputs:
                    longest = inputs
                    found.rows.append(rows[index])
                    found.scored.append([])
                found.scored[-1].append(index)
        return found

    @property
    def own_rows(self) -> list[int]:
        """For each sequence, the task's row whose tokens it is."""
        return [scored[0] for scored in self.scored]

    @property
    def spans(self) -> list[tuple[int, int]]:
        return [(row.prompt_length - 1, len(row.ids) - 1) for row in self.rows]

    @property
    def unembedded(self) -> list[int]:
        return [len(row.ids) - row.prompt_length for row in self.rows]


class Scores(NamedTuple):
    """What one pass gives."""

    rows: Int[np.ndarray, " row"]
    """The task's rows that it scored."""
    places: Int[Tensor, " row"]
    """Each one's sequence, as a place among the pass's rows."""
    values: Float[Tensor, "copy row"]
    next_token: Float[Tensor, "copy sequence vocabulary"]
    """The log-probabilities after each sequence's prompt."""


def read_scores(run: Pass, task: Task, sequences: Sequences, readers: Sequence[Any] = ()) -> Scores:
    """Run the pass, unembedding only the positions that predict a scored token."""
    sites: list[tuple[int, int]] = []  # A sequence's place in the pass, and a column.
    reads: list[tuple[int, int, int]] = []  # A place in `rows`, a site, and the token that is scored there.
    rows: list[int] = []
    first_sites, places = [], []
    for place, index in enumerate(run.rows):
        sequence = sequences.rows[index]
        first_sites.append(len(sites))
        sites += [(place, column) for column in range(sequence.prompt_length - 1, len(sequence.ids) - 1)]
        for row in sequences.scored[index]:
            tokens = task.rows[row].ids[sequence.prompt_length :]
            reads += [(len(rows), site, token) for site, token in enumerate(tokens, first_sites[-1])]
            rows.append(row)
            places.append(place)
    copies = len(run.batch) // len(run.rows)
    site_rows, site_columns = torch.tensor(sites).repeat(copies, 1).T
    copy_starts = torch.arange(copies).repeat_interleave(len(sites)) * len(run.rows)
    logits = run.logits(copy_starts + site_rows, site_columns, readers)
    logits = einops.rearrange(logits, "(copy site) token -> copy site token", copy=copies)
    owner, site, token = torch.tensor(reads, device=logits.device).T
    log_probs = (logits if task.sampler is None else task.sampler.tempered(logits)).log_softmax(-1)
    if task.metric is None:
        values = logits.new_zeros(copies, len(rows)).index_add(1, owner, log_probs[:, site, token])
    else:
        at_ends = einops.rearrange(logits[:, site], "copy row token -> (copy row) token")
        values = einops.rearrange(
            run.outside(partial(_apply, task.metric, at_ends)), "(copy row) -> copy row", copy=copies
        )
    next_token = log_probs.detach()
    if len(first_sites) < len(sites):
        next_token = next_token[:, first_sites]
    return Scores(np.array(rows), torch.tensor(places), values, next_token)


def divergence(
    baseline: Float[Tensor, "#copy site vocabulary"], edited: Float[Tensor, "copy site vocabulary"]
) -> Float[Tensor, "copy site"]:
    """KL(baseline || edited) in nats, from log-probabilities. A token that the baseline rules out adds nothing."""
    return (baseline - edited).mul_(baseline.exp()).nansum(-1).clamp(min=0)


def _apply(metric: Metric, logits: Float[Tensor, "prompt vocabulary"]) -> Float[Tensor, " prompt"]:
    values: Any = metric(logits.clone())
    if not isinstance(values, Tensor) or values.shape != logits.shape[:1]:
        found = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise MfgeomError(
            f"The metric must turn logits [prompt, vocabulary] into a tensor with one number a prompt, not {found}."
        )
    return values.float()
