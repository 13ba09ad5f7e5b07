"""Labelled texts: the input of every analysis."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Bool

from mfgeom.core.display import card
from mfgeom.core.errors import MfgeomError, Unsupported, excerpt, listing, require_choice
from mfgeom.core.limits import MAX_CONCEPTS, MAX_ROWS, require_within
from mfgeom.core.storage.files import digest
from mfgeom.core.text.conversations import Exchange, Text, as_token_ids, texts_of, with_messages
from mfgeom.core.text.splits import assign_split

COLUMNS = ["text", "concept", "positive", "group", "split"]
DEFAULT_CONCEPT = "concept"


@dataclass(frozen=True, eq=False, repr=False)
class Stimuli:
    """Texts in a frame with the columns `text, concept, positive, group, split`, and any others.

    Within a concept, the rows of one group (a pair) are split and resampled together. Only `text` and
    `positive` are required: by default there is one concept, each row is its own group, and the split is
    seeded and stratified. For tables with other columns or labels, use `read_stimuli`.

    A text may be a conversation. It then moves to the column `messages`, and `text` holds its transcript.

    Args:
        frame: The table: a DataFrame, or anything that makes one, such as a dict of columns.
        notes: How the source was read, such as which label counts as positive. Reports show these.

    >>> pair = {"text": ["She lied.", "She left."], "positive": [True, False], "group": 0}
    >>> Stimuli(pd.DataFrame(pair)).paired
    True
    """

    frame: pd.DataFrame
    notes: tuple[str, ...] = ()

    def __init__(self, frame: Any, notes: tuple[str, ...] = ()) -> None:
        table = frame.to_pandas() if hasattr(frame, "to_pandas") else pd.DataFrame(frame)
        object.__setattr__(self, "frame", _complete(table.reset_index(drop=True)))
        object.__setattr__(self, "notes", notes)

    @classmethod
    def from_texts(cls, texts: list[Any]) -> "Stimuli":
        """Wrap texts without labels, which can be captured and projected but not fitted.

        Args:
            texts: Strings or conversations.

        Returns:
            Stimuli whose rows are all positive and in the train split.
        """
        return cls(pd.DataFrame({"text": pd.Series(texts, dtype=object), "positive": True, "split": "train"}))

    def __len__(self) -> int:
        return len(self.frame)

    def __repr__(self) -> str:
        return "Stimuli({rows}; concepts: {concepts})".format(**self.facts())

    def _repr_html_(self) -> str:
        sides = self.frame[self.frame["concept"] == self.concepts[0]].drop_duplicates("positive")
        examples = {
            "a positive" if row.positive else "a negative": excerpt(row.text, 120) for row in sides.itertuples()
        }
        return card("Stimuli", {**self.facts(), **examples, "notes": " ".join(self.notes) or None})

    def facts(self) -> dict[str, str]:
        """Describe the stimuli for a display.

        Returns:
            A phrase about the `rows`, and one that lists the `concepts`.
        """
        test = int((self.frame["split"] == "test").sum())
        rows = f"{len(self)} {'paired' if self.paired else 'unpaired'} rows, {test} held out"
        return {"rows": rows, "concepts": listing(self.concepts)}

    @property
    def texts(self) -> list[str]:
        """Each row's text. For a conversation, its transcript."""
        return list(self.frame["text"])

    @cached_property
    def inputs(self) -> list[Text]:
        """What a model reads for each row: a conversation, a prompt with its ending, or the plain text."""
        texts = texts_of(self.frame, "text")
        if "prompt" not in self.frame:
            return texts
        rows = zip(self.frame["prompt"].tolist(), texts, _generated_ids(self.frame), strict=True)
        return [_after(*row) for row in rows]

    @cached_property
    def concepts(self) -> tuple[str, ...]:
        """The concepts' names, in order of first appearance."""
        return tuple(self.frame["concept"].unique())

    @cached_property
    def paired(self) -> bool:
        """Whether every group holds both classes."""
        return bool((self.frame.groupby(["concept", "group"])["positive"].nunique() == 2).all())

    @cached_property
    def data_hash(self) -> str:
        """A hash of the texts, concepts, classes, groups and splits."""
        return digest(self.frame[COLUMNS].astype(str).to_numpy().tolist())

    @property
    def train(self) -> "Stimuli":
        """The rows of the train split."""
        return self.select(self.in_split("train"))

    @property
    def test(self) -> "Stimuli":
        """The held-out rows."""
        return self.select(self.in_split("test"))

    def in_split(self, split: Literal["train", "test"]) -> Bool[np.ndarray, " row"]:
        """Find the rows of a split. If there are none, raise `Unsupported`.

        Args:
            split: `"train"` or `"test"`.

        Returns:
            A boolean mask for `select`.
        """
        keep = (self.frame["split"] == split).to_numpy()
        if not keep.any():
            raise Unsupported(f"No row is in the {split} split. Add rows, or mark some as {split}.")
        return keep

    def of_concepts(self, *concepts: str) -> Bool[np.ndarray, " row"]:
        """Find the rows of some concepts.

        Args:
            *concepts: Their names.

        Returns:
            A boolean mask for `select`.
        """
        for concept in concepts:
            require_choice("concept", concept, self.concepts)
        return self.frame["concept"].isin(concepts).to_numpy()

    def select(self, keep: Any) -> "Stimuli":
        """Keep some rows.

        Args:
            keep: A boolean mask.

        Returns:
            The rows where it is true.
        """
        return Stimuli(self.frame[np.asarray(keep, dtype=bool)], self.notes)

    def require_both_classes(self, where: str = "") -> None:
        """Raise `MfgeomError` if a concept has only positive or only negative rows.

        Args:
            where: Words for the message, such as " in the test split".
        """
        classes = self.frame.groupby("concept", sort=False)["positive"].agg(["min", "max"])
        has_one_class = classes["min"] == classes["max"]
        if has_one_class.any():
            concept = has_one_class.idxmax()
            has, lacks = ("positive", "negative") if classes["min"][concept] else ("negative", "positive")
            raise MfgeomError(
                f"Concept {concept!r} has only one class{where}: all its rows are {has}. "
                f"A direction needs both classes, so add {lacks} rows or drop the concept."
            )


