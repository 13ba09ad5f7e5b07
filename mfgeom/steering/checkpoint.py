"""Saving a long job's partial results, so that it goes on after a kill."""

import hashlib
import time
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from mfgeom.core.errors import MfgeomError
from mfgeom.core.files import PathLike, digest
from mfgeom.core.tensors import load_tensors, save_tensors

SAVE_EVERY_SECONDS = 5.0


class Checkpoint:
    """Keeps `tensors` in a file of `folder` that is named by the job's `inputs`. With no folder it does nothing.

    Results start as NaN, so whatever is still NaN after loading is what remains to be done.
    """

    def __init__(self, folder: PathLike | None, tensors: dict[str, Tensor], *inputs: object) -> None:
        self._tensors, self._saved, self._file = tensors, time.monotonic(), None
        if folder is None:
            return
        self._file = Path(folder) / f"{digest(*map(_hashable, inputs))}.safetensors"
        with suppress(MfgeomError):
            stored = load_tensors(self._file, "progress")[0]
            if {name: t.shape for name, t in stored.items()} == {name: t.shape for name, t in tensors.items()}:
                for name, tensor in stored.items():
                    tensors[name].copy_(tensor)

    def save(self, now: bool = False) -> None:
        if self._file is not None and (now or time.monotonic() - self._saved > SAVE_EVERY_SECONDS):
            save_tensors(self._file, "progress", self._tensors, {})
            self._saved = time.monotonic()


def _hashable(value: object) -> object:
    return hashlib.sha256(value.numpy().tobytes()).hexdigest() if isinstance(value, Tensor) else value
