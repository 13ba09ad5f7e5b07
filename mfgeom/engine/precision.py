"""Float32 arithmetic on weights that are stored in half precision, and weights that take no gradients.

In half precision any edit, however small, changes how later sums round, and that can move a log-probability by
more than a real effect does. Here each block's matrices are float32 only while the block runs, so the model as
a whole never takes float32's memory.

The user's weights are never changed. For the length of a pass, copies take their places in the modules.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from mfgeom.core import undo
from mfgeom.core.numerics import set_inference_mode
from mfgeom.models.info import ModelInfo, modules_of

Weight = Shaped[Tensor, "..."]
_Slot = tuple[dict[str, Any], str]
"""A module's table of parameters or buffers, and a name in it."""


def freeze(info: ModelInfo) -> None:
    """No weight takes a gradient."""
    _replace((slot for slot in _slots(info.modules) if _at(slot).requires_grad), Tensor.detach)


def widen(info: ModelInfo, blocks: Iterable[Any], for_backward: bool) -> None:
    """Compute in float32, in these blocks and outside the blocks. Pass `for_backward` if autograd keeps the weights."""
    matrices = {
        block: [slot for slot in _slots(modules_of(block)) if _at(slot).ndim > 1] for block in info.model.blocks
    }
    in_blocks = {id(_at(slot)) for own in matrices.values() for slot in own}
    _widen([slot for slot in _slots(info.modules) if id(_at(slot)) not in in_blocks])
    for block in blocks:
        undo.set_forward(block, partial(_forward, block.forward, matrices[block], for_backward))
    if hasattr(info.model.cfg, "dtype"):  # TransformerLens casts some results to it.
        undo.set_attribute(info.model.cfg, "dtype", torch.float32)


def _slots(modules: Iterable[Any]) -> Iterator[_Slot]:
    """Buffers count too: the bridge gives the unembedding one for a bias."""
    for module in modules:
        for table in (module._parameters, module._buffers):
            yield from ((table, name) for name, tensor in table.items() if tensor is not None)


def _at(slot: _Slot) -> Weight:
    return slot[0][slot[1]]


def _replace(slots: Iterable[_Slot], copy_of: Callable[[Weight], Weight]) -> dict[int, Weight]:
    """Put a copy in each slot, one for all that share a weight. Returns the weights, by the ids of their copies."""
    weights = [(slot, _at(slot)) for slot in slots]
    copies: dict[int, Weight] = {}
    with undo.Scope():
        set_inference_mode(False)
        for _, weight in weights:
            if id(weight) not in copies:
                copy = copy_of(weight)
                copies[id(weight)] = nn.Parameter(copy, False) if isinstance(weight, nn.Parameter) else copy
    for (table, name), weight in weights:
        undo.set_item(table, name, copies[id(weight)])
    return {id(copies[id(weight)]): weight for _, weight in weights}


def _widen(slots: list[_Slot]) -> dict[int, Weight]:
    halves = (slot for slot in slots if _at(slot).dtype in (torch.bfloat16, torch.float16))
    return _replace(halves, lambda weight: weight.detach().float())


def _forward(forward: Any, slots: list[_Slot], for_backward: bool, *args: Any, **kwargs: Any) -> Any:
    with undo.Scope():
        stored = _widen(slots)
        if for_backward:
            undo.enter(torch.autograd.graph.saved_tensors_hooks(partial(_saved, stored), lambda load: load()))
        return forward(*args, **kwargs)


def _saved(stored: dict[int, Weight], tensor: Weight) -> Callable[[], Weight]:
    """Autograd would keep every block's float32 copy. It gets the stored weight instead, to widen again later."""
    half = stored.get(id(tensor if tensor._base is None else tensor._base))
    if half is None or half.is_meta:
        return partial(_unchanged, tensor.detach(), tensor._version)
    view = tensor.shape, tensor.stride(), tensor.storage_offset()
    return lambda: half.detach().float().as_strided(*view)


def _unchanged(tensor: Weight, version: int) -> Weight:
    """Autograd makes this check by itself, except on tensors that a hook has saved."""
    if tensor._version != version:
        raise RuntimeError("A tensor that the gradient needs has been changed in place.")
    return tensor
