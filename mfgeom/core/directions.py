"""Unit directions, one for each layer and concept."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, get_args

import einops
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.display import card
from mfgeom.core.errors import MfgeomError, listing, require_choice, unknown
from mfgeom.core.fitted import Fitted
from mfgeom.core.layers import Layers, as_layers, choose_layers, describe
from mfgeom.core.protocol import PROTOCOLS, AblationTarget, DoseScale
from mfgeom.core.provenance import Provenance
from mfgeom.core.storage.files import PathLike
from mfgeom.core.storage.tensors import load_tensors, save_tensors, unit

_TENSORS = ("values", "bias", "centre", "norms", "controls", "lengths")


@dataclass(frozen=True, eq=False, repr=False)
class Directions:
    """Unit vectors that point from a concept's negative class toward its positive one.

    Resampled directions have a leading `draw` axis. A direction is NaN where the classes do not differ
    at all, as at the embedding of a shared last token.

    Args:
        values: The vectors, `[layer, concept, d_model]`.
        concepts: The concepts' names.
        layers: The model's layer that each slice of `values` belongs to.
        provenance: The model, how it was read, and the estimator.
        bias: A row is classed as positive when `activation @ direction + bias > 0`.
        centre: The mean training activation, which `ablate` moves to.
        norms: The median token norm in the training texts: the length of a relative dose of 1.
        controls: Each concept refitted on labels flipped by a coin, which `steering.sweep` runs as a null. A control's
            length is that of its classes' mean difference, as a share of the real one's. Version 1 files have no
            concept axis.
        lengths: The length of each mean difference: a fitted dose of 1.
        fitted: Hashes of the texts that they were fitted on, so that those never count as evidence for them.
    """

    values: Float[Tensor, "*draw layer concept d_model"]
    concepts: tuple[str, ...]
    layers: tuple[int, ...]
    provenance: Provenance = field(default_factory=Provenance)
    bias: Float[Tensor, "*draw layer concept"] | None = None
    centre: Float[Tensor, "layer d_model"] | None = None
    norms: Float[Tensor, " layer"] | None = None
    controls: Float[Tensor, "layer control *per_concept d_model"] | None = None
    lengths: Float[Tensor, "*draw layer concept"] | None = None
    fitted: Fitted | None = None

    @classmethod
    def from_tensor(
        cls, values: Any, concepts: Iterable[str] | None = None, layers: Layers | None = None, *, dead: bool = False
    ) -> "Directions":
        """Normalise vectors that were made elsewhere.

        Args:
            values: A `[layer, concept, d_model]` tensor or array.
            concepts: Their names. By default, their numbers.
            layers: Their layers. By default, 0 onward.
            dead: Accept zero vectors, as a sparse autoencoder has. They become NaN, and so do their results.

        Returns:
            Unit directions, with the vectors' own `lengths`.

        >>> Directions.from_tensor(torch.tensor([[[3.0, 4.0]]]), ["calm"], layers=[7]).lengths.item()
        5.0
        """
        tensor = torch.as_tensor(values).detach().cpu().double()
        if tensor.ndim not in (3, 4):
            raise MfgeomError(f"Directions need the shape [layer, concept, d_model], not {list(tensor.shape)}.")
        n_layers, n_concepts = tensor.shape[-3:-1]
        names = tuple(map(str, range(n_concepts) if concepts is None else concepts))
        numbers = as_layers(range(n_layers) if layers is None else layers)
        if (len(numbers), len(names), len(set(names))) != (n_layers, n_concepts, n_concepts):
            raise MfgeomError(
                f"The tensor holds {n_layers} layers and {n_concepts} concepts, but {len(numbers)} distinct "
                f"layers and {len(set(names))} distinct concepts are named."
            )
        dirs = cls(unit(tensor).float(), names, numbers, lengths=torch.linalg.vector_norm(tensor, dim=-1).float())
        if not (dead and tensor.isfinite().all()):
            dirs.require_finite()
        return dirs

    def __repr__(self) -> str:
        draws = f"{len(self.values)} draws, " if self.has_draws else ""
        return (
            f"Directions({draws}layers {describe(self.layers)}, d_model {self.values.shape[-1]}, "
            f"from {self.provenance.describe()}; concepts: {listing(self.concepts)})"
        )

    def _repr_html_(self) -> str:
        draws = "draw, " if self.has_draws else ""
        shape = {f"values [{draws}layer, concept, d_model]": list(self.values.shape)}
        return card(
            "Directions",
            {**shape, "layers": describe(self.layers), "concepts": listing(self.concepts)},
            self.provenance,
        )

    @property
    def has_draws(self) -> bool:
        """Whether `values` has a leading `draw` axis."""
        return self.values.ndim == 4

    def select(self, concepts: str | Iterable[str] | None = None, layers: Layers | None = None) -> "Directions":
        """Keep some concepts and layers.

        Args:
            concepts: One name or several. By default, all.
            layers: One layer or several. By default, all.

        Returns:
            Those directions in the order given, with all that they carry.
        """
        chosen = choose_layers(layers, self.layers, "this set of directions")
        wanted = [concepts] if isinstance(concepts, str) else concepts
        names = self.concepts if wanted is None else tuple(wanted)
        if (names, chosen) == (self.concepts, self.layers):
            return self
        places = {name: place for place, name in enumerate(self.concepts)}
        for name in names:
            if name not in places:
                raise unknown("concept", name, self.concepts)
        rows = torch.tensor([self.layers.index(layer) for layer in chosen])
        columns = torch.tensor([places[name] for name in names], dtype=torch.long)
        grid = einops.rearrange(rows, "layer -> layer 1"), columns
        centre, norms, controls = (
            None if part is None else part[rows] for part in (self.centre, self.norms, self.controls)
        )
        bias, lengths = (None if part is None else part[..., *grid] for part in (self.bias, self.lengths))
        if controls is not None and controls.ndim == 4:
            controls = controls[:, :, columns]
        values = self.values[..., *grid, :]
        return Directions(values, names, chosen, self.provenance, bias, centre, norms, controls, lengths, self.fitted)

    def transferable(self) -> "Directions":
        """Allow the directions to be applied to another model, site or pooling of the same width.

        Returns:
            The same directions, with those fields of the provenance cleared.
        """
        return replace(self, provenance=replace(self.provenance, model=None, revision=None, site=None, pooling=None))

    def dose_units(self, scale: DoseScale) -> tuple[Float[Tensor, "layer concept"], bool]:
        """Say how long a dose of 1 is.

        Args:
            scale: The unit of a dose, as for `add`.

        Returns:
            The lengths, `[layer, concept]`, and whether each token's own norm further multiplies them.
        """
        require_choice("dose scale", scale, get_args(DoseScale))
        ones = torch.ones(self.values.shape[-3:-1])
        if scale == "fitted":
            if self.lengths is None:
                raise MfgeomError("These directions do not record their lengths. Fit them again, or `calibrate` them.")
            return self.lengths, False
        if scale == "raw" or self.norms is None:
            return ones, scale == "relative"
        return ones * einops.rearrange(self.norms, "layer -> layer 1"), False

    def ablation_target(self, to: AblationTarget | None, protocol: str | None = None) -> AblationTarget:
        """Decide where ablation moves a coordinate to.

        Args:
            to: What was asked for. None gives the training mean if there is one, unless the protocol says zero.
            protocol: The protocol's name. By default, the directions' own.

        Returns:
            `"zero"` or `"mean"`.
        """
        if to is None:
            rules = PROTOCOLS[protocol or self.provenance.protocol or "default"]
            return "zero" if self.centre is None else rules.ablate_to
        require_choice("target of ablation", to, get_args(AblationTarget))
        if to == "mean" and self.centre is None:
            raise MfgeomError("These directions carry no training mean. Use to='zero', or `calibrate` them first.")
        return to

    def label(self, values: Any, name: str, **more_axes: Sequence[Any]) -> xr.DataArray:
        """Name the axes of a result that has a number for each of these directions.

        Args:
            values: A tensor or array shaped `[*draw, layer, concept, *more_axes]`.
            name: The result's name.
            **more_axes: The labels along each further axis.

        Returns:
            The result, with the provenance as its attributes.
        """
        coords = {"layer": self.layers, "concept": self.concepts, **more_axes}
        return xr.DataArray(
            torch.as_tensor(values).cpu().double().numpy(),
            dims=[*(["draw"] if self.has_draws else []), *coords],
            coords={axis: list(labels) for axis, labels in coords.items()},
            name=name,
            attrs=self.provenance.attrs(),
        )

    def require_width(self, d_model: int, owner: str) -> None:
        """Raise `MfgeomError` unless the directions have this width.

        Args:
            d_model: The width that is needed.
            owner: What has that width, for the message.
        """
        if self.values.shape[-1] != d_model:
            raise MfgeomError(
                f"These directions have width (d_model) {self.values.shape[-1]}, but {owner} has width "
                f"{d_model}. They were made for another model; fit them on this one."
            )

    def require_finite(self) -> None:
        """Raise `MfgeomError`, naming the concept and the layer, if any direction is NaN."""
        is_broken = ~self.values.sum(-1).isfinite()
        if is_broken.any():
            *_, layer, concept = is_broken.nonzero()[0].tolist()
            raise MfgeomError(
                f"The direction of {self.concepts[concept]!r} at layer {self.layers[layer]} is zero or "
                "non-finite, so it points nowhere. Leave that layer or concept out."
            )

    def require_single(self) -> None:
        """Raise `MfgeomError` if the directions have a `draw` axis."""
        if self.has_draws:
            raise MfgeomError("These directions have a `draw` axis. Pass the result of `fit` instead.")

    def save(self, path: PathLike) -> None:
        """Write a safetensors file that `Directions.load` reads.

        Args:
            path: The file to write.
        """
        tensors = {name: getattr(self, name) for name in _TENSORS if getattr(self, name) is not None}
        header = {"concepts": self.concepts, "layers": self.layers, "provenance": asdict(self.provenance)}
        hashes, about = self.fitted.stored() if self.fitted else ({}, {})
        save_tensors(path, "directions", tensors | hashes, header | about)

    @classmethod
    def load(cls, path: PathLike) -> "Directions":
        """Read a file that `save` wrote.

        Args:
            path: The safetensors file.

        Returns:
            The directions, with all that they carried.
        """
        tensors, header = load_tensors(path, "directions")
        try:
            return cls(
                concepts=tuple(header["concepts"]),
                layers=tuple(header["layers"]),
                provenance=Provenance(**header["provenance"]),
                fitted=Fitted.taken_from(tensors, header),
                **{name: tensor.clone() for name, tensor in tensors.items()},
            )
        except (KeyError, TypeError) as error:
            raise MfgeomError(f"{path} is a damaged directions file ({error}). Save it again.") from error
