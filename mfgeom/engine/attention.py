"""PyTorch's fused attention.

The bridge computes attention itself so that patterns can be hooked, which takes time and memory quadratic in a
text's length, and copies grouped keys. When nothing is hooked there, a pass can run Transformers' own instead.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import einops
from jaxtyping import Float, Shaped
from torch import Tensor

from mfgeom.engine.swap import forward_replaced
from mfgeom.models.info import ModelInfo


def has_fused_attention(info: ModelInfo) -> bool:
    """The fused kernel has no soft cap, and a short trial could miss that."""
    architecture = info.kind.architecture
    supported = architecture is not None and getattr(info.kind.root, "_supports_sdpa", False)
    return bool(supported) and not getattr(architecture, "attn_logit_softcapping", None)


@contextmanager
def fused_attention(info: ModelInfo) -> Iterator[None]:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    config = info.kind.architecture
    with ExitStack() as stack:
        stack.callback(setattr, config, "_attn_implementation", config._attn_implementation)
        config._attn_implementation = "sdpa"
        theirs = ALL_ATTENTION_FUNCTIONS["sdpa"]
        stack.callback(ALL_ATTENTION_FUNCTIONS.__setitem__, "sdpa", theirs)
        ALL_ATTENTION_FUNCTIONS["sdpa"] = partial(_grouped, theirs)
        for block in info.model.blocks:
            stack.enter_context(forward_replaced(block.attn, block.attn.original_component.forward))
        yield


def _grouped(
    attend: Callable[..., Any],
    module: Any,
    query: Float[Tensor, "batch head new d_head"],
    key: Float[Tensor, "batch key_head position d_head"],
    value: Float[Tensor, "batch key_head position d_value"],
    attention_mask: Shaped[Tensor, "..."] | None = None,
    **options: Any,
) -> Any:
    """Under a mask, Transformers copies the keys for each head that shares them. Here those heads are more queries."""
    group = query.shape[1] // key.shape[1]
    is_same_for_all_heads = attention_mask is not None and attention_mask.shape[1:3] == (1, query.shape[2])
    if group == 1 or not is_same_for_all_heads or options.get("position_bias") is not None:
        return attend(module, query, key, value, attention_mask, **options)
    queries = einops.rearrange(query, "batch (key_head group) new d -> batch key_head (group new) d", group=group)
    mask = einops.repeat(attention_mask, "batch 1 new position -> batch 1 (group new) position", group=group)
    # With no module to tell it of groups, it copies nothing.
    output, weights = attend(None, queries, key, value, mask, **options)
    pattern = "batch (group new) key_head d -> batch new (key_head group) d"
    return einops.rearrange(output, pattern, group=group), weights
