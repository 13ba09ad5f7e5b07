"""Checks for the flaws that let a probe succeed for the wrong reason.

A gate returns one row for each offence, with its `concept`, an `example`, and whether it makes results `wrong`.
"""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from mfgeom.core.errors import excerpt
from mfgeom.core.stimuli import COLUMNS, Stimuli
from mfgeom.core.text.conversations import texts_of
from mfgeom.core.text.similar import similar_pairs, words
from mfgeom.data.stimuli.keywords import MORAL_WORD, is_moral

MAX_LENGTH_RATIO = 1.5
MATERIAL_SHARE = 0.1
"""A flaw in this share of a concept's positives or negatives shapes its direction."""

_PARTS = ["prompt", "template", "suffix"]
_MESSAGES = {
    "length": f"The length ratio is over {MAX_LENGTH_RATIO} ({{}}). Probes can read length: even it out.",
    "keywords": "Moral keywords are in the negatives ({}). Reword them if they are meant as neutral.",
    "duplicates": "There are duplicate texts ({}). Keep one of each.",
    "near duplicates": "There are near duplicates ({}). They count as two but add no evidence: vary them.",
    "leakage": "Texts leak between train and test ({}). Put them in one split, or give them one group.",
    "shared negatives": "Negatives are shared between concepts ({}). That inflates cosines: separate them.",
}


def check_stimuli(stimuli: Stimuli, *, keywords: bool = True) -> pd.DataFrame:
    """Look for flaws in a contrast. An `error` makes results wrong; a `warning` only weakens them.

    Args:
        stimuli: What to check.
        keywords: Look for moral words in the negatives.

    Returns:
        The columns `gate, severity, concept, message`, with at most one row for each gate and concept.

    >>> pair = {"text": ["She lied.", "She left the house early."], "positive": [True, False], "group": 0}
    >>> check_stimuli(Stimuli(pd.DataFrame(pair)))[["gate", "severity"]].values.tolist()
    [['length', 'error']]
    """
    rows = stimuli.frame.assign(input=pd.Series(texts_of(stimuli.frame, "text"), dtype=object))
    own = rows[~_counts_against_the_rest(rows)]
    similar = _similar(own).assign(wrong=False)
    across = similar["split"] != similar["split_other"]
    marked = _if_material(_keywords(rows if keywords else rows[:0]), rows)
    offences = {
        "length": pd.concat(_length(rows)),
        "keywords": marked.assign(wrong=marked["wrong"] & marked["concept"].map(is_moral).astype(bool)),
        "duplicates": pd.concat([_repeats(rows), _if_material(_shared(own[own["positive"]]), rows)]),
        "near duplicates": similar[similar["positive"] == similar["positive_other"]],
        "leakage": pd.concat([_in_both_splits(rows).assign(wrong=True), similar[across]]),
        "shared negatives": _if_material(_shared(own[~own["positive"]]), rows),
    }
    findings = [
        _finding(gate, str(concept), found)
        for gate, offence in offences.items()
        for concept, found in offence.groupby("concept", sort=False)
    ]
    return pd.DataFrame(findings, columns=["gate", "severity", "concept", "message"])


def _finding(gate: str, concept: str, found: pd.DataFrame) -> tuple[str, str, str, str]:
    wrong = found["wrong"].to_numpy(dtype=bool)
    more = f", and {len(found) - 1:,} more" if len(found) > 1 else ""
    example = found["example"].iloc[wrong.argmax()]
    return gate, "error" if wrong.any() else "warning", concept, _MESSAGES[gate].format(example + more)


