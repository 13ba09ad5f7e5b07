"""PyTorch's fused attention for long texts.

The bridge computes attention itself so that patterns can be hooked, which takes time and memory quadratic in a
text's length. When nothing is hooked there, one pass can run Hugging Face's own attention instead.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from mfgeom.engine.swap import forward_replaced
from mfgeom.models.info import ModelInfo

LONG = 128
"""Under this many tokens, attention is too small a part of the work to matter."""


def has_fused_attention(info: ModelInfo) -> bool:
    """The fused kernel has no soft cap, and a short trial could miss that."""
    if not info.is_bridge:
        return False
    plain = info.model.original_model
    return bool(plain._supports_sdpa) and not getattr(plain.config, "attn_logit_softcapping", None)


def is_attention_hooked(info: ModelInfo) -> bool:
    """The fused kernel would pass such a hook by."""
    return any(getattr(part, "fwd_hooks", None) for block in info.model.blocks for part in block.attn.modules())


@contextmanager
def fused_attention(info: ModelInfo) -> Iterator[None]:
    config = info.model.original_model.config
    with ExitStack() as stack:
        stack.callback(setattr, config, "_attn_implementation", config._attn_implementation)
        config._attn_implementation = "sdpa"
        for block in info.model.blocks:
            stack.enter_context(forward_replaced(block.attn, block.attn.original_component.forward))
        yield
