"""Computing each distinct position of a batch once.

In a causal model, texts with the same prefix have the same activations along it, and padding is never read.
MLPs and projections treat every position alone and are nearly all of the work, so for one pass they are fed
only the distinct real positions, and their outputs are spread back. Attention still sees the plain batch.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import einops
from jaxtyping import Bool, Int
from torch import Tensor, nn

from mfgeom.engine import keyed
from mfgeom.engine.batch import Layout
from mfgeom.engine.kernels import is_linear
from mfgeom.models.info import ModelInfo

WORTHWHILE = 0.97
"""With more than this share of distinct positions, copying costs more than it saves."""


class _Plan(NamedTuple):
    sources: Int[Tensor, " distinct"]
    """Flat positions to compute."""
    spread: Int[Tensor, "batch position"]
    """For every position, the computed one that it takes its value from."""


@contextmanager
def shared_positions(info: ModelInfo, layout: Layout, read_at_end: Bool[Tensor, "batch position"]) -> Iterator[None]:
    """Nothing attends to the last block's MLP, so that runs only for the positions that are `read_at_end`."""
    everywhere = _plan(layout, layout.real)
    blocks = list(info.model.blocks)
    with ExitStack() as stack:
        for block in blocks:
            for name, module in _position_wise(block):
                plan = _plan(layout, read_at_end) if name == "mlp" and block is blocks[-1] else everywhere
                if len(plan.sources) <= WORTHWHILE * layout.tokens.numel():
                    before = module.register_forward_pre_hook(partial(_gather, plan))
                    after = module.register_forward_hook(partial(_spread, plan), prepend=True)
                    stack.callback(before.remove)
                    stack.callback(after.remove)
        yield


def _position_wise(block: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(getattr(block, "mlp", None), nn.Module):
        yield "mlp", block.get_submodule("mlp")
    if isinstance(getattr(block, "attn", None), nn.Module):
        modules = block.get_submodule("attn").modules()
        yield from (("projection", part) for part in modules if is_linear(part))


def _plan(layout: Layout, wanted: Bool[Tensor, "batch position"]) -> _Plan:
    places = wanted.flatten().nonzero()[:, 0]
    keys = keyed.mix(keyed.position_keys(layout, 0), layout.condition[:, None]).flatten()[places]
    distinct, inverse = keys.unique(return_inverse=True)
    sources = places.new_empty(len(distinct)).scatter_(0, inverse, places)
    spread = places.new_zeros(wanted.numel()).scatter_(0, places, inverse)
    return _Plan(sources, spread.view(wanted.shape))


def _gather(plan: _Plan, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    flat = einops.rearrange(args[0], "batch position d -> (batch position) d")
    return (flat.index_select(0, plan.sources.to(flat.device))[None], *args[1:])


def _spread(plan: _Plan, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    computed = output[0] if isinstance(output, tuple) else output
    spread = nn.functional.embedding(plan.spread.to(computed.device), computed[0])
    return (spread, *output[1:]) if isinstance(output, tuple) else spread
