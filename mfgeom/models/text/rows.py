"""A text as tokens, each with the role of whoever wrote it."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from mfgeom.core.text.conversations import Text
from mfgeom.models.text.tokens import common_length


class Role(IntEnum):
    MARKUP = 0
    """The start token, and whatever a template adds."""
    SYSTEM = 1
    USER = 2
    """A user's turn, or a plain text."""
    ASSISTANT = 3
    """An answer, without the thoughts before it."""
    ENDING = 4
    """What follows a plain prompt."""
    REASONING = 5
    TOOL = 6


class Row(NamedTuple):
    """One text as tokens."""

    ids: tuple[int, ...]
    roles: tuple[int, ...]
    prompt_length: int
    """The tokens before those that are scored or generated."""
    reply_start: int
    """The tokens before the last answer. Under `prompt_length` if the prompt holds the start of that answer."""
    has_start: bool = True
    label: str = ""
    """The text, for messages."""
    difference: int | None = None
    """The position at which the row first differs from its twin, if it has one."""
    place: tuple[int, int] = (0, 0)
    """Which of the caller's prompts this is, and how many there are. A dose may differ by prompt."""
    is_unanswered: bool = False
    """Whether it ends in a reply that is empty, or that never leaves its thoughts."""
    cue: str | None = None
    """For a chat that is to be continued: what follows its last question, from which the reply's roles are told."""
    source: Text = ""
    """What it was made from, less any continuation. A gate reads its prompt."""

    def extended(self, tokens: Sequence[int], roles: Sequence[int] | None = None) -> "Row":
        """With these generated tokens at its end."""
        role = Role.ASSISTANT if Role.MARKUP in self.roles[1:] else Role.ENDING
        return self._replace(ids=(*self.ids, *tokens), roles=(*self.roles, *(roles or [role] * len(tokens))))


def numbered(rows: Sequence[Row], numbers: Sequence[int]) -> list[Row]:
    """Note which of the caller's prompts each row comes from."""
    count = max(numbers) + 1
    return [row._replace(place=(number, count)) for row, number in zip(rows, numbers, strict=True)]


def with_differences(rows: Sequence[Row], twins: Sequence[object]) -> list[Row]:
    """Note where each row first differs from the others that have its entry in `twins`. None means no twin."""
    families: dict[object, set[tuple[int, ...]]] = {}
    for row, key in zip(rows, twins, strict=True):
        families.setdefault(key, set()).add(row.ids)
    shared = {key: common_length(min(ids), max(ids)) for key, ids in families.items() if len(ids) > 1}
    shared.pop(None, None)
    return [row._replace(difference=shared.get(key)) for row, key in zip(rows, twins, strict=True)]
