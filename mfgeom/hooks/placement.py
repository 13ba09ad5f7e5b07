"""The one hook function behind every edit: it checks the model, picks the positions and keeps the dtype."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from mfgeom.core.errors import MfgeomError
from mfgeom.core.positions import Positions, Selection, as_selection
from mfgeom.core.provenance import Provenance
from mfgeom.engine.batch import Batch, batch_at
from mfgeom.engine.conditions import Hook, HookFunction, TokenWise
from mfgeom.engine.sites import as_vectors, require_by_token
from mfgeom.models.info import info_at

Change = Callable[[Tensor, Batch], Tensor]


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

    def selected(self, batch: Batch) -> Bool[Tensor, "batch position"]:
        chosen = batch.select(self.selection, self.spare_start)
        return chosen if _is_all(self.within) else chosen & batch.select(self.within, False)

    def __call__(self, stream: Tensor, hook: Any = None) -> Tensor:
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
        return _only_at(chosen, self.change(precise, batch).to(stream.dtype).reshape(stream.shape), stream)


def restrict(hooks: Sequence[Hook], positions: Positions) -> list[Hook]:
    """Any hooks, the user's own included, with their edits kept to `positions`."""
    selection = as_selection(positions)
    if _is_all(selection):
        return list(hooks)
    return [
        (
            name,
            replace(function, within=selection) if isinstance(function, Edit) else partial(_kept, function, selection),
        )
        for name, function in hooks
    ]


def on_device(function: Callable[..., Tensor], *tensors: Tensor | None) -> Change:
    """`function(stream, *tensors)` as a change. The tensors move to the stream's device once, not every pass."""
    moved: dict[Any, list[Tensor | None]] = {}

    def change(stream: Tensor, batch: Batch) -> Tensor:
        key = stream.device, stream.dtype
        if key not in moved:
            with torch.inference_mode(False):  # Copies made here can take part in a backward pass.
                moved[key] = [
                    None if tensor is None else tensor.to(stream.dtype, copy=True).to(stream.device)
                    for tensor in tensors
                ]
        return function(stream, *moved[key])

    return change


def _kept(function: HookFunction, selection: Selection, stream: Tensor, hook: Any) -> Tensor:
    require_by_token(str(hook.name))
    batch, scratch = batch_at(hook, stream), stream.clone()
    changed = function(scratch, hook=hook)
    return _only_at(batch.select(selection, False)[:, batch.window], scratch if changed is None else changed, stream)


def _only_at(chosen: Tensor, changed: Tensor, stream: Tensor) -> Tensor:
    if chosen.all():
        return changed
    return torch.where(chosen.reshape(*chosen.shape, *[1] * (stream.ndim - 2)).to(stream.device), changed, stream)


def _is_all(selection: Selection) -> bool:
    return isinstance(selection, str) and selection == "all"
