"""Saving a long job's partial results, so that it goes on after a kill."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from jaxtyping import Float
from safetensors import SafetensorError
from torch import Tensor

from mfgeom.core.errors import MfgeomError
from mfgeom.core.provenance import versions
from mfgeom.core.storage.files import PathLike, cache_folder, digest
from mfgeom.core.storage.pruning import prune
from mfgeom.core.storage.tensors import load_tensors, save_tensors
from mfgeom.engine.forward import Pass
from mfgeom.engine.loop import Job, passes
from mfgeom.models.attached import is_hooked
from mfgeom.models.config import HookConfig
from mfgeom.models.identity.fingerprint import checksum, fingerprint
from mfgeom.models.info import ModelInfo

SAVE_EVERY_SECONDS = 5.0


class Checkpoint:
    """Keeps `tensors` in a file of `folder` that is named by the model's weights and the job's `inputs`.

    It does nothing without a folder, or under hooks of the user's, whose work cannot be told from their names.
    Results start as NaN, so whatever is still NaN after loading is what remains to be done.
    """

    def __init__(
        self, info: ModelInfo, folder: PathLike | None, tensors: dict[str, Float[Tensor, "..."]], *inputs: object
    ) -> None:
        self._info, self._tensors, self._saved, self._file = info, tensors, time.monotonic(), None
        if folder is None or is_hooked(info):
            return
        key = digest(fingerprint(info.kind.root), versions(), *map(_hashable, inputs))
        self._file = Path(folder) / f"{key}.safetensors"
        with suppress(MfgeomError, OSError):
            stored, header = load_tensors(self._file, "progress")
            if header.get("checksum") == checksum(stored):
                for name, tensor in stored.items():
                    tensors[name].copy_(tensor)

    def run(self, config: HookConfig, job: Job, read: Callable[[Pass], None]) -> None:
        """Run a job whose `read` fills the tensors in. They are saved every few seconds, and at the end."""
        for _ in passes(self._info, config, job, read):
            self.save()
        self.save(now=True)

    def save(self, now: bool = False) -> None:
        if self._file is not None and (now or time.monotonic() - self._saved > SAVE_EVERY_SECONDS):
            with suppress(OSError, SafetensorError):  # A full or read-only folder costs only the chance to resume.
                save_tensors(self._file, "progress", self._tensors, {"checksum": checksum(self._tensors)})
            if now and self._file.parent == cache_folder() / "progress":  # A folder of the user's is theirs to tidy.
                prune(cache_folder())
            self._saved = time.monotonic()


def _hashable(value: object) -> object:
    return checksum({"": value}) if isinstance(value, Tensor) else value
