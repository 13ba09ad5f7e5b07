"""The quickest float32 matrix product on this CPU.

PyTorch sends float32 products to MKL, which leaves AVX-512 unused on AMD processors. oneDNN ships in the same
wheel, uses it, and is about twice as fast there at the same precision. The choice rests on the processor and not
on a timing, so that a machine always rounds the same way.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import einops
import torch
from jaxtyping import Float, Shaped
from torch import Tensor

ROWS_WORTH_A_COPY = 256
MOST_THREADS = 8
"""With more cores than this, `in_threads` uses no threads: they would wait on Python's interpreter lock."""


@cache
def onednn_is_quicker() -> bool:
    features: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    is_amd = features.get("sse4a")
    return bool(is_amd and features.get("avx512_f") and hasattr(torch.ops.mkldnn, "_linear_pointwise"))


def suits_onednn(tensor: Shaped[Tensor, "..."]) -> bool:
    """Whether this tensor's products go to oneDNN. `torch.backends.mkldnn.enabled = False` turns that off."""
    plain = tensor.is_cpu and tensor.dtype == torch.float32
    return bool(plain and torch.backends.mkldnn.enabled and onednn_is_quicker())


def linear(
    x: Float[Tensor, "*batch d_in"], weight: Float[Tensor, "d_out d_in"], bias: Float[Tensor, " d_out"] | None = None
) -> Float[Tensor, "*batch d_out"]:
    """`torch.nn.functional.linear`."""
    if torch.is_grad_enabled() and any(part is not None and part.requires_grad for part in (weight, bias)):
        return torch.nn.functional.linear(x, weight, bias)
    if torch.is_grad_enabled() and x.requires_grad:
        return _FrozenLinear.apply(x, weight, bias)
    # On a slice of a larger matrix, such as GPT-2's joint QKV, oneDNN is a thousand times slower than on a copy.
    is_dense = weight.is_contiguous() or weight.T.is_contiguous()
    fewest_rows = 1 if is_dense else ROWS_WORTH_A_COPY
    if not (suits_onednn(x) and suits_onednn(weight)) or x.shape[:-1].numel() < fewest_rows:
        return torch.nn.functional.linear(x, weight, bias)
    weight = weight if is_dense else weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


def packed_linear(
    weight: Float[Tensor, "d_out d_in"], bias: Float[Tensor, " d_out"] | None, rows: int
) -> Callable[[Float[Tensor, "*batch d_in"]], Float[Tensor, "*batch d_out"]]:
    """`linear` with a copy of the weight in oneDNN's own layout, which it would otherwise make on every call."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), rows)
    bias = None if bias is None else bias.detach().contiguous()
    return lambda x: torch.ops.mkldnn._linear_pointwise(x.contiguous(), packed, bias, "none", [], "")


class _FrozenLinear(torch.autograd.Function):
    """A layer that passes gradients through and takes none, as under LoRA."""

    @staticmethod
    def forward(
        context: Any,
        x: Float[Tensor, "*batch d_in"],
        weight: Float[Tensor, "d_out d_in"],
        bias: Float[Tensor, " d_out"] | None,
    ) -> Float[Tensor, "*batch d_out"]:
        context.save_for_backward(weight)
        return linear(x, weight, bias)

    @staticmethod
    def backward(
        context: Any, gradient: Float[Tensor, "*batch d_out"]
    ) -> tuple[Float[Tensor, "*batch d_in"], None, None]:
        return input_gradient(gradient, context.saved_tensors[0]), None, None


def input_gradient(
    gradient: Float[Tensor, "*batch d_out"], weight: Float[Tensor, "d_out d_in"]
) -> Float[Tensor, "*batch d_in"]:
    """A linear layer's backward pass. The gradient of one head is zero outside its own columns, which are skipped."""
    flat = einops.rearrange(gradient, "... d_out -> (...) d_out")
    # The last column and the first settle it for a dense gradient. On an accelerator, asking would mean waiting.
    if flat.is_cpu and flat.numel() and not (flat[:, 0].any() and flat[:, -1].any()):
        used = flat.abs().sum(0).nonzero()[:, 0].tolist() or [0]
        columns = slice(used[0], used[-1] + 1)
        gradient, weight = gradient[..., columns], weight[columns]
    return linear(gradient, weight.T.to(gradient.dtype))


def in_threads(work: Callable[[Any], None], parts: Sequence[Any]) -> None:
    """Give each core its own parts, whose products are too small to gain much from splitting each one."""
    cores, mode = torch.get_num_threads(), torch.is_inference_mode_enabled()

    def run(part: Any) -> None:
        with torch.inference_mode(mode):
            work(part)

    if not 1 < cores <= min(len(parts), MOST_THREADS):
        for part in parts:
            work(part)
        return
    try:
        with ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            list(pool.map(run, parts))
    finally:
        torch.set_num_threads(cores)
