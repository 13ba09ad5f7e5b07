"""The conditions of a sweep: every concept at every layer and dose, and the controls of two nulls."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import NamedTuple

import einops
import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.errors import MfgeomError
from mfgeom.core.storage.tensors import unit
from mfgeom.engine.conditions import Hook
from mfgeom.probes.flips import CarriedFits
from mfgeom.steering.effects.dosing import FIRST_DOSE, at_size
from mfgeom.steering.effects.experiment import Experiment
from mfgeom.steering.effects.search import search, sizes_for, without_generating

NULLS = ["random", "flipped"]


class Cell(NamedTuple):
    variant: int
    """0 for the direction itself, and then each null's controls."""
    band: int
    concept: int | slice
    step: int
    """Its place among the doses."""


@dataclass(eq=False)
class Grid:
    experiment: Experiment
    bands: list[list[int]]
    """The layers that are edited together, by their places in the directions."""
    steps: tuple[float, ...]
    """The doses or, `by_kl`, the divergences with the sign of their dose."""
    by_kl: bool
    tested: tuple[float, ...]
    """The steps at which the controls run."""
    controls: int
    seed: int

    @property
    def matches_kl(self) -> bool:
        """Whether each control is scaled to the KL of the real edit."""
        return self.by_kl or self.experiment.sampled is not None

    @cached_property
    def sizes(self) -> Float[np.ndarray, "band concept step"]:
        """The dose of each cell."""
        sizes = np.tile(self.steps, (len(self.bands), len(self.experiment.dirs.concepts), 1))
        if self.by_kl and sizes.any():
            cells, kl = np.argwhere(sizes).tolist(), sizes[sizes != 0]
            edits = [partial(at_size, self.experiment, self.bands[b], c, np.sign(self.steps[s])) for b, c, s in cells]
            found, reached = sizes_for(self.experiment, edits, abs(kl), FIRST_DOSE)
            for place in np.flatnonzero(np.isnan(found)):
                raise MfgeomError(
                    f"No dose of {self.experiment.dirs.concepts[cells[place][1]]!r} was found with a KL of "
                    f"{abs(kl[place]):g}; the nearest was {reached[place]:.3g}. Ask for less, or give `doses`."
                )
            sizes[sizes != 0] = np.sign(kl) * found
        return sizes

    @cached_property
    def flipped(self) -> Float[Tensor, "layer control concept d_model"]:
        """NaN for those that the directions do not carry."""
        layers, concepts, width = self.experiment.dirs.values.shape
        flipped = torch.full((layers, self.controls, concepts, width), torch.nan)
        carried = CarriedFits(self.experiment.dirs, self.controls)
        flipped[:, : carried.count] = carried.values
        return flipped

    @cached_property
    def gains(self) -> dict[Cell, float] | None:
        """If controls are matched by KL, what each one's move is multiplied by. NaN where no match was found."""
        controls = [cell for cell in self._cells() if cell.variant]
        if not (self.matches_kl and controls):
            return None
        divergences = without_generating(self.experiment)
        real = list(dict.fromkeys(cell._replace(variant=0) for cell in controls))
        kl = dict(zip(real, divergences([self._hooks(cell, 1.0) for cell in real]).clip(1e-12), strict=True))
        targets = np.array([kl[cell._replace(variant=0)] for cell in controls])
        gains = search(divergences, [partial(self._hooks, cell) for cell in controls], targets, 1.0, 0.05)[0]
        return dict(zip(controls, gains.tolist(), strict=True))

    def conditions(self) -> tuple[list[Cell], list[list[Hook]]]:
        found = [(cell, self.gains.get(cell, 1.0) if self.gains else 1.0) for cell in self._cells()]
        found = [(cell, gain) for cell, gain in found if np.isfinite(gain)]
        return [cell for cell, _ in found], [self._hooks(cell, gain) for cell, gain in found]

    def variables(self, cells: list[Cell], name: str, values: xr.DataArray, nulls: bool) -> dict[str, xr.DataArray]:
        """Each `condition`'s values at its cell, and the controls' as `null_<name>`. What was not run is NaN."""
        variants = 1 + len(NULLS) * self.controls * nulls
        grid = np.full((variants, *self.sizes.shape, *values.shape[1:]), np.nan, dtype=np.result_type(values, float))
        for cell, own in zip(cells, values.to_numpy(), strict=True):
            if cell.variant < variants:
                grid[cell] = own
        axes = ["layer", "concept", "dose", *values.dims[1:]]
        found = {name: xr.DataArray(grid[0], dims=axes)}
        if variants > 1:
            by_null = einops.rearrange(grid[1:], "(null control) ... -> null control ...", null=len(NULLS))
            found[f"null_{name}"] = xr.DataArray(by_null, {"null": NULLS}, ["null", "control", *axes])
        return found

    def null_weights(self) -> xr.DataArray:
        """A flipped control's effect counts as it would at its own length, whatever length it was run at."""
        lengths = torch.linalg.vector_norm(self.flipped, dim=-1).double().numpy()
        by_band = np.stack([lengths[band].mean(0) for band in self.bands], axis=1)
        weights = xr.DataArray(np.stack([np.ones_like(by_band), by_band]), dims=["null", "control", "layer", "concept"])
        if not self.gains:
            return weights
        gains = self.variables(list(self.gains), "gain", xr.DataArray(list(self.gains.values())), True)["null_gain"]
        return weights / gains.where(gains["null"] == "flipped", 1.0)

    def _cells(self) -> Iterator[Cell]:
        concepts, one_size = (
            range(self.sizes.shape[1]),
            self.experiment.kind.shares_random_controls and not self.matches_kl,
        )
        for (place, band), (step, dose), concept in product(enumerate(self.bands), enumerate(self.steps), concepts):
            yield Cell(0, place, concept, step)
            for control in range(self.controls if dose in self.tested and (dose or not self.matches_kl) else 0):
                if concept == 0 or not one_size:
                    yield Cell(1 + control, place, slice(None) if one_size else concept, step)
                if self.flipped[band, control, concept].isfinite().all():
                    yield Cell(1 + self.controls + control, place, concept, step)

    def _hooks(self, cell: Cell, gain: float) -> list[Hook]:
        concept = cell.concept if isinstance(cell.concept, int) else 0
        null, control = divmod(cell.variant - 1, max(self.controls, 1))
        hooks = []
        for layer in self.bands[cell.band]:
            random = self._random[layer][control] if null == 0 else None
            vector = unit(self.flipped[layer, control, concept]).nan_to_num() if null == 1 else None
            hooks.append(
                self.experiment.hook(
                    layer, concept, float(self.sizes[cell.band, concept, cell.step]), vector, random, gain
                )
            )
        return hooks

    @cached_property
    def _random(self) -> list[Float[Tensor, "control d_model"]]:
        return [
            self.experiment.random_directions(layer, self.controls, self.seed) for layer in range(len(self.flipped))
        ]
