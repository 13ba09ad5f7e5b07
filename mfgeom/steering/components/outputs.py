"""What every component below a layer has written to the pooled stream, and how much of it lies along a direction.

1. The stream at a layer is the embedding plus the output of every sublayer below it.
2. Pool each of those with the weights that pool the stream, so that clipped tokens are clipped in every part.
3. Heads are pooled before their output projection, and the direction is pulled back through it instead.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import einops
import numpy as np
import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

from mfgeom.core.stimuli import Stimuli
from mfgeom.core.storage.tensors import allocate
from mfgeom.engine.batch import ByToken
from mfgeom.engine.forward import Pass
from mfgeom.engine.loop import Job, passes
from mfgeom.engine.sites import as_vectors
from mfgeom.hooks.pooling import Pooler
from mfgeom.hooks.reading import readings_of
from mfgeom.models.config import HookConfig
from mfgeom.models.info import ModelInfo
from mfgeom.steering.components.anatomy import HEADS, SITES, Block, component_names, head_name, token_scales

_Key = tuple[int, str]
"""A layer, and a component's name, or `HEADS` for all of its heads side by side."""
_Tokens = Float[Tensor, "batch position _width"]
_STREAM, _SCALE = (-1, "stream"), "scale"
_EMBEDDING = Block(0, ()).hook("resid_pre")


class Outputs(NamedTuple):
    info: ModelInfo
    blocks: Sequence[Block]
    stream: Float[Tensor, "row d_model"]
    parts: dict[_Key, Float[Tensor, "row _width"]]
    """Each `[row, width]`. `_SCALE` is how many times a layer's attention has added its bias."""

    @classmethod
    def of(
        cls, info: ModelInfo, config: HookConfig, stimuli: Stimuli, blocks: Sequence[Block], layer: int
    ) -> "Outputs":
        """A token's weight is known only at `layer`, so tokens are kept until then."""
        readings, ids = readings_of(info, stimuli, config)
        names = {config.hook(layer), _EMBEDDING, *(name for block in blocks for name in _hook_names(block))}

        def read(run: Pass) -> tuple[list[int], dict[_Key, Float[Tensor, "batch _width"]]]:
            seen: dict[str, _Tokens] = {}
            run.read([(name, partial(_keep, seen, name)) for name in names])
            stream = seen[config.hook(layer)]
            weights = Pooler(run, readings, config, []).weights(torch.linalg.vector_norm(stream.float(), dim=-1))
            pooled = {_STREAM: _pool(weights, stream), (0, "embedding"): _pool(weights, seen[_EMBEDDING])}
            for block in blocks:
                for name, tokens in _token_outputs(info, block, seen).items():
                    pooled[block.layer, name] = _pool(weights, tokens)
            return list(run.rows), pooled

        rows, spans = [reading.row for reading in readings], [reading.span for reading in readings]
        held = 4 * len(names) * info.model.cfg.d_model
        job = Job("Writers", rows, spans, precise=True, held=held)
        parts: dict[_Key, Float[Tensor, "row _width"]] = {}
        for places, pooled in passes(info, config, job, read):
            for key, values in pooled.items():
                if key not in parts:
                    parts[key] = allocate(len(rows), values.shape[-1])
                parts[key][places] = values
        for key in parts:
            parts[key] = parts[key][ids]
        return cls(info, blocks, parts.pop(_STREAM), parts)

    def along(
        self,
        vectors: Float[Tensor, "#draw d_model"],
        rows: Int[np.ndarray, " row"],
        mixtures: Float[np.ndarray, "draw row"] | None = None,
    ) -> xr.DataArray:
        """Each component's projection, with a `draw` for each mixture of `rows`, or else for each row."""

        def mixed(key: _Key) -> Float[Tensor, "draw width"]:
            values = self.parts[key][rows]
            return values if mixtures is None else torch.from_numpy(mixtures).float() @ values

        names = ["embedding", *component_names(self.blocks), "biases"]
        layers = [block.layer for block in self.blocks] or [0]
        found = torch.zeros(len(rows if mixtures is None else mixtures), len(layers), len(names))
        for layer, name in self.parts:
            if name == HEADS:
                heads, block = mixed((layer, HEADS)), self.blocks[layer]
                pulled, bias = self._pulled_back(block, vectors, heads.shape[-1])
                places = [names.index(head_name(head)) for head in range(block.heads)]
                by_head = einops.reduce(heads * pulled, "draw (head d) -> draw head", "sum", head=block.heads)
                found[:, layer, places] = by_head
                found[:, layer, names.index("biases")] = mixed((layer, _SCALE))[:, 0] * bias
            elif name != _SCALE:
                found[:, layer, names.index(name)] = (mixed((layer, name)) * vectors).sum(-1)
        coords = {"layer": layers, "component": names}
        return xr.DataArray(found.double().numpy(), coords, ["draw", *coords])

    def _pulled_back(
        self, block: Block, vectors: Float[Tensor, "draw d_model"], width: int
    ) -> tuple[Float[Tensor, "draw width"], Float[Tensor, " draw"]]:
        """The vectors as the heads' outputs meet them, and their products with the projection's bias."""
        info = self.info
        device = next(info.model.blocks[block.layer].parameters()).device
        if device.type == "meta":  # The block is offloaded.
            device = info.device
        with torch.inference_mode(False), torch.enable_grad():
            silent = torch.zeros(len(vectors), width, dtype=info.dtype, device=device, requires_grad=True)
            biases = info.kind.merge_heads(block.layer, silent)
            wanted = vectors.to(biases.device)
            if block.gain is not None:
                wanted = wanted * block.gain.to(biases.device)
            (pulled,) = torch.autograd.grad(biases, silent, wanted.to(biases.dtype))
        return pulled.float().cpu(), (biases.detach() * wanted).sum(-1).float().cpu()


def _hook_names(block: Block) -> list[str]:
    sites = [SITES[name] for name in block.sublayers] or ["resid_pre", "resid_post"]
    if block.heads:
        sites.append(HEADS)
    return [block.hook(site) for site in sites]


def _keep(seen: dict[str, Float[Tensor, "_batch _position _width"]], name: str, stream: ByToken, hook: Any) -> None:
    """A copy, since some models go on to add to these tensors in place."""
    seen[name] = as_vectors(stream).clone()


def _token_outputs(info: ModelInfo, block: Block, seen: dict[str, _Tokens]) -> dict[str, _Tokens]:
    if not block.sublayers:
        return {"block": seen[block.hook("resid_post")].cpu() - seen[block.hook("resid_pre")].cpu()}
    found = {name: seen[block.hook(SITES[name])] for name in block.sublayers}
    if not block.heads:
        return found
    heads, attention = seen[block.hook(HEADS)], found.pop("attention")
    if block.gain is None:
        return found | {HEADS: heads, _SCALE: torch.ones_like(heads[..., :1])}
    scales = token_scales(info, block, heads.to(info.dtype), attention)
    scales = einops.rearrange(scales, "batch position -> batch position 1")
    return found | {HEADS: heads * scales, _SCALE: scales}


def _pool(
    weights: Float[Tensor, "batch position"], values: Float[Tensor, "batch position d"]
) -> Float[Tensor, "batch d"]:
    return einops.einsum(weights.to(values.device), values.float(), "batch position, batch position d -> batch d").cpu()
