"""The slopes of an experiment's directions, and of its null directions, from one backward pass for each batch.

1. The edit's kind turns each layer's gradient into a slope for each row (`kinds`).
2. For the nulls, it sums the gradient over the rows of each term. A null of any size is then one matrix product.
3. Whatever it needs is sent to the device once, and its results come back once a batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import einops
import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.storage.tensors import stacked
from mfgeom.probes.flips import CarriedFits, FlippedFits, label_null
from mfgeom.steering.effects.experiment import Experiment, require_controls
from mfgeom.steering.effects.gradients import Backward, Find, Seen
from mfgeom.steering.effects.kinds import Site, Slopes
from mfgeom.steering.evidence.terms import TERMS, Terms
from mfgeom.steering.scores.scoring import measure

MOST_KEPT_VALUES = 2**28
"""Flipped directions that would take more of a device's memory than this are sent a layer at a time."""


@dataclass(eq=False)
class FirstOrder:
    """Runs an experiment's task with gradients, and adds up the slopes of the cells that `find` yields."""

    experiment: Experiment
    tapped: Sequence[str]
    find: Find
    layers: Sequence[int]
    """For each cell, the place in the experiment's directions of the layer that is edited."""
    controls: int | None
    seed: int
    words: Float[Tensor, "layer concept d_model"] | None = None
    _sent: dict[Any, Float[Tensor, "..."]] = field(default_factory=dict, init=False)

    @property
    def draws(self) -> int:
        return self.experiment.kind.draws if self.controls is None else self.controls

    def run(self) -> xr.Dataset:
        """A result like that of `slopes`, over `cell`."""
        require_controls(self.draws)
        sets, concepts = 1 if self.words is None else 2, len(self.experiment.dirs.concepts)
        baseline = np.empty(len(self.experiment.task.rows))
        slopes = torch.zeros(len(self.layers), sets, concepts, len(self._backward.sequences.rows))
        totals: dict[str, Float[Tensor, "cell ..."]] = {}
        self.flips, self._term_weights  # noqa: B018  These may refuse or run the model, so they come first.
        for batch in self._backward.run(self._slopes):
            baseline[batch.rows] = batch.scores
            rows, *for_nulls = zip(*batch.reduced, strict=True)
            slopes[..., batch.sequences] = stacked(rows).cpu()
            for name, parts in zip(Slopes._fields[1:], for_nulls, strict=True):
                if parts[0] is not None:
                    totals[name] = stacked(parts) + totals.get(name, 0)
        result = self._effects(baseline, slopes)
        totals = {name: total.cpu() for name, total in totals.items()}
        return result.assign(self._nulls(totals)) if self.draws else result

    def _slopes(self, seen: Seen) -> Slopes:
        layer, device, kind = self.layers[seen.cell], seen.gradient.device, self.experiment.kind
        dirs, places = self.experiment.dirs, range(len(self.experiment.dirs.layers))

        def sent(name: str, for_all_layers: Callable[[], Float[Tensor, "..."]]) -> Float[Tensor, "..."]:
            if (name, device) not in self._sent:
                self._sent[name, device] = for_all_layers().float().to(device)
            return self._sent[name, device][layer]

        sets = [dirs.values] if self.words is None else [dirs.values, self.words]
        weights = random = flipped = None
        if self.draws:
            by_row = seen.batch.on_device("terms", lambda _: self._term_weights[seen.sequences], device)
            weights = einops.rearrange(by_row, "row term concept -> term concept row")
        if self.draws and "random" in kind.needs:
            random = sent("random", lambda: torch.stack([self._random(place) for place in places]))
        if (flips := self.flips) and "flipped" in kind.needs:
            if device.type != "cpu" and flips.count * dirs.values.numel() <= MOST_KEPT_VALUES:
                flipped = sent("flipped", lambda: torch.stack([flips.at(number) for number in dirs.layers]))
            else:
                flipped = flips.at(dirs.layers[layer]).to(device)
        directions, constant = (
            sent("directions", lambda: torch.stack(sets, 1)),
            sent("constants", lambda: kind.constants),
        )
        return kind.slopes(Site(seen.gradient, seen.stream, directions, constant, weights, random, flipped))

    def _effects(
        self, baseline: Float[np.ndarray, " row"], slopes: Float[Tensor, "cell set concept sequence"]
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

    def _nulls(self, totals: dict[str, Float[Tensor, "cell ..."]]) -> dict[str, xr.DataArray]:
        names = ["random", "flipped"] if self.flips else ["random"]
        # There may be fewer flipped directions than draws.
        nulls = torch.full((len(names), len(self.layers), self.draws, *self._term_weights.shape[1:]), torch.nan)
        for layer in set(self.layers):
            cells = [cell for cell, own in enumerate(self.layers) if own == layer]
            for null, name in zip(nulls, names, strict=True):
                if name in totals:
                    found = totals[name][cells]
                elif self.flips and name == "flipped":
                    found = self.flips.along(self.experiment.dirs.layers[layer], totals["summed_gradient"][cells])
                else:
                    pattern = "cell term concept d, draw d -> cell draw term concept"
                    found = einops.einsum(totals["summed_gradient"][cells], self._random(layer), pattern)
                null[cells, : found.shape[1]] = found
        axes = ["null", "cell", "control", "term", "concept"]
        parts = zip(("null_term", "null_adjusted"), nulls.split(len(TERMS), dim=-2), strict=False)
        return {name: xr.DataArray(own.numpy(), {"null": names, "term": TERMS}, axes) for name, own in parts}

    def _random(self, layer: int) -> Float[Tensor, "draw d_model"]:
        return self.experiment.random_directions(layer, self.draws, self.seed)

    @cached_property
    def _backward(self) -> Backward:
        names = [self.experiment.config.hook(layer) for layer in self.experiment.dirs.layers]
        return Backward(self.experiment, self.tapped, self.find, [names[layer] for layer in self.layers])

    @cached_property
    def flips(self) -> FlippedFits | CarriedFits | None:
        return label_null(self.experiment.acts, self.experiment.dirs, self.draws, self.seed)

    @cached_property
    def _term_weights(self) -> Float[Tensor, "sequence term concept"]:
        """What each sequence's gradient counts for in each term, and then in each adjusted term if those are needed.

        Those depend on the unedited scores, which a forward pass of its own must find first.
        """
        experiment, carriers = self.experiment, self._backward.sequences.carriers
        units, terms = experiment.units, experiment.terms
        weights = terms.weights().to_numpy()
        if self.draws and any(map(terms.needs_adjusting, (terms.choose(None), "on_target"))):
            baseline = measure(experiment.info, experiment.config, experiment.task, [], "Scoring").baseline
            scored = Terms(experiment.blank.assign(baseline=(units.axis, units.total(baseline))))
            weights = np.concatenate([weights, scored.weights(adjusted=True)])
        in_score = (units.weights() / self._backward.row_weights)[carriers]
        by_row = torch.from_numpy(weights[..., units.of_row[carriers]] * in_score).float()
        return einops.rearrange(by_row, "term concept row -> row term concept")
