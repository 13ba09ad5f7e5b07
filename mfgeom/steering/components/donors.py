"""Copying one twin's stream into the other's pass: which position gives to which, and the hook that does it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError, excerpt
from mfgeom.engine.batch import Batch, ByToken, batch_at
from mfgeom.engine.conditions import TokenWise
from mfgeom.engine.sites import as_vectors
from mfgeom.hooks.capture import pooled_pieces
from mfgeom.hooks.reading import Reading
from mfgeom.models.text.rows import Row
from mfgeom.models.text.tokens import common_length
from mfgeom.steering.effects.experiment import Experiment

SPANS = ["difference", "after", "end", "all"]
PATCHES = ["stream", "direction"]


class Donor(NamedTuple):
    concept: int
    values: Float[Tensor, "layer position width"]
    """The positive's stream, moved to the negative's positions."""
    spans: dict[str, Int[Tensor, " _position"]]
    """The negative's positions in each of `SPANS`."""


def donors_of(
    experiment: Experiment, positives: Sequence[Row], negatives: Sequence[Row], concepts: Sequence[str]
) -> list[Donor]:
    """One for each negative."""
    dirs, config = experiment.dirs, experiment.config.replace(pooling="none")
    lengths = [len(row.ids) - 1 for row in positives]  # The last token is only predicted.
    run = [row._replace(ids=row.ids[:-1], roles=row.roles[:-1]) for row in positives]
    readings = [Reading(row, np.arange(len(row.ids))) for row in run]
    tokens = torch.empty(len(dirs.layers), sum(lengths), dirs.values.shape[-1])
    for piece in pooled_pieces(experiment.info, readings, config, dirs.layers, precise=True):
        tokens[:, piece.ids] = piece.values
    donors = []
    for values, positive, negative, concept in zip(
        tokens.split(lengths, 1), positives, negatives, concepts, strict=True
    ):
        sources, spans = _lined_up(positive, negative)
        donors.append(Donor(dirs.concepts.index(concept), values[:, sources], spans))
    return donors


def _lined_up(positive: Row, negative: Row) -> tuple[Int[Tensor, " position"], dict[str, Int[Tensor, " _position"]]]:
    """For each of the negative's positions the positive's, counting from their ends; and the spans."""
    ours, theirs = negative.ids[: negative.prompt_length], positive.ids[: positive.prompt_length]
    if ours == theirs:
        raise MfgeomError(f"The twins of {excerpt(positive.label)} are the same tokens. Remove that pair.")
    opening = common_length(ours, theirs)
    closing = common_length(ours[opening:][::-1], theirs[opening:][::-1])
    end = len(ours) - 1
    difference, after = min(opening, end), min(len(ours) - closing, end)
    positions = torch.arange(len(negative.ids) - 1)
    spans = {
        "difference": positions[difference:after],
        "after": positions[after:end],
        "end": positions[end:],
        "all": positions[difference:],
    }
    # A longer negative has tokens with no counterpart. They take the first one that differs.
    earliest = min(opening, len(theirs) - 1)
    return (positions + len(theirs) - len(ours)).clamp(earliest, len(positive.ids) - 2), spans


@dataclass(eq=False, repr=False)
class Patch(TokenWise):
    by_prompt = True
    donors: list[Donor]
    dirs: Directions
    layer: int
    """Its place in `dirs`."""
    span: str
    patch: str

    def selected(self, batch: Batch) -> Bool[Tensor, "batch position"]:
        chosen = torch.zeros_like(batch.known("real"))
        for row, donor in enumerate(self._donors_of(batch)):
            chosen[row, donor.spans[self.span]] = True
        return chosen

    def _donors_of(self, batch: Batch) -> list[Donor]:
        return [self.donors[number] for number in batch.known("place")[:, 0].tolist()]

    def __call__(self, stream: ByToken, hook: Any = None) -> ByToken:
        result, batch = as_vectors(stream).float().clone(), batch_at(hook, stream)
        for row, donor in enumerate(self._donors_of(batch)):
            positions = donor.spans[self.span]
            chosen = positions - batch.window.start
            change = donor.values[self.layer, positions].to(result) - result[row, chosen]
            if self.patch == "direction":
                direction = self.dirs.values[self.layer, donor.concept].to(result)
                change = torch.outer(change @ direction, direction)
            result[row, chosen] += change
        return result.to(stream.dtype).view_as(stream)

    def __repr__(self) -> str:
        return f"patch {self.patch}"
