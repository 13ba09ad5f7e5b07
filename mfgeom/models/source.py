"""Finding a model's files and telling which exact weights they hold, without loading them."""

import hashlib
import json
from functools import cache
from pathlib import Path

import torch

from mfgeom.core.errors import MfgeomError
from mfgeom.core.files import PathLike, digest, existing_file
from mfgeom.models.config import HookConfig

_MODEL_FILES = {".safetensors", ".bin", ".json", ".txt", ".model", ".jinja", ".py", ".tiktoken"}


def as_config(source: PathLike | HookConfig) -> HookConfig:
    """The config that a hub id, a folder, an adapter's folder or a TOML file stands for."""
    config = source if isinstance(source, HookConfig) else HookConfig(model=str(source))
    if config.model is None:
        raise MfgeomError("The hook config names no model. Set `model` to a hub id or a folder.")
    path = Path(config.model).expanduser()
    if path.suffix == ".toml" and not isinstance(source, HookConfig):
        return as_config(HookConfig.read(path))
    if not path.is_dir():
        return config
    if config.revision is not None:
        raise MfgeomError(f"{path} is a local folder, which has no revisions. Remove `revision`.")
    if (path / "adapter_config.json").is_file() and not (path / "config.json").is_file():
        base = json.loads((path / "adapter_config.json").read_text(encoding="utf-8"))["base_model_name_or_path"]
        return as_config(config.replace(model=base, adapter=str(path)))
    return config.replace(model=str(path))


def resolve_revision(config: HookConfig) -> str:
    """The hub commit or the hash of a folder's contents, joined with the adapter's and the factory's."""
    assert config.model is not None
    marker = None if config.module else "config.json"
    parts = [_revision(config.model, config.revision, marker)]
    if config.adapter:
        parts.append(_revision(config.adapter, None, "adapter_config.json"))
    if config.module:
        parts += [_hash_file(existing_file(config.module.factory.rpartition(":")[0]))]
    return parts[0] if len(parts) == 1 else digest(*parts)


def resolve_device(config: HookConfig) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if config.device == "auto":
        return torch.device(next(name for name, found in present.items() if found))
    if not present.get(config.device.partition(":")[0]):
        found = ", ".join(name for name, there in present.items() if there)
        raise MfgeomError(f"The device {config.device!r} is not available. This machine has: {found}.")
    return torch.device(config.device)


def _revision(name: str, revision: str | None, marker: str | None) -> str:
    folder = Path(name)
    if not folder.is_dir():
        return _hub_commit(name, revision, marker or "config.json")
    if marker and not (folder / marker).is_file():
        raise MfgeomError(f"The folder {name} holds no {marker}. Name a folder that `save_pretrained` wrote.")
    files = sorted(file for file in folder.iterdir() if file.is_file() and file.suffix in _MODEL_FILES)
    return digest([(file.name, _hash_file(file)) for file in files])


def _hash_file(file: Path) -> str:
    stat = file.stat()
    return _hash_contents(file.resolve(), (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino))


@cache
def _hash_contents(file: Path, stamp: tuple[int, ...]) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _hub_commit(name: str, revision: str | None, marker: str) -> str:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, marker, revision=revision)).parent.name
    except errors.GatedRepoError as error:
        raise MfgeomError(
            f"The model {name!r} is gated. Accept its terms at huggingface.co/{name}, then run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise MfgeomError(f"The model {name!r} has no revision {revision!r}. Check its branches.") from error
    except (OSError, errors.HFValidationError, errors.EntryNotFoundError) as error:
        at = f" at revision {revision!r}" if revision else ""
        raise MfgeomError(
            f"The model {name!r} was not found{at}: it is not a local folder, and the Hugging Face hub did not "
            "supply it. Check the spelling and the connection; for a private or gated model, run `hf auth login`."
        ) from error
