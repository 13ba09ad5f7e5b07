"""Quicker kernels for the same functions, in place for the length of one pass."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from mfgeom.core.matmul import linear, suits_onednn
from mfgeom.engine.swap import forward_replaced

_SPELLED_OUT_GELU = ("transformers.activations", "NewGELUActivation")
"""GPT-2's activation, which takes eight passes over its input."""


@contextmanager
def quick_kernels(modules: Iterable[Any]) -> Iterator[None]:
    """A module with a `forward` of its own, as offloaded ones have, is left alone."""
    with ExitStack() as stack:
        for module in (leaf for leaf in modules if "forward" not in vars(leaf)):
            if is_linear(module) and suits_onednn(module.weight):
                stack.enter_context(forward_replaced(module, partial(_linear, module)))
            elif _kind(module) == _SPELLED_OUT_GELU:
                stack.enter_context(forward_replaced(module, partial(nn.functional.gelu, approximate="tanh")))
        yield


def is_linear(module: nn.Module) -> bool:
    """A plain linear layer, or GPT-2's transposed one. Subclasses may compute something else."""
    return type(module) is nn.Linear or _kind(module) == ("transformers.pytorch_utils", "Conv1D")


def _kind(module: nn.Module) -> tuple[str, str]:
    return type(module).__module__, type(module).__name__


def _linear(layer: Any, x: Tensor) -> Tensor:
    return linear(x, layer.weight if type(layer) is nn.Linear else layer.weight.T, layer.bias)
