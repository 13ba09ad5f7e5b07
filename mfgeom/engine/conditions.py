"""Attaching hooks for one pass. Several conditions share a batch, and each one's hooks see only its own rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool
from torch import Tensor

from mfgeom.core.errors import MfgeomError
from mfgeom.core.sites import hook_pattern
from mfgeom.engine.batch import Batch, ByToken, HookValue
from mfgeom.models.info import ModelInfo

HookFunction = Callable[..., HookValue | None]
Hook = tuple[str | Callable[[str], bool], HookFunction]
"""TransformerLens's own pair of a hook name and a function. A condition is a list of them."""


class TokenWise(ABC):
    """A hook function that changes each selected token by a rule of the text up to it, and no other token.

    Knowing that, the engine can still share what such an edit leaves alike.
    """

    @abstractmethod
    def selected(self, batch: Batch) -> Bool[Tensor, "batch position"]: ...

    @abstractmethod
    def __call__(self, stream: ByToken, hook: Any = None) -> ByToken: ...


class Placed(NamedTuple):
    """A hook function at its hook point."""

    point: Any
    function: HookFunction
    condition: int | None = None
    """None if it sees every row."""


def place(info: ModelInfo, hooks: Iterable[Hook], condition: int | None = None) -> list[Placed]:
    placed = []
    for name, function in hooks:
        names = [name] if isinstance(name, str) else list(filter(name, info.points))
        placed += [Placed(point, function, condition) for point in dict.fromkeys(map(info.point, names))]
    return placed


def users_hooks(info: ModelInfo) -> list[Placed]:
    """What is attached to the model already. The bridge wraps each function in one that tracks its firing."""
    placed = []
    for point in info.hooked_points():
        functions: list[Any] = [handle.user_hook for handle in point.fwd_hooks]
        # A hook that bypassed TransformerLens is not in its list, and nothing is known of it.
        if len(functions) != len(point._forward_hooks):
            functions = [_unknown]
        for function in functions:
            is_tracker = getattr(function, "__qualname__", "").endswith("track.<locals>.tracked")
            placed.append(Placed(point, function.__defaults__[0] if is_tracker else function or _unknown))
    return placed


def first_block_after(info: ModelInfo, point: Any) -> int:
    """The first block that an edit at this point changes, in whole or in part."""
    name = str(point.name)
    if not name.startswith("blocks."):
        return len(info.layers) if name.startswith(("ln_final", "unembed", "hook_unembed")) else 0
    block = int(name.split(".")[1])
    return block + 1 if point is stream_point(info, block, "resid_post") else block


def is_between_blocks(info: ModelInfo, point: Any) -> bool:
    if not str(point.name).startswith("blocks."):
        return True
    block = int(point.name.split(".")[1])
    return any(point is stream_point(info, block, site) for site in ("resid_pre", "resid_post"))


def stream_point(info: ModelInfo, block: int, site: str) -> Any:
    return info.points.get(hook_pattern(site).format(layer=block))


@contextmanager
def attached(info: ModelInfo, hooks: Sequence[Placed]) -> Iterator[set[Any]]:
    """Ours come after the user's, and only ours are removed. Yields the hook points that have not yet fired."""
    by_point: dict[Any, list[Placed]] = {}
    for hook in hooks:
        by_point.setdefault(hook.point, []).append(hook)
    waiting, handles = set(by_point), []
    try:
        for point, own in by_point.items():
            point.add_hook(partial(_dispatch, info, own, waiting))
            handles.append((point, point.fwd_hooks[-1]))
        yield waiting
    finally:
        for point, handle in handles:
            handle.hook.remove()
            point.fwd_hooks[:] = [other for other in point.fwd_hooks if other is not handle]


def require_fired(waiting: set[Any]) -> None:
    if waiting:
        point = next(iter(waiting))
        raise MfgeomError(f"The hook {point.name!r} never fired: the model does not pass it. Choose another site.")


def _dispatch(info: ModelInfo, hooks: list[Placed], waiting: set[Any], stream: HookValue, hook: Any) -> HookValue:
    waiting.discard(hooks[0].point)
    if all(placed.condition is None for placed in hooks):
        return _through(hooks, stream, hook)
    whole = info.batch
    if len(stream) != len(whole):
        raise MfgeomError(f"The hook {hook.name!r} has no row for each text, so conditions cannot differ there.")
    own: dict[int | None, list[Placed]] = {}
    for placed in hooks:
        own.setdefault(placed.condition, []).append(placed)
    parts = []
    try:
        for condition, (rows, info.batch) in whole.by_condition().items():
            parts.append(_through(own.get(condition, []), stream[rows], hook))
    finally:
        info.batch = whole
    return torch.cat(parts)


def _through(hooks: list[Placed], stream: HookValue, hook: Any) -> HookValue:
    for placed in hooks:
        changed = placed.function(stream, hook=hook)
        stream = stream if changed is None else changed
    return stream


def _unknown(stream: HookValue, hook: Any) -> None:
    """Stands for a hook whose function cannot be seen."""
