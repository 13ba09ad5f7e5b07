"""One vocabulary for the tokens that are read or edited. docs/positions.md explains each word."""

import re
from collections.abc import Sequence
from typing import Literal, TypeAlias, get_args

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from mfgeom.core.errors import MfgeomError, unknown

PositionName = Literal[
    "all", "prompt", "generated", "system", "user", "reasoning", "response", "prompt_end", "first_difference"
]
NAMES = get_args(PositionName)

Positions: TypeAlias = PositionName | str | int | np.integer | slice | Sequence | np.ndarray | Tensor
"""A name, indices, a slice or a boolean mask. Indices and slices may be written out, as in `"1,-1"` and `"2:"`."""

Selection = str | Bool[Tensor, "text position"]
"""Positions in their one written form, or a mask with a row for each text."""

_INDICES = re.compile(r"-?\d+(,-?\d+)*")
_SLICE = re.compile(r"(-?\d+)?:(-?\d+)?(:[1-9]\d*)?")


def as_selection(positions: Positions) -> Selection:
    """Check `positions`, and give equal selections one form.

    >>> [as_selection(given) for given in ("Response", [2, -1], slice(2, None), [False, True, True])]
    ['response', '2,-1', '2:', '1,2']
    """
    if isinstance(positions, slice):
        parts = (positions.start, positions.stop, positions.step)
        positions = ":".join("" if part is None else str(part) for part in parts).removesuffix(":")
    if isinstance(positions, str):
        written = positions.strip("[] ").replace(" ", "").lower()
        if not (written in NAMES or _INDICES.fullmatch(written) or _SLICE.fullmatch(written)):
            raise unknown("positions", positions, [*NAMES, "indices such as 1,-1", "a forward slice such as 2:5"])
        return written
    values = np.asarray(positions.cpu() if isinstance(positions, Tensor) else positions)
    if values.dtype == bool and values.ndim == 2:
        return torch.from_numpy(values.copy())
    if values.dtype == bool and values.ndim == 1:
        values = np.flatnonzero(values)
    if not values.size:
        raise MfgeomError("These positions select no token. Name at least one.")
    if values.dtype.kind not in "iu" or values.ndim > 1:
        raise MfgeomError(
            f"Positions must be a name, whole numbers, a slice or a boolean mask, not {values.dtype} values of "
            f"shape {list(values.shape)}. Convert a mask of ones and zeros with `.bool()`."
        )
    return ",".join(map(str, np.atleast_1d(values).tolist()))


def indices_of(selection: str) -> list[int] | None:
    return [int(part) for part in selection.split(",")] if _INDICES.fullmatch(selection) else None


def slice_of(selection: str) -> slice:
    return slice(*(int(part) if part else None for part in selection.split(":")))


def describe_selection(selection: Selection) -> str:
    return selection if isinstance(selection, str) else "mask"
