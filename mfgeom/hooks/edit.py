"""The one hook function behind every edit: it checks the model, picks the positions and keeps the dtype."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mfgeom.core.errors import MfgeomError
from mfgeom.core.provenance import Provenance
from mfgeom.engine.batch import Layout, Positions, check_positions
from mfgeom.engine.forward import Hook
from mfgeom.models.info import info_at


@dataclass(eq=False)
class Edit:
    """Applies `change(stream, layout)` in float32 or better, and returns a new tensor."""

    description: str
    change: Callable[[Tensor, Layout], Tensor] = field(repr=False)
    positions: Positions = "all"
    spare_start: bool = True
    width: int | None = field(default=None, repr=False)
    made_for: Provenance | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_positions(self.positions)

    def __call__(self, stream: Tensor, hook: Any = None) -> Tensor:
        if self.width not in (None, stream.shape[-1]):
            raise MfgeomError(
                f"These directions have width (d_model) {self.width}, but the model's stream has width "
                f"{stream.shape[-1]}. They were made for another model; fit them on this one."
            )
        info = info_at(hook)
        if info is not None and self.made_for is not None:
            self.made_for.require_same_model(info.identity())
        layout = _layout_of(stream, hook)
        precise = stream.to(torch.promote_types(stream.dtype, torch.float32))
        chosen = layout.select(self.positions, self.spare_start).to(stream.device)
        return torch.where(chosen[..., None], self.change(precise, layout).to(stream.dtype), stream)


def restrict(hooks: Sequence[Hook], positions: Positions) -> list[Hook]:
    """Any hooks, the user's own included, with their edits kept to `positions`."""
    check_positions(positions)

    def restricted(function: Callable[..., Tensor | None]) -> Callable[..., Tensor]:
        def hook_function(stream: Tensor, hook: Any) -> Tensor:
            chosen = _layout_of(stream, hook).select(positions, spare_start=False).to(stream.device)
            if any(part in str(hook.name) for part in ("hook_pattern", "hook_attn_scores")):
                raise MfgeomError(f"{hook.name} has no single position axis. Use it with positions='all'.")
            scratch = stream.clone()
            changed = function(scratch, hook=hook)
            chosen = chosen.reshape(*chosen.shape, *[1] * (stream.ndim - 2))
            return torch.where(chosen, scratch if changed is None else changed, stream)

        return hook_function

    return [(name, function if positions == "all" else restricted(function)) for name, function in hooks]


def _layout_of(stream: Tensor, hook: Any) -> Layout:
    """The pass's layout. Without its tokens, rows are taken as unpadded, and a lone position as a cached step."""
    info = info_at(hook)
    layout = None if info is None else info.layout
    if layout is not None and layout.tokens[:, layout.cached :].shape == stream.shape[:2]:
        return layout
    if info is None and hook is not None:
        warnings.warn(
            "mfgeom has not seen this model, so its hooks cannot tell padding from text. "
            "Call `mg.load_model(model)` once before using them.",
            stacklevel=2,
        )
    batch, length = stream.shape[:2]
    tokens = torch.arange(batch, device=stream.device)[:, None].expand(batch, length)
    lengths = torch.full((batch,), length, device=stream.device)
    return Layout(tokens, torch.ones_like(tokens).bool(), lengths, has_start=length > 1)
