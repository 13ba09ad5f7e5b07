"""Prompt tables: prompts with the continuations whose probability a causal check follows.

1. The source becomes a table with one row for each continuation (`choices.py` does that for two answers a record).
2. Each column gets a role and is checked. `items` completes the items and their weights.
3. On request, `balance` adds the wordings that cancel a bias toward one answer.
"""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any, Literal

import pandas as pd

from mfgeom.core.errors import MfgeomError, require_choice
from mfgeom.core.stimuli import DEFAULT_CONCEPT, Stimuli
from mfgeom.core.text.conversations import with_messages
from mfgeom.data.tables import chats
from mfgeom.data.tables.columns import CONCEPTS, ENDINGS, MESSAGES, PROMPTS, Wanted, has_column, prompt_names
from mfgeom.data.tables.doubts import require_whole_prompt
from mfgeom.data.tables.labels import read_booleans
from mfgeom.data.tables.questions import NAME_THE_OPTIONS, require_no_options, with_letters
from mfgeom.data.tables.sources import Reader
from mfgeom.data.tables.table import Column, Table, is_blank, key
from mfgeom.data.tasks import items
from mfgeom.data.tasks.balance import balanced
from mfgeom.data.tasks.choices import from_pairs, from_stimuli
from mfgeom.data.tasks.options import fixed_answer

_USUAL = {
    "continuation": ENDINGS,
    "prompt": (*PROMPTS, "text", *MESSAGES),
    "concept": CONCEPTS,
    "target": ("target", "is_target"),
    **{role: (role,) for role in ("chat", "item", "weight", "bias_weight", "per_token")},
}
_ORDER = [
    "concept",
    "prompt",
    "continuation",
    "target",
    "messages",
    "chat",
    "item",
    "weight",
    "bias_weight",
    "per_token",
]
_TAKES_NO_SPACE = re.compile(r"[\s.,;:!?)\]\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]|['\u2019](s|t|d|m|re|ve|ll)\b")


