"""Pooled activations, with the stimuli that produced them."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mfgeom.core.display import card
from mfgeom.core.errors import MfgeomError, excerpt
from mfgeom.core.layers import Layers, as_layers, choose_layers, describe
from mfgeom.core.provenance import Provenance
from mfgeom.core.stimuli import Stimuli
from mfgeom.core.storage.tensors import allocate


@dataclass(frozen=True, eq=False, repr=False)
class Activations:
    """One float32 vector for each layer and each row of `stimuli`, on the CPU.

    Args:
        values: The vectors, `[layer, row, d_model]`.
        stimuli: The text and labels of each row.
        layers: The model's layer that each slice of `values` belongs to.
        provenance: The model, and how it was read.
        norms: Each text's median token norm, leaving out position 0. Relative doses are measured against it.
        device: Where probes are fitted on them: the device of the model, or of the tensor, that they came from.
    """

    values: Float[Tensor, "layer row d_model"]
    stimuli: Stimuli
    layers: tuple[int, ...]
    provenance: Provenance = field(default_factory=Provenance)
    norms: Float[Tensor, "layer row"] | None = None
    device: str = "cpu"

    @classmethod
    def from_tensor(cls, values: Any, stimuli: Stimuli, layers: Layers | None = None) -> "Activations":
        """Wrap activations that were captured elsewhere.

        Args:
            values: A `[layer, row, d_model]` tensor or array.
            stimuli: The text and labels of each row.
            layers: Their layers. By default, 0 onward.

        Returns:
            The activations, as float32 on the CPU.
        """
        tensor = torch.as_tensor(values).detach().to("cpu", torch.float32)
        if tensor.ndim != 3 or tensor.shape[1] != len(stimuli):
            raise MfgeomError(
                f"Activations must have the shape [layer, row, d_model] with one row for each of the "
                f"{len(stimuli)} stimuli, not {list(tensor.shape)}."
            )
        numbers = as_layers(range(len(tensor)) if layers is None else layers)
        if len(numbers) != len(tensor):
            raise MfgeomError(f"{len(numbers)} layers are named, but the tensor holds {len(tensor)}.")
        device = str(values.device) if isinstance(values, Tensor) else "cpu"
        acts = cls(tensor, stimuli, numbers, Provenance(data_hash=stimuli.data_hash), device=device)
        acts.require_finite()
        return acts

    def __repr__(self) -> str:
        return (
            f"Activations(layers {describe(self.layers)}, d_model {self.values.shape[-1]}, "
            f"from {self.provenance.describe()}; {self.stimuli!r})"
        )

    def _repr_html_(self) -> str:
        shape = {"values [layer, row, d_model]": list(self.values.shape), "layers": describe(self.layers)}
        return card("Activations", {**shape, **self.stimuli.facts()}, self.provenance)

    @cached_property
    def train(self) -> "Activations":
        """The rows of the train split."""
        return self.select(self.stimuli.in_split("train"))

    @cached_property
    def test(self) -> "Activations":
        """The held-out rows."""
        return self.select(self.stimuli.in_split("test"))

    @cached_property
    def row_ids(self) -> Int[np.ndarray, " row"]:
        """Equal for rows that are the same observation, such as a negative that two concepts share."""
        rows = pd.DataFrame(self.values[-1, :, :4].numpy()).assign(text=self.stimuli.texts)
        return rows.groupby(list(rows), sort=False).ngroup().to_numpy()

    def select(self, keep: Any) -> "Activations":
        """Keep some rows.

        Args:
            keep: A boolean mask, such as `acts.stimuli.frame.register == "dialogue"`.

        Returns:
            The rows where it is true.
        """
        stimuli = self.stimuli.select(keep)
        return self.take(torch.from_numpy(np.flatnonzero(keep)), stimuli)

    def take(self, rows: Int[Tensor, " taken"], stimuli: Stimuli) -> "Activations":
        """Gather rows in any order.

        Args:
            rows: Their indices.
            stimuli: The text and labels of the gathered rows.

        Returns:
            A copy of those rows.
        """
        values = allocate(len(self.layers), len(rows), self.values.shape[-1])
        for source, target in zip(self.values, values, strict=True):
            torch.index_select(source, 0, rows, out=target)
        norms = None if self.norms is None else self.norms[:, rows]
        provenance = replace(self.provenance, data_hash=stimuli.data_hash)
        return Activations(values, stimuli, self.layers, provenance, norms, self.device)

    def at(self, layers: Layers) -> "Activations":
        """Keep some layers.

        Args:
            layers: One layer or several.

        Returns:
            Those layers, in the order given.
        """
        chosen = choose_layers(layers, self.layers, "this set of activations")
        if chosen == self.layers:
            return self
        index = [self.layers.index(layer) for layer in chosen]
        norms = None if self.norms is None else self.norms[index]
        return replace(self, values=self.values[index], layers=chosen, norms=norms)

    def require_finite(self) -> None:
        """Raise `MfgeomError`, naming the layer and the text, if any value is NaN or infinite."""
        for layer, values in zip(self.layers, self.values, strict=True):
            is_broken = ~values.sum(-1).isfinite()
            if is_broken.any():
                row = int(is_broken.nonzero()[0, 0])
                raise MfgeomError(
                    f"Non-finite activations (NaN or infinity) at layer {layer} for the text "
                    f"{excerpt(self.stimuli.texts[row])}. Half precision can overflow: use float32 or "
                    "bfloat16, and check the weights and any active hooks."
                )
