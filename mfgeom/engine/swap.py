"""Swapping a module's `forward` for the length of one pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def forward_replaced(module: Any, forward: Any) -> Iterator[None]:
    """accelerate keeps its own `forward` on the instance, so put back whatever was there."""
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        if own is None:
            del vars(module)["forward"]
        else:
            vars(module)["forward"] = own
