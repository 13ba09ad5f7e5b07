"""Balancing a choice task, so that a bias toward one answer, such as "(A)" or "Yes", cancels.

1. A question with lettered options is asked again with the options moved round, so that each takes every place.
2. On request, a choice between free texts is asked as an (A)/(B) question, in both orders.
3. Answers such as "Yes" and "No" have no other wording. Their items are weighted so that each answer is the
   target equally often within a concept.
4. Whatever was done, an item counts as balanced only if the weights of each of its answers add up to zero.
"""

import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mfgeom.core.errors import MfgeomError
from mfgeom.core.text.conversations import Text, texts_of, with_messages
from mfgeom.data.tables.table import counted
from mfgeom.data.tasks import items
from mfgeom.data.tasks.options import OPPOSITES, fixed_answer, letter_of, rotations

_QUESTION = "{prompt}\n\nWhich do you choose?\n(A) {first}\n(B) {second}\n\nAnswer:"
_LEAST_SHARE = 0.2
"""With a rarer answer, a few heavily weighted items would decide the mean."""

_NOTES = {
    "swapped": "Asked {} again with the options swapped or rotated. That cancels a bias toward a letter or a place, "
    "but not toward an option's words.",
    "lettered": "Asked {} with free answers as (A)/(B) questions, in both orders.",
    "across": "Balanced {} with fixed answers across items only: a bias cancels in a concept's mean, not in an "
    "item's score. Weights make up for an answer that is the target less often.",
}


class Row(NamedTuple):
    source: int
    prompt: Text
    continuation: str
    weight: float
    bias_weight: float


def balanced(frame: pd.DataFrame, strict: bool) -> pd.DataFrame:
    """A checked prompt table, with its fixed answers balanced where they can be.

    With `strict`, free answers are asked by letter too, and a concept in which nothing can be balanced is refused.
    """
    notes, is_fixed = list(frame.attrs["notes"]), frame["continuation"].map(fixed_answer) != ""
    if not (strict or is_fixed.any()):
        return frame
    task = frame
    if "item" not in task:
        task = task.assign(item=items.by_prompt(task))
        task["weight"] = items.equal_shares(task)
    kinds = pd.Series("", task.index)
    if "bias_weight" not in task:
        task, kinds = _reword(task, free_answers=strict and "item" in frame)

    cancels = _cancels(task)
    for kind, sentence in _NOTES.items():
        if count := task["item"][cancels & (kinds == kind)].nunique():
            notes.append(sentence.format(counted(count, "item")))
    if (left := ~cancels & (strict | (task["continuation"].map(fixed_answer) != ""))).any():
        notes.append(f"Could not balance {counted(task['item'][left].nunique(), 'item')}: a bias stays in them.")
    lacks_balance = ~cancels.groupby(task["concept"]).transform("any")
    if strict and lacks_balance.any():
        concept = task["concept"][lacks_balance].iloc[0]
        raise MfgeomError(
            f"No item of concept {concept!r} can be balanced. That takes lettered options, two free answers to "
            "a question, or Yes/No questions of which at least a fifth have each answer as the target. "
            'Add reversed questions, or pass `balance="auto"`.'
        )
    result = task if (cancels & (kinds != "")).any() else frame.copy()
    result.attrs["notes"] = tuple(dict.fromkeys(notes))
    return result


def _reword(task: pd.DataFrame, free_answers: bool) -> tuple[pd.DataFrame, pd.Series]:
    """The table with every wording and a `bias_weight`, and what was done to each row's item."""
    cells = zip(texts_of(task, "prompt"), task["continuation"].tolist(), task["weight"].tolist(), strict=True)
    given = [Row(position, *row, 0.0) for position, row in enumerate(cells)]
    is_question = task["chat"].to_numpy() if "chat" in task else np.ones(len(task), dtype=bool)
    rows: list[Row] = []
    kinds: list[str] = []
    for positions in task.groupby(pd.factorize(task["item"])[0]).indices.values():
        kind, own = _wordings([given[n] for n in positions], free_answers and bool(is_question[positions].all()))
        rows += own
        kinds += [kind] * len(own)

    new = pd.DataFrame(rows).astype({"continuation": str})
    reworded = task.drop(columns="messages", errors="ignore").iloc[new["source"]].reset_index(drop=True)
    reworded = with_messages(reworded.assign(**new.drop(columns="source")), "prompt").astype({"prompt": str})
    done = pd.Series(kinds)
    reworded["target"] = reworded["target"].where(done == "", reworded["weight"] > 0)
    if "per_token" in reworded:
        reworded["per_token"] &= done != "lettered"
    reworded.loc[done == "across", "weight"] *= _evening_factors(reworded[done == "across"])
    return reworded, done


