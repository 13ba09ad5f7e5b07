"""A copy of a model's modules that shares its weights, so that TransformerLens can rewrite it at no cost."""

import copy
import warnings
from typing import Any

from torch import Tensor, nn

from mfgeom.core.errors import listing
from mfgeom.models.attached import library_hooks, users_entries


def borrow(model: Any) -> Any:
    """The copy has its own modules, config and `requires_grad` flags, over the same memory.

    The user's hooks and replaced `forward`s stay behind, and so does whatever `torch.compile` made.
    """
    shared: dict[int, Any] = {}
    for module in model.modules():
        values = [*module._parameters.values(), *module._buffers.values(), *vars(module).values()]
        for tensor in (value for value in values if isinstance(value, Tensor)):
            # A quantised weight is a subclass with state of its own, and is shared whole.
            is_plain = type(tensor) is nn.Parameter and not hasattr(tensor, "quant_state")
            shared.setdefault(id(tensor), nn.Parameter(tensor.detach(), tensor.requires_grad) if is_plain else tensor)
        placement = vars(module).get("_hf_hook")
        stores = [getattr(hook, "weights_map", None) for hook in getattr(placement, "hooks", [placement])]
        stores += [vars(module).get(name) for name in ("hf_quantizer", "quant_state")]
        shared |= {id(store): store for store in stores if store is not None}
    for module, name in users_entries(model.modules()):  # `deepcopy` takes what stands under an id for the copy.
        shared[id(vars(module)[name])] = False if name == "forward" else library_hooks(module, name)
    return _as_its_class_runs(copy.deepcopy(model, shared))


def warn_of_hooks(model: Any) -> None:
    names = {module: name or "the model itself" for name, module in model.named_modules()}
    if hooked := dict.fromkeys(names[module] for module, _ in users_entries(names)):
        warnings.warn(
            f"Your hooks on {listing(hooked, 3)} stay with your model. The model that `load_model` returns runs "
            "without them. To apply them there, attach them to it.",
            stacklevel=2,
        )


def _as_its_class_runs(module: Any) -> Any:
    """A `forward` that is not the class's own would go on calling the original model's modules."""
    module = module._modules.get("_orig_mod", module)
    vars(module).pop("_compiled_call_impl", None)
    is_device_maps = module in getattr(vars(module).get("forward"), "args", ())
    if not is_device_maps:
        vars(module).pop("forward", None)
    for name, child in module._modules.items():
        module._modules[name] = None if child is None else _as_its_class_runs(child)
    return module
