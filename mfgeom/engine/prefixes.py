"""Running a long opening that many rows share, such as a system prompt, once and into a cache."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from mfgeom.engine.batch import Batch
from mfgeom.engine.conditions import Placed
from mfgeom.engine.forward import Mode, Pass
from mfgeom.models.info import ModelInfo
from mfgeom.models.text.rows import Row
from mfgeom.models.text.tokens import common_length

SHORTEST = 16
FEWEST_ROWS = 6
FAMILY_TOKENS = 64
"""Rows that agree for this long have an opening of their own."""


def families(rows: Sequence[Row], indices: Sequence[int]) -> Iterator[list[int]]:
    """Rows that open alike, and then all the others."""
    by_opening: dict[tuple[int, ...], list[int]] = {}
    for index in indices:
        by_opening.setdefault(rows[index].ids[:FAMILY_TOKENS], []).append(index)
    rest = []
    for opening, members in by_opening.items():
        if len(opening) == FAMILY_TOKENS and len(members) >= FEWEST_ROWS:
            yield members
        else:
            rest += members
    if rest:
        yield rest


def prefix_length(rows: Sequence[Row], first_read: int, hooks: Sequence[Placed]) -> int:
    """How many leading tokens the rows share that nothing reads or edits, if they are worth a pass of their own."""
    ids = [row.ids for row in rows]
    length = min(common_length(min(ids), max(ids)), first_read)
    if len(rows) < FEWEST_ROWS or length < SHORTEST:
        return 0
    if hooks:
        batch = Batch.pad(rows)
        length = min(length, *(int(hook.function.selected(batch).any(0).long().argmax()) for hook in hooks))
    return length if length >= SHORTEST else 0


def run_prefix(info: ModelInfo, row: Row, length: int, mode: Mode) -> Any:
    """No hook changes these tokens, so the user's are taken off."""
    cache = info.kind.new_cache(1)
    with Pass(info, Batch.pad([row]).at(0, length), mode=replace(mode, gradients=False)) as run:
        run.logits(torch.tensor([0]), torch.tensor([length - 1]), cache=cache)
    return cache
