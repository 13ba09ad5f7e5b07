"""Computing each distinct position of a batch once.

In a causal model, texts with the same prefix have the same activations along it, and padding is never read.
MLPs and projections treat every position alone and are nearly all of the work.

1. Give each position a key: a hash of the text up to it, and of the edits that have touched that text so far.
2. Feed MLPs and projections one position for each key, and spread their outputs back.
3. Attention still sees the plain batch.

Gradients cannot be shared, since each row needs its own. With them, or with hooks inside a block, only linear layers'
forward products are.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import einops
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from mfgeom.core import undo
from mfgeom.core.matmul import input_gradient, linear
from mfgeom.engine import keyed
from mfgeom.engine.batch import Batch
from mfgeom.engine.conditions import Placed, first_block_after
from mfgeom.engine.kernels import is_linear, weight_of
from mfgeom.models.info import ModelInfo

WORTHWHILE = 0.97
"""With more than this share of distinct positions, copying costs more than it saves."""


class _Plan(NamedTuple):
    sources: Int[Tensor, " distinct"]
    """Flat positions to compute."""
    spread: Int[Tensor, "batch position"]
    """For every position, the computed one that it takes its value from."""

    def gather(self, stream: Float[Tensor, "batch position width"]) -> Float[Tensor, "1 distinct width"]:
        flat = einops.rearrange(stream, "batch position d -> (batch position) d")
        distinct = flat.index_select(0, self.sources.to(stream.device))
        return einops.rearrange(distinct, "distinct d -> 1 distinct d")

    def scatter(self, computed: Float[Tensor, "1 distinct width"]) -> Float[Tensor, "batch position width"]:
        return nn.functional.embedding(self.spread.to(computed.device), computed[0])


def share_positions(
    info: ModelInfo,
    batch: Batch,
    hooks: Sequence[Placed],
    read_at_end: Bool[Tensor, "batch new"] | None,
    only_linear: bool,
    gradients: bool,
    unwrapped: Mapping[Any, Any],
) -> None:
    """Nothing attends to the last block's MLP, so that runs only for the positions that are `read_at_end`."""
    real, keys = batch.known("real")[:, batch.window], keyed.position_keys(batch)
    edits: dict[int, list[tuple[int, Placed]]] = {}
    for number, hook in enumerate(hooks):
        edits.setdefault(first_block_after(info, hook.point), []).append((number, hook))
    plans: dict[int | None, _Plan] = {}  # By the first block that each serves, and under None the last MLP's.
    for index in info.layers:
        for number, hook in edits.get(index, []):
            _mark_edited(keys, batch, hook, number)
        if index == 0 or index in edits:
            plans[index] = _plan(keys[:, batch.window], real)
    if read_at_end is not None:
        plans[None] = _plan(keys[:, batch.window], read_at_end)
    plans = dict(zip(plans, _sent(list(plans.values()), info.device), strict=True))
    plan = plans[0]
    for index, parts in enumerate(_position_wise(info, only_linear)):
        plan = plans.get(index, plan)
        for is_mlp, part in parts:
            module = unwrapped.get(part, part)
            own = plans.get(None, plan) if is_mlp and index == info.layers[-1] else plan
            if len(own.sources) <= WORTHWHILE * real.numel():
                shared = partial(_linear, own, module) if gradients else partial(_forward, own, module.forward)
                undo.set_forward(module, shared)


def _mark_edited(keys: Int[Tensor, "batch position"], batch: Batch, hook: Placed, number: int) -> None:
    """Change the keys from each edited token on."""
    if found := batch.of_condition(hook.condition):
        rows, part = found
        salt = keyed.mix(part.position, number)
        if hook.function.by_prompt:
            salt = keyed.mix(salt, part.known("place")[:, :1])
        keys[rows] += (salt * hook.function.selected(part)).cumsum(-1)


def _position_wise(info: ModelInfo, only_linear: bool) -> list[list[tuple[bool, nn.Module]]]:
    """For each block, the modules to share, and whether each belongs to the MLP."""

    def of_block(block: nn.Module) -> Iterator[tuple[bool, nn.Module]]:
        for name in ("mlp", "attn"):
            sublayer = getattr(block, name, None)
            if isinstance(sublayer, nn.Module) and name == "mlp" and not only_linear:
                yield True, sublayer
            elif isinstance(sublayer, nn.Module):
                yield from ((name == "mlp", part) for part in sublayer.modules() if is_linear(part))

    key = ("position-wise", only_linear)
    if key not in info.measured:
        info.measured[key] = [list(of_block(block)) for block in info.model.blocks]
    return info.measured[key]


def _plan(keys: Int[Tensor, "batch new"], wanted: Bool[Tensor, "batch new"]) -> _Plan:
    flat = "batch new -> (batch new)"
    places = einops.rearrange(wanted, flat).nonzero()[:, 0]
    distinct, inverse = einops.rearrange(keys, flat)[places].unique(return_inverse=True)
    sources = places.new_empty(len(distinct)).scatter_(0, inverse, places)
    spread = places.new_zeros(wanted.numel()).scatter_(0, places, inverse)
    spread = einops.rearrange(spread, "(batch new) -> batch new", batch=len(wanted))
    return _Plan(sources, spread)


def _sent(plans: list[_Plan], device: torch.device) -> list[_Plan]:
    """The plans on a device, after one transfer for all of them."""
    flat, shapes = einops.pack([part for plan in plans for part in plan], "*")
    parts = einops.unpack(flat.to(device), shapes, "*")
    return list(map(_Plan, parts[::2], parts[1::2]))


def _forward(plan: _Plan, forward: Any, stream: Float[Tensor, "*token d_in"], *args: Any, **kwargs: Any) -> Any:
    if stream.shape[:-1] != plan.spread.shape:  # An expert sees only the tokens that were routed to it.
        return forward(stream, *args, **kwargs)
    output = forward(plan.gather(stream), *args, **kwargs)
    return (plan.scatter(output[0]), *output[1:]) if isinstance(output, tuple) else plan.scatter(output)


def _linear(plan: _Plan, layer: Any, stream: Float[Tensor, "*token d_in"]) -> Float[Tensor, "*token d_out"]:
    if stream.shape[:-1] != plan.spread.shape:
        return linear(stream, weight_of(layer), layer.bias)
    return _SharedLinear.apply(stream, plan, layer)


class _SharedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, stream: Float[Tensor, "batch position d_in"], plan: _Plan, layer: Any
    ) -> Float[Tensor, "batch position d_out"]:
        context.layer = layer
        return plan.scatter(linear(plan.gather(stream), weight_of(layer), layer.bias))

    @staticmethod
    def backward(
        context: Any, gradient: Float[Tensor, "batch position d_out"]
    ) -> tuple[Float[Tensor, "batch position d_in"], None, None]:
        return input_gradient(gradient, weight_of(context.layer)), None, None
