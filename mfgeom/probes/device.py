"""Fitting on the model's device, for activations and directions that live on the CPU."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from mfgeom.core import undo
from mfgeom.core.errors import is_out_of_memory
from mfgeom.core.numerics import in_full_precision

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_this_thread = threading.local()


def fit_on(device: str) -> None:
    """Until the scope ends, mfgeom's estimators compute there. The user's own get tensors on the CPU."""
    undo.set_item(vars(_this_thread), "device", device)


def on_accelerator(estimator: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Send an estimator's tensors to the device that `fit_on` named, and bring its results back to the CPU.

    Tensors that are on an accelerator already stay there, and so do their results.
    """

    @wraps(estimator)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        device = getattr(_this_thread, "device", "cpu")
        is_placed = any(isinstance(value, Tensor) and not value.is_cpu for value in (*args, *kwargs.values()))
        if device != "cpu" and not is_placed:
            try:
                return _moved(estimator(*_moved(args, device), **_moved(kwargs, device)), "cpu")
            except RuntimeError as error:  # If the model has left no room, the CPU gives the same answer.
                if not is_out_of_memory(error):
                    raise
        return estimator(*args, **kwargs)

    return in_full_precision(run)


def _moved(value: Any, device: torch.device | str) -> Any:
    if isinstance(value, tuple):
        return tuple(_moved(part, device) for part in value)
    if isinstance(value, dict):
        return {name: _moved(part, device) for name, part in value.items()}
    return value.to(device) if isinstance(value, Tensor) else value
