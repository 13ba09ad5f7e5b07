"""Vectors whose lengths matter, one for each layer and concept: class means and their differences."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError, listing
from mfgeom.core.fitted import Fitted
from mfgeom.core.layers import Layers, describe
from mfgeom.core.provenance import Provenance
from mfgeom.core.storage.files import PathLike
from mfgeom.core.storage.tensors import load_tensors, save_tensors, unit


@dataclass(frozen=True, eq=False, repr=False)
class Vectors:
    """Like `Directions`, but not normalised. Resampled vectors have a leading `draw` axis.

    Args:
        values: The vectors, `[layer, concept, d_model]`.
        concepts: The concepts' names.
        layers: The model's layer that each slice of `values` belongs to.
        provenance: The model, and how it was read.
        fitted: Hashes of the texts that they were made from, so that those never count as evidence for them.
        agreement: For each learned vector, how alike those from two halves of its prompts are: their `cosine`, and the
            correlation of their `effect` on the log-probabilities of other replies. Unlike vectors can steer alike.
    """

    values: Float[Tensor, "*draw layer concept d_model"]
    concepts: tuple[str, ...]
    layers: tuple[int, ...]
    provenance: Provenance = field(default_factory=Provenance)
    fitted: Fitted | None = None
    agreement: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    @classmethod
    def from_mapping(cls, vectors: Mapping[str, Any]) -> "Vectors":
        """Stack vectors that were made elsewhere.

        Args:
            vectors: One `[layer, d_model]` tensor or array for each concept, by name.

        Returns:
            The vectors in float64, at layers 0 onward.
        """
        tensors = {name: torch.as_tensor(value).detach().cpu() for name, value in vectors.items()}
        shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
        first = next(iter(shapes.values()), [])
        if len(first) != 2 or 0 in first or any(shape != first for shape in shapes.values()):
            raise MfgeomError(
                f"Every class needs a non-empty tensor of one shape, [layer, d_model], but the shapes are {shapes}."
            )
        broken = [name for name, tensor in tensors.items() if not tensor.isfinite().all()]
        if broken:
            raise MfgeomError(
                f"The mean of the class {broken[0]!r} is not finite (NaN or infinity), as when a class is empty. "
                "Give every class at least one row."
            )
        values = torch.stack([tensor.double() for tensor in tensors.values()], dim=1)
        return cls(values, tuple(tensors), tuple(range(len(values))))

    def __repr__(self) -> str:
        draws = f"{len(self.values)} draws, " if self.values.ndim == 4 else ""
        agreed = "".join(
            f"; halves agree at {own['cosine']:.2f} in cosine and {own['effect']:.2f} in effect"
            for own in filter(None, map(self.agreement.get, self.concepts))
        )
        return (
            f"Vectors({draws}layers {describe(self.layers)}, d_model {self.values.shape[-1]}, "
            f"from {self.provenance.describe()}; concepts: {listing(self.concepts)}{agreed})"
        )

    def select(self, concepts: str | Iterable[str] | None = None, layers: Layers | None = None) -> "Vectors":
        """Keep some concepts and layers.

        Args:
            concepts: One name or several. By default, all.
            layers: One layer or several. By default, all.

        Returns:
            Those vectors, in the order given.
        """
        chosen = self._labelled(self.values).select(concepts, layers)
        return replace(self, values=chosen.values, concepts=chosen.concepts, layers=chosen.layers)

    def directions(self) -> Directions:
        """Normalise the vectors.

        Returns:
            Unit directions, with the vectors' own `lengths`. A zero vector gives NaN.
        """
        lengths = torch.linalg.vector_norm(self.values, dim=-1).float()
        return replace(self._labelled(unit(self.values).float()), lengths=lengths)

    def lengths(self) -> xr.DataArray:
        """Measure the vectors.

        Returns:
            Their lengths over `(layer, concept)`. Adding a direction at this `raw` dose adds the vector itself.
        """
        return self._labelled(self.values).label(torch.linalg.vector_norm(self.values, dim=-1), "length")

    def save(self, path: PathLike) -> None:
        """Write a safetensors file that `Vectors.load` reads.

        Args:
            path: The file to write.
        """
        header = {"concepts": self.concepts, "layers": self.layers, "provenance": asdict(self.provenance)}
        hashes, about = self.fitted.stored() if self.fitted else ({}, {})
        save_tensors(path, "vectors", {"values": self.values} | hashes, header | about | {"agreement": self.agreement})

    @classmethod
    def load(cls, path: PathLike) -> "Vectors":
        """Read a file that `save` wrote.

        Args:
            path: The safetensors file.

        Returns:
            The vectors.
        """
        tensors, header = load_tensors(path, "vectors")
        try:
            labels = tuple(header["concepts"]), tuple(header["layers"]), Provenance(**header["provenance"])
            return cls(
                tensors["values"].clone(), *labels, Fitted.taken_from(tensors, header), header.get("agreement", {})
            )
        except (KeyError, TypeError) as error:
            raise MfgeomError(f"{path} is a damaged vectors file ({error}). Save it again.") from error

    def _labelled(self, values: Float[Tensor, "*draw layer concept d_model"]) -> Directions:
        return Directions(values, self.concepts, self.layers, self.provenance, fitted=self.fitted)
