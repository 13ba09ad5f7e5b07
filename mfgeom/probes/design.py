"""A concept's rows, and the ways of resampling them.

Every scheme gives labels and row weights shaped `[draw, row]`, so a bootstrap draw, a label flip and a split
half are all one batched fit. Groups are resampled whole. Concepts that are built from the same rows (one
against the rest, or a shared pool of negatives) get the same draws, so nulls and intervals keep the noise
that they share; other concepts are resampled independently.
"""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import einops
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy import special

from mfgeom.core.activations import Activations
from mfgeom.core.errors import Unsupported
from mfgeom.data.stimuli.holdout import blocks_of

NEGATIVE, POSITIVE, MIXED = range(3)


class Draws(NamedTuple):
    labels: Bool[np.ndarray, "draw row"]
    weights: Float[np.ndarray, "draw row"]
    """Each class's weights sum to one half."""

    @property
    def signed(self) -> Float[np.ndarray, "draw row"]:
        """The weights of the mean difference."""
        return np.where(self.labels, 2, -2) * self.weights


@dataclass(frozen=True)
class Design:
    concept: str
    rows: Int[np.ndarray, " row"]
    """Indices into the activations."""
    labels: Bool[np.ndarray, " row"]
    groups: Int[np.ndarray, " row"]
    kinds: Int[np.ndarray, " group"]
    """Whether each group holds only negatives, only positives or both."""
    anchors: Int[np.ndarray, " group"]
    """The row id that identifies each group across concepts, in ascending order."""
    pairs: Int[np.ndarray, " row"]
    """The stimuli's `pair` column as numbers from 0. Within a group of several pairs, it tells the twins."""
    in_blocks: Callable[[], "Design"] | None = None
    """The same rows, with groups that the splitter would tie as one."""

    def whole(self) -> Draws:
        return self.balanced(einops.rearrange(self.labels, "row -> 1 row"), np.ones((1, len(self.kinds))))

    def bootstrapped(self, n: int, seed: int) -> Draws:
        """Groups drawn with replacement, separately for pairs, lone positives and lone negatives."""
        counts = np.empty((n, len(self.kinds)))
        for members in self.strata():
            size = len(members)
            counts[:, members] = self._rng(seed, members).multinomial(size, np.full(size, 1 / size), n)
        return self.balanced(np.tile(self.labels, (n, 1)), counts)

    @cached_property
    def blocks(self) -> "Design":
        return self.in_blocks() if self.in_blocks else self

    def flipped(self, n: int, seed: int) -> Draws:
        """Each block's labels swapped on a coin toss, and the labels of one-class blocks shuffled among them."""
        own = self.blocks
        flips = np.empty((n, len(own.kinds)), dtype=bool)
        mixed, plain = np.flatnonzero(own.kinds == MIXED), np.flatnonzero(own.kinds != MIXED)
        flips[:, mixed] = own._rng(seed, mixed).random((n, len(mixed))) < 0.5
        shuffles = own._rng(seed, plain).random((n, len(plain))).argsort(-1)
        flips[:, plain] = own.kinds[plain][shuffles] != own.kinds[plain]
        return own.balanced(own.labels ^ flips[:, own.groups], np.ones(flips.shape))

    @property
    def label_floor(self) -> float:
        """The chance that `flipped` gives the real labels back, below which no p-value can go."""
        negative, positive, mixed = np.bincount(self.blocks.kinds, minlength=3).tolist()
        return float(0.5**mixed / special.comb(negative + positive, positive))

    def halved(self, n: int, seed: int) -> Draws:
        """`n` random halves of the groups, followed by the `n` other halves."""
        if self.fewest_groups < 2:
            raise Unsupported(f"Concept {self.concept!r} needs two groups a class to be split in half.")
        first = np.empty((n, len(self.kinds)), dtype=bool)
        for members in self.strata():
            ranks = self._rng(seed, members).random((n, len(members))).argsort(-1)
            # An odd pair goes to one half and odd lone rows to the other, so both halves get both classes.
            size = (len(members) + (self.kinds[members[0]] == MIXED)) // 2
            first[:, members] = ranks < size
        return self.balanced(np.tile(self.labels, (2 * n, 1)), np.concatenate([first, ~first]).astype(float))

    def twins(self) -> Int[np.ndarray, " row"]:
        """Equal for rows that are to be compared: a pair, or the whole group where `pair` leaves a row unmatched."""
        pairs = pd.factorize(self.groups * len(self.rows) + self.pairs)[0]
        matched = (np.bincount(pairs, self.labels) > 0) & (np.bincount(pairs, ~self.labels) > 0)
        unmatched = np.bincount(self.groups, ~matched[pairs]) > 0
        return pd.factorize(np.where(unmatched[self.groups], -1 - self.groups, pairs))[0]

    @property
    def fewest_groups(self) -> int:
        """How many groups the rarer class appears in."""
        return int(min((self.kinds != NEGATIVE).sum(), (self.kinds != POSITIVE).sum()))

    def strata(self) -> Iterator[Int[np.ndarray, " member"]]:
        """The groups of each kind."""
        return (np.flatnonzero(self.kinds == kind) for kind in np.unique(self.kinds))

    def _rng(self, seed: int, members: Int[np.ndarray, " member"]) -> np.random.Generator:
        return np.random.default_rng([seed, zlib.crc32(self.anchors[members].tobytes())])

    def balanced(self, labels: Bool[np.ndarray, "draw row"], counts: Float[np.ndarray, "draw group"]) -> Draws:
        weights = counts[:, self.groups]
        positive = (weights * labels).sum(-1, keepdims=True)
        totals = np.where(labels, positive, weights.sum(-1, keepdims=True) - positive)
        return Draws(labels, weights / (2 * totals))


def designs(acts: Activations) -> list[Design]:
    """One `Design` for each concept, in the order of `acts.stimuli.concepts`."""
    frame = acts.stimuli.frame
    labels, groups = frame["positive"].to_numpy(), pd.factorize(frame["group"])[0]
    pairs = pd.factorize(frame["pair"].map(str))[0] if "pair" in frame else groups
    by_concept = frame.groupby("concept", sort=False).indices
    plans = []
    for concept in acts.stimuli.concepts:
        rows = by_concept[concept]
        of = partial(_design, concept, rows, labels[rows], pairs=pairs[rows], ids=acts.row_ids[rows])
        in_blocks = partial(lambda of, rows: of(blocks_of(acts.stimuli)[rows]), of, rows)
        plans.append(replace(of(groups[rows]), in_blocks=in_blocks))
    return plans


def _design(
    concept: str,
    rows: Int[np.ndarray, " row"],
    labels: Bool[np.ndarray, " row"],
    groups: Int[np.ndarray, " row"],
    pairs: Int[np.ndarray, " row"],
    ids: Int[np.ndarray, " row"],
) -> Design:
    groups = pd.factorize(groups)[0]
    positives, sizes = np.bincount(groups, weights=labels), np.bincount(groups)
    kinds = np.where(positives == 0, NEGATIVE, np.where(positives == sizes, POSITIVE, MIXED))
    # A group is anchored by its first negative, if it has one, since negatives are what concepts share.
    negatives_first = np.lexsort((ids, labels, groups))
    anchors = ids[negatives_first[np.cumsum(sizes) - sizes]].astype(np.int64)
    order = np.argsort(anchors, kind="stable")
    return Design(
        concept, rows, labels, np.argsort(order)[groups], kinds[order], anchors[order], pd.factorize(pairs)[0]
    )