def _generated_ids(frame: pd.DataFrame) -> list[tuple[int, ...] | None]:
    """Each reply's tokens, in a table from `generate`. Those of a text that includes its prompt are someone else's."""
    if not {"prompt", "token_ids"} <= set(frame):
        return [None] * len(frame)
    is_reply = "repetition" in frame or not all(map(str.startswith, frame["text"].map(str), frame["prompt"].map(str)))
    return [as_token_ids(cell) if is_reply else None for cell in frame["token_ids"].tolist()]


def _after(prompt: object, text: Text, token_ids: tuple[int, ...] | None) -> Text:
    if not (isinstance(prompt, str) and isinstance(text, str) and prompt.strip()):
        return text
    if token_ids is not None:
        return Exchange(prompt, text, prompt.rstrip(" ") + text, token_ids)
    ending = text.removeprefix(prompt)
    return Exchange(prompt, ending, text) if text.startswith(prompt) and ending.strip() else text


def _complete(frame: pd.DataFrame) -> pd.DataFrame:
    """Check the columns that are there, and fill in the rest."""
    for name in ("text", "positive"):
        if name not in frame:
            raise MfgeomError(
                f"The column {name!r} is missing (found: {listing(frame.columns)}). "
                "Rename it, or use `read_stimuli`, which takes other layouts."
            )
    if frame.empty:
        raise MfgeomError("There are no texts. Give at least one row.")
    require_within("rows", len(frame), MAX_ROWS, "Use a sample of them.")
    frame = with_messages(frame, "text")
    for row, (text, generated) in enumerate(zip(frame["text"], _generated_ids(frame), strict=True)):
        if not isinstance(text, str) or not (text.strip() or generated is not None):
            what = "is empty" if isinstance(text, str) or pd.isna(text) else f"is not a string: {text!r}"
            raise MfgeomError(f"The text at index {row} {what}. Fill it in or remove the row.")
    for name in frame.columns.intersection(COLUMNS):
        is_missing = frame[name].isna()
        if is_missing.any():
            row = is_missing.idxmax()
            raise MfgeomError(f"The row of {excerpt(frame['text'][row])} has no {name!r}. Fill it in.")
    if not frame["positive"].isin([True, False]).all():
        raise MfgeomError(
            f"The column 'positive' must be boolean, but holds {listing(frame['positive'].unique())}. "
            "Convert it, or use `read_stimuli` with `positive_label=`."
        )
    frame = frame.assign(
        positive=frame["positive"].astype(bool),
        concept=frame["concept"].astype(str) if "concept" in frame else DEFAULT_CONCEPT,
        group=frame.get("group", np.arange(len(frame))),
    )
    require_within("concepts", frame["concept"].nunique(), MAX_CONCEPTS, "Check the concept column.")
    if "split" in frame:
        _check_split(frame)
    else:
        frame["split"] = assign_split(frame)
    return frame[COLUMNS + [name for name in frame if name not in COLUMNS]]


def _check_split(frame: pd.DataFrame) -> None:
    for split in (present := frame["split"].unique()):
        require_choice("split", split, ["train", "test"])
    if len(present) == 1:
        return
    splits = frame.groupby(["concept", "group"], sort=False)["split"].nunique()
    if (splits > 1).any():
        concept, group = (splits > 1).idxmax()
        raise MfgeomError(
            f"Group {group!r} of concept {concept!r} is in both the train and the test split, "
            "which would leak. Put all rows of a group in one split."
        )
