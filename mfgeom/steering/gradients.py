"""One backward pass for each batch, and what its gradients say about any direction.

1. Give each item its own sequences, so that their gradients do not mix.
2. Take the gradient `g` of the weighted scores with respect to the stream, and none for the weights.
3. An edit that moves token `t` by `c_t * d` has the slope `sum_t c_t * (g_t . d)`. Adding has a constant `c`, and
   ablating has `c_t = -(h_t - m) . d`.
4. Sum `c_t * g_t` over the items of each term, so that a null of any size is a matrix product.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import einops
import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.activations import Activations
from mfgeom.core.errors import MfgeomError
from mfgeom.core.matmul import linear
from mfgeom.core.tensors import chunks
from mfgeom.engine.budget import is_out_of_memory
from mfgeom.engine.conditions import Hook
from mfgeom.engine.forward import Pass
from mfgeom.engine.loop import Job, passes
from mfgeom.engine.rounding import rounding_of
from mfgeom.engine.sites import as_vectors
from mfgeom.probes.flips import FlippedFits
from mfgeom.steering.experiment import Experiment, require_controls
from mfgeom.steering.scoring import require_finite_scores
from mfgeom.steering.task import Sequences, read_scores
from mfgeom.steering.terms import TERMS

Gradient = Float[Tensor, "batch position d_model"]


class Taps:
    """Hooks that keep a pass's activations, and a handle on the gradient at each."""

    def __init__(self, names: Sequence[str]) -> None:
        self.hooks: list[Hook] = [(name, partial(self._tap, name)) for name in dict.fromkeys(names)]
        self.values: dict[str, Tensor] = {}
        self.outputs: dict[str, Tensor] = {}
        self.handles: dict[str, Tensor] = {}

    def _tap(self, name: str, stream: Tensor, hook: Any) -> Tensor:
        """The gradient is taken of an added zero, which no later edit in place can disturb."""
        zero = stream.new_zeros(()).expand(stream.shape).requires_grad_()
        output = stream + zero
        if name not in self.handles:  # A block that is recomputed fires its hooks again.
            self.values[name], self.outputs[name], self.handles[name] = stream.detach(), output, zero
        return output

    def gradients(self, of: Tensor, weights: Tensor | None, names: Sequence[str], keep: bool) -> tuple[Tensor, ...]:
        """Of the weighted sum of `of`. Pass `keep` if more gradients will be asked for."""
        try:
            return torch.autograd.grad(of, [self.handles[name] for name in names], weights, retain_graph=keep)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise _no_gradients(error) from error


class Priced(NamedTuple):
    """What one gradient says. A cell is a layer, or a component that reads one."""

    slopes: Float[Tensor, "kind concept sequence"]
    """Of the directions, and of the word-only directions if there are any."""
    pull: Float[Tensor, "term concept d_model"] | None
    """A direction's product with this is its slope in each term, if it moves tokens as far as the concept's does."""
    flipped: Float[Tensor, "control term concept"] | None
    """For ablation, whose slope is not linear in the direction."""


