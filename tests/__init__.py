"""The tests, and the run-time type checker that pyproject.toml puts on all of mfgeom while they run."""

from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from beartype import BeartypeConf, beartype

_check = beartype(conf=BeartypeConf(is_pep484_tower=True))


def check_types(function):
    """Check types and shapes, but let a bad choice or model through, so that tests see the error that users see."""
    function.__annotations__ = {name: _widened(hint) for name, hint in function.__annotations__.items()}
    return _check(function)


def _widened(hint):
    """A `Literal` as the types of its values, and a protocol of mfgeom's as anything."""
    if get_origin(hint) is Literal:
        return Union[tuple(map(type, get_args(hint)))]  # noqa: UP007
    if get_origin(hint) in (Union, UnionType):
        return Union[tuple(map(_widened, get_args(hint)))]  # noqa: UP007
    if getattr(hint, "_is_protocol", False) and hint.__module__.startswith("mfgeom."):
        return Any
    return hint
