"""Running a block's own Transformers modules, without the bridge's wrappers around them.

The wrappers only fire hook points, and on a short text they take a quarter of the time. So in a block with no hook
inside, the modules take their wrappers' places for one pass.
"""

from collections.abc import Collection, Iterator
from typing import Any

from mfgeom.core import undo
from mfgeom.models.info import ModelInfo
from mfgeom.models.kinds import Bridge

_Wrapped = tuple[dict[str, Any], str, Any]
"""A module's table of children, a name in it, and the wrapper that stands under that name."""


def has_wrappers(info: ModelInfo) -> bool:
    """With processed weights, the wrappers also compute differently from the modules."""
    return isinstance(info.kind, Bridge) and not info.kind.is_processed


def unwrap(info: ModelInfo, hooked_blocks: Collection[int], attention: bool) -> dict[Any, Any]:
    """Until the scope ends. Returns the module that now stands for each wrapper.

    The wrapper of the `attention` goes only if that is fused, since it otherwise computes the attention itself.
    """
    if ("wrapped", attention) not in info.measured:
        found = [_wrapped(block.original_component, block, attention) for block in info.model.blocks]
        info.measured["wrapped", attention] = list(map(list, found))
    modules = {}
    for block, own in enumerate(info.measured["wrapped", attention]):
        for table, name, wrapper in () if block in hooked_blocks else own:
            modules[wrapper] = wrapper.original_component
            undo.set_item(table, name, modules[wrapper])
    return modules


def _wrapped(parent: Any, block: Any, attention: bool) -> Iterator[_Wrapped]:
    """A wrapper that has cut a joint projection apart must stay, with all that it holds."""
    for name, child in parent._modules.items():
        if child is None or any(key.startswith("split_") for key in vars(child)):
            continue
        module = child._modules.get("_original_component")
        if module is not None and (attention or child is not block._modules.get("attn")):
            yield parent._modules, name, child
            yield from _wrapped(module, block, attention)
        elif module is None:
            yield from _wrapped(child, block, attention)
