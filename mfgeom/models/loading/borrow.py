"""A copy of a model's modules that shares its weights, so that TransformerLens can rewrite it at no cost."""

import copy
from typing import Any

from torch import Tensor, nn


def borrow(model: Any) -> Any:
    """The copy has its own modules, config and `requires_grad` flags, over the same memory."""
    shared: dict[int, Any] = {}
    for module in model.modules():
        values = [*module._parameters.values(), *module._buffers.values(), *vars(module).values()]
        for tensor in (value for value in values if isinstance(value, Tensor)):
            # A quantised weight is a subclass with state of its own, and is shared whole.
            is_plain = type(tensor) is nn.Parameter and not hasattr(tensor, "quant_state")
            shared.setdefault(id(tensor), nn.Parameter(tensor.data, tensor.requires_grad) if is_plain else tensor)
        placement = vars(module).get("_hf_hook")
        stores = [getattr(hook, "weights_map", None) for hook in getattr(placement, "hooks", [placement])]
        stores += [vars(module).get(name) for name in ("hf_quantizer", "quant_state")]
        shared |= {id(store): store for store in stores if store is not None}
    return copy.deepcopy(model, shared)
