"""PyTorch's fused attention.

The bridge computes attention itself so that patterns can be hooked, which takes time and memory quadratic in a
text's length, and copies grouped keys. When nothing is hooked there, a pass can run Transformers' own instead.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from mfgeom.engine.swap import forward_replaced
from mfgeom.models.info import ModelInfo


def has_fused_attention(info: ModelInfo) -> bool:
    """The fused kernel has no soft cap, and a short trial could miss that."""
    architecture = info.kind.architecture
    supported = architecture is not None and getattr(info.kind.root, "_supports_sdpa", False)
    return bool(supported) and not getattr(architecture, "attn_logit_softcapping", None)


@contextmanager
def fused_attention(info: ModelInfo) -> Iterator[None]:
    config = info.kind.architecture
    with ExitStack() as stack:
        stack.callback(setattr, config, "_attn_implementation", config._attn_implementation)
        config._attn_implementation = "sdpa"
        for block in info.model.blocks:
            stack.enter_context(forward_replaced(block.attn, block.attn.original_component.forward))
        yield
