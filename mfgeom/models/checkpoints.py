"""A model's training checkpoints on the hub: listing them, and dropping the ones that a job fetched."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mfgeom.core.errors import MfgeomError, listing
from mfgeom.core.files import cache_folder
from mfgeom.models.config import HookConfig
from mfgeom.models.source import as_config


def expand(config: HookConfig) -> list[HookConfig]:
    """One config for each of `config.revisions`, in order of training step."""
    if config.revisions is None:
        return [config]
    names = _matching(str(config.model), config.revisions) if isinstance(config.revisions, str) else config.revisions
    return [
        config.replace(revision=name, revisions=None) for name in sorted(names, key=lambda name: step_of(name) or 0)
    ]


def step_of(name: str) -> int | None:
    """The step in a name such as `stage1-step2000-tokens5B`, `step143000` or `checkpoint-500`."""
    found = re.search(r"(?:step|checkpoint)[-_]?(\d+)", name)
    return int(found[1]) if found else None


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
    if Path(name).is_dir() or any(
        isinstance(try_to_load_from_cache(name, file, revision=config.revision), str) for file in weights
    ):
        yield config
        return
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="download-", dir=cache_folder()) as folder:
        yield config.replace(download_folder=folder)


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
