"""Which tokens of each text are read."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int
from torch import Tensor

from mfgeom.core.errors import MfgeomError, excerpt, listing
from mfgeom.core.provenance import Provenance
from mfgeom.core.stimuli import Stimuli
from mfgeom.core.storage.tensors import chunks
from mfgeom.core.text.conversations import is_conversation
from mfgeom.core.text.positions import Selection, describe_selection, indices_of
from mfgeom.engine.batch import OWN_TOKENS, Batch
from mfgeom.engine.conditions import are_known, users_hooks
from mfgeom.models.config import HookConfig
from mfgeom.models.info import ModelInfo
from mfgeom.models.text.render import render
from mfgeom.models.text.rows import Row, numbered, with_differences
from mfgeom.models.text.tokens import special_ids

Texts: TypeAlias = Stimuli | str | pd.DataFrame | Iterable[Any]
"""Labelled stimuli, or one or several texts or conversations."""

_SPANS_OF_TEXT = (OWN_TOKENS, "system", "user", "reasoning", "response")
"""These mean what someone wrote. Any other positions name their tokens, special or not."""


class Reading(NamedTuple):
    row: Row
    positions: Int[np.ndarray, " token"]

    @property
    def span(self) -> tuple[int, int]:
        """A causal model never looks ahead, so nothing after the last read token need be run."""
        return int(self.positions[0]), int(self.positions[-1]) + 1


def as_stimuli(source: Texts) -> Stimuli:
    if isinstance(source, Stimuli):
        return source
    if isinstance(source, pd.DataFrame):
        return Stimuli(source if "positive" in source else source.assign(positive=True, split="train"))
    texts = [source] if isinstance(source, str) else list(source)
    return Stimuli.from_texts([texts] if is_conversation(texts) else texts)


def readings_of(
    info: ModelInfo, stimuli: Stimuli, config: HookConfig, mask: Bool[Tensor, "text position"] | None = None
) -> tuple[list[Reading], Int[np.ndarray, " row"]]:
    """The distinct readings, and which one each row of the stimuli has."""
    texts, ids = distinct(stimuli.inputs)
    rows = render(info, texts, config)
    hooks = users_hooks(info)
    if mask is not None or config.positions == "first_difference" or hooks:  # An edit may ask for the twins too.
        rows = with_differences([rows[index] for index in ids], twin_keys(stimuli))
        if mask is not None or not are_known(hooks) or any(hook.function.by_prompt for hook in hooks):
            rows = numbered(rows, range(len(rows)))  # A text that is given twice then runs twice.
        rows, ids = distinct(rows)
    if mask is not None:
        return _masked(rows, mask), ids
    selection = OWN_TOKENS if config.positions is None else str(config.positions)
    if selection in (OWN_TOKENS, "response"):
        _require_responses([rows[index] for index in ids])
    found = selected_positions(rows, selection, spare_start=indices_of(selection) is None)
    if config.pooling == "mean" and selection in _SPANS_OF_TEXT and not config.rules.pools_special_tokens:
        special = special_ids(info.tokenizer())
        found = [_without(special, row, positions) for row, positions in zip(rows, found, strict=True)]
    skip = config.skip_tokens
    return [Reading(row, own[skip:] if len(own) > skip else own) for row, own in zip(rows, found, strict=True)], ids


def selected_positions(rows: Sequence[Row], selection: Selection, spare_start: bool) -> list[Int[np.ndarray, " _"]]:
    """Each row's selected positions. A row with none is an error."""
    parts = chunks(len(rows), max(len(row.ids) for row in rows), 1_000_000)
    masks = (Batch.pad(rows[part]).select(selection, spare_start).numpy() for part in parts)
    return [np.flatnonzero(own) for mask in masks for own in mask]


def twin_keys(stimuli: Stimuli) -> list[int]:
    """Equal for the rows of one pair."""
    frame = stimuli.frame
    columns = ["concept", "group", *(["pair"] if "pair" in frame else [])]
    return frame.groupby(columns, sort=False, dropna=False).ngroup().tolist()


def distinct(items: Sequence[Hashable]) -> tuple[list[Any], Int[np.ndarray, " item"]]:
    """The distinct items in order of first appearance, and each item's place among them."""
    places: dict[Any, int] = {}
    ids = np.array([places.setdefault(item, len(places)) for item in items])
    return list(places), ids


def stamp(identity: Provenance, config: HookConfig, mask: Bool[Tensor, "text position"] | None = None) -> Provenance:
    """A model's identity, with how the config reads it."""
    positions = config.positions if mask is None else describe_selection(mask)
    return replace(
        identity,
        site=config.real_site,
        hook_name=config.hook_name,
        pooling=config.pooling,
        positions=None if positions is None else str(positions),
        clip=config.clip_factor if config.pooling == "mean" else None,
        skip_tokens=config.skip_tokens or None,
        start_token=config.start_policy,
        chat_template=str(config.chat_template),
        system=config.system,
        template_options=config.written_options,
        protocol=config.protocol,
    )


def _require_responses(rows: Sequence[Row]) -> None:
    if lacking := [place for place, row in enumerate(rows) if row.is_unanswered]:
        raise MfgeomError(
            f"{len(lacking):,} of {len(rows):,} replies have no response, since they are empty or never leave their "
            f"thoughts: rows {listing(lacking)}. Leave those rows out, generate more tokens, or read other positions, "
            'such as "reasoning" or "prompt_end".'
        )


def _without(special: set[int], row: Row, positions: Int[np.ndarray, " token"]) -> Int[np.ndarray, " kept"]:
    """A text of nothing but special tokens keeps them."""
    if special.isdisjoint(row.ids[positions[0] : positions[-1] + 1]):
        return positions
    kept = positions[[row.ids[position] not in special for position in positions]]
    return kept if len(kept) else positions


def _masked(rows: list[Row], mask: Bool[Tensor, "text position"]) -> list[Reading]:
    if len(mask) != len(rows):
        raise MfgeomError(f"The mask has {len(mask)} rows, but there are {len(rows)} texts. Give it a row for each.")
    readings = [Reading(row, np.flatnonzero(own[: len(row.ids)])) for row, own in zip(rows, mask.numpy(), strict=True)]
    for reading in readings:
        if not len(reading.positions):
            raise MfgeomError(f"The mask matches no token of the text {excerpt(reading.row.label)}. Mark at least one.")
    return readings
