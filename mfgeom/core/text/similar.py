"""Finding texts with nearly the same words, in time close to linear.

1. Each text is a set of words, summed up by its MinHash values.
2. Sorting by a few of those values brings similar texts side by side. That is done many times over.
3. Only neighbours in some order are compared, and exactly: a pair can be missed, but never made up.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int
from scipy.sparse import csr_array

from mfgeom.core.text.conversations import Text, transcript

SIMILAR = 0.75
"""Shared words over all words: one word changed in seven."""

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+(?:['\u2019-][^\W{_UNSPACED}]+)*")
_ORDERS = 24  # How many times the texts are sorted.
_HASHES = 6  # The MinHash values that one sort goes by.
_MUST_MATCH = 3  # How many of them two neighbours must share to be compared.
_NEIGHBOURS = 3  # How far apart, in one order, neighbours may be.
_CHUNK = 20_000  # The pairs that are compared at once.
_COMMON_TURN = 20


def words(text: str) -> list[str]:
    """Each Chinese or Japanese character counts as a word, and so does a text of symbols alone."""
    return _WORD.findall(text.casefold()) or [text]


def similar_pairs(texts: Sequence[Text]) -> Int[np.ndarray, "pair 2"]:
    """The positions of similar texts, the lower first. Two conversations must be similar turn by turn."""
    turns = Counter(turn for text in texts if _is_chat(text) for turn in set(text))
    pairs = _similar_strings([_own_words(text, turns) for text in texts])
    if not turns:
        return pairs
    return pairs[np.array([_turn_by_turn(texts[one], texts[other]) for one, other in pairs], dtype=bool)]


def _is_chat(text: Text) -> bool:
    return type(text) is tuple


def _own_words(text: Any, turns: Counter[Any]) -> str:
    """Without the turns that many conversations share, which would make them all candidates."""
    if not _is_chat(text):
        return transcript(text)
    rare = [turn for turn in text if turns[turn] <= _COMMON_TURN]
    return " ".join(turn.content for turn in rare or text)


def _turn_by_turn(one: Any, other: Any) -> bool:
    if not (_is_chat(one) and _is_chat(other)):
        return _is_chat(one) == _is_chat(other)
    if [turn.role for turn in one] != [turn.role for turn in other]:
        return False
    sets = [(set(words(a.content)), set(words(b.content))) for a, b in zip(one, other, strict=True)]
    return all(len(a & b) >= SIMILAR * len(a | b) for a, b in sets)


def _similar_strings(texts: Sequence[str]) -> Int[np.ndarray, "pair 2"]:
    sets = [dict.fromkeys(words(text)) for text in texts]
    sizes = np.array([len(own) for own in sets])
    ids = pd.factorize(np.array([word for own in sets for word in own], dtype=object))[0]
    bags = csr_array((np.ones(len(ids), dtype=np.int32), ids, np.r_[0, sizes.cumsum()]))
    bags.sort_indices()
    candidates = _candidates(bags)
    found = []
    for pairs in np.split(candidates, range(_CHUNK, len(candidates), _CHUNK)):
        shared = bags[pairs[:, 0]].multiply(bags[pairs[:, 1]]).sum(axis=1)
        found.append(pairs[shared >= SIMILAR * (sizes[pairs].sum(axis=1) - shared)])
    return np.concatenate(found)


def _candidates(bags: csr_array) -> Int[np.ndarray, "pair 2"]:
    generator, count = np.random.default_rng(0), bags.shape[0]
    codes = []
    for _ in range(_ORDERS):
        ranks = generator.integers(2**31, size=(_HASHES, bags.shape[1]), dtype=np.uint32)
        hashes = np.stack([np.minimum.reduceat(rank[bags.indices], bags.indptr[:-1]) for rank in ranks])
        order = np.lexsort(hashes)
        leading = hashes[-_MUST_MATCH:, order]
        for step in range(1, _NEIGHBOURS + 1):
            alike = (leading[:, step:] == leading[:, :-step]).all(axis=0)
            first, second = order[:-step][alike], order[step:][alike]
            codes.append(np.minimum(first, second) * count + np.maximum(first, second))
    return np.stack(np.divmod(np.unique(np.concatenate(codes)), count), axis=1)
