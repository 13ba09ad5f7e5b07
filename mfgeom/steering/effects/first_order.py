"""The slopes of an experiment's directions, and of its null directions, from one backward pass for each batch.

1. The edit's kind turns each layer's gradient into a slope for each row (`kinds`).
2. For the nulls, the gradient is summed over the rows of each term. A null of any size is then one matrix product.
3. On a judged task, a random direction is scaled to the real one's KL, which goes with its replies' squared slopes.
4. Whatever it needs is sent to the device once, and its results come back once a batch.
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
from mfgeom.steering.judged.results import beside_slopes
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
    band: bool = False
    """Whether all the cells are edited at once."""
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
            found = {name: stacked([cell[name] for cell in batch.reduced]) for name in batch.reduced[0]}
            slopes[..., batch.sequences] = found.pop("rows").cpu()
            if "random_rows" in found:
                found["squares"] = self._squares(found.pop("random_rows").sum(0, keepdim=True), batch.sequences)
            totals = {name: part + totals.get(name, 0) for name, part in found.items()}
        result = self._effects(baseline, slopes.sum(0, keepdim=True) if self.band else slopes)
        totals = {name: total.cpu() for name, total in totals.items()}
        return result.assign(self._nulls(totals, result)) if self.draws else result

    def _slopes(self, seen: Seen) -> dict[str, Float[Tensor, "..."]]:
        """The slopes of one cell's `rows`, and for the nulls whatever can be added up over batches."""
        layer, device, kind = self.layers[seen.cell], seen.gradient.device, self.experiment.kind
        dirs, places = self.experiment.dirs, range(len(self.experiment.dirs.layers))
        matches_kl = bool(self.draws) and self.experiment.sampled is not None

        def sent(name: str, for_all_layers: Callable[[], Float[Tensor, "..."]]) -> Float[Tensor, "..."]:
            if (name, device) not in self._sent:
                self._sent[name, device] = for_all_layers().float().to(device)
            return self._sent[name, device][layer]

        sets = [dirs.values] if self.words is None else [dirs.values, self.words]
        random = flipped = None
        if matches_kl or (self.draws and "random" in kind.needs):
            random = sent("random", lambda: torch.stack([self._random(place) for place in places]))
        if (flips := self.flips) and "flipped" in kind.needs:
            if device.type != "cpu" and flips.count * dirs.values.numel() <= MOST_KEPT_VALUES:
                flipped = sent("flipped", lambda: torch.stack([flips.at(number) for number in dirs.layers]))
            else:
                flipped = flips.at(dirs.layers[layer]).to(device)
        directions = sent("directions", lambda: torch.stack(sets, 1))
        constant = sent("constants", lambda: kind.constants)
        own = kind.slopes(Site(seen.gradient, seen.stream, directions, constant, bool(self.draws), random, flipped))
        found = {"rows": own.rows}
        if self.draws:
            found |= _by_term(own, seen.batch.on_device("terms", lambda _: self._term_weights[seen.sequences], device))
        if matches_kl and random is not None:
            by_row = own.random
            if own.gradient is not None:
                by_row = einops.einsum(own.gradient, random, "concept row d, draw d -> draw concept row") * own.lengths
            assert by_row is not None
            found |= {"random_rows": by_row} if self.band else {"squares": self._squares(by_row, seen.sequences)}
        return found

    def _squares(self, by_row: Float[Tensor, "*batch row"], sequences: list[int]) -> Float[Tensor, "*batch"]:
        """These sequences' part in the mean square over all replies."""
        return by_row.square() @ self._shares[sequences].to(by_row.device)

    def _effects(
        self, baseline: Float[np.ndarray, " row"], slopes: Float[Tensor, "cell set concept sequence"]
    ) -> xr.Dataset:
        units, sampled = self.experiment.units, self.experiment.sampled
        flat, packing = einops.pack([slopes.double().numpy()], "* sequence")
        by_row = einops.unpack((self._backward.to_rows @ flat.T).T, packing, "* row")[0]
        axes = ["cell", "concept", units.axis]
        result = self.experiment.blank.drop_vars("layer").assign_attrs(seed=self.seed)
        if sampled is None:
            result["baseline"] = units.axis, units.total(baseline)
        else:
            result = result.assign(beside_slopes(sampled, by_row[:, 0, :, : len(sampled.heads)]))
        result["effect"] = axes, units.total(by_row[:, 0]) * self._is_rated
        if units.has_bias:
            result["bias"] = axes, units.total(by_row[:, 0], "bias_weight")
        if self.words is not None:
            result["words"] = axes, units.total(by_row[:, 1]) * self._is_rated
        return result

    def _nulls(self, totals: dict[str, Float[Tensor, "cell ..."]], result: xr.Dataset) -> dict[str, xr.DataArray]:
        names = ["random", "flipped"] if self.flips else ["random"]
        # There may be fewer flipped directions than draws.
        nulls = torch.full((len(names), len(self.layers), self.draws, *self._term_weights.shape[1:]), torch.nan)
        for layer in set(self.layers):
            cells = [cell for cell, own in enumerate(self.layers) if own == layer]
            for null, name in zip(nulls, names, strict=True):
                if name in totals:
                    found = totals[name][cells]
                elif self.flips and name == "flipped":
                    found = self.flips.along(self.experiment.dirs.layers[layer], totals["gradient"][cells])
                else:
                    pattern = "cell term concept d, draw d -> cell draw term concept"
                    found = einops.einsum(totals["gradient"][cells], self._random(layer), pattern)
                null[cells, : found.shape[1]] = found
        nulls = nulls.sum(1, keepdim=True) if self.band else nulls
        if "squares" in totals:
            real = torch.tensor(result["fisher"].mean("item", skipna=False).to_numpy())
            ratios = einops.rearrange(real, "cell concept -> cell 1 concept") / totals["squares"].clamp(min=1e-30)
            nulls[0] *= einops.rearrange(ratios.sqrt().float(), "cell draw concept -> cell draw 1 concept")
        axes = ["null", "cell", "control", "term", "concept"]
        parts = zip(("null_term", "null_adjusted"), nulls.split(len(TERMS), dim=-2), strict=False)
        return {name: xr.DataArray(own.numpy(), {"null": names, "term": TERMS}, axes) for name, own in parts}

    def _random(self, layer: int) -> Float[Tensor, "draw d_model"]:
        return self.experiment.random_directions(layer, self.draws, self.seed)

    @cached_property
    def _backward(self) -> Backward:
        names = [self.experiment.config.hook(layer) for layer in self.experiment.dirs.layers]
        run = self.experiment.info, self.experiment.config, self.experiment.task, self.experiment.selection
        return Backward(*run, self.tapped, self.find, [names[layer] for layer in self.layers])

    @cached_property
    def _shares(self) -> Float[Tensor, " sequence"]:
        """Of the replies, since equal ones are run once."""
        return torch.from_numpy(self._backward.to_rows.mean(0)).float()

    @cached_property
    def _is_rated(self) -> Float[np.ndarray, " item"] | float:
        """NaN for a prompt with fewer than two rated replies, which has no slope, and otherwise 1."""
        blank = self.experiment.blank
        return np.where(blank["variance"].notnull(), 1.0, np.nan) if "variance" in blank else 1.0

    @cached_property
    def flips(self) -> FlippedFits | CarriedFits | None:
        return label_null(self.experiment.acts, self.experiment.dirs, self.draws, self.seed)

    @cached_property
    def _term_weights(self) -> Float[Tensor, "sequence term concept"]:
        """What each sequence's gradient counts for in each term, and then in each adjusted term if those are needed.

        Those depend on the unedited scores, which a forward pass of its own must find first.
        """
        experiment = self.experiment
        units, terms = experiment.units, experiment.terms
        weights = terms.weights().to_numpy()
        if self.draws and any(map(terms.needs_adjusting, (terms.choose(None), "on_target"))):
            baseline = measure(experiment.info, experiment.config, experiment.task, [], "Scoring").baseline
            scored = Terms(experiment.blank.assign(baseline=(units.axis, units.total(baseline))))
            weights = np.concatenate([weights, scored.weights(adjusted=True)])
        if experiment.sampled is not None:
            weights = (
                weights * terms.comparable(xr.ones_like(terms.own).rename(prompt="item") * self._is_rated).to_numpy()
            )
        by_row = einops.rearrange(
            weights[..., units.of_row] * units.weights(), "term concept row -> row (term concept)"
        )
        by_sequence = torch.from_numpy(self._backward.to_rows.T @ by_row).float()
        return einops.rearrange(by_sequence, "sequence (term concept) -> sequence term concept", term=len(weights))


def _by_term(own: Slopes, weights: Float[Tensor, "row term concept"]) -> dict[str, Float[Tensor, "..."]]:
    found = {
        name: einops.einsum(by_row, weights, "draw concept row, row term concept -> draw term concept")
        for name, by_row in (("random", own.random), ("flipped", own.flipped))
        if by_row is not None
    }
    if own.gradient is not None:
        summed = einops.einsum(own.gradient, weights, "concept row d, row term concept -> term concept d")
        found["gradient"] = summed * own.lengths
    return found
