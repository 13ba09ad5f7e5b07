"""A prompt table as tokens: what is run, and which log-probabilities make up each score."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mfgeom.core.conversations import is_conversation, texts_of, with_messages
from mfgeom.core.errors import MfgeomError
from mfgeom.core.stimuli import DEFAULT_CONCEPT
from mfgeom.data import as_prompts
from mfgeom.engine.forward import Pass
from mfgeom.models.config import HookConfig
from mfgeom.models.info import ModelInfo
from mfgeom.models.render import Row, render, with_differences

Prompts: TypeAlias = pd.DataFrame | str | Iterable[Any]
"""A prompt table. With a `metric`, prompts alone will do: texts or conversations."""

Metric = Callable[[Float[Tensor, "prompt vocabulary"]], Float[Tensor, " prompt"]]
"""A score of the user's own: a differentiable function of the logits at each prompt's end."""


@dataclass(frozen=True)
class Task:
    table: pd.DataFrame
    rows: list[Row]
    """Each row of the table: its prompt and then its continuation."""
    metric: Metric | None = None

    @classmethod
    def of(cls, info: ModelInfo, prompts: Prompts, config: HookConfig, metric: Metric | None = None) -> "Task":
        table = as_prompts(prompts) if metric is None else _prompts_alone(prompts)
        texts, chat = texts_of(table, "prompt"), table["chat"].tolist() if "chat" in table else None
        if metric is None:
            rows = render(info, texts, config, table["continuation"].tolist(), chat)
        else:  # One more token stands for whatever follows. It is never run.
            rows = [row._replace(prompt_length=len(row.ids)) for row in render(info, texts, config, chat=chat)]
            rows = [row.extended(row.ids[:1]) for row in rows]
        return cls(table, with_differences(rows, prompt_numbers(table).tolist()), metric)


class Sequences(NamedTuple):
    """What is run. One pass over a text scores every continuation that its tokens are the start of."""

    rows: list[Row]
    riders: list[list[int]]
    """For each sequence, the task's rows that it scores."""

    @classmethod
    def of(cls, info: ModelInfo, rows: Sequence[Row], apart: Sequence[Hashable] | None = None) -> "Sequences":
        """Rows with different entries in `apart` never share a sequence."""
        families: dict[Hashable, list[int]] = {}
        for index, row in enumerate(rows):
            head = row.ids[: row.prompt_length], row.roles[: row.prompt_length], row.reply_start, row.difference
            is_long = len(row.ids) > (info.rope_switch or len(row.ids))
            families.setdefault((head, is_long, apart and apart[index]), []).append(index)
        found = cls([], [])
        for members in families.values():
            carrier: tuple[int, ...] = ()
            for index in sorted(members, key=lambda index: rows[index].ids[:-1], reverse=True):
                inputs = rows[index].ids[:-1]
                if carrier[: len(inputs)] != inputs:
                    carrier = inputs
                    found.rows.append(rows[index])
                    found.riders.append([])
                found.riders[-1].append(index)
        return found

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
    site_rows: list[int] = []
    site_columns: list[int] = []
    rows: list[int] = []
    first_sites, places, reads = [], [], []
    for place, index in enumerate(run.rows):
        carrier = sequences.rows[index]
        first_sites.append(len(site_rows))
        site_columns += range(carrier.prompt_length - 1, len(carrier.ids) - 1)
        site_rows += [place] * (len(site_columns) - len(site_rows))
        for row in sequences.riders[index]:
            scored = task.rows[row].ids[carrier.prompt_length :]
            reads += [(len(rows), site, token) for site, token in enumerate(scored, first_sites[-1])]
            rows.append(row)
            places.append(place)
    copies = len(run.batch) // len(run.rows)
    offsets = torch.arange(copies).repeat_interleave(len(site_rows)) * len(run.rows)
    logits = run.logits(torch.tensor(site_rows * copies) + offsets, torch.tensor(site_columns * copies), readers)
    logits = logits.unflatten(0, (copies, len(site_rows)))
    row, site, token = torch.tensor(reads, device=logits.device).T
    log_probs = logits.log_softmax(-1)
    if task.metric is None:
        values = logits.new_zeros(copies, len(rows)).index_add(1, row, log_probs[:, site, token])
    else:
        values = _apply(task.metric, logits[:, site].flatten(0, 1)).unflatten(0, (copies, len(rows)))
    ends = log_probs.detach() if len(first_sites) == len(site_rows) else log_probs.detach()[:, first_sites]
    return Scores(np.array(rows), torch.tensor(places), values, ends)


def divergence(
    baseline: Float[Tensor, "#copy site vocabulary"], edited: Float[Tensor, "copy site vocabulary"]
) -> Float[Tensor, "copy site"]:
    """KL(baseline || edited) in nats, from log-probabilities. A token that the baseline rules out adds nothing."""
    return (baseline - edited).mul_(baseline.exp()).nansum(-1).clamp(min=0)


def prompt_numbers(table: pd.DataFrame) -> Int[np.ndarray, " row"]:
    """Equal for the rows of one prompt."""
    return table.groupby(["concept", "prompt"], sort=False).ngroup().to_numpy()


def _apply(metric: Metric, logits: Float[Tensor, "prompt vocabulary"]) -> Float[Tensor, " prompt"]:
    values: Any = metric(logits)
    if not isinstance(values, Tensor) or values.shape != logits.shape[:1]:
        found = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise MfgeomError(
            f"The metric must turn logits [prompt, vocabulary] into a tensor with one number a prompt, not {found}."
        )
    return values.float()


def _prompts_alone(prompts: Prompts) -> pd.DataFrame:
    """One row for each prompt. An item's score is the mean over its prompts, and by default a prompt is an item."""
    if not isinstance(prompts, pd.DataFrame):
        texts = [prompts] if isinstance(prompts, str) else list(prompts)
        prompts = pd.DataFrame({"prompt": pd.Series([texts] if is_conversation(texts) else texts, dtype=object)})
    if "prompt" not in prompts or prompts.empty:
        raise MfgeomError("There are no prompts. Give texts, conversations, or a table with a `prompt` column.")
    table = with_messages(prompts, "prompt").drop(columns=["continuation", "bias_weight"], errors="ignore")
    table = table.assign(concept=table.get("concept", DEFAULT_CONCEPT), target=True)
    table = table.assign(item=table.get("item", prompt_numbers(table))).drop_duplicates(["concept", "item", "prompt"])
    return table.assign(weight=1 / table.groupby(["concept", "item"])["prompt"].transform("size")).reset_index(
        drop=True
    )
