"""The kinds of edit that `sweep`, `slopes` and `readers` test. To add one, write a class here and extend `kind_for`.

A kind says how it changes the stream, and what that does to a score to first order. With `g` the gradient of the
score, an edit that moves each token `t` by `m_t` has the slope `sum_t g_t . m_t`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias, get_args

import einops
import torch
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError, require_choice
from mfgeom.core.matmul import linear
from mfgeom.core.protocol import AblationTarget, DoseScale, EditName
from mfgeom.core.storage.tensors import chunks, unit
from mfgeom.hooks.arithmetic import Stream, ablated, added
from mfgeom.hooks.placement import Change, checked, on_device

Direction = Float[Tensor, " d_model"]
Vectors = Float[Tensor, "_set concept d_model"]
EditFunction = Callable[..., Any]
EditChoice: TypeAlias = EditName | EditFunction
"""`"add"`, `"ablate"`, or a function `(stream, direction, dose)` that treats each token alone."""
CHUNK_VALUES = 8_000_000


class Site(NamedTuple):
    """One edited layer in one batch of a backward pass. All of it is on the gradient's device."""

    gradient: Stream
    """Zero at the tokens that the edit leaves alone."""
    stream: Stream
    directions: Vectors
    """The concepts' directions, and then their word-only directions if there are any."""
    constant: Float[Tensor, "..."]
    """This layer's part of the kind's `constants`."""
    has_nulls: bool
    random: Float[Tensor, "draw d_model"] | None
    flipped: Vectors | None
    """The directions of the nulls, for a kind that `needs` them."""


class Slopes(NamedTuple):
    """For each row of a batch."""

    rows: Float[Tensor, "set concept batch"]
    """Of each of the site's `directions`."""
    gradient: Float[Tensor, "#concept batch d_model"] | None = None
    lengths: Float[Tensor, "concept 1"] | float = 1.0
    """A null direction's slope is its product with `gradient`, times these. That serves the nulls not given below."""
    random: Float[Tensor, "_draw concept batch"] | None = None
    flipped: Float[Tensor, "_draw concept batch"] | None = None


@dataclass(frozen=True)
class Kind(ABC):
    """Layers and concepts are given by their places in `dirs`."""

    dirs: Directions
    has_dose = True
    draws = 999
    """How many directions each null gets by default in `slopes` and `readers`."""
    needs = frozenset[str]()
    """The nulls whose slopes are not linear in the direction, so that each batch must see their directions."""

    @property
    @abstractmethod
    def attrs(self) -> dict[str, str]:
        """What results record. Its `edit` is the kind's name."""

    @property
    def constants(self) -> Float[Tensor, "layer ..."]:
        """Whatever else `slopes` needs for each layer."""
        return torch.zeros(len(self.dirs.layers))

    @property
    def shares_random_controls(self) -> bool:
        """Whether a random control is the same edit for every concept, so that one run serves them all."""
        return False

    @abstractmethod
    def change(self, layer: int, concept: int, dose: float, direction: Direction, random: Direction | None) -> Change:
        """The edit with this direction. With `random`, a control that moves each token as far as that edit does."""

    @abstractmethod
    def slopes(self, at: Site) -> Slopes: ...


@dataclass(frozen=True)
class Adding(Kind):
    scale: DoseScale

    @property
    def attrs(self) -> dict[str, str]:
        return {"edit": "add", "scale": self.scale}

    @property
    def constants(self) -> Float[Tensor, "layer concept"]:
        return self.dirs.dose_units(self.scale)[0]

    @property
    def shares_random_controls(self) -> bool:
        return self.scale != "fitted"

    def change(self, layer: int, concept: int, dose: float, direction: Direction, random: Direction | None) -> Change:
        lengths, per_token = self.dirs.dose_units(self.scale)
        step = dose * lengths[layer, concept] * (direction if random is None else random)
        return on_device(partial(added, per_token=per_token), step)

    def slopes(self, at: Site) -> Slopes:
        gradient = at.gradient
        if self.dirs.dose_units(self.scale)[1]:
            gradient = gradient * torch.linalg.vector_norm(at.stream, dim=-1, keepdim=True)
        by_row, length = gradient.sum(1), einops.rearrange(at.constant, "concept -> concept 1")
        return Slopes(at.directions @ by_row.T * length, einops.rearrange(by_row, "row d -> 1 row d"), length)


@dataclass(frozen=True)
class Ablating(Kind):
    """Ablating to a centre `c` moves the token `h` by `((c - h) . d) d`."""

    to: AblationTarget
    has_dose = False
    needs = frozenset(["flipped"])

    @property
    def attrs(self) -> dict[str, str]:
        return {"edit": "ablate", "to": self.to}

    @property
    def constants(self) -> Float[Tensor, "layer d_model"]:
        centre = self.dirs.centre
        return torch.zeros_like(self.dirs.values[:, 0]) if self.to == "zero" or centre is None else centre

    def change(self, layer: int, concept: int, dose: float, direction: Direction, random: Direction | None) -> Change:
        instead = None if random is None else einops.rearrange(random, "d -> 1 d")
        return on_device(ablated, einops.rearrange(direction, "d -> 1 d"), self.constants[layer], instead)

    def slopes(self, at: Site) -> Slopes:
        to_centre = at.constant - at.stream

        def of(vectors: Vectors) -> Float[Tensor, "set concept batch"]:
            """A few vectors at a time, since there may be thousands, and each has a number for every token."""
            flat = einops.rearrange(vectors, "set concept d -> (set concept) d")
            parts = chunks(len(flat), to_centre.shape[:2].numel(), CHUNK_VALUES)
            found = [(linear(to_centre, flat[part]) * linear(at.gradient, flat[part])).sum(1) for part in parts]
            return einops.rearrange(torch.cat(found, -1), "row (set concept) -> set concept row", set=len(vectors))

        if not at.has_nulls:
            return Slopes(of(at.directions))
        moves = einops.einsum(to_centre, at.directions[0], "row token d, concept d -> concept row token")
        by_row = einops.einsum(moves, at.gradient, "concept row token, row token d -> concept row d")
        return Slopes(of(at.directions), by_row, flipped=_flipped(at, of))


