"""Asking a judge, which may be slow, cost money or fail.

1. It sees each distinct prompt and reply once.
2. It sees them in batches, in an order that depends only on their hashes, and so not on their condition.
3. After each batch the ratings are kept, and saved if there is a folder for that.
"""

import dis
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np
import torch
import xxhash
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.display import progress
from mfgeom.core.errors import MfgeomError, excerpt
from mfgeom.core.storage.files import PathLike, digest
from mfgeom.core.storage.tensors import chunks, load_tensors, save_tensors
from mfgeom.core.text.conversations import Text, as_messages, is_conversation, transcript

Judge = Callable[[list[Any], list[str]], Iterable[Any]]
BATCH = 64


class Ratings:
    """One judge, and all that it has said so far."""

    def __init__(self, judge: Judge) -> None:
        self.judge, self.known = judge, dict[int, float]()
        self.key = digest(*_settings(judge, set()))
        """Names its file, so that another judge's ratings are not taken for its own."""

    def __call__(
        self, prompts: Sequence[Text], replies: Sequence[str], folder: PathLike | None
    ) -> Float[np.ndarray, " reply"]:
        file = None if folder is None else Path(folder) / f"ratings-{self.key}.safetensors"
        with suppress(MfgeomError):  # There is no file yet, or a damaged one.
            stored = load_tensors(file, "ratings")[0] if file else {}
            self.known |= zip(*(part.tolist() for _, part in sorted(stored.items())), strict=True)
        keys = [_hash(pair) for pair in zip(prompts, replies, strict=True)]
        new = {key: place for place, key in enumerate(keys) if key not in self.known}
        # Replies to one prompt stay together, so that a model which judges them runs that prompt once.
        order = sorted(new, key=lambda key: (_hash(prompts[new[key]]), key))
        with progress("Judging", len(order), "reply") as bar:
            for batch in (order[part] for part in chunks(len(order), 1, getattr(self.judge, "batch_size", BATCH))):
                asked = [_shown(prompts[new[key]]) for key in batch], [replies[new[key]] for key in batch]
                self.known |= zip(batch, _checked(self.judge(*asked), len(batch)), strict=True)
                if file:
                    ratings = torch.tensor(list(self.known.values()), dtype=torch.float64)
                    save_tensors(file, "ratings", {"hashes": torch.tensor(list(self.known)), "ratings": ratings}, {})
                bar.update(len(batch))
        return np.array([self.known[key] for key in keys])


def _shown(prompt: Text) -> Any:
    return as_messages(prompt) if is_conversation(prompt) else transcript(prompt)  # type: ignore[arg-type]


def _hash(value: object) -> int:
    return xxhash.xxh3_64_intdigest(ascii(value).encode()) >> 1


def _checked(answer: Any, count: int) -> list[float]:
    """None counts as NaN, and True as 1."""
    try:
        values = np.array(answer.tolist() if isinstance(answer, Tensor) else list(answer), dtype=float)
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.shape != (count,) or np.isinf(values).any():
        raise MfgeomError(
            f"The judge was given {count} replies, and returned {excerpt(repr(answer))}. "
            "It must return one finite number for each, or NaN where it cannot say."
        )
    return values.tolist()


def _settings(value: Any, seen: set[int], depth: int = 4) -> Iterator[object]:
    """What tells one judge from another across runs: its code, and the strings and numbers that the code reads.

    What the code itself changes, such as a counter, does not count. Nor do lists, which are often logs.
    """
    if isinstance(value, str | int | float | None):
        yield value
    elif id(value) not in seen and depth:
        seen.add(id(value))
        for part in _parts(value):
            yield from _settings(part, seen, depth - (not isinstance(part, CodeType | tuple)))


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, tuple):
        return value
    if isinstance(value, partial):
        return value.func, *value.args, *sorted(value.keywords.items(), key=lambda item: item[0])
    if isinstance(value, CodeType):
        return value.co_code.hex(), value.co_names, value.co_consts
    if not callable(value) or isinstance(value, type):
        return [getattr(value, "name_or_path", None)]  # A Transformers model or tokenizer.
    if hasattr(value, "ratings_key"):
        return [value.ratings_key]
    function = getattr(value, "__func__", value if hasattr(value, "__code__") else type(value).__call__)
    if not hasattr(function, "__code__"):
        return [getattr(value, "__qualname__", type(value).__qualname__)]
    code = function.__code__
    names = dict(zip(code.co_freevars, (cell.cell_contents for cell in function.__closure__ or ()), strict=True))
    names |= {name: function.__globals__[name] for name in _names(code) if name in function.__globals__}
    names |= getattr(getattr(value, "__self__", value), "__dict__", {})
    written = {step.argval for step in dis.get_instructions(code) if step.opname.startswith("STORE_")}
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    return code, *defaults, *(names[name] for name in sorted(names) if name not in written)


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
