"""The one hook function behind every edit: it checks the model, picks the positions and keeps the dtype."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import einops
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
from mfgeom.models.info import info_at

Change = Callable[[Stream, Batch], Stream]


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

    def selected(self, batch: Batch) -> Bool[Tensor, "batch position"]:
        chosen = batch.select(self.selection, self.spare_start)
        return chosen if _is_all(self.within) else chosen & batch.select(self.within, False)

    def __call__(self, stream: ByToken, hook: Any = None) -> ByToken:
        batch, vectors = batch_at(hook, stream), as_vectors(stream)
        if self.width not in (None, vectors.shape[-1]):
            raise MfgeomError(
                f"These directions have width (d_model) {self.width}, but the model's stream has width "
                f"{vectors.shape[-1]}. They were made for another model; fit them on this one."
            )
        if self.made_for is not None and (info := info_at(hook)) is not None:
            self.made_for.require_same_model(info.identity())
        everywhere = _is_all(self.selection) and _is_all(self.within) and not self.spare_start
        chosen = torch.tensor(True) if everywhere else self.selected(batch)[:, batch.window]
        if not chosen.any():
            return stream
        precise = vectors.to(torch.promote_types(stream.dtype, torch.float32))
        changed = self.change(precise, batch).to(stream.dtype).reshape(stream.shape)
        if chosen.all():
            return changed
        mask = batch.mask(self.selection, self.spare_start, stream.device)
        if not _is_all(self.within):
            mask = mask & batch.mask(self.within, False, stream.device)
        return _only_at(mask, changed, stream)


def restrict(hooks: Sequence[Hook], positions: Positions) -> list[Hook]:
    """Any hooks, the user's own included, with their edits kept to `positions`."""
    selection = as_selection(positions)
    if _is_all(selection):
        return list(hooks)
    restricted: list[Hook] = []
    for name, function in hooks:
        if isinstance(function, Edit):
            restricted.append((name, replace(function, within=selection)))
        else:
            restricted.append((name, partial(_kept, function, selection)))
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


def _kept(function: HookFunction, selection: Selection, stream: HookValue, hook: Any) -> HookValue:
    require_by_token(str(hook.name))
    batch, scratch = batch_at(hook, stream), stream.clone()
    changed = function(scratch, hook=hook)
    return _only_at(batch.mask(selection, False, stream.device), scratch if changed is None else changed, stream)


def _only_at(chosen: Bool[Tensor, "batch position"], changed: HookValue, stream: HookValue) -> HookValue:
    mask = einops.rearrange(chosen, "batch position -> batch position" + " 1" * (stream.ndim - 2))
    return torch.where(mask, changed, stream)


def _is_all(selection: Selection) -> bool:
    return isinstance(selection, str) and selection == "all"
