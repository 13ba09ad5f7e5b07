"""Fitting on the accelerator, for activations and directions that live on the CPU."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def probe_device() -> torch.device:
    """CUDA if there is one. Never MPS, which can give wrong results without an error."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def on_accelerator(estimator: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Send an estimator's tensors to `probe_device()`, and bring its results back to the CPU.

    Tensors that are on an accelerator already stay there, and so do their results.
    """

    @wraps(estimator)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        device = probe_device()
        is_placed = any(isinstance(value, Tensor) and not value.is_cpu for value in (*args, *kwargs.values()))
        if device.type != "cpu" and not is_placed:
            # If the model has left no room, the CPU gives the same answer.
            with suppress(torch.OutOfMemoryError):
                return _moved(estimator(*_moved(args, device), **_moved(kwargs, device)), "cpu")
        return estimator(*args, **kwargs)

    return run


def _moved(value: Any, device: torch.device | str) -> Any:
    if isinstance(value, tuple):
        return tuple(_moved(part, device) for part in value)
    if isinstance(value, dict):
        return {name: _moved(part, device) for name, part in value.items()}
    return value.to(device) if isinstance(value, Tensor) else value
