"""The one hook function behind every edit: it checks the model, picks the positions and keeps the dtype."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import einops
import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mfgeom.core import undo
from mfgeom.core.errors import MfgeomError
from mfgeom.core.numerics import set_inference_mode
from mfgeom.core.provenance import Provenance
from mfgeom.core.text.positions import Positions, Selection, as_selection
from mfgeom.engine.batch import Batch, ByToken, HookValue, batch_at
from mfgeom.engine.conditions import Hook, HookFunction, TokenWise
from mfgeom.engine.sites import as_vectors, require_by_token
from mfgeom.hooks.arithmetic import Stream
from mfgeom.models.info import ModelInfo, info_at
from mfgeom.models.text.rows import Row

Change = Callable[[Stream, Batch], Stream]
Gate = Callable[[ModelInfo | None, Sequence[Row]], Bool[np.ndarray, " _row"]]
"""Says in which rows an edit acts. Given the model, it first reads the prompts that are new to it."""


@dataclass(eq=False)
class Edit(TokenWise):
    """Applies `change(stream, batch)` in float32 or better, and returns a new tensor."""

    description: str
    change: Change = field(repr=False)
    selection: Selection = field(default="all", repr=False)
    spare_start: bool = True
    width: int | None = field(default=None, repr=False)
    made_for: Provenance | None = field(default=None, repr=False)
    within: Selection = field(default="all", repr=False)
    """Further positions that the edit is kept to."""
    by_prompt: bool = field(default=False, repr=False)
    gates: tuple[Gate, ...] = field(default=(), repr=False)
    """With any, the edit acts only at the generated positions of rows that pass them all."""
    vector: Float[Tensor, " d_model"] | None = field(default=None, repr=False)
    """If the change is to add this vector, and nothing else."""

    def selected(self, batch: Batch) -> Bool[Tensor, "batch position"]:
        chosen = batch.select(self.selection, self.spare_start)
        return chosen & _allowed(batch, self.within, self.gates) if self.is_restricted else chosen

    @property
    def is_restricted(self) -> bool:
        return bool(self.gates) or not _is_all(self.within)

    def __call__(self, stream: ByToken, hook: Any = None) -> ByToken:
        batch, vectors = batch_at(hook, stream), as_vectors(stream)
        if self.width not in (None, vectors.shape[-1]):
            raise MfgeomError(
                f"These directions have width (d_model) {self.width}, but the model's stream has width "
                f"{vectors.shape[-1]}. They were made for another model; fit them on this one."
            )
        if self.made_for is not None and (info := info_at(hook)) is not None:
            self.made_for.require_same_model(info.identity())
        everywhere = _is_all(self.selection) and not (self.is_restricted or self.spare_start)
        chosen = torch.tensor(True) if everywhere else self.selected(batch)[:, batch.window]
        if not chosen.any():
            return stream
        precise = vectors.to(torch.promote_types(stream.dtype, torch.float32))
        changed = self.change(precise, batch).to(stream.dtype).reshape(stream.shape)
        if chosen.all():
            return changed
        mask = batch.mask(self.selection, self.spare_start, stream.device)
        if self.is_restricted:
            mask = mask & _allowed_on(stream.device, batch, self.within, self.gates)
        return _only_at(mask, changed, stream)


@dataclass(eq=False)
class _Restricted:
    """A hook of the user's, whose changes count only at some tokens."""

    function: HookFunction
    within: Selection = "all"
    gates: tuple[Gate, ...] = ()

    def __call__(self, stream: HookValue, hook: Any) -> HookValue:
        require_by_token(str(hook.name))
        batch, scratch = batch_at(hook, stream), stream.clone()
        changed = self.function(scratch, hook=hook)
        mask = _allowed_on(stream.device, batch, self.within, self.gates)
        return _only_at(mask, scratch if changed is None else changed, stream)


def restrict(hooks: Sequence[Hook], positions: Positions = "all", gate: Gate | None = None) -> list[Hook]:
    """Any hooks, the user's own included, with their edits kept to `positions` and to the rows that pass a gate."""
    selection = as_selection(positions)
    if _is_all(selection) and gate is None:
        return list(hooks)
    restricted: list[Hook] = []
    for name, function in hooks:
        own = function if isinstance(function, Edit | _Restricted) else _Restricted(function)
        restricted.append(
            (name, replace(own, within=selection) if gate is None else replace(own, gates=(*own.gates, gate)))
        )
    return restricted


def on_device(function: Callable[..., Any], *tensors: Float[Tensor, "..."] | None) -> Change:
    """`function(stream, *tensors)` as a change. The tensors move to the stream's device once, not every pass."""
    moved: dict[Any, list[Float[Tensor, "..."] | None]] = {}

    def change(stream: Stream, batch: Batch) -> Any:
        key = stream.device, stream.dtype
        if key not in moved:
            with undo.Scope():
                set_inference_mode(False)  # Copies made here can take part in a backward pass.
                moved[key] = [
                    None if tensor is None else tensor.to(stream.dtype, copy=True).to(stream.device)
                    for tensor in tensors
                ]
        return function(stream, *moved[key])

    return change


def checked(function: Callable[..., Any], stream: Stream, *arguments: Any) -> Stream:
    """What a function of the user's makes of a copy of the stream. It may also change that copy, and return None."""
    scratch = stream.clone()
    changed = function(scratch, *arguments)
    changed = scratch if changed is None else changed
    if not isinstance(changed, Tensor) or changed.shape != stream.shape:
        found = list(changed.shape) if isinstance(changed, Tensor) else type(changed).__name__
        raise MfgeomError(f"An edit must return a tensor of the stream's shape, {list(stream.shape)}, not {found}.")
    return changed.to(stream.dtype)


def _allowed(batch: Batch, within: Selection, gates: tuple[Gate, ...]) -> Bool[Tensor, "batch position"]:
    allowed = batch.select(within, False)
    if gates and not batch.texts:
        raise MfgeomError(
            "A gate reads each row's prompt, which your own call of the model does not show. "
            "Use `mg.steering.generate`, `score` or `mg.capture`."
        )
    for gate in gates:
        if gate not in batch.memo:
            passes = einops.rearrange(torch.from_numpy(gate(None, batch.texts)), "batch -> batch 1")
            batch.memo[gate] = batch.select("generated", False) & passes
        allowed = allowed & batch.memo[gate]
    return allowed


def _allowed_on(
    device: torch.device, batch: Batch, within: Selection, gates: tuple[Gate, ...]
) -> Bool[Tensor, "batch new"]:
    if not gates:
        return batch.mask(within, False, device)
    return batch.on_device((gates, id(within)), lambda whole: _allowed(whole, within, gates)[:, whole.window], device)


def _only_at(chosen: Bool[Tensor, "batch position"], changed: HookValue, stream: HookValue) -> HookValue:
    mask = einops.rearrange(chosen, "batch position -> batch position" + " 1" * (stream.ndim - 2))
    return torch.where(mask, changed, stream)


def _is_all(selection: Selection) -> bool:
    return isinstance(selection, str) and selection == "all"
