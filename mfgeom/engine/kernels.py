"""Quicker kernels for the same functions, in place for the length of one pass."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

from mfgeom.core.matmul import linear, packed_linear, suits_onednn
from mfgeom.engine.swap import forward_replaced

_SPELLED_OUT_GELU = ("transformers.activations", "NewGELUActivation")
"""GPT-2's activation, which takes eight passes over its input."""


@contextmanager
def quick_kernels(modules: Iterable[Any], every_linear: bool = False, packed_for: int = 0) -> Iterator[None]:
    """A module with a `forward` of its own, as offloaded ones have, is left alone.

    Args:
        modules: The model's modules.
        every_linear: Replace linear layers even where that is no quicker.
        packed_for: Keep a second copy of each weight, laid out for many small products of this many rows.
    """
    with ExitStack() as stack:
        for module in (leaf for leaf in modules if "forward" not in vars(leaf)):
            if is_linear(module) and packed_for and suits_onednn(module.weight):
                packed = packed_linear(weight_of(module), module.bias, packed_for)
                stack.enter_context(forward_replaced(module, packed))
            elif is_linear(module) and (every_linear or suits_onednn(module.weight)):
                stack.enter_context(forward_replaced(module, partial(_linear, module)))
            elif _kind(module) == _SPELLED_OUT_GELU:
                stack.enter_context(forward_replaced(module, partial(nn.functional.gelu, approximate="tanh")))
        yield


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
