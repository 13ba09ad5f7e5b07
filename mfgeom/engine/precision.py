"""Float32 arithmetic on weights that are stored in half precision.

In half precision any edit, however small, changes how later sums round, and that can move a log-probability by
more than a real effect does. Here each block's matrices are float32 only while the block runs, so the model as
a whole never takes float32's memory.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from mfgeom.engine.swap import forward_replaced
from mfgeom.models.info import ModelInfo

_Slot = tuple[dict[str, Any], str]
"""A module's table of parameters or buffers, and a name in it. A device map swaps the tensors themselves."""


@contextmanager
def in_float32(info: ModelInfo, for_backward: bool = False) -> Iterator[None]:
    """Pass `for_backward` if autograd will keep what the blocks compute with."""
    matrices = {}
    for block in info.model.blocks:
        matrices[block] = [slot for slot in _slots(block) if _at(slot).ndim > 1]
    in_blocks = {id(_at(slot)) for own in matrices.values() for slot in own}
    cfg = info.model.cfg
    with ExitStack() as stack:
        stack.enter_context(_widened(slot for slot in _slots(info.kind.root) if id(_at(slot)) not in in_blocks))
        for block, own in matrices.items():
            stack.enter_context(forward_replaced(block, partial(_forward, block.forward, own, for_backward)))
        if hasattr(cfg, "dtype"):  # TransformerLens casts some results to it.
            stack.callback(setattr, cfg, "dtype", cfg.dtype)
            cfg.dtype = torch.float32
        yield


def _slots(module: nn.Module) -> Iterator[_Slot]:
    """Buffers count too: the bridge gives the unembedding one for a bias."""
    for part in module.modules():
        for table in (part._parameters, part._buffers):
            yield from ((table, name) for name, tensor in table.items() if tensor is not None)


def _at(slot: _Slot) -> Shaped[Tensor, "..."]:
    return slot[0][slot[1]]


def _forward(forward: Any, slots: list[_Slot], for_backward: bool, *args: Any, **kwargs: Any) -> Any:
    with _saved_narrow(slots) if for_backward else nullcontext(), _widened(slots):
        return forward(*args, **kwargs)


def _saved_narrow(slots: list[_Slot]) -> AbstractContextManager[Any]:
    """Autograd would keep every block's float32 copy. It gets the stored weight instead, to widen again later."""
    stored = {id(_at(slot)): _at(slot).data for slot in slots if not _at(slot).is_meta}

    def pack(tensor: Shaped[Tensor, "..."]) -> Callable[[], Shaped[Tensor, "..."]]:
        half = stored.get(id(tensor if tensor._base is None else tensor._base))
        if half is None or half.dtype == tensor.dtype:
            kept = tensor.detach()
            return lambda: kept
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: half.float().as_strided(*view)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())


@contextmanager
def _widened(slots: Iterable[_Slot]) -> Iterator[None]:
    halves = [(slot, _at(slot), _at(slot).data) for slot in slots if _at(slot).dtype in (torch.bfloat16, torch.float16)]
    try:
        with torch.inference_mode(False):
            for _, weight, _ in halves:
                weight.data = weight.data.float()
        yield
    finally:
        for (table, name), weight, half in halves:
            weight.data = half
            if half.is_meta:  # An offloaded weight was loaded as float32, and replaced by a blank of that type.
                table[name] = weight
