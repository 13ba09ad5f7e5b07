"""Finding a model's files and telling which exact weights they hold, without loading them."""

import os
from pathlib import Path

import torch

from mfgeom.core.errors import MfgeomError
from mfgeom.core.storage.files import PathLike, digest, existing_file
from mfgeom.models.config import HookConfig
from mfgeom.models.identity.bases import ADAPTER_CONFIG, find_base
from mfgeom.models.identity.contents import hash_custom, hash_factory, hash_pretrained


def as_config(source: PathLike | HookConfig, base: str | None = None) -> HookConfig:
    """The config that a hub id, a folder, an adapter's folder or a TOML file stands for.

    Folders become absolute, which tells them from hub ids. `base` is where an adapter's base model may be.
    """
    config = source if isinstance(source, HookConfig) else HookConfig(model=str(source))
    if config.model is None:
        raise MfgeomError("The hook config names no model. Set `model` to a hub id or a folder.")
    path = _absolute(config.model)
    if path.suffix == ".toml" and not isinstance(source, HookConfig):
        return as_config(HookConfig.read(path), base)
    if config.adapter and _absolute(config.adapter).is_dir():
        config = config.replace(adapter=str(_absolute(config.adapter)))
    if config.download_folder:
        config = config.replace(download_folder=str(_absolute(config.download_folder)))
    if not path.is_dir():
        return config
    if config.revision is not None:
        raise MfgeomError(f"{path} is a local folder, which has no revisions. Remove `revision`.")
    if (path / ADAPTER_CONFIG).is_file() and not (path / "config.json").is_file():
        model, revision = find_base(path, base)
        return as_config(config.replace(model=model, revision=revision, adapter=str(path)))
    return config.replace(model=str(path))


def resolve_revision(config: HookConfig) -> str:
    """The hub commit or the hash of a folder's contents, joined with the adapter's and the factory's."""
    assert config.model is not None
    if config.module and Path(config.model).is_dir():
        parts = [hash_custom(Path(config.model))]
    else:
        parts = [_revision(config.model, config.revision, "config.json", config.download_folder)]
    if config.adapter:
        parts.append(_revision(config.adapter, None, ADAPTER_CONFIG, config.download_folder))
    if config.module:
        parts += hash_factory(existing_file(config.module.factory.rpartition(":")[0]).absolute())
    return parts[0] if len(parts) == 1 else digest(*parts)


def resolve_device(config: HookConfig) -> torch.device:
    """`auto` is CUDA or else the CPU. MPS can give wrong results without an error, so it must be asked for."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if config.device == "auto":
        return torch.device("cuda" if present["cuda"] else "cpu")
    if not present.get(config.device.partition(":")[0]):
        found = ", ".join(name for name, there in present.items() if there)
        raise MfgeomError(f"The device {config.device!r} is not available. This machine has: {found}.")
    return torch.device(config.device)


def _absolute(name: str) -> Path:
    """Links are not followed, so that a folder keeps the name that the user knows it by."""
    return Path(os.path.normpath(Path(name).expanduser().absolute()))


def _revision(name: str, revision: str | None, marker: str, downloads: str | None) -> str:
    if commit := hub_commit(name, revision, marker, downloads):
        return commit
    if not Path(name, marker).is_file():
        raise MfgeomError(f"The folder {name} holds no {marker}. Name a folder that `save_pretrained` wrote.")
    return hash_pretrained(Path(name))


def hub_commit(name: str, revision: str | None, marker: str, downloads: str | None) -> str | None:
    """The commit that a revision stands for, found by fetching the small file `marker`. None for a folder."""
    from huggingface_hub import errors, hf_hub_download

    if Path(name).is_dir():
        return None
    try:
        return Path(hf_hub_download(name, marker, revision=revision, cache_dir=downloads)).parent.name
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
