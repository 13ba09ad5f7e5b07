"""Conversations: lists of `{"role", "content"}`, which may stand wherever a text does."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mfgeom.core.errors import MfgeomError, excerpt, require_choice

ROLES = ("system", "user", "assistant", "tool")
THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")


class Turn(NamedTuple):
    role: str
    content: str
    extras: str = ""
    """The message's other fields, as JSON. If its `content` was a list of texts, they are there as `parts`."""

    @classmethod
    def of(cls, role: str, content: str, **fields: Any) -> "Turn":
        return cls(role, content, json.dumps(fields, ensure_ascii=False, default=_listed) if fields else "")

    @property
    def fields(self) -> dict[str, Any]:
        return json.loads(self.extras) if self.extras else {}

    def saying(self, content: str) -> "Turn":
        """The same turn with another text. Its parts and token ids belonged to the old one."""
        return self if content == self.content else self.as_text()._replace(content=content)

    def as_text(self) -> "Turn":
        """The turn without its parts and token ids."""
        kept = {name: value for name, value in self.fields.items() if name not in ("parts", "token_ids")}
        return Turn.of(self.role, self.content, **kept)


class Exchange(NamedTuple):
    """A prompt and its ending. Under a chat template they are two turns, and otherwise the one text `joined`."""

    prompt: str
    ending: str
    joined: str
    token_ids: tuple[int, ...] | None = None
    """Of an ending that was generated after the plain prompt."""


Conversation = tuple[Turn, ...]
Text = str | Exchange | Conversation
"""Whatever a model can read. Each form is hashable."""


def is_conversation(value: object) -> bool:
    is_list = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return is_list and len(value) > 0 and isinstance(value[0], Mapping | Turn)  # type: ignore[arg-type, index]


def as_conversation(messages: Any) -> Conversation:
    """Check a list of messages."""
    return tuple(message if isinstance(message, Turn) else as_turn(message) for message in messages)


def as_turn(message: Any) -> Turn:
    """Fields without a value are left out, since Parquet gives every message the fields of all the others."""
    fields = _without_gaps(message) if isinstance(message, Mapping) else {}
    content = fields.pop("content", "" if fields.keys() & {"tool_calls", *THOUGHT_FIELDS} else None)
    if isinstance(content, list):
        fields["parts"] = [part.get("text") if isinstance(part, dict) else part for part in content]
    texts = fields.get("parts", [content])
    if "role" not in fields or not all(isinstance(text, str) for text in texts):
        raise MfgeomError(
            f"The message {excerpt(str(message))} needs a `role`, and a text or a list of text parts as its "
            '`content`, as in {"role": "user", "content": "Hello"}.'
        )
    require_choice("role", role := fields.pop("role"), ROLES)
    return Turn.of(str(role), "".join(texts), **fields)


def as_messages(conversation: Conversation) -> list[dict[str, Any]]:
    messages = [{"role": turn.role, "content": turn.content, **turn.fields} for turn in conversation]
    for message in (message for message in messages if "parts" in message):
        message["content"] = [{"type": "text", "text": text} for text in message.pop("parts")]
    return messages


def _without_gaps(message: Mapping[Any, Any]) -> dict[str, Any]:
    plain = json.loads(json.dumps(dict(message), default=_listed))
    return {name: value for name, value in plain.items() if value is not None and (name, value) != ("tool_calls", [])}


def _listed(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def as_token_ids(cell: Any) -> tuple[int, ...] | None:
    """A list of ids, also as a CSV file holds it. None for anything else."""
    with suppress(TypeError, ValueError):
        return tuple(map(int, json.loads(cell) if isinstance(cell, str) else cell))
    return None


def with_system(text: Text, system: str) -> Text:
    """A config's system prompt gives way to a conversation's own, so this adds it to that one."""
    if isinstance(text, str | Exchange) or text[0].role != "system":
        return text
    return text[0].saying(f"{text[0].content}\n\n{system}"), *text[1:]


def prompt_and_reply(text: Text) -> tuple[Text, str]:
    """The reply is the empty string if the text does not end in one."""
    if isinstance(text, Exchange):
        return text.prompt, text.ending
    if isinstance(text, str) or len(text) < 2 or text[-1].role != "assistant":
        return text, ""
    return text[:-1], text[-1].content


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
