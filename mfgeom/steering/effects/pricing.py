"""What a gradient `g` says about any direction `d`, and about the directions of the nulls.

1. An edit that moves token `t` by `c_t * d` has the slope `sum_t c_t * (g_t . d)`.
2. Adding has a constant `c`, and ablating to a centre `m` has `c_t = -(h_t - m) . d`.
3. Sum `c_t * g_t` over the items of each term. With that **pull**, a null of any size is a matrix product.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import einops
import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.activations import Activations
from mfgeom.core.matmul import linear
from mfgeom.core.storage.tensors import chunks
from mfgeom.probes.flips import CarriedFits, FlippedFits
from mfgeom.steering.effects.experiment import Experiment, require_controls
from mfgeom.steering.effects.gradients import Backward, Find, Gradient, Seen
from mfgeom.steering.evidence.terms import TERMS

CHUNK_VALUES = 8_000_000


class Priced(NamedTuple):
    """For one cell in one batch."""

    slopes: Float[Tensor, "kind concept sequence"]
    """Of the directions, and of the word-only directions if there are any."""
    pull: Float[Tensor, "term concept d_model"] | None = None
    """A direction's product with this is its slope in each term, if it moves tokens as far as the concept's does."""
    flipped: Float[Tensor, "control term concept"] | None = None
    """For ablation, whose slope is not linear in the direction."""


@dataclass(eq=False)
class Pricing:
    """Runs an experiment's task with gradients, and adds up the slopes of the cells that `find` yields."""

    experiment: Experiment
    tapped: Sequence[str]
    find: Find
    layers: Sequence[int]
    """For each cell, the place in the experiment's directions of the layer that is edited."""
    controls: int
    acts: Activations | None
    seed: int
    words: Float[Tensor, "layer concept d_model"] | None = None

    def run(self) -> xr.Dataset:
        """A result like that of `slopes`, over `cell`."""
        require_controls(self.controls)
        cells, kinds = len(self.layers), 1 if self.words is None else 2
        concepts, width = self.experiment.dirs.values.shape[1:]
        baseline = np.empty(len(self.experiment.task.rows))
        slopes = torch.zeros(cells, kinds, concepts, len(self._backward.sequences.rows))
        pulls = torch.zeros(cells, len(TERMS), concepts, width if self.controls else 0)
        flipped = torch.zeros(cells, self._flips.count if self._flips else 0, len(TERMS), concepts)
        for batch in self._backward.run(self._adding if self.experiment.edit == "add" else self._ablating):
            baseline[batch.rows] = batch.scores
            for cell, priced in enumerate(batch.reduced):
                slopes[cell][..., batch.sequences] = priced.slopes.cpu()
                if priced.pull is not None:
                    pulls[cell] += priced.pull.cpu()
                if priced.flipped is not None:
                    flipped[cell] += priced.flipped.cpu()
        result = self._effects(baseline, slopes)
        return result.assign(null_term=self._nulls(pulls, flipped)) if self.controls else result

    def _adding(self, seen: Seen) -> Priced:
        layer, gradient = self.layers[seen.cell], seen.gradient
        lengths, per_token = self._dose_units
        if per_token:
            gradient = gradient * torch.linalg.vector_norm(seen.stream, dim=-1, keepdim=True)
        summed = gradient.sum(1)
        length = einops.rearrange(lengths[layer].to(summed), "concept -> concept 1")
        slopes = self._directions(layer).to(summed) @ summed.T * length
        if not self.controls:
            return Priced(slopes)
        return Priced(slopes, self._term_weights[..., seen.sequences].to(summed) @ summed * length)

    def _ablating(self, seen: Seen) -> Priced:
        layer, gradient = self.layers[seen.cell], seen.gradient
        centre, directions = self.experiment.centre(layer), self._directions(layer).to(gradient)
        to_centre = -seen.stream if centre is None else centre.to(gradient) - seen.stream
        slopes = _ablation_slopes(to_centre, gradient, directions)
        if not self.controls:
            return Priced(slopes)
        weights = self._term_weights[..., seen.sequences].to(gradient)
        moves = einops.einsum(to_centre, directions[0], "row position d, concept d -> concept row position")
        by_token = einops.einsum(weights, moves, "term concept row, concept row position -> term concept row position")
        pull = einops.einsum(by_token, gradient, "term concept row position, row position d -> term concept d")
        if self._flips is None:
            return Priced(slopes, pull)
        vectors = self._flips.at(self.experiment.dirs.layers[layer]).to(gradient)
        # The slope is quadratic in a vector. Dividing once by its length leaves a unit vector's, times that length.
        lengths = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).clamp(min=1e-30)
        by_row = _ablation_slopes(to_centre, gradient, vectors) / lengths
        flipped = einops.einsum(by_row, weights, "draw concept row, term concept row -> draw term concept")
        return Priced(slopes, pull, flipped)

    def _effects(
        self, baseline: Float[np.ndarray, " row"], slopes: Float[Tensor, "cell kind concept sequence"]
    ) -> xr.Dataset:
        units, carriers = self.experiment.units, self._backward.sequences.carriers
        # A sequence's slope is that of all its rows' weighted scores. One row carries it, in units of its own weight.
        by_row = np.zeros((*slopes.shape[:-1], len(baseline)))
        by_row[..., carriers] = slopes.double().numpy() / self._backward.row_weights[carriers]
        axes = ["cell", "concept", units.axis]
        result = self.experiment.blank.drop_vars("layer").assign_attrs(seed=self.seed)
        result["baseline"] = units.axis, units.total(baseline)
        result["effect"] = axes, units.total(by_row[:, 0])
        if units.has_bias:
            result["bias"] = axes, units.total(by_row[:, 0], "bias_weight")
        if self.words is not None:
            result["words"] = axes, units.total(by_row[:, 1])
        return result

    def _nulls(
        self, pulls: Float[Tensor, "cell term concept d_model"], flipped: Float[Tensor, "cell _draw term concept"]
    ) -> xr.DataArray:
        random = torch.empty(len(self.layers), self.controls, *pulls.shape[1:3])
        for layer in set(self.layers):
            cells = [cell for cell, own in enumerate(self.layers) if own == layer]
            vectors = self.experiment.random_directions(layer, self.controls, self.seed)
            random[cells] = einops.einsum(
                pulls[cells], vectors, "cell term concept d, draw d -> cell draw term concept"
            )
            if self._flips and self.experiment.edit == "add":
                flipped[cells] = self._flips.along(self.experiment.dirs.layers[layer], pulls[cells])
        nulls = {"random": random}
        if self._flips:  # There may be fewer of these.
            nulls["flipped"] = torch.full_like(random, torch.nan)
            nulls["flipped"][:, : self._flips.count] = flipped
        axes = ["null", "cell", "control", "term", "concept"]
        return xr.DataArray(torch.stack(list(nulls.values())).numpy(), {"null": list(nulls), "term": TERMS}, axes)

    def _directions(self, layer: int) -> Float[Tensor, "kind concept d_model"]:
        own = self.experiment.dirs.values[layer]
        return torch.stack([own] if self.words is None else [own, self.words[layer]])

    @cached_property
    def _backward(self) -> Backward:
        names = [self.experiment.config.hook(layer) for layer in self.experiment.dirs.layers]
        return Backward(self.experiment, self.tapped, self.find, [names[layer] for layer in self.layers])

    @cached_property
    def _dose_units(self) -> tuple[Float[Tensor, "layer concept"], bool]:
        return self.experiment.dirs.dose_units(self.experiment.scale)

    @cached_property
    def _flips(self) -> FlippedFits | CarriedFits | None:
        if self.acts is not None and self.controls:
            return FlippedFits(self.acts, self.experiment.dirs, self.controls, self.seed)
        carried = CarriedFits(self.experiment.dirs, self.controls)
        return carried if carried.count else None

    @cached_property
    def _term_weights(self) -> Float[Tensor, "term concept sequence"]:
        """What each sequence's gradient counts for in each term."""
        units, carriers = self.experiment.units, self._backward.sequences.carriers
        in_term = self.experiment.terms.weights().to_numpy()[..., units.of_row[carriers]]
        in_score = (units.weights() / self._backward.row_weights)[carriers]
        return torch.from_numpy(in_term * in_score).float()


def _ablation_slopes(
    to_centre: Gradient, gradient: Gradient, vectors: Float[Tensor, "set concept d_model"]
) -> Float[Tensor, "set concept batch"]:
    """A few vectors at a time, since there may be thousands, and each has a number for every token."""
    flat = einops.rearrange(vectors, "set concept d -> (set concept) d")
    parts = []
    for part in chunks(len(flat), gradient.shape[:2].numel(), CHUNK_VALUES):
        by_token = linear(to_centre, flat[part]) * linear(gradient, flat[part])
        parts.append(by_token.sum(1))
    return einops.rearrange(torch.cat(parts, -1), "batch (set concept) -> set concept batch", set=len(vectors))
