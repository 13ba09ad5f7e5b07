"""The PyTorch settings under which mfgeom computes, whatever the user's own are.

Autocast, TF32 and a default dtype of half precision would each change results without a word. So every public
function that computes with PyTorch turns them off, and puts the user's settings back when it returns.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

from mfgeom.core import undo

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]
    standard: tuple[Any, ...]
    """The values that need no change. Any other is replaced by the first of them."""


def _attribute(owner: Any, name: str, *standard: Any) -> _Setting:
    return _Setting(partial(getattr, owner, name), partial(setattr, owner, name), standard)


_SETTINGS = [
    _Setting(torch.get_default_dtype, torch.set_default_dtype, (torch.float32,)),
    _Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, ("highest",)),
    _attribute(torch.backends.cudnn, "allow_tf32", False),
    # From version 2.9 on, PyTorch has a second way to ask for TF32.
    _attribute(torch.backends.cuda.matmul, "fp32_precision", "ieee", "none"),
    _attribute(getattr(torch.backends.mkldnn, "matmul", None), "fp32_precision", "ieee", "none"),
]
"""These belong to the whole process. The first call to start changes them, and the last to end puts them back."""
_lock = threading.RLock()
_running: set[object] = set()
_users_values: dict[_Setting, Any] = {}


def in_full_precision(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run the function with float32 as the default dtype, the CPU as the default device, and no autocast or TF32."""

    @wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return undo.call(_standardised, function, args, kwargs)

    return run


def set_inference_mode(is_on: bool) -> None:
    """Until the scope ends. Unlike `torch.inference_mode`, this cannot be left on by an interrupt."""
    # The mode lasts as long as its guard does. The guard is made and stored in one step, which nothing can split.
    guards: list[Any] = []
    undo.later(guards.clear)
    guards.extend(map(torch._C._InferenceMode, [is_on]))


def _standardised(function: Callable[..., Result], args: Any, kwargs: Any) -> Result:
    _standardise_process()
    _standardise_thread()
    return function(*args, **kwargs)


def _standardise_process() -> None:
    this_call = object()
    undo.later(_restore_process, this_call)
    with _lock:
        _running.add(this_call)
        found = {}
        for setting in _SETTINGS:
            # An older PyTorch lacks the second way, and a newer one refuses to answer in the way that was not used.
            with suppress(AttributeError, RuntimeError):
                found[setting] = setting.get()
        if any(value not in setting.standard for setting, value in found.items()):
            for setting, value in found.items():
                _users_values.setdefault(setting, value)
                if value not in setting.standard:
                    setting.set(setting.standard[0])


def _restore_process(this_call: object) -> None:
    with _lock:
        _running.discard(this_call)
        if not _running:
            for setting, value in _users_values.items():
                if setting.get() != value:
                    setting.set(value)
            _users_values.clear()


def _standardise_thread() -> None:
    undo.later(torch.set_grad_enabled, torch.is_grad_enabled())
    for device in ("cpu", "cuda", "mps"):
        if torch.is_autocast_enabled(device):
            undo.later(torch.set_autocast_enabled, device, True)
            torch.set_autocast_enabled(device, False)
    if torch.get_default_device().type != "cpu":
        undo.enter(torch.device("cpu"))
