"""Checks for the flaws that let a probe succeed for the wrong reason.

A gate returns one row for each offence, with its `concept` and an `example`.
"""

from collections.abc import Iterator

import pandas as pd

from mfgeom.core.errors import excerpt
from mfgeom.core.similar import similar_pairs, words
from mfgeom.core.stimuli import COLUMNS, Stimuli
from mfgeom.data.keywords import MORAL_WORD, is_moral

MAX_LENGTH_RATIO = 1.5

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
    """The findings, as columns `gate, severity, concept, message`: at most one for each gate and concept.

    All are errors, except moral keywords in the negatives of a concept that is not moral.

    >>> pair = {"text": ["She lied.", "She left the house early."], "positive": [True, False], "group": 0}
    >>> check_stimuli(Stimuli(pd.DataFrame(pair)))[["gate", "severity"]].values.tolist()
    [['length', 'error']]
    """
    rows = stimuli.frame
    own = rows[~_counts_against_the_rest(rows)]
    similar = _similar(own)
    across = similar["split"] != similar["split_other"]
    offences = {
        "length": pd.concat(_length(rows)),
        "keywords": _keywords(rows if keywords else rows[:0]),
        "duplicates": pd.concat([_repeats(rows), _shared(own[own["positive"]])]),
        "near duplicates": similar[similar["positive"] == similar["positive_other"]],
        "leakage": pd.concat([_in_both_splits(rows), similar[across]]),
        "shared negatives": _shared(own[~own["positive"]]),
    }
    findings = [
        _finding(gate, str(concept), found["example"])
        for gate, offence in offences.items()
        for concept, found in offence.groupby("concept", sort=False)
    ]
    return pd.DataFrame(findings, columns=["gate", "severity", "concept", "message"])


def _finding(gate: str, concept: str, examples: pd.Series) -> tuple[str, str, str, str]:
    severity = "warning" if gate == "keywords" and not is_moral(concept) else "error"
    more = f", and {len(examples) - 1:,} more" if len(examples) > 1 else ""
    return gate, severity, concept, _MESSAGES[gate].format(examples.iloc[0] + more)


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
    """Within each pair, and between the classes of a concept that has unpaired rows."""
    counts = {text: len(words(text)) for text in rows["text"].unique()}
    rows = rows.assign(words=rows["text"].map(counts))
    pair = ["concept", "group", *(["pair"] if "pair" in rows else [])]
    paired = rows.groupby(pair, dropna=False)["positive"].transform("nunique") == 2
    unpaired = rows["concept"].isin(rows["concept"][~paired].unique())
    for keys, chosen, example in ((pair, paired, "{} has {}"), (["concept"], unpaired, "the positives average {1}")):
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
        yield both.assign(example=[example.format(excerpt(t), f"{a:.3g} words against {b:.3g}") for t, a, b in cells])


def _keywords(rows: pd.DataFrame) -> pd.DataFrame:
    """A prompt that both classes share, or another concept's positive, is not a neutral text."""
    negatives = rows[~rows["positive"] & ~_counts_against_the_rest(rows)]
    prompts = negatives["prompt"].astype(str) if "prompt" in rows else [""] * len(negatives)
    found = [MORAL_WORD.search(t.removeprefix(str(p))) for t, p in zip(negatives["text"], prompts, strict=True)]
    marked = negatives.assign(word=[match and match[0] for match in found]).dropna(subset="word")
    return _offences(marked, "{} in {}", "word", "text")


def _repeats(rows: pd.DataFrame) -> pd.DataFrame:
    return _offences(rows[rows.duplicated(["concept", "text"])], "{} is there again", "text")


def _shared(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.drop_duplicates(["concept", "text"])
    rows = rows.assign(first=rows.groupby("text")["concept"].transform("first"))
    return _offences(rows[rows["concept"] != rows["first"]], "{} is also in {}", "text", "first")


def _in_both_splits(rows: pd.DataFrame) -> pd.DataFrame:
    leaked = (rows["split"] == "test") & (rows.groupby("text")["split"].transform("nunique") > 1)
    return _offences(rows[leaked], "{} is in both", "text")


def _similar(rows: pd.DataFrame) -> pd.DataFrame:
    """Distinct texts with nearly the same words, unless they are twins or were built from one part."""
    rows = rows.drop_duplicates("text").filter([*COLUMNS, *_PARTS])
    other, one = (rows.iloc[side].reset_index(drop=True) for side in similar_pairs(rows["text"].tolist()).T)
    related = (one["concept"] == other["concept"]) & (one["group"] == other["group"])
    for part in rows.columns.intersection(_PARTS):
        related |= one[part] == other[part]
    return _offences(
        one.join(other[["text", "positive", "split"]].add_suffix("_other"))[~related],
        "{} resembles {}",
        "text",
        "text_other",
    )
