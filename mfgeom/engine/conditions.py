"""Attaching hooks for one pass. Several conditions share a batch, and each one's hooks see only its own rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool
from torch import Tensor

from mfgeom.core import undo
from mfgeom.core.errors import MfgeomError
from mfgeom.core.sites import hook_pattern
from mfgeom.engine.batch import Batch, ByToken, HookValue
from mfgeom.models.attached import forward_hooks, other_hooks
from mfgeom.models.info import ModelInfo
from mfgeom.models.text.rows import Row

HookFunction = Callable[..., HookValue | None]
Hook = tuple[str | Callable[[str], bool], HookFunction]
"""TransformerLens's own pair of a hook name and a function. A condition is a list of them."""


class TokenWise(ABC):
    """A hook function that changes each selected token by a rule of the text up to it, and no other token.

    Knowing that, the engine can still batch texts, and share what such an edit leaves alike.
    Under any other hook, each text runs alone.
    """

    by_prompt = False
    """Whether the rule also depends on which of the caller's prompts a row comes from."""

    @abstractmethod
    def selected(self, batch: Batch) -> Bool[Tensor, "batch position"]: ...

    @abstractmethod
    def __call__(self, stream: ByToken, hook: Any = None) -> ByToken: ...


class Placed(NamedTuple):
    """A hook function at its hook point."""

    point: Any
    """None for a hook of the user's that is not a forward hook on a hook point."""
    function: Any
    condition: int | None = None
    """None if it sees every row."""


def place(info: ModelInfo, hooks: Iterable[Hook], condition: int | None = None) -> list[Placed]:
    placed = []
    for name, function in hooks:
        names = [name] if isinstance(name, str) else list(filter(name, info.points))
        placed += [Placed(point, function, condition) for point in dict.fromkeys(map(info.point, names))]
    return placed


def users_hooks(info: ModelInfo) -> list[Placed]:
    """What is attached to the model already."""
    return [*(Placed(*hook) for hook in forward_hooks(info)), *(Placed(None, None) for _ in other_hooks(info))]


def are_known(hooks: Iterable[Placed | Hook]) -> bool:
    """Whether mfgeom knows what all of these hooks do, so that texts may share a batch under them."""
    return all(isinstance(hook[1], TokenWise) for hook in hooks)


def fired(info: ModelInfo, hooks: Iterable[Placed | Hook], rows: Sequence[Row]) -> Bool[np.ndarray, " row"] | None:
    """The rows in which a gated hook acts, of these or the user's. None if there is no such hook.

    A gate runs the model on prompts that are new to it, so this comes before a job's own passes.
    """
    functions = [hook[1] for hook in (*users_hooks(info), *hooks)]
    all_gates = dict.fromkeys(gates for function in functions if (gates := getattr(function, "gates", ())))
    each = [np.all([gate(info, rows) for gate in gates], axis=0) for gates in all_gates]
    return np.any(each, axis=0) if each else None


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


def attach(info: ModelInfo, hooks: Sequence[Placed]) -> set[Any]:
    """Until the scope ends, after the user's own hooks. Returns the hook points that have not yet fired."""
    by_point: dict[Any, dict[int | None, list[HookFunction]]] = {}
    for hook in hooks:
        by_point.setdefault(hook.point, {}).setdefault(hook.condition, []).append(hook.function)
    waiting = set(by_point)
    for point, own in by_point.items():
        function = partial(_dispatch, info, point, own, waiting)
        undo.later(_detach, point, function, set(point._forward_hooks))
        point.add_hook(function)
    return waiting


def require_fired(waiting: set[Any]) -> None:
    if waiting:
        point = next(iter(waiting))
        raise MfgeomError(f"The hook {point.name!r} never fired: the model does not pass it. Choose another site.")


def _detach(point: Any, function: HookFunction, earlier: set[int]) -> None:
    """An interrupt may have left the hook in PyTorch's table, and not yet in TransformerLens's list."""
    point.fwd_hooks[:] = [handle for handle in point.fwd_hooks if handle.user_hook is not function]
    for key in set(point._forward_hooks) - earlier - {handle.hook.id for handle in point.fwd_hooks}:
        del point._forward_hooks[key]


def _dispatch(
    info: ModelInfo,
    point: Any,
    by_condition: dict[int | None, list[HookFunction]],
    waiting: set[Any],
    stream: HookValue,
    hook: Any,
) -> HookValue:
    waiting.discard(point)
    if None in by_condition:
        return _through(by_condition[None], stream, hook)
    whole, result = info.batch, stream.clone()
    if len(stream) != len(whole):
        raise MfgeomError(f"The hook {hook.name!r} has no row for each text, so conditions cannot differ there.")
    for condition, functions in by_condition.items():
        if found := whole.of_condition(condition):
            rows, info.batch = found
            result[rows] = _through(functions, stream[rows], hook)
    info.batch = whole
    return result


def _through(functions: list[HookFunction], stream: HookValue, hook: Any) -> HookValue:
    for function in functions:
        changed = function(stream, hook=hook)
        stream = stream if changed is None else changed
    return stream
