"""The quickest float32 matrix product on this CPU.

PyTorch sends float32 products to MKL, which leaves AVX-512 unused on AMD processors. oneDNN ships in the same
wheel, uses it, and is about twice as fast there at the same precision. The choice rests on the processor and not
on a timing, so that a machine always rounds the same way.
"""

from functools import cache

import torch
from jaxtyping import Float
from torch import Tensor


@cache
def onednn_is_quicker() -> bool:
    features: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    is_amd = features.get("sse4a")
    return bool(is_amd and features.get("avx512_f") and hasattr(torch.ops.mkldnn, "_linear_pointwise"))


def suits_onednn(tensor: Tensor) -> bool:
    """`torch.backends.mkldnn.enabled = False` turns it off."""
    plain = tensor.is_cpu and tensor.dtype == torch.float32
    return bool(plain and torch.backends.mkldnn.enabled and onednn_is_quicker())


def linear(
    x: Float[Tensor, "*batch d_in"], weight: Float[Tensor, "d_out d_in"], bias: Float[Tensor, " d_out"] | None = None
) -> Float[Tensor, "*batch d_out"]:
    """`torch.nn.functional.linear`, for passes that need no gradient."""
    if x.numel() and suits_onednn(x) and suits_onednn(weight):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return torch.nn.functional.linear(x, weight, bias)
