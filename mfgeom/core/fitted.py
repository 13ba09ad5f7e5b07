"""What directions were fitted on. A text that made a direction is no evidence that the direction works."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import Any

import pandas as pd
import torch
import xxhash
from jaxtyping import Shaped
from torch import Tensor

from mfgeom.core.stimuli import Stimuli
from mfgeom.core.storage.files import digest
from mfgeom.core.text.conversations import Exchange, Text
from mfgeom.core.text.splits import TEST_EVERY

FEWEST_WORDS = 4
"""A shorter part of an item, such as "Yes", may match a training text by chance."""


@dataclass(frozen=True, repr=False)
class Fitted:
    """Hashes, from which no text can be read back."""

    texts: frozenset[int] = frozenset()
    """Of each training text, and of its prompt."""
    rows: Mapping[str, str] = field(default_factory=dict)
    """Of the labelled rows of each concept whose direction is just what its estimator found on them."""
    label_floors: Mapping[str, float] = field(default_factory=dict)
    """For those concepts, the least p-value that flipping their labels can give."""
    estimator: Callable[..., Any] | None = field(default=None, compare=False)
    """The user's own, which is never stored."""

    @classmethod
    def on(cls, stimuli: Stimuli) -> "Fitted":
        """The texts alone. A prompt that much of a concept shares says nothing about any one row, and is left out."""
        prompts = pd.Series([_hash(_asked(text)) for text in stimuli.inputs])
        groups = stimuli.frame["group"].groupby([stimuli.frame["concept"], prompts]).transform("nunique")
        whole = stimuli.frame.groupby("concept")["group"].transform("nunique")
        is_stock = (groups > 1) & (groups > whole / TEST_EVERY)
        return cls(frozenset([*(_hash(_said(text)) for text in stimuli.inputs), *prompts[~is_stock].tolist()]))

    @classmethod
    def on_prompts(cls, prompts: Iterable[Text]) -> "Fitted":
        return cls(frozenset(_hash(_said(prompt)) for prompt in prompts))

    def __or__(self, other: "Fitted") -> "Fitted":
        estimator = self.estimator if self.estimator is other.estimator else None
        return Fitted(
            self.texts | other.texts,
            {**self.rows, **other.rows},
            {**self.label_floors, **other.label_floors},
            estimator,
        )

    def holds(self, prompt: Text, continuation: str = "") -> bool:
        """Whether the prompt, the whole text, or a line of either was trained on. Case and spacing do not count."""
        said = _said(prompt)
        lines = [line for line in (*said.splitlines(), continuation) if len(line.split()) >= FEWEST_WORDS]
        return any(_hash(text) in self.texts for text in (said, said + continuation, *lines))

    def stored(self) -> tuple[dict[str, Shaped[Tensor, "..."]], dict[str, Any]]:
        """Its tensors and its header, for a file."""
        header = {"fitted": {"rows": dict(self.rows), "label_floors": dict(self.label_floors)}}
        return {"fitted_texts": torch.tensor(sorted(self.texts), dtype=torch.int64)}, header

    @classmethod
    def taken_from(cls, tensors: dict[str, Any], header: Mapping[str, Any]) -> "Fitted | None":
        """None for a file of version 1 or 2."""
        if "fitted" not in header:
            return None
        return cls(frozenset(tensors.pop("fitted_texts").tolist()), **header["fitted"])


def joined(parts: Sequence[Fitted | None]) -> Fitted | None:
    known = [part for part in parts if part is not None]
    return reduce(or_, known) if known else None


def row_hashes(stimuli: Stimuli) -> dict[str, str]:
    """One for each concept, whatever the order of its rows."""
    rows = stimuli.frame.groupby("concept", sort=False)[["text", "positive"]]
    return {str(name): digest(sorted(own.astype(str).to_numpy().tolist())) for name, own in rows}


def _turns(text: Text) -> Iterator[tuple[str, str]]:
    if isinstance(text, str):
        yield "user", text
    elif isinstance(text, Exchange):
        yield from (("user", text.prompt), ("assistant", text.ending))
    else:
        yield from ((turn.role, turn.content) for turn in text if turn.role != "system")


def _said(text: Text) -> str:
    return "\n".join(content for _, content in _turns(text))


def _asked(text: Text) -> str:
    """All but a last answer."""
    turns = list(_turns(text))
    return "\n".join(content for _, content in (turns[:-1] if turns and turns[-1][0] == "assistant" else turns))


def _hash(text: str) -> int:
    """A closing "Answer:" does not count either, since asking by letter moves it."""
    bare = "".join(text.casefold().split()).removesuffix("answer:")
    return xxhash.xxh3_64_intdigest(bare.encode(errors="replace")) >> 1
