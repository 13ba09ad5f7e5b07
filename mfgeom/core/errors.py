"""The errors that mean bad input. Each message names the cause and the fix."""

import difflib
import importlib
import io
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "invalid buffer size", "alloc_failed")


class MfgeomError(ValueError):
    """Input that mfgeom cannot use. The command line prints these without a traceback."""


class Unsupported(MfgeomError):
    """Valid stimuli that cannot support an analysis. `--analyses all` skips it and goes on."""


@contextmanager
def errors_without_traceback() -> Iterator[None]:
    """For scripts: end on bad input with its message and exit status 1.

    A character that the console's encoding lacks is printed as an escape, and does not end the script.

    Returns:
        A context manager, which catches `MfgeomError` and `OSError`.

    >>> with mg.errors_without_traceback():
    ...     stimuli = mg.data.foundations()
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except (MfgeomError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)


def unknown(kind: str, name: object, known: Iterable[object]) -> MfgeomError:
    """An error for a name that is not among `known`, with the nearest match as a suggestion."""
    names = [str(item) for item in known]
    close = difflib.get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return MfgeomError(f"Unknown {kind} {name!r}.{hint} Choose from: {listing(names, 30)}.")


def require_choice(kind: str, name: object, known: Iterable[object]) -> None:
    known = list(known)
    if name not in known:
        raise unknown(kind, name, known)


def listing(items: Iterable[object], most: int = 8) -> str:
    """`a, b, c and 4 more`, for messages."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def excerpt(text: str, most: int = 60) -> str:
    """The start of a text in quotes, for messages."""
    return repr(text if len(text) <= most else text[:most] + "...")


def one_line(error: BaseException, most: int | None = 300) -> str:
    """The start of another library's error, on one line, for messages."""
    return " ".join(str(error).split())[:most]


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA has an error class for it. cuBLAS, cuDNN, MPS and the CPU say so only in words."""
    in_words = isinstance(error, RuntimeError) and any(words in str(error).lower() for words in _OUT_OF_MEMORY)
    return in_words or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MfgeomError(
            f"This needs the `{extra}` extra ({error}). In mfgeom's folder, run: pip install '.[{extra}]'"
        ) from error
