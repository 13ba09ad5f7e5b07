"""Float32 arithmetic on weights that are stored in half precision.

In half precision any edit, however small, changes how later sums round, and that can move a log-probability by
more than a real effect does. Here each block's matrices are float32 only while the block runs, so the model as
a whole never takes float32's memory.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from mfgeom.engine.swap import forward_replaced
from mfgeom.models.info import ModelInfo


@contextmanager
def in_float32(info: ModelInfo) -> Iterator[None]:
    matrices = {block: [weight for weight in block.parameters() if weight.ndim > 1] for block in info.model.blocks}
    in_blocks = {id(weight) for own in matrices.values() for weight in own}
    cfg = info.model.cfg
    with ExitStack() as stack:
        stack.enter_context(_widened(weight for weight in info.kind.root.parameters() if id(weight) not in in_blocks))
        for block, own in matrices.items():
            stack.enter_context(forward_replaced(block, partial(_forward, block.forward, own)))
        if hasattr(cfg, "dtype"):  # TransformerLens casts some results to it.
            stack.callback(setattr, cfg, "dtype", cfg.dtype)
            cfg.dtype = torch.float32
        yield


def _forward(forward: Any, weights: list[nn.Parameter], *args: Any, **kwargs: Any) -> Any:
    with _widened(weights):
        return forward(*args, **kwargs)


@contextmanager
def _widened(weights: Iterable[nn.Parameter]) -> Iterator[None]:
    halves = [(weight, weight.data) for weight in weights if weight.dtype in (torch.bfloat16, torch.float16)]
    try:
        with torch.inference_mode(False):
            for weight, half in halves:
                weight.data = half.float()
        yield
    finally:
        for weight, half in halves:
            weight.data = half
