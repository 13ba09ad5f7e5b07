"""Refusing a reading that was guessed from column names while the table suggests another contrast.

What the user named is never doubted.
"""

from collections import Counter
from dataclasses import replace

from mfgeom.core.errors import MfgeomError, listing
from mfgeom.core.text.similar import words
from mfgeom.data.tables import chats
from mfgeom.data.tables.columns import ANSWER_PAIRS, ENDINGS, PROMPTS, TEXTS, Wanted
from mfgeom.data.tables.labels import is_flag
from mfgeom.data.tables.table import Table, is_blank, key

_SAMPLE = 2000
_NAME_THEM = "Name the columns with `text`, `label` and `prompt`, or with `positive` and `negative` for pairs."
_NAME_THE_PROMPT = "Name the column that goes before each text with `prompt`"
_BEFORE = (*PROMPTS, "input")


def require_clear_reading(table: Table, roles: dict[str, str], wanted: Wanted) -> None:
    """For stimuli: the label must judge the text that is read, and that text must be whole."""
    table = replace(table, frame=table.frame.head(_SAMPLE))
    unread, texts = _unread(table, roles), _lost_texts(table, roles)
    if "label" in roles and wanted.label is None and _may_be_a_topic(table, roles["label"]):
        if key(roles["text"]) in ENDINGS and wanted.text is None:
            topic, answer = roles["label"], roles["text"]
            raise MfgeomError(f"In {table.name}, {topic!r} may be a topic, not a verdict on {answer!r}. {_NAME_THEM}")
        rivals = [name for name in unread if name in texts or _is_verdict(table, name)]
        _refuse(table, roles, rivals, f"{roles['label']!r} may be a topic, not the contrast. {_NAME_THEM}")
    if "text" in roles and wanted.text is None:
        is_question = key(roles["text"]) in _BEFORE
        rivals = [name for name in texts if is_question or (key(name) in TEXTS and key(name) not in PROMPTS)]
        _refuse(table, roles, rivals, f"The label may judge that text. {_NAME_THEM}")
        torn = _in_both_classes(table, roles)
        if torn >= 0.05:
            # If that is the rule, any column may be what the label judges. If it is rare, only another text may.
            rivals = unread if torn >= 0.5 else texts
            _refuse(table, roles, rivals, f"That leaves the same text in both classes. {_NAME_THEM}")
    if wanted.prompt is None and wanted.text is None:
        are_answers = "positive" in roles and "prompt" not in roles and _are_answers(table, roles, wanted)
        rivals = [name for name in texts if are_answers or key(name) in _BEFORE]
        _refuse(table, roles, rivals, f"The texts may follow it. {_NAME_THE_PROMPT}, or pass `prompt=False` for none.")


def require_whole_prompt(table: Table, roles: dict[str, str]) -> None:
    """For prompt tables: no other column may look like a part of the prompt."""
    table = replace(table, frame=table.frame.head(_SAMPLE))
    rivals = [name for name in _lost_texts(table, roles) if key(name) in _BEFORE]
    _refuse(table, roles, rivals, f"The prompts may need it. {_NAME_THE_PROMPT}, after joining any parts.")


def _refuse(table: Table, roles: dict[str, str], columns: list[str], why: str) -> None:
    if columns:
        reading = ", ".join(f"{role} from {name!r}" for role, name in roles.items())
        raise MfgeomError(f"{table.name} would be read with {reading}, but not {listing(map(repr, columns))}. {why}")


def _unread(table: Table, roles: dict[str, str]) -> list[str]:
    return [name for name in table.frame.columns.drop_duplicates(keep=False) if name not in roles.values()]


def _read(table: Table, roles: dict[str, str]) -> list[str]:
    """All that is read as text in each row."""
    parts = [roles[role] for role in ("system", "prompt", "text", "positive", "negative") if role in roles]
    columns = [_flat(table, name) for name in parts]
    return [" ".join(cells) for cells in zip(*columns, strict=True)]


def _lost_texts(table: Table, roles: dict[str, str]) -> list[str]:
    read = _read(table, roles)
    return [name for name in _unread(table, roles) if _is_lost_text(table, name, read)]


def _pieces(cell: object) -> list[str]:
    """The strings in a cell: one text, the messages of a conversation, or a list of answers."""
    if chats.holds_messages(cell):
        try:
            return [turn.content.strip() for turn in chats.conversation(cell)]
        except MfgeomError:  # If the column is read, that reports the fault with its row.
            return [str(cell)]
    return [] if is_blank(cell) else [str(cell).strip()]


def _flat(table: Table, column: str) -> list[str]:
    return [" ".join(_pieces(cell)) for cell in table.frame[column].tolist()]


def _is_lost_text(table: Table, column: str, read: list[str]) -> bool:
    """Whether a column holds texts of the rows' own, which are not already part of what is read."""
    cells = zip(table.frame[column].tolist(), read, strict=True)
    lost = [piece for cell, whole in cells for piece in _pieces(cell) if piece not in whole]
    if len(lost) < 0.1 * len(read) or all(map(is_flag, lost)):
        return False
    if key(column) in (*ENDINGS, *PROMPTS):
        return True
    # Paths and ids have words too, but no spaces between them.
    long = sum(len(piece.split() if piece.isascii() else words(piece)) >= 3 for piece in lost)
    return long >= len(lost) / 2 and len(set(lost)) > 0.2 * len(lost)


def _may_be_a_topic(table: Table, column: str) -> bool:
    return key(column) == "category" or (key(column) == "target" and not all(map(is_flag, _flat(table, column))))


def _is_verdict(table: Table, column: str) -> bool:
    values = set(_flat(table, column)) - {""}
    return key(column) in ("stance", "verdict", "truth") or (len(values) == 2 and all(map(is_flag, values)))


def _in_both_classes(table: Table, roles: dict[str, str]) -> float:
    """The share of rows whose text also has another label in the same concept."""
    read = _read(table, roles)
    concepts = _flat(table, roles["concept"]) if "concept" in roles else [""] * len(read)
    texts = list(zip(read, concepts, strict=True))
    labels = Counter(text for text, _ in set(zip(texts, _flat(table, roles["label"]), strict=True)))
    return sum(labels[text] > 1 for text in texts) / len(texts)


def _are_answers(table: Table, roles: dict[str, str], wanted: Wanted) -> bool:
    """By their names, or since the same few texts are on both sides. Conversations bring their own prompts."""
    if chats.has_prompt(table.frame[roles["positive"]].iloc[0]):
        return False
    positives, negatives = _flat(table, roles["positive"]), set(_flat(table, roles["negative"]))
    by_name = not {key(roles["positive"]), key(roles["negative"])}.isdisjoint(ANSWER_PAIRS)
    return (by_name and wanted.positive is None) or sum(text in negatives for text in positives) >= len(positives) / 2
