"""Watching the user's own calls to a model, so that edits know which positions they see.

TransformerLens hands a hook only a tensor. A `Watcher` notes the tokens and padding of the call in progress.
What came before a cached step is known only from the `generate` call that the step belongs to, or from a note
left on its cache, and never from whichever call came last. What cannot be known is None.

The watcher also holds the lock by which threads take turns on the model.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import einops
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from mfgeom.core import undo
from mfgeom.core.errors import MfgeomError

Result = TypeVar("Result")
_NOTE = "_mfgeom_note"
REENTERED = (
    "A hook called the model, or mfgeom on it, in the middle of that model's own pass, so the two passes would mix. "
    "Compute what the hook needs beforehand, or call a second copy of the model. A metric or a judge may call it."
)


@dataclass(eq=False)
class Call:
    """One forward pass, with the tokens that earlier passes left in its cache."""

    tokens: Int[Tensor, "batch position"] | None
    real: Bool[Tensor, "batch position"] | None
    prompt_columns: int | None
    """How many leading columns hold the prompts and their padding."""
    may_go_on: bool = False
    """Whether more tokens may follow."""
    batch: Any = None
    """The engine's view of this call, once an edit has asked for it."""


@dataclass(eq=False)
class Generation:
    prompt_columns: int | None = None
    tokens: Int[Tensor, "batch position"] | None = None
    """Every token so far."""
    mask: Shaped[Tensor, "..."] | None = None
    by_transformers: bool = False
    """Transformers tells us each step's whole text. TransformerLens's own loops only ever append."""


