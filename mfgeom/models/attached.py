"""The user's own code on a model: hooks of TransformerLens's and of PyTorch's, and `forward`s that were replaced."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from types import MethodType
from typing import Any

from torch import nn

from mfgeom.core import undo
from mfgeom.models.info import ModelInfo
from mfgeom.models.watch import Around

_LIBRARIES = ("mfgeom.", "transformer_lens.", "transformers.", "accelerate.", "peft.", "torch.nn.utils.")
_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
Entry = tuple[Any, str]
"""An object, and the name under which it keeps a table of hooks or a `forward`."""


def forward_hooks(info: ModelInfo) -> Iterator[tuple[Any, Any]]:
    """Each hook point and function of TransformerLens's forward hooks. The function is None if it cannot be seen."""
    for point in [point for point in info.distinct_points if point._forward_hooks]:
        if len(point.fwd_hooks) != len(point._forward_hooks):  # One of them was registered through PyTorch.
            yield point, None
            continue
        for function in (handle.user_hook for handle in point.fwd_hooks):
            # The bridge wraps each function in one that tracks whether it fires.
            is_tracker = getattr(function, "__qualname__", "").endswith("track.<locals>.tracked")
            yield point, function.__defaults__[0] if is_tracker else function


def other_hooks(info: ModelInfo) -> list[Entry]:
    """Everything else of the user's: backward hooks, PyTorch's hooks and replaced `forward`s."""
    found = [(point, name) for point in _with_hooks(info.distinct_points) for name in _TABLES[1:] if vars(point)[name]]
    found += [(nn.modules.module, f"_global{name}") for name in _TABLES if vars(nn.modules.module)[f"_global{name}"]]
    return list(dict.fromkeys([*found, *users_entries([info.model, *info.modules])]))


def is_hooked(info: ModelInfo) -> bool:
    """Whether anything of the user's could change what the model computes."""
    return any(forward_hooks(info)) or bool(other_hooks(info))


def users_entries(modules: Iterable[Any]) -> Iterator[Entry]:
    for module in _with_hooks(modules):
        own = vars(module)
        for name in _TABLES:
            if own[name] and not all(map(is_from_a_library, own[name].values())):
                yield module, name
        if "forward" in own and not _is_usual_forward(module, own["forward"]):
            yield module, "forward"


def is_from_a_library(function: Any) -> bool:
    """Whether mfgeom or a library under it attached this function, for work of its own."""
    code = getattr(function, "func", function)
    name = str(getattr(code, "__module__", None))
    # A user's wrapper may have copied the `__module__` of what it wraps, but it keeps its own globals.
    home = name if name.startswith("mfgeom.") else getattr(code, "__globals__", {}).get("__name__", name)
    return name.startswith(_LIBRARIES) and home.startswith(_LIBRARIES)


def set_aside(info: ModelInfo) -> None:
    """Take the user's hooks off until the scope ends. A trial must neither depend on them nor feed them."""
    for point, _ in list(forward_hooks(info)):
        undo.set_item(vars(point), "_forward_hooks", OrderedDict())
        undo.set_item(vars(point), "fwd_hooks", [])
    for owner, name in other_hooks(info):
        if name == "forward":
            undo.set_forward(owner, MethodType(type(owner).forward, owner))
        else:
            undo.set_attribute(owner, name, library_hooks(owner, name))


def library_hooks(owner: Any, table: str) -> OrderedDict[int, Any]:
    """A table of hooks without the user's. On a hook point, all of them are the user's."""
    hooks = () if type(owner).__name__ == "HookPoint" else vars(owner)[table].items()
    return OrderedDict((key, hook) for key, hook in hooks if is_from_a_library(hook))


def uncompiled(forward: Any) -> Any:
    """The function that `torch.compile` was given, or the function itself."""
    return getattr(forward, "_torchdynamo_orig_callable", forward)


def _with_hooks(modules: Iterable[Any]) -> Iterator[Any]:
    """A quick first look, since a model has thousands of modules and hook points."""
    for module in modules:
        own = module.__dict__
        if own[_TABLES[0]] or own[_TABLES[1]] or own[_TABLES[2]] or own[_TABLES[3]] or "forward" in own:
            yield module


def _is_usual_forward(module: Any, forward: Any) -> bool:
    forward = uncompiled(forward)
    if isinstance(forward, Around):
        return _is_usual_forward(module, forward.method)
    is_compiled_module = "_orig_mod" in module._modules
    return is_compiled_module or forward == MethodType(type(module).forward, module) or is_from_a_library(forward)