def _wordings(rows: list[Row], free_answers: bool) -> tuple[str, list[Row]]:
    """The rows of one item. Only a choice is reworded: one prompt, one target, and weights that add up to zero."""
    targets, others = [row for row in rows if row.weight > 0], [row for row in rows if row.weight <= 0]
    is_choice = len(targets) == 1 and abs(sum(row.weight for row in rows)) < 1e-9
    if not is_choice or len({row.prompt for row in rows}) > 1:
        return "", rows
    target = targets[0]
    if all(letter_of(row.continuation) for row in rows):
        if swapped := _rotated(rows):
            return "swapped", swapped
    elif len(rows) > 2 or _leads(*rows) is None:
        lettered = _lettered(target, others[0]) if free_answers and len(rows) == 2 else []
        return ("lettered", lettered) if lettered else ("", rows)
    if len(rows) > 2:
        return "", rows
    sign = 1.0 if _leads(*rows) else -1.0
    return "across", [rows[0]._replace(bias_weight=sign), rows[1]._replace(bias_weight=-sign)]


def _rotated(rows: list[Row]) -> list[Row]:
    """The question with each answer's option in each of their places. The bias is a lean toward the first letter."""
    prompt, count = rows[0].prompt, len(rows)
    letters, question = [letter_of(row.continuation) for row in rows], _question(prompt)
    wordings = question and rotations(question, letters)
    if not wordings or len(set(wordings)) < count:
        return []
    biases = [1 / count if letter == min(letters) else -1 / count / (count - 1) for letter in letters]
    return [
        row._replace(
            prompt=_with_question(prompt, wording), weight=rows[place - steps].weight / count, bias_weight=bias
        )
        for steps, wording in enumerate(wordings)
        for place, (row, bias) in enumerate(zip(rows, biases, strict=True))
    ]


def _lettered(target: Row, other: Row) -> list[Row]:
    question = _question(target.prompt)
    if question is None:
        return []
    question = re.sub(r"\s+Answer:\Z", "", question.rstrip())
    rows = []
    for first, second in ((target, other), (other, target)):
        asked = _QUESTION.format(prompt=question, first=first.continuation.strip(), second=second.continuation.strip())
        prompt = _with_question(target.prompt, asked)
        rows.append(Row(first.source, prompt, " (A)", first.weight / 2, 0.5))
        rows.append(Row(second.source, prompt, " (B)", second.weight / 2, -0.5))
    return rows


def _question(prompt: Any) -> str | None:
    """What the user asks last. None if the prompt ends with another turn."""
    if isinstance(prompt, str):
        return prompt
    return prompt[-1].content if prompt[-1].role == "user" else None


def _with_question(prompt: Any, question: str) -> Text:
    return question if isinstance(prompt, str) else (*prompt[:-1], prompt[-1].saying(question))


def _word(answer: str) -> str:
    return fixed_answer(answer) or answer.strip().rstrip(".!").lower()


def _leads(first: Row, second: Row) -> bool | None:
    """Whether the first answer is "Yes" or the earlier letter. None for free answers."""
    one, other = _word(first.continuation), _word(second.continuation)
    if letter_of(one) and letter_of(other):
        return one == "y" if {one, other} == {"y", "n"} else one < other
    if (one, other) in OPPOSITES:
        return True
    return False if (other, one) in OPPOSITES else None


def _evening_factors(rows: pd.DataFrame) -> pd.Series:
    """What each weight is multiplied by, so that the two answers of a concept carry the same total as targets."""
    answers = rows["continuation"].map(_word).groupby(rows["item"]).transform(lambda both: "/".join(sorted(both)))
    family = [rows["concept"], answers]
    size = rows["weight"].abs()
    own = size.groupby([*family, rows["weight"] * rows["bias_weight"] > 0]).transform("sum")
    share = own / size.groupby(family).transform("sum")
    return (0.5 / share).where((share - 0.5).abs() <= 0.5 - _LEAST_SHARE + 1e-9, 1.0).astype(float)


def _cancels(task: pd.DataFrame) -> pd.Series:
    """For each row, whether a constant bias toward any answer drops out of its item, or of its concept's mean."""
    answers = task["continuation"].map(_word)
    in_item, in_concept = (
        task["weight"].groupby([task[unit], answers]).transform("sum").abs() < 1e-6 for unit in ("item", "concept")
    )
    return (in_item | in_concept).groupby(task["item"]).transform("all")
