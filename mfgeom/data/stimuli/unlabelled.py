"""Files of texts that have no labels: questions to ask, negatives for a monitor, and transcripts to watch."""

from typing import Any

from mfgeom.core.stimuli import Stimuli
from mfgeom.core.text.conversations import with_messages
from mfgeom.data.stimuli.read import rows_of
from mfgeom.data.tables import chats
from mfgeom.data.tables.columns import GROUPS, PROMPTS, TEXTS, Wanted, find_system, prompt_names
from mfgeom.data.tables.sources import Reader
from mfgeom.data.tables.table import key


def read_texts(source: Any, text: str | None = None, *, questions: bool = False) -> Stimuli:
    """One row for each of the source's, in its order and with its other columns. A .txt file has one text a line.

    A text that has a prompt beside it is the reply to that. For `questions`, the prompt is what is wanted.
    """
    table = Reader(Wanted(text).has_text).texts(source)
    column = table.find("text", text, (*PROMPTS, *TEXTS) if questions else TEXTS)
    if column is None:
        raise table.missing("a column of texts", "Name it `text`, `prompt` or `messages`.")
    if key(column) == "text":
        table = chats.with_saved(table, column, "text", named=text is not None)
    roles = {"text": column}
    for role, names in {"group": GROUPS, "prompt": () if questions else prompt_names(table, roles)}.items():
        if found := table.find(role, None, names, list(roles.values())):
            roles[role] = found
    if system := find_system(table, None, roles.values()):
        roles["system"] = system
    rows = with_messages(rows_of(table, roles, ["text"], verbatim=False), "text")
    return Stimuli(rows.assign(positive=False, split="train").astype({"text": str}), tuple(table.notes))
