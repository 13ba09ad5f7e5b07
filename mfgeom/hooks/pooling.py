"""Reducing a batch's activations inside the hook, so that no full stream is kept."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import einops
import torch
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.storage.tensors import stacked
from mfgeom.engine.batch import ByToken
from mfgeom.engine.conditions import Hook
from mfgeom.engine.forward import Pass
from mfgeom.engine.sites import as_vectors
from mfgeom.hooks.reading import Reading
from mfgeom.models.config import HookConfig


class Pooler:
    """Hooks that pool one right-padded batch at each layer. Read `values` and `norms` after the pass.

    With `pooling = "none"` every token that is read is a row of its own, in reading order.
    """

    def __init__(self, run: Pass, readings: Sequence[Reading], config: HookConfig, layers: Sequence[int]) -> None:
        read = torch.zeros(len(run.rows), run.batch.window.stop, dtype=torch.bool)
        for place, index in enumerate(run.rows):
            read[place, readings[index].positions] = True
        read = einops.repeat(read, "row position -> (copy row) position", copy=len(run.batch) // len(run.rows))
        # The first position is an attention sink, whose norm says nothing about the rest.
        measured = read & (torch.arange(read.shape[1]) > 0)
        pooled = read & (read.cumsum(-1) == read.sum(-1, keepdim=True)) if config.pooling == "last" else read
        self.pooled, self.measured = pooled[:, run.batch.window], measured[:, run.batch.window]
        self.config, self.layers = config, layers
        self._found: dict[int, tuple[Float[Tensor, "row width"], Float[Tensor, " row"]]] = {}

    @property
    def hooks(self) -> list[Hook]:
        return [(self.config.hook(layer), partial(self._read, layer)) for layer in self.layers]

    @property
    def values(self) -> Float[Tensor, "layer row width"]:
        return stacked([self._found[layer][0] for layer in self.layers]).cpu()

    @property
    def norms(self) -> Float[Tensor, "layer row"]:
        return stacked([self._found[layer][1] for layer in self.layers]).cpu()

    def weights(self, norms: Float[Tensor, "batch position"]) -> Float[Tensor, "batch position"]:
        """Each token's weight in its text's pooled vector, once outliers are clipped."""
        pooled = self.pooled.to(norms.device)
        weights = pooled / pooled.sum(-1, keepdim=True)
        if not (self.config.clip_factor and self.config.pooling == "mean"):
            return weights
        limit = self.config.clip_factor * norms.where(pooled, torch.nan).nanmedian(-1, keepdim=True).values
        return torch.where(pooled & (norms > limit) & (limit > 0), weights * limit / norms, weights)

    def _read(self, layer: int, stream: ByToken, hook: Any) -> None:
        stream = as_vectors(stream).float()
        self.pooled, self.measured = self.pooled.to(stream.device), self.measured.to(stream.device)
        norms = torch.linalg.vector_norm(stream, dim=-1)
        measured = norms.where(self.measured, torch.nan)
        if self.config.pooling == "none":
            self._found[layer] = stream[self.pooled], measured[self.pooled]
        else:
            pooled = einops.einsum(self.weights(norms), stream, "batch position, batch position d -> batch d")
            self._found[layer] = pooled, measured.nanmedian(-1).values
