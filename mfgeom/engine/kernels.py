"""Quicker kernels for the same functions, in place for the length of one pass."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

from mfgeom.core import undo
from mfgeom.core.matmul import linear, packed_linear, suits_onednn

_SPELLED_OUT_GELU = ("transformers.activations", "NewGELUActivation")
"""GPT-2's activation, which takes eight passes over its input."""
PACKED_FOR_ROWS = 1024
"""oneDNN asks how many rows to expect. Its layout is as quick for any other number."""
PackedWeights = dict[nn.Module, Callable[..., Tensor]]


def use_quick_kernels(modules: Iterable[Any], packed: PackedWeights | None = None, widened: bool = False) -> None:
    """Until the scope ends. A module with a `forward` of its own, as offloaded ones have, is left alone.

    Args:
        modules: The model's modules.
        packed: Where to keep a second copy of each weight that is used, in oneDNN's own layout.
        widened: Whether half-precision weights will be float32 by the time that they are used.
    """
    for module in (leaf for leaf in modules if not leaf._modules and "forward" not in vars(leaf)):
        if _kind(module) == _SPELLED_OUT_GELU:
            undo.set_forward(module, partial(nn.functional.gelu, approximate="tanh"))
        elif is_linear(module) and (widened or suits_onednn(module.weight)):
            kernel = _linear if packed is None or widened else partial(_packed_linear, packed)
            undo.set_forward(module, partial(kernel, module))


def is_linear(module: nn.Module) -> bool:
    """A plain linear layer, or GPT-2's transposed one. Subclasses and offloaded layers may do something else."""
    is_plain = type(module) is nn.Linear or _kind(module) == ("transformers.pytorch_utils", "Conv1D")
    return is_plain and "_hf_hook" not in vars(module)


def weight_of(layer: Any) -> Float[Tensor, "d_out d_in"]:
    return layer.weight if type(layer) is nn.Linear else layer.weight.T


def _kind(module: nn.Module) -> tuple[str, str]:
    return type(module).__module__, type(module).__name__


def _linear(layer: Any, x: Float[Tensor, "*batch d_in"]) -> Float[Tensor, "*batch d_out"]:
    return linear(x, weight_of(layer), layer.bias)


def _packed_linear(packed: PackedWeights, layer: Any, x: Float[Tensor, "*batch d_in"]) -> Float[Tensor, "*batch d_out"]:
    if not x.numel():  # An expert may be given no token.
        return _linear(layer, x)
    if layer not in packed:
        packed[layer] = packed_linear(weight_of(layer), layer.bias, PACKED_FOR_ROWS)
    return packed[layer](x)