@dataclass(eq=False)
class Pricing:
    """Runs an experiment's task with gradients, and adds up the slopes of the cells that `find` yields."""

    experiment: Experiment
    layers: Sequence[int]
    """For each cell, the place in the experiment's directions of the layer that is edited."""
    controls: int
    acts: Activations | None
    seed: int
    words: Float[Tensor, "layer concept d_model"] | None = None

    def run(self, tapped: Sequence[str], find: Callable[[Tensor, Taps], Iterator[tuple[int, Gradient]]]) -> xr.Dataset:
        """`find` gets the batch's total score and the taps. The result is over `cell`."""
        require_controls(self.controls)
        experiment, sequences = self.experiment, self._sequences
        info, first = experiment.info, experiment.first_edited
        spans = [
            (min(start, first[riders[0]]), stop)
            for (start, stop), riders in zip(sequences.spans, sequences.riders, strict=True)
        ]
        job = Job(
            "Slopes", sequences.rows, spans, sequences.unembedded, gradients=True, float32=rounding_of(info).float32
        )
        concepts, width = experiment.dirs.values.shape[1:]
        baseline = np.empty(len(experiment.task.rows))
        slopes = torch.zeros(len(self.layers), 1 + (self.words is not None), concepts, len(sequences.rows))
        pulls = torch.zeros(len(self.layers), len(TERMS), concepts, width if self.controls else 0)
        flipped = torch.zeros(len(self.layers), self.controls if self._flips else 0, len(TERMS), concepts)
        for run, rows, values, cells in passes(info, experiment.config, job, partial(self._read, tapped, find)):
            baseline[rows] = values
            for cell, priced in cells.items():
                slopes[cell][..., run.rows] = priced.slopes
                if priced.pull is not None:
                    pulls[cell] += priced.pull
                if priced.flipped is not None:
                    flipped[cell] += priced.flipped
        return self._result(baseline, slopes, pulls, flipped)

    def _read(
        self, tapped: Sequence[str], find: Callable[[Tensor, Taps], Iterator[tuple[int, Gradient]]], run: Pass
    ) -> tuple[Pass, np.ndarray, np.ndarray, dict[int, Priced]]:
        experiment, taps = self.experiment, Taps(tapped)
        try:
            found = read_scores(run, experiment.task, self._sequences, taps.hooks)
        except RuntimeError as error:
            if is_out_of_memory(error) or not any(word in str(error).lower() for word in ("grad", "inference")):
                raise
            raise _no_gradients(error) from error
        values = found.values.detach().cpu()
        require_finite_scores(experiment.task, found.rows, values)
        total = found.values[0] @ torch.from_numpy(self._pulled[found.rows]).float().to(found.values.device)
        chosen = run.batch.select(experiment.selection, spare_start=True)[:, run.batch.window]
        weights = self._term_weights[..., run.rows] if self.controls else None
        cells = {}
        for cell, gradient in find(total, taps):
            layer = self.layers[cell]
            stream = taps.values[experiment.config.hook(experiment.dirs.layers[layer])]
            edited = as_vectors(gradient).float() * chosen.unsqueeze(-1).to(gradient.device)
            price = self._price_adding if experiment.edit == "add" else self._price_ablating
            with torch.no_grad():
                priced = price(
                    layer, edited, as_vectors(stream).float(), None if weights is None else weights.to(edited)
                )
            cells[cell] = Priced._make(None if part is None else part.cpu() for part in priced)
        return run, found.rows, values[0].numpy(), cells

    def _price_adding(self, layer: int, gradient: Gradient, stream: Gradient, weights: Tensor | None) -> Priced:
        lengths, per_token = self._dose_units
        summed = (gradient * torch.linalg.vector_norm(stream, dim=-1, keepdim=True) if per_token else gradient).sum(1)
        length = einops.rearrange(lengths[layer].to(summed), "concept -> concept 1")
        slopes = self._directions(layer).to(summed) @ summed.T * length
        return Priced(slopes, None if weights is None else weights @ summed * length, None)

    def _price_ablating(self, layer: int, gradient: Gradient, stream: Gradient, weights: Tensor | None) -> Priced:
        centre, directions = self.experiment.centre(layer), self._directions(layer).to(stream)
        offset = stream if centre is None else stream - centre.to(stream)
        moves, along = (
            einops.einsum(part, directions, "row position d, kind concept d -> kind concept row position")
            for part in (-offset, gradient)
        )
        slopes = (moves * along).sum(-1)
        if weights is None:
            return Priced(slopes, None, None)
        pull = weights.unsqueeze(-1).mul(moves[0]).flatten(2) @ gradient.flatten(0, 1)
        if self._flips is None:
            return Priced(slopes, pull, None)
        vectors, parts = self._flips.at(self.experiment.dirs.layers[layer]).to(stream), []
        for draws in chunks(len(vectors), vectors.shape[1] * gradient.shape[:2].numel(), 8_000_000):
            flat = vectors[draws].flatten(0, 1)
            products = (linear(-offset, flat) * linear(gradient, flat)).sum(1).unflatten(1, (-1, vectors.shape[1]))
            # Dividing once by a vector's length leaves its unit direction's slope, times that length.
            products = products / torch.linalg.vector_norm(vectors[draws], dim=-1).clamp(min=1e-30)
            parts.append(einops.einsum(products, weights, "row draw concept, term concept row -> draw term concept"))
        return Priced(slopes, pull, torch.cat(parts))

    def _result(self, baseline: np.ndarray, slopes: Tensor, pulls: Tensor, flipped: Tensor) -> xr.Dataset:
        units, carriers = self.experiment.units, [riders[0] for riders in self._sequences.riders]
        result = self.experiment.blank.drop_vars("layer").assign_attrs(seed=self.seed)
        result["baseline"] = units.axis, units.total(baseline)
        # A sequence's slope is that of its pulled scores. Its first rider carries it, in units of that row's pull.
        by_row = np.zeros((*slopes.shape[:-1], len(baseline)))
        by_row[..., carriers] = slopes.double().numpy() / self._pulled[carriers]
        axes = ["cell", "concept", units.axis]
        result["effect"] = axes, units.total(by_row[:, 0])
        if units.has_bias:
            result["bias"] = axes, units.total(by_row[:, 0], "bias_weight")
        if self.words is not None:
            result["words"] = axes, units.total(by_row[:, 1])
        if not self.controls:
            return result
        nulls = {"random": torch.empty(len(self.layers), self.controls, *pulls.shape[1:3])}
        nulls |= {"flipped": flipped} if self._flips else {}
        for layer in set(self.layers):
            cells = [cell for cell, own in enumerate(self.layers) if own == layer]
            random = self.experiment.random_directions(layer, self.controls, self.seed)
            nulls["random"][cells] = einops.einsum(pulls[cells], random, "cell term k d, draw d -> cell draw term k")
            if self._flips and self.experiment.edit == "add":
                flipped[cells] = self._flips.along(self.experiment.dirs.layers[layer], pulls[cells])
        result["null_term"] = ["null", "cell", "control", "term", "concept"], torch.stack(list(nulls.values())).numpy()
        return result.assign_coords(null=list(nulls), term=TERMS)

    def _directions(self, layer: int) -> Float[Tensor, "kind concept d_model"]:
        return torch.stack([part[layer] for part in (self.experiment.dirs.values, self.words) if part is not None])

    @cached_property
    def _dose_units(self) -> tuple[Tensor, bool]:
        return self.experiment.dirs.dose_units(self.experiment.scale)

    @cached_property
    def _flips(self) -> FlippedFits | None:
        if self.acts is None or not self.controls:
            return None
        return FlippedFits(self.acts, self.experiment.dirs, self.controls, self.seed)

    @cached_property
    def _pulled(self) -> Float[np.ndarray, " row"]:
        """Each row's weight in the backward pass: its weight in the score, or failing that in the bias, or 1."""
        units = self.experiment.units
        score, bias = units.weights(), units.weights("bias_weight")
        return np.where(score != 0, score, np.where(bias != 0, bias, 1.0))

    @cached_property
    def _sequences(self) -> Sequences:
        """Rows share a sequence only if their item is the same, and their bias is the same multiple of their score."""
        units = self.experiment.units
        shares = [units.weights(name) / self._pulled for name in ("weight", "bias_weight")[: 1 + units.has_bias]]
        apart = list(zip(units.of_row.tolist(), *(share.tolist() for share in shares), strict=True))
        return Sequences.of(self.experiment.info, self.experiment.task.rows, apart)

    @cached_property
    def _term_weights(self) -> Float[Tensor, "term concept sequence"]:
        units, carriers = self.experiment.units, [riders[0] for riders in self._sequences.riders]
        by_unit = self.experiment.terms.weights().to_numpy()
        return torch.from_numpy(
            by_unit[..., units.of_row[carriers]] * (units.weights() / self._pulled)[carriers]
        ).float()


def _no_gradients(error: RuntimeError) -> MfgeomError:
    return MfgeomError(
        f"No gradient reaches the stream from the score ({str(error)[:160]}). A metric or a hook may detach it, or "
        "the model may have a layer with no backward pass. `steering.sweep` needs no gradients."
    )
