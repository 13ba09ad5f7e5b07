"""`Judged`: open prompts, and a judge of the replies to them."""

import copy
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from mfgeom.core.errors import MfgeomError, listing
from mfgeom.core.limits import MAX_ROWS, require_count, require_within
from mfgeom.core.stimuli import DEFAULT_CONCEPT
from mfgeom.core.storage.files import PathLike
from mfgeom.core.text.conversations import Text, texts_of, transcript, with_messages
from mfgeom.hooks.reading import Texts, as_stimuli
from mfgeom.steering.judged.ratings import Judge, Ratings


class Judged:
    """A task on free replies. An item is a prompt, and its score is the judge's mean rating of sampled replies.

    `score`, `slopes`, `sweep`, `readers`, `dose_for` and `learn` take it in place of a prompt table. It keeps the
    unedited replies of each model and every rating, so use one object for all of those calls.

    Args:
        prompts: Texts, conversations, or a table with a `prompt` column.
        judge: A function `judge(prompts, replies)` of two equally long lists, which returns a number for each reply.
            NaN means that it cannot say. A mapping from concepts to such functions holds several judges.
        samples: Replies to each prompt.
        max_new_tokens: The most tokens in a reply.
        temperature: For sampling. 0 is greedy, which has no slopes.
        seed: For sampling. Every condition gets the same random numbers.
        checkpoint: A folder that keeps the ratings, so that a killed run does not ask for them again.

    >>> task = mg.Judged(["Rain fell on", "She said"], lambda prompts, replies: map(len, replies), max_new_tokens=4)
    >>> mg.steering.score(model, task)["text"].shape
    (2, 8)
    """

    def __init__(
        self,
        prompts: Texts,
        judge: Judge | Mapping[str, Judge],
        samples: int = 8,
        max_new_tokens: int = 64,
        temperature: float = 0.7,
        seed: int = 0,
        *,
        checkpoint: PathLike | None = None,
    ) -> None:
        self.prompts = _as_texts(prompts)
        require_count("samples", samples, MAX_ROWS)
        require_count("new tokens", max_new_tokens, MAX_ROWS)
        require_within("replies", samples * len(self.prompts), MAX_ROWS, "Use fewer prompts or samples.")
        if not 0 <= temperature < np.inf:
            raise MfgeomError(f"The temperature must be 0 or more, not {temperature}.")
        self.samples, self.max_new_tokens, self.temperature, self.seed = samples, max_new_tokens, temperature, seed
        self.judges, self.checkpoint = _as_ratings(judge), checkpoint
        self.kept: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()
        """For each model, its unedited replies under each config."""

    def __repr__(self) -> str:
        return f"Judged({len(self.prompts)} prompts, {self.samples} samples; judges: {listing(self.judges)})"

    def with_judge(self, judge: Judge | Mapping[str, Judge]) -> "Judged":
        """Have another judge rate the same replies.

        Args:
            judge: One, or several by name.

        Returns:
            A task that shares its replies with this one.
        """
        other = copy.copy(self)
        other.judges = _as_ratings(judge)
        return other

    def require_slopes(self) -> None:
        """Raise `MfgeomError` unless replies to one prompt can differ, which a slope needs."""
        if self.temperature == 0 or self.samples < 2:
            raise MfgeomError(
                "A slope compares sampled replies to one prompt, so greedy decoding has none. "
                "Use a temperature above 0 and at least two samples, or use `sweep`."
            )


def _as_texts(prompts: Texts) -> list[Text]:
    if isinstance(prompts, pd.DataFrame):
        if "prompt" not in prompts:
            raise MfgeomError(f"The table needs a `prompt` column, and has only {listing(prompts.columns)}.")
        prompts = texts_of(with_messages(prompts, "prompt"), "prompt")
    texts = list(as_stimuli(prompts).inputs)
    if not all(transcript(text).strip() for text in texts):
        raise MfgeomError("One of the prompts is empty. Leave it out.")
    return texts


def _as_ratings(judge: Judge | Mapping[str, Judge]) -> dict[str, Ratings]:
    judges = judge if isinstance(judge, Mapping) else {DEFAULT_CONCEPT: judge}
    if not judges or not all(map(callable, judges.values())):
        raise MfgeomError("A judge must be a function `judge(prompts, replies)`, or a mapping from names to such.")
    return {str(name): Ratings(own) for name, own in judges.items()}
