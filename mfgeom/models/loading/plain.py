"""From a hooked model back to a plain Transformers one, which can be saved."""

import copy
from contextlib import suppress
from pathlib import Path
from typing import Any

from mfgeom.core.errors import MfgeomError, Unsupported
from mfgeom.models.identity.source import resolve_revision
from mfgeom.models.info import ModelInfo
from mfgeom.models.kinds import Bridge
from mfgeom.models.loading.adapters import adapter_layers
from mfgeom.models.loading.pretrained import load_pretrained


def hub_name(info: ModelInfo) -> str | None:
    """The id under which the hub's main branch holds just this model, if it does."""
    config = info.config
    is_on_hub = not (config.adapter or config.revision or Path(config.model or ".").is_dir())
    return config.model if is_on_hub and _is_as_stored(info) else None


def plain_copy(info: ModelInfo) -> Any:
    """Its source is loaded again, with any adapter merged. Weights that have changed are taken as they are."""
    config = info.config
    root: Any = info.kind.root
    if config.module or info.kind.is_processed or getattr(root, "is_quantized", False):
        raise Unsupported("A custom module, a quantised model or one with processed weights cannot be exported.")
    if _is_as_stored(info):
        dtype = "float32" if config.adapter else info.identity().dtype
        return load_pretrained(config.replace(device="cpu", device_map=None, dtype=dtype))[0]
    if not isinstance(info.kind, Bridge) or adapter_layers(root):
        raise Unsupported("These weights are in no folder. Merge any adapter, save the model, and load it from there.")
    weights = {
        name.replace("._original_component", ""): own for name, own in root.named_parameters(remove_duplicate=False)
    }
    plain = type(root)._from_config(copy.deepcopy(root.config), dtype=info.dtype)
    plain.load_state_dict(weights, strict=False)
    plain.generation_config = root.generation_config
    return plain


def _is_as_stored(info: ModelInfo) -> bool:
    with suppress(MfgeomError):
        return bool(info.config.model) and resolve_revision(info.config) == info.revision
    return False