@dataclass(frozen=True)
class UsersEdit(Kind):
    """The user's function gets each dose as a plain number, so its derivative is taken from differences."""

    function: EditFunction
    draws = 99
    """Each one costs several calls of the function on every token."""
    needs = frozenset(["random", "flipped"])

    @property
    def attrs(self) -> dict[str, str]:
        return {"edit": f"function {getattr(self.function, '__name__', type(self.function).__name__)}"}

    def change(self, layer: int, concept: int, dose: float, direction: Direction, random: Direction | None) -> Change:
        def edited(stream: Stream, direction: Direction, random: Direction | None) -> Stream:
            real = self._call(stream, direction, dose)
            if random is None:
                return real
            return stream + _as_long_as(real - stream, self._call(stream, random, dose) - stream)

        return on_device(edited, direction, random)

    def slopes(self, at: Site) -> Slopes:
        moves = partial(self._derivative, at.stream, self._step(at.stream, at.directions[0]))

        def of(vectors: Vectors) -> Float[Tensor, "set concept batch"]:
            return torch.stack([torch.stack([(moves(d) * at.gradient).sum((1, 2)) for d in own]) for own in vectors])

        if at.random is None:
            return Slopes(of(at.directions))
        distances = torch.stack([torch.linalg.vector_norm(moves(d), dim=-1) for d in at.directions[0]])
        by_token = torch.stack([(unit(moves(d)).nan_to_num() * at.gradient).sum(-1) for d in at.random])
        by_row = einops.einsum(by_token, distances, "draw row token, concept row token -> draw concept row")
        return Slopes(of(at.directions), random=by_row, flipped=_flipped(at, of))

    def _call(self, stream: Stream, direction: Direction, dose: float) -> Stream:
        return checked(self.function, stream, direction.clone(), dose)

    def _derivative(self, stream: Stream, step: float, direction: Direction) -> Stream:
        """In the dose, at 0, by the five-point stencil."""
        near, far = (self._call(stream, direction, at) - self._call(stream, direction, -at) for at in (step / 2, step))
        return (8 * near - far) / (6 * step)

    def _step(self, stream: Stream, directions: Float[Tensor, "concept d_model"]) -> float:
        """The step in dose at which halving it changes the derivative least: not yet curved, and not yet rounded."""
        direction = directions[directions.isfinite().all(-1).float().argmax()].nan_to_num()
        steps = [2.0**-power for power in range(1, 16, 2)]
        changes, sizes = [], []
        for step in steps:
            coarse, fine = (self._derivative(stream, size, direction) for size in (step, step / 2))
            changes.append(torch.linalg.vector_norm(coarse - fine))
            sizes.append(torch.linalg.vector_norm(fine))
        change, size = torch.stack([torch.stack(changes), torch.stack(sizes)]).cpu()
        if not size.any():
            raise MfgeomError(
                "Near a dose of 0 this edit does not depend on the dose, so it has no slope. Use `sweep`."
            )
        least, place = (change / size).nan_to_num(torch.inf).min(0)
        if not least < 0.01:
            raise MfgeomError("This edit is not smooth in the dose at 0, so it has no slope. Use `sweep`.")
        return steps[int(place)]


def kind_for(
    edit: EditChoice, dirs: Directions, scale: DoseScale | None, default_scale: DoseScale, to: AblationTarget
) -> Kind:
    if callable(edit):
        if scale not in (None, "raw"):
            raise MfgeomError(f"A function gets each dose as it is given, so scale={scale!r} cannot apply. Drop it.")
        return UsersEdit(dirs, edit)
    require_choice("edit", edit, get_args(EditName))
    dirs.dose_units(scale or default_scale)  # It refuses a scale that these directions cannot give.
    return Adding(dirs, scale or default_scale) if edit == "add" else Ablating(dirs, to)


def expected_sign(attrs: Mapping[str, Any]) -> int:
    """The way in which the edit of a result moves the scores, if the model uses the direction."""
    return -1 if attrs.get("edit") == "ablate" else 1


def _as_long_as(wanted: Stream, moves: Stream) -> Stream:
    return unit(moves).nan_to_num() * torch.linalg.vector_norm(wanted, dim=-1, keepdim=True)


def _flipped(
    at: Site, slopes_of: Callable[[Vectors], Float[Tensor, "draw concept row"]]
) -> Float[Tensor, "draw concept row"] | None:
    """A direction that was fitted on flipped labels is applied at unit length. Its slope then counts by its length."""
    if at.flipped is None:
        return None
    lengths = torch.linalg.vector_norm(at.flipped, dim=-1, keepdim=True)
    by_row = slopes_of(at.flipped / lengths.clamp(min=1e-30)) * lengths
    return by_row.where(lengths != 0, 0.0)
