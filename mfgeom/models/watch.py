"""Watching the user's own calls to a model, so that edits know which positions they see.

TransformerLens hands a hook only a tensor. A `Watcher` notes the tokens and padding of the call in progress.
What came before a cached step is known only from the `generate` call that the step belongs to, or from a note
left on its cache, and never from whichever call came last. What cannot be known is None.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import einops
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

_NOTE = "_mfgeom_note"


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
    def __init__(self) -> None:
        self.call: Call | None = None
        self.generation: Generation | None = None
        self.pad_id: int | None = None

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

    def end(self, cache: Any = None) -> None:
        if cache is not None and self.call is not None:
            vars(cache)[_NOTE] = (self.call, _witness(cache))
        self.call = None

    def grow(self, tokens: Shaped[Tensor, "batch new ..."]) -> None:
        """Follow a step of TransformerLens's `generate`, which runs either the newest token or all of them."""
        generation = self.generation
        if generation is not None and not generation.by_transformers and not tokens.is_floating_point():
            is_newest = generation.tokens is not None and tokens.shape[1] == 1
            generation.tokens = torch.cat([generation.tokens, tokens], 1) if is_newest else tokens  # type: ignore[list-item]

    @contextmanager
    def within(self, generation: Generation) -> Iterator[None]:
        outer, self.generation = self.generation, generation
        try:
            yield
        finally:
            self.generation = outer

    def generating(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Around TransformerLens's `generate` and `generate_stream`."""
        generation = Generation()
        with self.within(generation):
            result = generate(*args, **kwargs)
        return self._streamed(result, generation) if inspect.isgenerator(result) else result

    def _streamed(self, steps: Iterator[Any], generation: Generation) -> Iterator[Any]:
        while True:
            with self.within(generation):
                step = next(steps, None)
            if step is None:
                return
            yield step

    def _may_be_padded(self, tokens: Int[Tensor, "batch position"]) -> bool:
        """The pad token is usually EOS too, so without a mask a row that ends in it could be either."""
        return len(tokens) > 1 and self.pad_id is not None and bool((tokens[:, -1] == self.pad_id).any())


def note_padding(tokens: Int[Tensor, "batch position"], mask: Shaped[Tensor, "batch position"]) -> None:
    """Let tokens that the model made from strings carry their padding into a later call."""
    setattr(tokens, _NOTE, mask)


class Around:
    """Replaces an object's method by `wrapper(method, ...)`. Unlike a closure, it survives `copy.deepcopy`."""

    def __init__(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        if hasattr(type(owner), name):
            self.wrapper, self.method = wrapper, getattr(owner, name)
            functools.update_wrapper(self, self.method, updated=())
            vars(owner)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapper(self.method, *args, **kwargs)


def _real(mask: Any, shape: tuple[int, ...]) -> Bool[Tensor, "batch position"] | None:
    """A mask of any other shape, such as one for packed texts, says nothing that can be used."""
    if mask is None:
        return torch.ones(shape, dtype=torch.bool)
    return mask.bool() if isinstance(mask, Tensor) and mask.shape == shape else None


def _continued(
    tokens: Int[Tensor, "batch new"] | None, mask: Any, cache: Any, cached: int, shape: tuple[int, ...]
) -> Call:
    """A step on a cache that the user keeps. They may have cropped, repeated or reordered its rows."""
    earlier, witness = vars(cache).get(_NOTE, (None, None)) if cache is not None else (None, None)
    unknown = Call(None, _real(mask, shape), None, True)
    if earlier is None or earlier.tokens is None or tokens is None or earlier.tokens.shape[1] < cached:
        return unknown
    history, now = earlier.tokens[:, :cached], _witness(cache)
    if witness is not None and now is not None and earlier.tokens.shape[1] == cached:
        matches = (einops.rearrange(now, "row d -> row 1 d") == witness).all(-1)
        same, rows = matches.max(-1)
        if not same.all():
            return unknown
        history = history[rows.to(history.device)]
    if len(history) != len(tokens):
        return unknown
    columns = earlier.prompt_columns and min(earlier.prompt_columns, cached)
    return Call(torch.cat([history, tokens], 1), _real(mask, shape), columns, True)


def _witness(cache: Any) -> Float[Tensor, "batch d_head"] | None:
    """Each row's newest key in the last layer, by which the row can be found again."""
    layers = getattr(cache, "layers", None)
    keys = getattr(layers[-1], "keys", None) if layers else None
    return keys[:, 0, -1].detach().clone() if isinstance(keys, Tensor) and keys.ndim == 4 and keys.numel() else None
