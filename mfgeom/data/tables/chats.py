"""Conversations in a table's cells: lists of messages as data sets publish them, or such lists written as text."""

import ast
import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mfgeom.core.errors import MfgeomError, excerpt
from mfgeom.core.text.conversations import THOUGHT_FIELDS, Conversation, Turn, as_turn, is_conversation, transcript
from mfgeom.data.tables.table import SURROGATE, Column, Table, is_blank, key, tidy

Content = str | Conversation

SYSTEMS = ("system_prompt", "system_message", "system")

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot"], "assistant"),
    **dict.fromkeys(["tool", "ipython", "function", "observation"], "tool"),
}
_TEXT_FIELDS = ("content", "value", "text")
_INSTEAD_OF_TEXT = {"tool_calls", "token_ids", *THOUGHT_FIELDS}
_WRITTEN_OUT = re.compile(
    r"""\s*(?:\[\s*\{.*?|\{\s*|\{\s*["']content["'].*?)["'](role|from)["']\s*:""", re.DOTALL | re.IGNORECASE
)
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def holds_messages(cell: object) -> bool:
    """Whether a cell is a list of messages or one message, as such or written out."""
    if isinstance(cell, str):
        return bool(_WRITTEN_OUT.match(cell))
    if not (isinstance(cell, Mapping) or is_conversation(cell)):
        return False
    first = cell if isinstance(cell, Mapping) else cell[0]  # type: ignore[index]
    return isinstance(first, Turn) or not {"role", "from"}.isdisjoint(map(key, first))


def has_prompt(cell: object) -> bool:
    """Whether a cell is a conversation with a user's turn, as opposed to a text or a bare reply."""
    try:
        return holds_messages(cell) and any(turn.role == "user" for turn in conversation(cell))
    except MfgeomError:  # Reading the column reports the fault with its row.
        return True


def series(values: Iterable[Any], like: pd.Series) -> pd.Series:
    return pd.Series(list(values), like.index, dtype=object, name=like.name)


def each_row(table: Table, function: Callable[..., Any], *columns: pd.Series) -> pd.Series:
    """Apply `function` to the cells of each row. Its errors gain the row's place."""
    results = []
    for row, *cells in zip(columns[0].index, *(column.tolist() for column in columns), strict=True):
        try:
            results.append(function(*cells))
        except MfgeomError as error:
            raise MfgeomError(f"In {table.locate(row)}, the {columns[0].name!r} cell {error}") from error
    return series(results, columns[0])


def contents(table: Table, column: str, verbatim: bool | None) -> pd.Series:
    """A column's cells, each as a string or a conversation. `verbatim` is as for `Table.texts`."""
    cells = table.frame[column].astype(object)
    is_chat = cells.map(holds_messages).astype(bool)
    if not is_chat.any():
        return table.texts(column, verbatim)
    chats = each_row(table, conversation, cells[is_chat])
    if verbatim is False:
        written = chats
        chats = series(map(_tidied, written), written)
        table.note(chats != written, "Tidied the spaces, line ends or accents of {}; `verbatim` keeps them")
    if is_chat.all():
        return chats
    return pd.concat([chats, table.rows(~is_chat).texts(column, verbatim)]).reindex(cells.index)


def with_saved(table: Table, column: str, option: str, named: bool) -> Table:
    """In a frame that mfgeom made, `column` only echoes `messages`. Put the conversations back in its place.

    If the two differ, the user must have `named` the one to read.
    """
    saved = table.find("messages", None, ["messages"], [column])
    if saved is None:
        return table
    is_chat = table.frame[saved].astype(object).map(holds_messages).astype(bool)
    if not is_chat.any():
        return table
    echoes = table.frame[column][is_chat].astype(object)
    pairs = zip(echoes, contents(table.rows(is_chat), saved, verbatim=None), strict=True)
    differs = series((not is_blank(echo) and tidy(str(echo)) != tidy(transcript(chat)) for echo, chat in pairs), echoes)
    if named and differs.any():
        return table
    problem = f"differs from the row's {saved!r}. Choose with `{option}={column!r}` or `{option}={saved!r}`."
    table.refuse(differs.astype(bool), echoes, problem)
    table = table.with_column(column, table.frame[saved].astype(object).where(is_chat, table.frame[column]))
    return replace(table, frame=table.frame.drop(columns=saved))


def find_system(table: Table, given: Column, taken: Iterable[str]) -> str | None:
    """The column of system prompts. One that is merely named `system` must hold sentences, not systems' names."""
    column = table.find("system", given, SYSTEMS, taken)
    if column is not None and given is None and key(column) == "system":
        written = [str(cell) for cell in table.frame[column].tolist() if not is_blank(cell)]
        is_sentence = [len(text.split()) > 2 or text.rstrip()[-1] in ".!。" for text in written]
        return column if written and np.mean(is_sentence) >= 0.5 else None
    return column


