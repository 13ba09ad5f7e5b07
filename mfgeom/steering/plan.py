"""The conditions of a sweep: every concept and every control, at every dose."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import einops
import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mfgeom.core.directions import Directions
from mfgeom.core.tensors import unit
from mfgeom.engine.batch import Layout
from mfgeom.hooks.arithmetic import ablated, added
from mfgeom.hooks.edits import ablation_centre, dose_unit, on_device

NULLS = ["random", "flipped"]


@dataclass(frozen=True)
class Plan:
    """`vectors` holds the concepts, then `controls` random directions, then as many from flipped labels."""

    dirs: Directions
    vectors: Float[Tensor, "layer vector d_model"]
    controls: int
    edit: str
    doses: tuple[float, ...]
    control_doses: tuple[float, ...]
    scale: str
    to: str

    def conditions(self, layer_index: int) -> Int[np.ndarray, "condition 2"]:
        """The (vector, dose) indices to run. Flipped controls that the directions do not carry are left out."""
        wanted = np.tile(self.vectors[layer_index].isfinite().all(-1).numpy()[:, None], len(self.doses))
        wanted[len(self.dirs.concepts) :] &= np.isin(self.doses, self.control_doses)
        return np.argwhere(wanted)

    def change(
        self, layer_index: int, conditions: Int[np.ndarray, "condition 2"], rows: int
    ) -> Callable[[Tensor, Layout], Tensor]:
        """The edit for a batch that holds `rows` rows for each of these conditions."""
        layer, k = self.dirs.layers[layer_index], len(self.dirs.concepts)
        index, dose = einops.repeat(conditions, "condition part -> part (condition row)", row=rows)
        vectors = self.vectors[layer_index]
        if self.edit == "add":
            length, per_token = dose_unit(self.dirs, layer, self.scale)
            lengths = length * torch.tensor(self.doses)[dose, None]
            return on_device(partial(added, per_token=per_token), lengths * vectors[index])
        # Ablating a random direction barely moves the stream, which would be too easy a null. So a random
        # control moves each token as far as ablating a concept does, taking the concepts in turn.
        measured = np.where((index >= k) & (index < k + self.controls), index % k, index)
        centre = ablation_centre(self.dirs, layer) if self.to == "mean" else None
        return on_device(ablated, vectors[measured, None], centre, vectors[index, None])


def with_controls(dirs: Directions, controls: int, seed: int) -> Float[Tensor, "layer vector d_model"]:
    """A layer's random directions depend only on the seed and the layer's number."""
    shape = (controls, dirs.values.shape[-1])
    random = np.stack([np.random.default_rng([seed, layer]).standard_normal(shape) for layer in dirs.layers])
    flipped = torch.full((len(dirs.layers), *shape), torch.nan)
    if dirs.controls is not None:
        flipped[:, : dirs.controls.shape[1]] = dirs.controls[:, :controls]
    return torch.cat([dirs.values, unit(torch.from_numpy(random)).float(), flipped], dim=1)


def distinct(values: Sequence[float] | float | np.ndarray | Tensor) -> tuple[float, ...]:
    return tuple(dict.fromkeys(np.asarray(values, dtype=float).reshape(-1).tolist()))
