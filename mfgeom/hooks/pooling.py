"""Reducing a batch's activations inside the hook, so that no full stream is kept."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import einops
import torch
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.errors import MfgeomError
from mfgeom.engine.forward import Hook
from mfgeom.models.config import HookConfig
from mfgeom.models.tokens import Encoded


class Pooler:
    """Hooks that pool one right-padded batch at each layer. Read `values` and `norms` after the pass.

    With `pooling = "none"` every content token is a row of its own, in reading order.
    """

    def __init__(self, batch: Sequence[Encoded], config: HookConfig, layers: Sequence[int]) -> None:
        start, stop = torch.tensor([(item.start, item.stop) for item in batch]).T[..., None]
        position = torch.arange(max(len(item.ids) for item in batch))
        self.content = (position >= start) & (position < stop)
        self.measured = self.content & (position > 0)
        self.pooled = position == stop - 1 if config.pooling == "last" else self.content
        self.config = config
        self._layers = layers
        self._found: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def hooks(self) -> list[Hook]:
        return [(self.config.hook(layer), partial(self._read, layer)) for layer in self._layers]

    def _read(self, layer: int, stream: Tensor, hook: Any) -> None:
        if stream.ndim != 3 or stream.shape[:2] != self.content.shape:
            raise MfgeomError(
                f"The hook name {self.config.hook(layer)!r} gives the shape {list(stream.shape)}, "
                "not [batch, position, width]. Name a hook point on the residual stream."
            )
        stream = stream.float()
        self.pooled, self.measured = self.pooled.to(stream.device), self.measured.to(stream.device)
        norms = torch.linalg.vector_norm(stream, dim=-1).where(self.measured, torch.nan)
        if self.config.pooling == "none":
            self._found[layer] = stream[self.pooled], norms[self.pooled]
        else:
            weights = self.pooled / self.pooled.sum(-1, keepdim=True)
            self._found[layer] = einops.einsum(weights, stream, "b position, b position d -> b d"), norms

    @property
    def values(self) -> Float[Tensor, "layer row width"]:
        return self._stack(0)

    @property
    def norms(self) -> Float[Tensor, "layer row"]:
        norms = self._stack(1)
        return norms if self.config.pooling == "none" else norms.nanmedian(-1).values

    def _stack(self, part: int) -> Tensor:
        for layer in self._layers:
            if layer not in self._found:
                raise MfgeomError(f"The hook {self.config.hook(layer)!r} never fired. Choose another hook name.")
        return torch.stack([self._found[layer][part].to(self.pooled.device) for layer in self._layers]).cpu()
