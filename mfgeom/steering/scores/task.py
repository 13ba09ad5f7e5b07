"""A prompt table as tokens."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.errors import MfgeomError, excerpt
from mfgeom.core.stimuli import DEFAULT_CONCEPT
from mfgeom.core.text.conversations import is_conversation, texts_of, transcript, with_messages, with_system
from mfgeom.data import as_prompts
from mfgeom.data.tables.sources import EXTENSIONS
from mfgeom.hooks.reading import as_stimuli
from mfgeom.models.config import HookConfig
from mfgeom.models.info import ModelInfo
from mfgeom.models.text.render import render
from mfgeom.models.text.rows import Row, numbered, with_differences
from mfgeom.steering.generation.sampling import Sampler
from mfgeom.steering.scores.units import Units, prompt_numbers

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
    sampler: Sampler | None = None
    """If the rows end in sampled replies, what sampled them. They are then scored at its temperature."""

    @cached_property
    def units(self) -> Units:
        """An answer that is scored by its mean has its weight divided by its tokens."""
        tokens = np.array([len(row.ids) - row.prompt_length for row in self.rows])
        return Units(self.table, np.where(self.table.get("per_token", False), 1 / tokens, 1.0))

    @classmethod
    def of(
        cls,
        info: ModelInfo,
        prompts: Prompts,
        config: HookConfig,
        metric: Metric | None = None,
        system: str | None = None,
    ) -> "Task":
        table = as_prompts(prompts) if metric is None else _prompts_alone(prompts)
        texts, chat = texts_of(table, "prompt"), table["chat"].tolist() if "chat" in table else None
        if system is not None:
            texts, config = [with_system(text, system) for text in texts], config.replace(system=system)
        if metric is None:
            rows = render(info, texts, config, table["continuation"].tolist(), chat)
        else:  # One more token stands for whatever follows. It is never run.
            rows = [row._replace(prompt_length=len(row.ids)) for row in render(info, texts, config, chat=chat)]
            rows = [row.extended(row.ids[:1]) for row in rows]
        rows = numbered(rows, pd.factorize(table["prompt"])[0].tolist())
        return cls(table, with_differences(rows, prompt_numbers(table).tolist()), metric)

    @classmethod
    def of_texts(cls, info: ModelInfo, texts: Prompts, config: HookConfig, system: str | None) -> "Task":
        """Every token after the start token is scored. Of a conversation, only the last answer is."""
        inputs = as_stimuli(texts).inputs
        if system is not None:
            if any(isinstance(text, str) for text in inputs):
                raise MfgeomError("A plain text has no system prompt. Give conversations, or drop `system`.")
            inputs, config = [with_system(text, system) for text in inputs], config.replace(system=system)
        rows = render(info, inputs, config, chat=[False] * len(inputs))
        rows = [row._replace(prompt_length=row.reply_start if row.reply_start < len(row.ids) else 1) for row in rows]
        if short := [row.label for row in rows if len(row.ids) < 2]:
            raise MfgeomError(f"The text {excerpt(short[0])} has no token to predict. Leave it out.")
        table = pd.DataFrame({"concept": DEFAULT_CONCEPT, "prompt": list(map(transcript, inputs)), "target": True})
        return cls(table.assign(item=table.index, weight=1.0), numbered(rows, range(len(rows))))


def are_texts(prompts: Any) -> bool:
    """Whether these are texts or conversations, and not a prompt table, its records or its path."""
    texts = [prompts] if isinstance(prompts, str) else prompts
    return isinstance(texts, list | tuple) and all(
        not text.lower().removesuffix(".gz").endswith(EXTENSIONS) if isinstance(text, str) else is_conversation(text)
        for text in texts
    )


def require_no_metric(metric: Metric | None) -> None:
    if metric is not None:
        raise MfgeomError("A judged task is scored by its judge, so it takes no `metric`.")


def _prompts_alone(prompts: Prompts) -> pd.DataFrame:
    """One row for each prompt. An item's score is the mean over its prompts, and by default a prompt is an item."""
    if not isinstance(prompts, pd.DataFrame):
        texts: list[Any] = [prompts] if isinstance(prompts, str) else list(prompts)
        if is_conversation(texts):
            texts = [texts]
        prompts = pd.DataFrame({"prompt": pd.Series(texts, dtype=object)})
    if "prompt" not in prompts or prompts.empty:
        raise MfgeomError("There are no prompts. Give texts, conversations, or a table with a `prompt` column.")
    table = with_messages(prompts, "prompt").drop(columns=["continuation", "bias_weight", "per_token"], errors="ignore")
    table = table.assign(concept=table.get("concept", DEFAULT_CONCEPT), target=True)
    table = table.assign(item=table.get("item", prompt_numbers(table)))
    table = table.drop_duplicates(["concept", "item", "prompt"], ignore_index=True)
    return table.assign(weight=1 / table.groupby(["concept", "item"])["prompt"].transform("size"))