def read_prompts(
    source: Any,
    *,
    concept: Column = None,
    prompt: Column = None,
    continuation: str | None = None,
    target: Column = None,
    positive: str | None = None,
    negative: str | None = None,
    choices: str | Sequence[str] | None = None,
    answer: str | None = None,
    item: Column = None,
    weight: Column = None,
    system: Column = None,
    chat: bool | None = None,
    balance: bool | Literal["auto"] = "auto",
    per_token: bool | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> pd.DataFrame:
    """Read prompts with the continuations to score: one row a continuation, or one record with two answers.

    Columns are found by their usual names. A keyword names another, and False ignores one that is optional.

    Args:
        source: A file, DataFrame or Dataset, as for `read_stimuli`; or `Stimuli` of prompts with two endings.
        concept: The column that names each row's concept.
        prompt: The column of prompts, as texts or conversations.
        continuation: The column of continuations. Their whitespace is kept.
        target: The column that is false for a distractor.
        positive: For two answers a record, the column of the answer with weight +1.
        negative: The column of the answer with weight -1.
        choices: For questions with options, the column that lists them, or a list of one column for each.
        answer: The column of the right option: its letter, or its index from 0.
        item: The column whose rows share one score.
        weight: The column of each continuation's weight in its item's score.
        system: A column of system prompts.
        chat: False if no prompt is a user's turn, as with sentence stems. By default, the `chat` column says.
        balance: `"auto"` adds wordings and weights that cancel a bias toward fixed answers, such as "(A)" or "Yes".
            True also asks two free answers as (A) and (B), and refuses a concept in which nothing can be balanced.
            False changes nothing.
        per_token: Score each answer by its mean log-probability a token, so that its length does not count, or by the
            sum if False. By default, the mean for records of free-text answers, and the sum for all others.
        encoding: For text files that are not Unicode.
        sheet: For workbooks with data in several sheets.

    Returns:
        One row a continuation: `concept, prompt, continuation, target`; then `messages, chat, item, weight,
        bias_weight, per_token` where they apply; then the other columns. `attrs["notes"]` says what was decided.

    >>> asked = pd.DataFrame({"question": ["Wet? (A) rain (B) sand"], "correct": ["(A)"], "incorrect": ["(B)"]})
    >>> read_prompts(asked, balance=True)[["prompt", "continuation", "weight"]].values.tolist()[1:3]
    [['Wet? (A) rain (B) sand', ' (B)', -0.5], ['Wet? (A) sand (B) rain', ' (A)', -0.5]]
    """
    require_choice("balance", balance, [False, True, "auto"])
    given = {"concept": concept, "prompt": prompt, "continuation": continuation, "target": target}
    given |= {"item": item, "weight": weight, "system": system, "chat": None if chat is None else False}
    sides = Wanted(prompt=prompt, positive=positive, negative=negative, choices=choices, answer=answer)
    frame = _read(source, given, sides, False, encoding, sheet)
    if chat is not None:
        frame = as_prompts(frame.drop(columns="source_chat", errors="ignore").assign(chat=chat))
    if per_token is not None:
        frame = (
            _ordered(frame.assign(per_token=True)) if per_token else frame.drop(columns="per_token", errors="ignore")
        )
    return _ordered(balanced(frame, strict=balance != "auto")) if balance else frame


def as_prompts(frame: Any) -> pd.DataFrame:
    """Check a table of prompts and fill in what it implies. No text or concept is changed.

    Args:
        frame: A DataFrame, or any other source of `read_prompts`, with the usual column names.

    Returns:
        A table as from `read_prompts`. Checking it again changes nothing.

    >>> as_prompts(pd.DataFrame({"prompt": ["She spoke with"], "continuation": [" care"]})).values.tolist()
    [['concept', 'She spoke with', ' care', True]]
    """
    return _read(frame, {}, Wanted(), verbatim=True)


def _read(
    source: Any, given: dict[str, Any], sides: Wanted, verbatim: bool, encoding: Any = None, sheet: Any = None
) -> pd.DataFrame:
    def is_header(names: set[str]) -> bool:
        is_long = all(has_column(names, given.get(role), _USUAL[role]) for role in ("prompt", "continuation"))
        return is_long or sides.pair(names) is not None or sides.has_options(names)

    if isinstance(source, Stimuli):
        table, given = _by_length(from_stimuli(source)), _after_choices(given)
    else:
        table = Reader(is_header, encoding, sheet).table(source)
        if isinstance(source, pd.DataFrame):
            table.notes[:0] = source.attrs.get("notes", ())
        if not given.get("continuation") and (lettered := with_letters(table, sides)):
            table, sides = lettered
            given = given | {"prompt": sides.prompt}
        if roles := _answer_roles(table, given, sides):
            table.notes.append(f"One item a record: +1 for {roles['positive']!r}, -1 for {roles['negative']!r}.")
            table, given = _by_length(from_pairs(table, roles)), _after_choices(given)
    return _checked(table, given, verbatim)


def _by_length(table: Table) -> Table:
    """A sum over tokens would favour the shorter of two free answers under any edit that costs fluency."""
    is_free = (table.frame["continuation"].map(fixed_answer) == "").groupby(table.frame["item"]).transform("any")
    if not is_free.any():
        return table
    table.notes.append("Each free-text answer is scored by its mean over tokens; `per_token=False` gives the sum.")
    return table.with_column("per_token", is_free)


def _answer_roles(table: Table, given: dict[str, Any], sides: Wanted) -> dict[str, str]:
    """The columns of a table with two answers a record. Empty if it has one row a continuation."""
    names = set(map(key, table.frame.columns))
    is_named = bool(sides.positive or sides.negative)
    if is_named and given.get("continuation"):
        raise MfgeomError("Name either `continuation`, or `positive` and `negative`, but not both.")
    pair = sides.pair(names)
    if not is_named and (pair is None or given.get("continuation") or "continuation" in names):
        return {}
    if not is_named and (ending := table.find("continuation", None, ENDINGS)):
        raise MfgeomError(
            f"{table.name} has two answers a record and also the column {ending!r}. "
            "Choose with `positive` and `negative`, or with `continuation`."
        )
    roles: dict[str, str] = {}
    for position, side in enumerate(("positive", "negative")):
        if (found := table.find(side, getattr(sides, side), [pair[position]] if pair else [])) is None:
            raise table.missing(f"a {side} column", f"Name it with `{side}`.")
        roles[side] = found
    if found := table.find("prompt", given.get("prompt"), (*prompt_names(table, roles), "text"), roles.values()):
        roles["prompt"] = found
        if given.get("prompt") is None:
            require_whole_prompt(table, roles)
    return roles


def _after_choices(given: dict[str, Any]) -> dict[str, Any]:
    """The user's choice of columns, for a table from `choices`, which has set the rest."""
    for role in ("target", "item", "weight"):
        if isinstance(given.get(role), str):
            raise MfgeomError(f"Two answers a record set `{role}` themselves. Leave that keyword out.")
    return {"prompt": "prompt", **{role: given.get(role) for role in ("concept", "system", "chat")}}


def _checked(table: Table, given: dict[str, Any], verbatim: bool) -> pd.DataFrame:
    roles: dict[str, str] = {}
    for role in sorted(_USUAL, key=lambda role: given.get(role) is None):
        if found := table.find(role, given.get(role), _USUAL[role], roles.values()):
            roles[role] = found
        elif role in ("prompt", "continuation"):
            raise table.missing(f"a {role} column", f"Rename one, or name it with `{role}`. {NAME_THE_OPTIONS}")
    if system := chats.find_system(table, given.get("system"), roles.values()):
        roles["system"] = system
    if given.get("prompt") is None and key(roles["prompt"]) != "prompt":
        require_whole_prompt(table, roles)
    if given.get("continuation") is None:
        require_no_options(table, roles["continuation"])
    table = chats.with_saved(table, roles["prompt"], "prompt", named=bool(given.get("prompt")))
    verbatim = verbatim or (table.exported and list(table.frame)[:4] == _ORDER[:4])
    frame = _texts(table, roles, verbatim)
    frame["concept"] = table.names(roles["concept"], verbatim) if "concept" in roles else DEFAULT_CONCEPT
    frame["target"] = read_booleans(table, roles["target"]) if "target" in roles else True
    if "chat" in roles:
        frame["chat"] = _chat(table, roles["chat"], frame)
    if "per_token" in roles:
        filled = ~table.frame[roles["per_token"]].map(is_blank).astype(bool)
        frame["per_token"] = read_booleans(table.rows(filled), roles["per_token"]).reindex(
            frame.index, fill_value=False
        )
    if roles.keys() & {"item", "weight", "bias_weight"}:
        frame = items.with_items(frame, table, roles)
    repeated = frame.duplicated(list(frame.filter(["concept", "item", "prompt", "continuation"])))
    unit = "item" if "item" in frame else "concept"
    table.refuse(repeated, frame["continuation"], f"is a duplicate for its prompt and {unit}. Remove the row.")
    if "item" not in frame:
        items.require_targets(table, frame, ["concept", "prompt"])

    others = table.others(roles.values(), [*_ORDER, *chats.SYSTEMS])
    frame = _ordered(frame.join(others).reset_index(drop=True))
    frame = frame.astype(dict.fromkeys(["concept", "prompt", "continuation"], str))
    frame.attrs["notes"] = tuple(dict.fromkeys(table.notes))
    return frame


def _texts(table: Table, roles: dict[str, str], verbatim: bool) -> pd.DataFrame:
    """The columns `prompt` and `continuation`, and `messages` if there are any."""
    prompts = chats.contents(table, roles["prompt"], verbatim=None)
    endings = table.strings(roles["continuation"])
    if not verbatim:
        table.refuse(endings.str.startswith("\xa0"), endings, "starts with a no-break space. Type a plain space there.")
        prompts, endings = chats.series(map(_composed, prompts), prompts), endings.map(_composed)
    if table.padded:
        endings = _with_spaces(table, prompts, endings)
    if not verbatim:
        glued = prompts.map(lambda prompt: isinstance(prompt, str) and prompt[-1].isalnum())
        glued &= endings.str.match("[A-Za-z]")
        table.note(glued, "Kept {} joined to the prompt's last word, without a space", "continuation")
    if "system" in roles:
        prompts = chats.under_system(table, roles["system"], prompts, verbatim=None)
    return with_messages(pd.DataFrame({"prompt": prompts, "continuation": endings}), "prompt")


def _composed(text: Any) -> Any:
    if isinstance(text, str):
        return unicodedata.normalize("NFC", text)
    return tuple(turn.saying(_composed(turn.content)) for turn in text)


def _with_spaces(table: Table, prompts: pd.Series, endings: pd.Series) -> pd.Series:
    """Give back the space before a word, which went with the spaces after the file's separators."""
    is_open = prompts.map(lambda prompt: isinstance(prompt, str) and not prompt[-1].isspace())
    glued = is_open & endings.map(lambda ending: not _TAKES_NO_SPACE.match(ending))
    table.note(glued, "Kept one space before {}", "continuation")
    return endings.where(~glued, " " + endings)


def _chat(table: Table, column: str, frame: pd.DataFrame) -> pd.Series:
    filled = ~table.frame[column].map(is_blank).astype(bool)
    chat = read_booleans(table.rows(filled), column).reindex(frame.index, fill_value=True)
    if "messages" in frame:
        problem = "is false, but the prompt is a conversation. Make it true, or give the prompt as plain text."
        table.refuse(~chat & frame["messages"].notna(), table.frame[column], problem)
    return chat


def _ordered(frame: pd.DataFrame) -> pd.DataFrame:
    return frame[[*(name for name in _ORDER if name in frame), *(name for name in frame if name not in _ORDER)]]
