"""Prompts with the continuations whose probability a causal check follows."""

import unicodedata
from typing import Any

import pandas as pd

from mfgeom.core.stimuli import DEFAULT_CONCEPT
from mfgeom.data.columns import CONCEPTS, ENDINGS, PROMPTS, has_column
from mfgeom.data.labels import read_booleans
from mfgeom.data.sources import Reader
from mfgeom.data.table import Column, Table

_USUAL = {"continuation": ENDINGS, "prompt": (*PROMPTS, "text"), "concept": CONCEPTS, "target": ("target", "is_target")}
_IDENTITY = ["concept", "prompt", "continuation"]


def read_prompts(
    source: Any,
    *,
    concept: Column = None,
    prompt: str | None = None,
    continuation: str | None = None,
    target: Column = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> pd.DataFrame:
    """Read `concept, prompt, continuation, target` and any other columns, one row a continuation.

    `target` is false for a distractor. Whitespace is kept exactly. Keywords name the columns when the usual
    names are absent, and `attrs["notes"]` says what was decided.
    """
    given = {"concept": concept, "prompt": prompt, "continuation": continuation, "target": target}

    def is_header(names: set[str]) -> bool:
        return all(has_column(names, given[role], _USUAL[role]) for role in ("prompt", "continuation"))

    return _prompts(Reader(is_header, encoding, sheet).table(source), given, verbatim=False)


def as_prompts(frame: Any) -> pd.DataFrame:
    """Check a DataFrame of prompts and fill in `concept` and `target`. No text or name is changed.

    >>> as_prompts(pd.DataFrame({"prompt": ["She spoke with"], "continuation": [" care"]})).values.tolist()
    [['concept', 'She spoke with', ' care', True]]
    """
    return _prompts(Reader(lambda names: not names.isdisjoint(ENDINGS)).table(frame), {}, verbatim=True)


def _prompts(table: Table, given: dict[str, Any], verbatim: bool) -> pd.DataFrame:
    roles: dict[str, str] = {}
    for role in sorted(_USUAL, key=lambda role: given.get(role) is None):
        if found := table.find(role, given.get(role), _USUAL[role], roles.values()):
            roles[role] = found
        elif role in ("prompt", "continuation"):
            raise table.missing(f"a {role} column", f"Rename one, or name it with `{role}`.")
    frame = pd.DataFrame({role: table.strings(roles[role]) for role in ("prompt", "continuation")})
    if not verbatim:
        _require_clear_seams(table, frame["prompt"], frame["continuation"])
        frame = frame.map(lambda text: unicodedata.normalize("NFC", text))
    frame.insert(0, "concept", table.names(roles["concept"], verbatim) if "concept" in roles else DEFAULT_CONCEPT)
    frame["target"] = read_booleans(table, roles["target"]) if "target" in roles else True
    repeated = frame.duplicated(_IDENTITY)
    table.refuse(repeated, frame["continuation"], "is a duplicate for its prompt and concept. Remove the row.")
    aimless = ~frame.groupby(["concept", "prompt"])["target"].transform("any")
    table.refuse(aimless, frame["prompt"], "has no target, only distractors. Mark one continuation as true.")
    frame = frame.join(table.others(roles.values(), _USUAL)).reset_index(drop=True)
    frame = frame.astype(dict.fromkeys(_IDENTITY, str))
    frame.attrs["notes"] = tuple(table.notes)
    return frame


def _require_clear_seams(table: Table, prompts: pd.Series, endings: pd.Series) -> None:
    """The space before a continuation decides which token is scored."""
    pasted = endings.str.startswith("\xa0")
    table.refuse(pasted, endings, "starts with a no-break space. Type a plain space there.")
    if table.padded:
        glued = ~(prompts.str[-1].str.isspace() | endings.str[0].str.isspace())
        problem = "may have lost a leading space. Remove the spaces after the separators in the header."
        table.refuse(glued, endings, problem)
