"""Temporary changes to a model or to PyTorch's settings, which are undone even after Ctrl-C.

Ctrl-C can land between any two lines, the lines of a clean-up included. Three rules make that harmless.

1. Each change is written to this thread's log before it is made.
2. Undoing a change twice, or undoing one that was never made, does no harm.
3. `call` goes through the log a second time, in case the first time was interrupted.
"""

import threading
from collections.abc import Callable, MutableMapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

Result = TypeVar("Result")


class _Log(threading.local):
    def __init__(self) -> None:
        self.steps: list[Callable[[], object]] = []


_log = _Log()


class Scope:
    """A `with` block at whose end the changes made inside it are undone, the latest first."""

    def __init__(self) -> None:
        self._start = len(_log.steps)

    def __enter__(self) -> "Scope":
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def undo(self) -> None:
        steps = _log.steps
        while len(steps) > self._start:
            steps[-1]()
            steps.pop()


def call(work: Callable[..., Result], *args: Any) -> Result:
    """Call `work`, and then undo its changes, those of any `Scope` that an interrupt cut short included."""
    scope = Scope()
    try:
        with scope:
            return work(*args)
    finally:
        scope.undo()


def later(step: Callable[..., object], *args: Any) -> None:
    """Log the step that undoes a change which the caller is about to make."""
    _log.steps.append(partial(step, *args))


def set_item(table: MutableMapping[Any, Any], key: Any, value: Any) -> None:
    if key in table:
        later(table.__setitem__, key, table[key])
    else:
        later(table.pop, key, None)
    table[key] = value


def set_attribute(owner: Any, name: str, value: Any) -> None:
    later(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def set_forward(module: Any, forward: Callable[..., Any]) -> None:
    set_item(vars(module), "forward", forward)


def enter(context: AbstractContextManager[Any]) -> None:
    """Enter another library's context until the scope ends. It is left at most once."""
    entered: list[AbstractContextManager[Any]] = []
    later(lambda: entered and entered.pop().__exit__(None, None, None))
    context.__enter__()
    entered.append(context)