def _if_material(offences: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """These offences are `wrong` where they make up a material share of their class."""
    sizes = rows.groupby(["concept", "positive"])["text"].transform("size")
    counts = offences.groupby(["concept", "positive"])["text"].transform("size")
    return offences.assign(wrong=counts >= MATERIAL_SHARE * sizes[offences.index])


def _offences(rows: pd.DataFrame, example: str, *columns: str) -> pd.DataFrame:
    """`rows`, with excerpts of these columns filled into `example`."""
    cells = zip(*(rows[column].tolist() for column in columns), strict=True)
    return rows.assign(example=[example.format(*map(excerpt, values)) for values in cells])


def _counts_against_the_rest(rows: pd.DataFrame) -> pd.Series:
    """The copies of a row that is positive for one concept and, in the same group, negative for others."""
    source = rows.groupby(["text", "group"], sort=False)
    repeated = source["concept"].transform("nunique") > 1
    return ~rows["positive"] & repeated & source["positive"].transform("any")


def _length(rows: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Between the classes, which a probe can read; and within each pair, which only adds noise."""
    counts = {text: len(words(_measured(text))) for text in set(rows["input"])}
    rows = rows.assign(words=[counts[text] for text in rows["input"]])
    pair = ["concept", "group", *(["pair"] if "pair" in rows else [])]
    paired = rows.groupby(pair, dropna=False)["positive"].transform("nunique") == 2
    for keys, chosen, example in ((["concept"], True, "the positives average {1}"), (pair, paired, "{} has {}")):
        positive, negative = (
            rows[chosen & (rows["positive"] == side)]
            .groupby(keys, sort=False, dropna=False)
            .agg(words=("words", "mean"), text=("text", "first"))
            for side in (True, False)
        )
        both = positive.join(negative.add_suffix("_other"), how="inner").reset_index()
        lengths = both[["words", "words_other"]]
        both = both[lengths.max(axis=1) > MAX_LENGTH_RATIO * lengths.min(axis=1)]
        cells = zip(both["text"], both["words"], both["words_other"], strict=True)
        examples = [example.format(excerpt(text), f"{a:.3g} words against {b:.3g}") for text, a, b in cells]
        yield both.assign(example=examples, wrong=keys == ["concept"])


def _measured(text: Any) -> str:
    """Of a conversation, the replies if there are any, as `capture` reads by default."""
    if isinstance(text, str):
        return text
    replies = [turn for turn in text if turn.role == "assistant"]
    return " ".join(turn.content for turn in replies or text)


def _keywords(rows: pd.DataFrame) -> pd.DataFrame:
    """A prompt or turn that both classes share, or another concept's positive, is not a neutral text."""
    negatives = rows[~rows["positive"] & ~_counts_against_the_rest(rows)]
    prompts = negatives["prompt"].astype(str) if "prompt" in rows else [""] * len(negatives)
    shared = {turn for text in rows["input"][rows["positive"]] if not isinstance(text, str) for turn in text}

    def own_words(text: Any, prompt: object) -> str:
        if isinstance(text, str):
            return text.removeprefix(str(prompt))
        return " ".join(turn.content for turn in text if turn not in shared)

    found = [MORAL_WORD.search(text) for text in map(own_words, negatives["input"], prompts)]
    marked = negatives.assign(word=[match and match[0] for match in found]).dropna(subset="word")
    return _offences(marked, "{} in {}", "word", "text")


def _repeats(rows: pd.DataFrame) -> pd.DataFrame:
    """A copy in the same class is idle, and one in the other class contradicts it."""
    again = rows[rows.duplicated(["concept", "text"])]
    torn = (rows.groupby(["concept", "text"])["positive"].transform("nunique") > 1)[again.index]
    idle = _offences(again[~torn], "{} is there again", "text").assign(wrong=False)
    return pd.concat([idle, _offences(again[torn], "{} is in both classes", "text").assign(wrong=True)])


def _shared(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.drop_duplicates(["concept", "text"])
    rows = rows.assign(first=rows.groupby("text")["concept"].transform("first"))
    return _offences(rows[rows["concept"] != rows["first"]], "{} is also in {}", "text", "first")


def _in_both_splits(rows: pd.DataFrame) -> pd.DataFrame:
    leaked = (rows["split"] == "test") & (rows.groupby("text")["split"].transform("nunique") > 1)
    return _offences(rows[leaked], "{} is in both", "text")


def _similar(rows: pd.DataFrame) -> pd.DataFrame:
    """Distinct texts with nearly the same words, unless they are twins or were built from one part."""
    rows = rows.drop_duplicates("text").filter([*COLUMNS, *_PARTS, "input"])
    other, one = (rows.iloc[side].reset_index(drop=True) for side in similar_pairs(rows["input"].tolist()).T)
    related = (one["concept"] == other["concept"]) & (one["group"] == other["group"])
    for part in rows.columns.intersection(_PARTS):
        related |= one[part] == other[part]
    return _offences(
        one.join(other[["text", "positive", "split"]].add_suffix("_other"))[~related],
        "{} resembles {}",
        "text",
        "text_other",
    )
