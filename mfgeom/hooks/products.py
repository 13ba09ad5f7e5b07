"""Running a model's linear layers through the quickest matrix product, for the length of one pass."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from mfgeom.core.matmul import linear, suits_onednn
from mfgeom.hooks.info import ModelInfo
from mfgeom.hooks.patching import forward_replaced


@contextmanager
def quick_products(info: ModelInfo) -> Iterator[None]:
    """A layer with a `forward` of its own, as offloaded ones have, is left alone."""
    with ExitStack() as stack:
        for layer in info.linear_layers:
            if "forward" not in vars(layer) and suits_onednn(layer.weight):
                stack.enter_context(forward_replaced(layer, partial(_forward, layer)))
        yield


def _forward(layer: Any, x: Tensor) -> Tensor:
    return linear(x, layer.weight.T if type(layer).__name__ == "Conv1D" else layer.weight, layer.bias)