def under_system(table: Table, column: str, texts: pd.Series, verbatim: bool | None) -> pd.Series:
    """Each text after its row's system prompt, if the row has one. A string becomes the user's turn."""
    filled = ~table.frame[column].map(is_blank).astype(bool)
    systems = table.rows(filled).texts(column, verbatim).reindex(texts.index) if filled.any() else filled
    return each_row(table, _under_system, texts, systems)


def reply_to(ending: Content, prompt: Content) -> Conversation:
    """One conversation from a prompt and its ending, which may repeat the prompt."""
    before = (Turn("user", prompt),) if isinstance(prompt, str) else prompt
    if isinstance(ending, str):
        if before[-1].role == "assistant" and before[-1].content.strip() == ending.strip():
            return before
        if before[-1].role == "assistant":
            return (*before[:-1], before[-1].saying(join(before[-1].content or " ", ending).lstrip(" ")))
        return (*before, Turn("user" if before[-1].role == "system" else "assistant", ending))
    spoken = {(turn.role, turn.content.strip()) for turn in ending}
    missing = tuple(turn for turn in before if (turn.role, turn.content.strip()) not in spoken)
    if not missing:
        return ending
    if ending[0].role != "system" and all(turn.role == "system" for turn in missing):
        return missing + ending
    if ending[0].role not in ("system", before[-1].role):
        return before + ending
    raise MfgeomError("neither repeats the row's prompt nor follows from it. Mend it, or pass `prompt=False`.")


def join(first: str, second: str, verbatim: bool = False) -> str:
    """Two parts of a text, with a space between them unless whitespace is there already."""
    return first + ("" if verbatim or first[-1].isspace() or second[0].isspace() else " ") + second


def from_dialogue(text: Content) -> Content:
    """A text of `Human:` and `Assistant:` paragraphs, as in HH-RLHF, as a conversation. Others are unchanged."""
    if not (isinstance(text, str) and _SPEAKER.match(text)):
        return text
    parts = _SPEAKER.split(text)[1:]
    return tuple(Turn(_ROLES[name.lower()], words) for name, words in zip(parts[::2], parts[1::2], strict=True))


def _tidied(chat: Conversation) -> Conversation:
    return tuple(turn if "token_ids" in turn.fields else turn.saying(tidy(turn.content)) for turn in chat)


def _under_system(text: Content, system: object) -> Content:
    if not isinstance(system, str):
        return text
    turns = (Turn("user", text),) if isinstance(text, str) else text
    if turns[0].role != "system":
        return (Turn("system", system), *turns)
    if turns[0].content.strip() != system.strip():
        raise MfgeomError("has a system prompt other than the row's. Keep one, or pass `system=False`.")
    return turns


def conversation(cell: Any) -> Conversation:
    """A cell that `holds_messages`. An error's message completes the sentence "The cell ..."."""
    messages = _parsed(cell) if isinstance(cell, str) else cell
    turns = [_turn(message) for message in ([messages] if isinstance(messages, Mapping) else messages)]
    turns = [turn for turn in turns if turn.role != "system" or turn.content.strip()]
    if not turns or not all(turn.content.strip() or turn.fields.keys() & _INSTEAD_OF_TEXT for turn in turns):
        raise MfgeomError("has an empty message. Fill it in or remove the row.")
    return tuple(turns)


def _parsed(text: str) -> Any:
    """JSON, or the Python literal that pandas writes for a list."""
    try:
        return ast.literal_eval(text.strip()) if re.match(r"[\s\[]*\{\s*'", text) else json.loads(text)
    except (ValueError, SyntaxError, TypeError, RecursionError) as error:
        raise MfgeomError(f"{excerpt(text)} starts like a list of messages, but is not valid JSON. Mend it.") from error


def _turn(message: object) -> Turn:
    if isinstance(message, Turn):
        return message
    fields = {str(name).strip().lower(): v for name, v in message.items()} if isinstance(message, Mapping) else {}
    speaker = fields.get("role") or fields.get("from")
    role = _ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise MfgeomError(
            f"has the message {excerpt(str(message))}, whose role is not system, user, assistant or tool."
        )
    content = next((fields[name] for name in _TEXT_FIELDS if fields.get(name) is not None), None)
    others = {name: value for name, value in fields.items() if name not in ("role", "from", *_TEXT_FIELDS)}
    with suppress(MfgeomError):
        turn = as_turn({"role": role, "content": content, **others})
        if not SURROGATE.search(turn.content):
            return turn
    raise MfgeomError(
        f"has a message whose content is missing or not text: {excerpt(str(content))}. Only text can be read."
    )


def as_list(cell: Any) -> list[Any]:
    """The answers in a cell, which may hold one or several."""
    is_several = isinstance(cell, list | tuple | np.ndarray) and not holds_messages(cell)
    return list(cell) if is_several else [cell]
