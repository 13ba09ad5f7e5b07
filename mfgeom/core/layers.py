"""Choosing layers by number."""

from collections.abc import Iterable, Sequence
from typing import SupportsIndex

from mfgeom.core.errors import MfgeomError, listing

Layers = Iterable[SupportsIndex] | SupportsIndex


def as_layers(layers: Layers) -> tuple[int, ...]:
    """One layer or several as a tuple of distinct integers, in the order given."""
    items = layers if isinstance(layers, Iterable) and getattr(layers, "ndim", None) != 0 else [layers]
    chosen = tuple(dict.fromkeys(int(layer) for layer in items))  # type: ignore[arg-type]
    if not chosen:
        raise MfgeomError("The list of layers is empty. Name at least one layer.")
    return chosen


def choose_layers(layers: Layers | None, available: Sequence[int], owner: str) -> tuple[int, ...]:
    """`layers`, checked against those that `owner` has. None means all of them."""
    chosen = tuple(available) if layers is None else as_layers(layers)
    for layer in chosen:
        if layer not in available:
            raise MfgeomError(f"Layer {layer} is out of range: {owner} has layers {describe(available)}.")
    return chosen


def describe(layers: Sequence[int]) -> str:
    in_a_run = len(layers) > 2 and list(layers) == list(range(layers[0], layers[-1] + 1))
    return f"{layers[0]} to {layers[-1]}" if in_a_run else listing(layers, 16)


def at_depths(layers: Sequence[int], *depths: float) -> list[int]:
    """The layers at these shares of the way through `layers`, without repeats."""
    return list(dict.fromkeys(layers[min(int(depth * len(layers)), len(layers) - 1)] for depth in depths))
