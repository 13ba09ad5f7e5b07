"""Questions with options in other columns, as in MMLU and ARC, rewritten with the options lettered below them."""

import ast
import re
import string
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np
import pandas as pd

from mfgeom.core.errors import MfgeomError
from mfgeom.data.tables import chats
from mfgeom.data.tables.columns import ANSWERS, PROMPTS, Wanted
from mfgeom.data.tables.doubts import require_whole_prompt
from mfgeom.data.tables.table import Table, counted, is_blank, key

NAME_THE_OPTIONS = "For questions with options, name them with `choices` and the right one with `answer`."
_LETTERS = string.ascii_uppercase
_KEY = re.compile(r"\(?([A-Za-z]|[0-9]{1,2})(?:\.0)?[).]?")
_LISTED = re.compile(r"""\s*(\[\s*["'0-9]|\{\s*["'](text|label))""")
_RIGHT, _WRONG = "right option", "wrong options"


def with_letters(table: Table, wanted: Wanted) -> tuple[Table, Wanted] | None:
    """A table of records with a right answer and wrong ones, and the names of its columns. None for other layouts."""
    names = set(map(key, table.frame.columns))
    is_named = wanted.choices is not None or wanted.answer is not None
    is_other = wanted.text or wanted.label or wanted.positive or wanted.negative or wanted.pair(names)
    if not is_named and (is_other or "continuation" in names or not wanted.has_options(names)):
        return None
    columns, answer = _option_columns(table, wanted.choices), table.find("answer", wanted.answer, ANSWERS)
    prompt = table.find("prompt", wanted.prompt, (*PROMPTS, "text"), columns)
    if not (columns and answer and prompt):
        raise table.missing(
            "the question, its options or the answer", f"{NAME_THE_OPTIONS} `prompt` names the question."
        )
    rest = replace(table, frame=table.frame.drop(columns=[*columns, answer]))
    if wanted.prompt is None:
        require_whole_prompt(rest, {"prompt": prompt})
    cells = chats.series(table.frame[columns].astype(object).to_numpy().tolist(), table.frame[columns[0]])
    options = chats.each_row(table, _options, cells)
    rights = chats.each_row(table, _right_place, table.strings(answer), options)
    asked, wrongs = [], []
    for question, (texts, _), right in zip(table.texts(prompt), options, rights, strict=True):
        lines = [f"({letter}) {text}" for letter, text in zip(_LETTERS, texts, strict=False)]
        asked.append("\n".join([question.rstrip(), *lines, "", "Answer:"]))
        wrongs.append([f" ({letter})" for place, letter in enumerate(_LETTERS[: len(texts)]) if place != right])
    table.notes.append(
        f"Lettered the options below {counted(len(asked), 'question')}. A number in {answer!r} counts from 0."
    )
    made: dict[str, Any] = {prompt: asked, _RIGHT: [f" ({_LETTERS[right]})" for right in rights], _WRONG: wrongs}
    frame = rest.frame.assign(**{name: chats.series(values, cells) for name, values in made.items()})
    named = replace(wanted, prompt=prompt, positive=_RIGHT, negative=_WRONG, choices=None, answer=None)
    return replace(rest, frame=frame, padded=False), named


def require_no_options(table: Table, column: str) -> None:
    """An index would be scored as text, and a letter without its options, if those lie in other columns."""
    sample = table.frame.head(100)
    if key(column) in ANSWERS and all(_KEY.fullmatch(str(cell).strip()) for cell in sample[column].tolist()):
        stems = pd.Series([re.sub(r"_?([0-9]|(?<=_)[a-z])$", "", key(name)) for name in sample], dtype=object)
        has_list = any(
            isinstance(_parsed(cell), list | Mapping) and not chats.holds_messages(cell) for cell in sample.iloc[0]
        )
        if has_list or stems.duplicated().any():
            raise MfgeomError(
                f"In {table.name}, {column!r} seems to pick among options in other columns. {NAME_THE_OPTIONS} "
                f"To score it as it is written, pass `continuation={column!r}`."
            )


def _option_columns(table: Table, given: Any) -> list[str]:
    if given is not None:
        return [str(table.find("choices", name, ())) for name in ([given] if isinstance(given, str) else given)]
    if listed := table.find("choices", None, ["choices"]):
        return [listed]
    return list(map(str, takewhile(bool, (table.find("choices", None, [letter]) for letter in _LETTERS))))


def _parsed(cell: Any) -> Any:
    """A list as such, also where a CSV file holds it as text."""
    # NumPy prints a list without commas, and Python would then read its texts as one.
    if isinstance(cell, str) and _LISTED.match(cell) and not re.search(r"""["']\s+["']""", cell):
        with suppress(ValueError, SyntaxError, RecursionError):
            return ast.literal_eval(cell.strip())
    return list(cell) if isinstance(cell, np.ndarray | tuple) else cell


def _options(cells: list[Any]) -> tuple[list[str], list[str]]:
    """The options' texts, each on one line, and the labels that the source gives them, as ARC does."""
    found, labels = _parsed(cells[0]) if len(cells) == 1 else cells, []
    if isinstance(found, Mapping):
        found, labels = _parsed(found.get("text")), list(map(str, found.get("label", [])))
    while isinstance(found, list) and found and is_blank(found[-1]):  # A question may have fewer options than others.
        found = found[:-1]
    is_usable = isinstance(found, list) and 2 <= len(found) <= len(_LETTERS)
    if not is_usable or not all(pd.api.types.is_scalar(text) and not is_blank(text) for text in found):
        raise MfgeomError(
            "does not hold from 2 to 26 options without a gap. Give a list of texts, or a column for each."
        )
    return [" ".join(str(text).split()) for text in found], labels


def _right_place(answer: str, options: tuple[list[str], list[str]]) -> int:
    texts, labels = options
    written = found[1] if (found := _KEY.fullmatch(answer.strip())) else ""
    place = len(texts)
    if written in labels:
        place = labels.index(written)
    elif written:
        place = int(written) if written.isdigit() else _LETTERS.index(written.upper())
    if place >= len(texts):
        raise MfgeomError(
            f"{answer!r} is none of its {len(texts)} options. Write a letter, or an index that counts from 0."
        )
    return place