class Watcher:
    def __init__(self, pad_id: int | None = None) -> None:
        self.call: Call | None = None
        self.generation: Generation | None = None
        self.pad_id = pad_id
        self.is_resting = False
        """True during mfgeom's own passes, whose batches know their rows already."""
        self._lock: Any = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets a lock of its own."""
        return Watcher, (self.pad_id,)

    def take_turn(self) -> bool:
        """Keep other threads off the model until the scope ends. False if this thread had it already."""
        if self._lock._is_owned():
            return False
        undo.later(self._release)
        self._lock.acquire()
        return True

    def out_of_turn(self, work: Callable[[], Result]) -> Result:
        """Let other threads use the model while `work` runs, since `work` may be waiting for them."""
        if not self._lock._is_owned():
            return work()
        self._lock.release()
        try:
            return work()
        finally:
            self._lock.acquire()

    def _release(self) -> None:
        with suppress(RuntimeError):  # An interrupt may have come before the lock was taken.
            self._lock.release()

    def open(self) -> None:
        """Start a forward pass, which lasts until the scope ends. It may be one that a hook makes inside another."""
        if self.call is not None:
            undo.set_attribute(self, "generation", None)
        undo.set_attribute(self, "call", None)

    def begin(self, inputs: Shaped[Tensor, "batch new ..."], mask: Any, cache: Any = None, cached: int = 0) -> None:
        """Note a pass over `inputs`, which are token ids or their embeddings."""
        tokens = None if inputs.is_floating_point() else inputs
        mask = getattr(inputs, _NOTE, None) if mask is None else mask
        shape: tuple[int, ...] = (len(inputs), cached + inputs.shape[1])
        generation = self.generation
        if generation is not None and generation.tokens is not None and generation.tokens.shape == shape:
            mask = mask if generation.mask is None else generation.mask
            self.call = Call(generation.tokens, _real(mask, shape), shape[1], True)
        elif cached:
            self.call = _continued(tokens, mask, cache, cached, shape)
        else:
            unsure = mask is None and tokens is not None and self._may_be_padded(tokens)
            self.call = Call(tokens, _real(mask, shape), None if unsure else shape[1], cache is not None)
        if generation is not None:
            self.call.may_go_on = True
            generation.prompt_columns = generation.prompt_columns or self.call.prompt_columns
            self.call.prompt_columns = generation.prompt_columns

    def end(self, cache: Any) -> None:
        if cache is not None and self.call is not None:
            vars(cache)[_NOTE] = (self.call, _newest_keys(cache))

    def grow(self, tokens: Shaped[Tensor, "batch new ..."]) -> None:
        """Follow a step of TransformerLens's `generate`, which runs either the newest token or all of them."""
        generation = self.generation
        if generation is not None and not generation.by_transformers and not tokens.is_floating_point():
            is_newest = generation.tokens is not None and tokens.shape[1] == 1
            generation.tokens = torch.cat([generation.tokens, tokens], 1) if is_newest else tokens  # type: ignore[list-item]

    def generating(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Around TransformerLens's `generate` and `generate_stream`."""
        generation = Generation()
        undo.set_attribute(self, "generation", generation)
        result = generate(*args, **kwargs)
        return self._streamed(result, generation) if inspect.isgenerator(result) else result

    def _streamed(self, steps: Iterator[Any], generation: Generation) -> Iterator[Any]:
        def next_step() -> Any:
            self.take_turn()
            undo.set_attribute(self, "generation", generation)
            return next(steps, None)

        while (step := undo.call(next_step)) is not None:
            yield step

    def _may_be_padded(self, tokens: Int[Tensor, "batch position"]) -> bool:
        """The pad token is usually EOS too, so without a mask a row that ends in it could be either."""
        return len(tokens) > 1 and self.pad_id is not None and bool((tokens[:, -1] == self.pad_id).any())


def note_padding(tokens: Int[Tensor, "batch position"], mask: Shaped[Tensor, "batch position"]) -> None:
    """Let tokens that the model made from strings carry their padding into a later call."""
    setattr(tokens, _NOTE, mask)


class Around:
    """Replaces an object's method by `wrapper(method, ...)`. Unlike a closure, it survives `copy.deepcopy`.

    The call waits for its turn on the model. In mfgeom's own passes the method runs without the wrapper.
    """

    def __init__(self, watcher: Watcher, owner: Any, name: str, wrapper: Callable[..., Any] | None = None) -> None:
        if hasattr(type(owner), name):
            self.watcher, self.wrapper, self.method, self.is_running = watcher, wrapper, getattr(owner, name), False
            functools.update_wrapper(self, self.method, updated=())
            vars(owner)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return undo.call(self._run, args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.watcher.take_turn()
        if self.watcher.is_resting:
            if self.is_running:
                raise MfgeomError(REENTERED)
            undo.set_attribute(self, "is_running", True)
        elif self.wrapper is not None:
            return self.wrapper(self.method, *args, **kwargs)
        return self.method(*args, **kwargs)


def _real(mask: Any, shape: tuple[int, ...]) -> Bool[Tensor, "batch position"] | None:
    """A mask of any other shape, such as one for packed texts, says nothing that can be used."""
    if mask is None:
        return torch.ones(shape, dtype=torch.bool)
    return mask.bool() if isinstance(mask, Tensor) and mask.shape == shape else None


def _continued(
    tokens: Int[Tensor, "batch new"] | None, mask: Any, cache: Any, cached: int, shape: tuple[int, ...]
) -> Call:
    """A step on a cache that the user keeps. They may have cropped, repeated or reordered its rows."""
    earlier, keys_then = vars(cache).get(_NOTE, (None, None)) if cache is not None else (None, None)
    unknown = Call(None, _real(mask, shape), None, True)
    if earlier is None or earlier.tokens is None or tokens is None or earlier.tokens.shape[1] < cached:
        return unknown
    history, now = earlier.tokens[:, :cached], _newest_keys(cache)
    if keys_then is not None and now is not None and earlier.tokens.shape[1] == cached:
        matches = (einops.rearrange(now, "row d -> row 1 d") == keys_then).all(-1)
        same, rows = matches.max(-1)
        if not same.all():
            return unknown
        history = history[rows.to(history.device)]
    if len(history) != len(tokens):
        return unknown
    columns = earlier.prompt_columns and min(earlier.prompt_columns, cached)
    return Call(torch.cat([history, tokens], 1), _real(mask, shape), columns, True)


def _newest_keys(cache: Any) -> Float[Tensor, "batch d_head"] | None:
    """Each row's newest key in the last layer, by which the row can be found again."""
    layers = getattr(cache, "layers", None)
    keys = getattr(layers[-1], "keys", None) if layers else None
    return keys[:, 0, -1].detach().clone() if isinstance(keys, Tensor) and keys.ndim == 4 and keys.numel() else None
