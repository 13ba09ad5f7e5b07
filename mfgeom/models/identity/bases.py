"""Which model an adapter's folder belongs to.

PEFT records a local base model by its path, which would travel with a shared adapter. The adapters that mfgeom
trains record the folder's name and a hash of its contents instead, and the path stays in this machine's cache.
"""

import json
import re
from contextlib import suppress
from pathlib import Path

from mfgeom.core.errors import MfgeomError
from mfgeom.core.storage.files import atomic, cache_folder
from mfgeom.models.identity.contents import hash_pretrained

ADAPTER_CONFIG = "adapter_config.json"
_BASE = "base_model_name_or_path"
_FOLDER_HASH = re.compile("[0-9a-f]{32}")
"""A hub commit has 40 digits."""


def record_base(adapter: Path, revision: str) -> None:
    """Make a freshly saved adapter name its exact base model, and no path of this machine."""
    file = adapter / ADAPTER_CONFIG
    settings = json.loads(file.read_bytes())
    if (base := Path(settings[_BASE])).is_dir():
        settings[_BASE] = base.name
        with suppress(OSError), atomic(cache_folder() / "bases" / revision) as scratch:
            scratch.write_text(str(base.absolute()), encoding="utf-8")
    file.write_text(json.dumps({**settings, "revision": revision}, indent=2), encoding="utf-8")
    (adapter / "README.md").unlink(missing_ok=True)  # PEFT's blank model card holds the path too.


def find_base(adapter: Path, hint: str | None = None) -> tuple[str, str | None]:
    """The base model's hub id or folder, and its revision on the hub. `hint` is a folder to try first."""
    try:
        settings = json.loads((adapter / ADAPTER_CONFIG).read_bytes())
        name, revision = settings[_BASE].strip(), settings.get("revision")
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise MfgeomError(
            f"{adapter / ADAPTER_CONFIG} is damaged or names no base model. Set `model` and `adapter` yourself."
        ) from error
    if not _FOLDER_HASH.fullmatch(revision or ""):
        return name, None if Path(name).is_dir() else revision
    places = [Path(hint).expanduser()] if hint else []
    with suppress(OSError):
        places.append(Path((cache_folder() / "bases" / revision).read_text(encoding="utf-8")))
    for place in (*places, Path(name), *(parent / name for parent in adapter.parents)):
        if (place / "config.json").is_file() and hash_pretrained(place) == revision:
            return str(place), None
    raise MfgeomError(
        f"The adapter {adapter} was trained on a local model, {name!r}, which was not found or has changed since. "
        "Put that folder beside the adapter, or name it: with --naive, or as `model` with this as `adapter`."
    )
