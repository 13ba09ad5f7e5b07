"""Generated tokens as a table: their text, their chats, their projections, and two alarms for breakage."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float, Int, Shaped

from mfgeom.core.directions import Directions
from mfgeom.core.text.conversations import Text, as_messages
from mfgeom.engine.forward import Pass
from mfgeom.engine.loop import Job, passes
from mfgeom.models.config import HookConfig
from mfgeom.models.info import ModelInfo
from mfgeom.models.text.render import answered, with_reply
from mfgeom.models.text.rows import Row
from mfgeom.models.text.tokens import text_after, token_texts
from mfgeom.steering.generation.decoding import Reply
from mfgeom.steering.readout import from_threshold
from mfgeom.steering.scores.sequences import Sequences, read_scores
from mfgeom.steering.scores.task import Task


def reply_table(
    info: ModelInfo,
    config: HookConfig,
    inputs: list[Text],
    heads: list[Row],
    replies: list[Reply],
    perplexity: bool,
    monitor: Directions | None,
) -> pd.DataFrame:
    tails = [reply.tokens for reply in replies]
    texts = [text_after(info.tokenizer(), list(head.ids), tail) for head, tail in zip(heads, tails, strict=True)]
    table = pd.DataFrame({"text": texts, "repetition": [repetition(tail) for tail in tails]})
    if perplexity:
        table["perplexity"] = perplexities(info, config, heads, tails)
    table["token_ids"] = _objects(tails)
    if any(chats := answered(info, inputs, config, list(zip(texts, tails, strict=True)))):
        table["messages"] = _objects([chat and as_messages(chat) for chat in chats])
    if monitor is not None:
        table["projection"] = _objects([_projection(info, monitor, reply, row) for row, reply in enumerate(replies)])
    return table


def repetition(tokens: Sequence[int], n: int = 3) -> float:
    grams = Counter(tuple(tokens[i : i + n]) for i in range(len(tokens) - n + 1))
    return 1 - len(grams) / grams.total() if grams else float("nan")


def perplexities(
    info: ModelInfo, config: HookConfig, heads: list[Row], tails: list[list[int]]
) -> Float[np.ndarray, " reply"]:
    kept = np.flatnonzero([len(tail) for tail in tails])
    result = np.full(len(heads), np.nan)
    task = Task(pd.DataFrame(), [with_reply(info, config, heads[row], tails[row]) for row in kept])
    sequences = Sequences.of(info, task.rows)

    def read(run: Pass) -> tuple[Int[np.ndarray, " reply"], Float[np.ndarray, " reply"]]:
        found = read_scores(run, task, sequences)
        return kept[found.rows], found.values[0].cpu().double().numpy()

    job = Job("Perplexity", sequences.rows, sequences.spans, sequences.unembedded)
    for rows, totals in passes(info, config, job, read):
        result[rows] = np.exp(-totals / [len(tails[row]) for row in rows])
    return result


def _projection(info: ModelInfo, dirs: Directions, reply: Reply, source: int) -> xr.DataArray:
    along = dirs.label(reply.projection, "projection", row=range(len(reply.tokens)))
    return from_threshold(dirs, along, token_texts(info.tokenizer(), reply.tokens), [source] * len(reply.tokens))


def _objects(cells: Sequence[Any]) -> Shaped[np.ndarray, " cell"]:
    """One cell each, which pandas would otherwise unpack."""
    column = np.empty(len(cells), dtype=object)
    for index, cell in enumerate(cells):
        column[index] = cell
    return column
