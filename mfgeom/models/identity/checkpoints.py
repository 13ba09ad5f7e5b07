"""A model's training checkpoints on the hub: listing them, and dropping the ones that a job fetched."""

import gc
import re
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from mfgeom.core.errors import MfgeomError, listing
from mfgeom.core.storage.files import cache_folder
from mfgeom.models.config import HookConfig
from mfgeom.models.identity.source import as_config

_POINT = re.compile(
    r"(?:stage(?P<stage>\d+)[-_](?:[a-z]+(?P<branch>\d+)[-_])?)?(?:step|checkpoint)[-_]?(?P<step>\d+)|(?<![a-z])main$"
)


@dataclass(frozen=True, order=True)
class Checkpoint:
    """A point of training, as a name gives it. Points sort in the order of training."""

    is_final: bool = False
    stage: int = 0
    branch: int = 0
    """Which of a stage's parallel runs, such as OLMo's `ingredient2`."""
    step: int = 0
    family: str = field(default="", compare=False)
    """The part of the name before the point."""
    label: str = field(default="", compare=False)

    @classmethod
    def named(cls, name: str) -> "Checkpoint | None":
        """The point in a name such as `stage1-step2000-tokens5B`, `step143000`, `checkpoint-500` or `main`."""
        if not (found := _POINT.search(name)):
            return None
        stage, branch, step = (int(found[part] or 0) for part in ("stage", "branch", "step"))
        return cls(found[0] == "main", stage, branch, step, name[: found.start()], found[0])


def expand(config: HookConfig) -> list[HookConfig]:
    """One config for each of `config.revisions`, in order of training."""
    if config.revisions is None:
        return [config]
    names = _matching(str(config.model), config.revisions) if isinstance(config.revisions, str) else config.revisions
    ordered = sorted(names, key=lambda name: Checkpoint.named(name) or Checkpoint())
    return [config.replace(revision=name, revisions=None) for name in ordered]


@contextmanager
def dropping_download(config: HookConfig) -> Iterator[HookConfig]:
    """Yield a config whose files are deleted afterwards, unless they were on this machine already.

    A new download goes to a private folder and never enters the shared hub cache, so nothing that the user or
    another job fetched can be deleted.
    """
    from huggingface_hub import try_to_load_from_cache

    config = as_config(config)
    name = str(config.model)
    weights = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
    held = (try_to_load_from_cache(name, file, config.download_folder, config.revision) for file in weights)
    if Path(name).is_dir() or any(isinstance(file, str) for file in held):
        yield config
        return
    parent = Path(config.download_folder or cache_folder()).expanduser()
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="download-", dir=parent) as folder:
        # A model maps its files, which Windows and NFS then cannot delete. So it must be gone first.
        try:
            yield config.replace(download_folder=folder)
        except BaseException as error:
            _forget_variables(error)
            raise
        finally:
            gc.collect()


def _forget_variables(error: BaseException | None) -> None:
    """A traceback keeps alive the variables of every call that the error ended."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _matching(model: str, pattern: str) -> list[str]:
    from huggingface_hub import list_repo_refs

    try:
        wanted = re.compile(pattern)
        branches = [branch.name for branch in list_repo_refs(model).branches]
    except re.error as error:
        raise MfgeomError(f"revisions = {pattern!r} is not a regular expression: {error}.") from error
    except Exception as error:  # The hub's client raises its own HTTP library's errors as well as OSError.
        raise MfgeomError(
            f"The branches of {model!r} could not be listed ({type(error).__name__}). Check the name and the "
            "connection, or list the revisions yourself."
        ) from error
    if not (names := [name for name in branches if wanted.search(name)]):
        raise MfgeomError(f"No branch of {model!r} matches {pattern!r}. It has: {listing(branches)}.")
    return names
