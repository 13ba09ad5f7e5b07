"""Conversations: lists of `{"role", "content"}`, which may stand wherever a text does."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mfgeom.core.errors import MfgeomError, excerpt, require_choice

ROLES = ("system", "user", "assistant")


class Turn(NamedTuple):
    role: str
    content: str


class Exchange(NamedTuple):
    """A prompt and its ending. Under a chat template they are two turns, and otherwise the one text `joined`."""

    prompt: str
    ending: str
    joined: str


Conversation = tuple[Turn, ...]
Text = str | Exchange | Conversation
"""Whatever a model can read. Each form is hashable."""


def is_conversation(value: object) -> bool:
    is_list = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return is_list and len(value) > 0 and isinstance(value[0], Mapping | Turn)  # type: ignore[arg-type, index]


def as_conversation(messages: Any) -> Conversation:
    """Check a list of messages."""
    turns = []
    for message in messages:
        fields = message._asdict() if isinstance(message, Turn) else message
        if not (isinstance(fields, Mapping) and "role" in fields and isinstance(fields.get("content"), str)):
            raise MfgeomError(
                f"The message {excerpt(str(message))} needs a `role` and a text as its `content`, "
                'as in {"role": "user", "content": "Hello"}.'
            )
        require_choice("role", fields["role"], ROLES)
        turns.append(Turn(str(fields["role"]), fields["content"]))
    return tuple(turns)


def as_messages(conversation: Conversation) -> list[dict[str, str]]:
    return [turn._asdict() for turn in conversation]


def transcript(text: Text) -> str:
    """One string, for messages, tables and word counts. No model reads a conversation in this form."""
    if isinstance(text, str):
        return text
    if isinstance(text, Exchange):
        return text.joined
    return "\n".join(f"{turn.role}: {turn.content}" for turn in text)


def with_messages(frame: pd.DataFrame, column: str) -> pd.DataFrame:
    """Move the conversations in `column` to the column `messages`, and leave their transcripts in their place."""
    cells = frame[column].tolist()
    if not any(map(is_conversation, cells)):
        return frame
    texts = [as_conversation(cell) if is_conversation(cell) else cell for cell in cells]
    return frame.assign(
        **{column: [transcript(text) if isinstance(text, tuple) else text for text in texts]},
        messages=[as_messages(text) if isinstance(text, tuple) else None for text in texts],
    )


def texts_of(frame: pd.DataFrame, column: str) -> list[Text]:
    """Each row's conversation if it has one, and otherwise its string in `column`."""
    strings = frame[column].tolist()
    if "messages" not in frame:
        return strings
    cells = zip(strings, frame["messages"].tolist(), strict=True)
    return [as_conversation(messages) if is_conversation(messages) else string for string, messages in cells]
