"""One backward pass for each batch of a task.

1. Give each item its own sequences, so that their gradients do not mix.
2. Take the gradient of the weighted scores with respect to the stream, and none for the weights.
3. Zero it at the tokens that the edit leaves alone, and reduce it at once to something small.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import einops
import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.sparse import csr_array
from torch import Tensor

from mfgeom.core.errors import MfgeomError, is_out_of_memory
from mfgeom.core.text.positions import Selection
from mfgeom.engine.batch import Batch, ByToken
from mfgeom.engine.conditions import Hook
from mfgeom.engine.forward import Pass
from mfgeom.engine.loop import Job, passes
from mfgeom.engine.sites import as_vectors
from mfgeom.hooks.reading import selected_positions
from mfgeom.models.config import HookConfig
from mfgeom.models.info import ModelInfo
from mfgeom.steering.scores.scoring import require_finite_scores
from mfgeom.steering.scores.sequences import Sequences, read_scores
from mfgeom.steering.scores.task import Task

Gradient = Float[Tensor, "batch position d_model"]


class Taps:
    """Hooks that keep a pass's activations, and a handle on the gradient at each."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(dict.fromkeys(names))
        self.outputs: dict[str, ByToken] = {}
        self.values: dict[str, ByToken] = {}
        self._handles: dict[str, ByToken] = {}

    @property
    def hooks(self) -> list[Hook]:
        """Not stored: they refer to this object, and such a cycle would keep every batch's activations alive."""
        return [(name, partial(self._tap, name)) for name in self.names]

    def _tap(self, name: str, stream: ByToken, hook: Any) -> ByToken:
        """The gradient is taken of an added zero, which no later edit in place can disturb."""
        zero = stream.new_zeros(()).expand(stream.shape).requires_grad_()
        output = stream + zero
        if name not in self._handles:  # A block that is recomputed fires its hooks again.
            self.values[name] = stream.detach()
            self.outputs[name] = output
            self._handles[name] = zero
        return output

    def gradients(
        self, of: Float[Tensor, "*shape"], weights: Float[Tensor, "*shape"] | None, names: Sequence[str], keep: bool
    ) -> tuple[ByToken, ...]:
        """Of the weighted sum of `of`. Pass `keep` if more gradients will be asked for."""
        try:
            return torch.autograd.grad(of, [self._handles[name] for name in names], weights, retain_graph=keep)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise _no_gradients(error) from error


Find = Callable[[Float[Tensor, ""], Taps], Iterator[ByToken]]
"""From a batch's total score and its taps, one gradient for each cell: a layer, or a component that reads one."""


def at_each_tap(total: Float[Tensor, ""], taps: Taps) -> Iterator[ByToken]:
    return iter(taps.gradients(total, None, taps.names, keep=False))


class Seen(NamedTuple):
    """One cell's gradient in one batch, in float32."""

    cell: int
    sequences: list[int]
    gradient: Gradient
    stream: Gradient
    """At the point that is edited."""
    batch: Batch


class Batched(NamedTuple):
    """What one batch gives."""

    sequences: list[int]
    rows: Int[np.ndarray, " row"]
    scores: Float[np.ndarray, " row"]
    reduced: list[Any]
    """One for each cell."""


@dataclass(eq=False)
class Backward:
    info: ModelInfo
    config: HookConfig
    task: Task
    selection: Selection
    """The tokens that are edited."""
    tapped: Sequence[str]
    find: Find
    edited: Sequence[str]
    """For each cell, the hook point of its edit."""

    def run(self, reduce: Callable[[Seen], Any]) -> Iterator[Batched]:
        """`reduce` must add nothing up: after a lack of memory it sees some sequences again."""
        sequences = self.sequences
        # An opening that the rows share is run without gradients, so it must end before the first edited token.
        firsts = [int(own[0]) for own in selected_positions(sequences.rows, self.selection, spare_start=True)]
        spans = [(min(start, first), stop) for first, (start, stop) in zip(firsts, sequences.spans, strict=True)]
        job = Job("Slopes", sequences.rows, spans, sequences.unembedded, gradients=True, precise=True)
        return passes(self.info, self.config, job, partial(self._read, reduce))

    @cached_property
    def row_weights(self) -> Float[np.ndarray, " row"]:
        """Each row's weight in the total: its weight in the score, or failing that in the bias, or 1.

        A sampled reply's own gradient is wanted, so it counts once, however many rows hold it.
        """
        if self.task.sampler is not None:
            return np.isin(np.arange(len(self.task.rows)), self.sequences.own_rows).astype(float)
        score, bias = self.task.units.weights(), self.task.units.weights("bias_weight")
        return np.select([score != 0, bias != 0], [score, bias], 1.0)

    @cached_property
    def sequences(self) -> Sequences:
        """Rows share a sequence only if their item is the same, and their bias is the same multiple of their score."""
        units, rows = self.task.units, self.task.rows
        if self.task.sampler is not None:
            return Sequences.of(self.info, rows, [row.ids for row in rows])
        columns = ["weight", "bias_weight"] if units.has_bias else ["weight"]
        multiples = [(units.weights(column) / self.row_weights).tolist() for column in columns]
        return Sequences.of(self.info, rows, list(zip(units.of_row.tolist(), *multiples, strict=True)))

    @cached_property
    def to_rows(self) -> csr_array:
        """A `[row, sequence]` matrix, which turns the sequences' slopes into slopes that add up as the rows' would.

        A sequence's slope is that of all its rows' weighted scores. One row takes it, in units of its own weight.
        """
        sequences, shape = self.sequences, (len(self.task.rows), len(self.sequences.rows))
        if self.task.sampler is None:
            return csr_array((1 / self.row_weights[sequences.own_rows], (sequences.own_rows, range(shape[1]))), shape)
        owners = np.repeat(np.arange(shape[1]), list(map(len, sequences.scored)))
        return csr_array((np.ones(shape[0]), (np.concatenate(sequences.scored), owners)), shape)

    def _read(self, reduce: Callable[[Seen], Any], run: Pass) -> Batched:
        task, taps = self.task, Taps(self.tapped)
        with _explained():
            found = read_scores(run, task, self.sequences, taps.hooks)
        scores = found.values.detach().cpu()
        require_finite_scores(task, found.rows, scores)
        total = found.values[0] @ torch.from_numpy(self.row_weights[found.rows]).float().to(found.values.device)
        sequences, reduced = list(run.rows), []
        for cell, gradient in enumerate(self.find(total, taps)):
            chosen = run.batch.mask(self.selection, True, gradient.device)
            kept = as_vectors(gradient).float() * einops.rearrange(chosen, "batch position -> batch position 1")
            stream = as_vectors(taps.values[self.edited[cell]]).float().to(kept.device)
            with torch.no_grad():
                reduced.append(reduce(Seen(cell, sequences, kept, stream, run.batch)))
        return Batched(sequences, found.rows, scores[0].numpy(), reduced)


@contextmanager
def _explained() -> Iterator[None]:
    """Some code refuses already in the forward pass to be differentiated."""
    try:
        yield
    except RuntimeError as error:
        message = str(error).lower()
        if is_out_of_memory(error) or not ("grad" in message or "inference" in message):
            raise
        raise _no_gradients(error) from error


def _no_gradients(error: RuntimeError) -> MfgeomError:
    return MfgeomError(
        f"No gradient reaches the stream from the score ({str(error)[:160]}). A metric or a hook may detach it, or "
        "the model may have a layer with no backward pass. `steering.sweep` needs no gradients."
    )
