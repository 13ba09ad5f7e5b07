"""PyTorch's fused attention.

The bridge computes attention itself so that patterns can be hooked, which takes time and memory quadratic in a
text's length, and copies grouped keys. When nothing is hooked there, a pass can run Transformers' own instead.
"""

from functools import cache
from typing import Any

import einops
import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from mfgeom.core import undo
from mfgeom.models.info import ModelInfo

ROWS_WORTH_PRODUCTS = 3


def has_fused_attention(info: ModelInfo) -> bool:
    """The fused kernel has no soft cap, and a short trial could miss that.

    Where the bridge has cut a joint projection apart, as in GPT-2 and Pythia, Transformers' attention cannot run.
    """
    architecture = info.kind.architecture
    supported = architecture is not None and getattr(info.kind.root, "_supports_sdpa", False)
    is_cut = any("split_qkv_matrix" in vars(module) for module in info.modules)
    return bool(supported) and not is_cut and not getattr(architecture, "attn_logit_softcapping", None)


def fuse_attention(info: ModelInfo) -> None:
    takes_any_function = getattr(info.kind.root, "_supports_attention_backend", False)
    undo.set_attribute(info.kind.architecture, "_attn_implementation", _our_name() if takes_any_function else "sdpa")
    for block in info.model.blocks:
        if "attn" in block._modules:
            undo.set_forward(block.attn, block.attn.original_component.forward)


@cache
def _our_name() -> str:
    """Our function is registered under a name of its own, so other models in the process never meet it."""
    from transformers import AttentionInterface, AttentionMaskInterface

    name = "mfgeom_sdpa"
    AttentionInterface.register(name, _attend)
    AttentionMaskInterface.register(name, AttentionMaskInterface()["sdpa"])
    return name


def _attend(
    module: Any,
    query: Float[Tensor, "batch head new d_head"],
    key: Float[Tensor, "batch key_head position d_head"],
    value: Float[Tensor, "batch key_head position d_value"],
    attention_mask: Shaped[Tensor, "..."] | None = None,
    **options: Any,
) -> Any:
    """Transformers' fused attention, with a quicker way to let a group of heads share its keys."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward as attend

    group = query.shape[1] // key.shape[1]
    if group == 1 or options.get("position_bias") is not None:
        return attend(module, query, key, value, attention_mask, **options)
    is_plain = options.get("scaling") and not options.get("dropout") and query.dtype == torch.float32
    if is_plain and query.is_cpu and query.shape[2] == 1 and len(query) >= ROWS_WORTH_PRODUCTS:
        return _one_step(query * options["scaling"], key, value, attention_mask), None
    # Below, `attend` gets no module, so that it knows of no groups.
    if attention_mask is not None and attention_mask.shape[1:3] == (1, query.shape[2]):
        # Under a mask, Transformers would copy the keys for each head. Here a group's heads are more queries.
        queries = einops.rearrange(query, "batch (key_head group) new d -> batch key_head (group new) d", group=group)
        mask = einops.repeat(attention_mask, "batch 1 new position -> batch 1 (group new) position", group=group)
        output, weights = attend(None, queries, key, value, mask, **options)
        pattern = "batch (group new) key_head d -> batch new (key_head group) d"
        return einops.rearrange(output, pattern, group=group), weights
    if query.dtype == torch.float32 and not query.is_cpu:
        # In float32, CUDA has only its quadratic kernel for grouped keys, so there the keys are copied.
        pattern = "batch key_head position d -> batch (key_head group) position d"
        keys, values = (einops.repeat(part, pattern, group=group) for part in (key, value))
        return attend(None, query, keys, values, attention_mask, **options)
    return attend(module, query, key, value, attention_mask, **options)


def _one_step(
    query: Float[Tensor, "batch head 1 d_head"],
    key: Float[Tensor, "batch key_head position d_head"],
    value: Float[Tensor, "batch key_head position d_value"],
    mask: Shaped[Tensor, "..."] | None,
) -> Float[Tensor, "batch 1 head d_value"]:
    """For one new token a row, two batched products are quicker on a CPU than the fused kernel."""
    queries = einops.rearrange(query, "batch (key_head group) 1 d -> batch key_head d group", key_head=key.shape[1])
    scores = (key @ queries).mT
    if mask is not None:
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return einops.rearrange(scores.softmax(-1) @ value, "batch key_head group d -> batch 1 (key_head group) d")
