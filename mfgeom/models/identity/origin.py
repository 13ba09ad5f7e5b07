"""The revision of a model that the user loaded, and may have changed since.

A model remembers where it came from, even if it was then fine-tuned or given random weights. So it gets that
source's revision only if it still holds the source's weights, and otherwise a hash of its own.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mfgeom.models.identity.contents import hash_pretrained
from mfgeom.models.identity.fingerprint import fingerprint, spot_check, weights_of


class Revision:
    """The name of a model's weights, which changes when they do and changes back with them."""

    def __init__(self, model: Any, modules: Sequence[Any], name: str | None = None) -> None:
        self.name = name or revision_of(model)
        self._spot_check, self._dtype = spot_check(modules), next(model.parameters()).dtype
        self._names = {fingerprint(model): self.name}

    def update(self, model: Any, modules: Sequence[Any]) -> None:
        """All the weights are read only if the spot check finds a change."""
        if (found := spot_check(modules)) == self._spot_check:
            return
        weights, dtype = fingerprint(model), next(model.parameters()).dtype
        if weights not in self._names:  # Casting the source's weights gives what loading them in that dtype does.
            self._names[weights] = weights if dtype == self._dtype else revision_of(model)
        self.name, self._spot_check, self._dtype = self._names[weights], found, dtype


def revision_of(model: Any) -> str:
    """The hub commit or the folder's hash that these weights came from, or else a hash of the weights.

    Args:
        model: A Transformers or TransformerLens model. Nothing is downloaded for it.

    Returns:
        What `load_model` records for the same weights.
    """
    module = vars(model).get("original_model", model)
    cfg = getattr(model, "cfg", None)
    name = str(getattr(module, "name_or_path", None) or getattr(cfg, "tokenizer_name", None) or "")
    if name and not _is_altered(module):
        is_local = Path(name).is_dir()
        folder = Path(name) if is_local else _snapshot(name, module)
        if folder is not None and _holds_weights_of(model, folder):
            return hash_pretrained(folder) if is_local else folder.name
    return fingerprint(model)


def _is_altered(module: Any) -> bool:
    """Quantising or adapting a model adds weights that its source lacks."""
    from mfgeom.models.loading.adapters import adapter_layers

    return bool(adapter_layers(module) or getattr(module, "is_quantized", False))


def _snapshot(name: str, module: Any) -> Path | None:
    from huggingface_hub import errors, try_to_load_from_cache

    commit = getattr(getattr(module, "config", None), "_commit_hash", None)
    try:
        file = try_to_load_from_cache(name, "config.json", revision=commit)
    except errors.HFValidationError:
        return None
    return Path(file).parent if isinstance(file, str) else None


def _holds_weights_of(model: Any, folder: Path) -> bool:
    """Libraries rename and transpose weights, so they are matched by size and checksum.

    A stored weight of a size that the model lacks was split or fused on loading, and is passed over.
    """
    held: dict[int, set[tuple[torch.dtype, int]]] = defaultdict(set)
    for weight in weights_of(model):
        if weight.is_floating_point() and weight.numel() and not weight.is_meta:
            held[weight.numel()].add((weight.dtype, _checksum(weight)))
    matched = False
    try:
        for file in folder.glob("model*.safetensors"):
            with safe_open(file, framework="pt") as opened:
                for name in filter(lambda name: name.endswith(("weight", "bias")), opened.keys()):
                    stored = opened.get_tensor(name)
                    if stored.ndim in (1, 2) and (alike := held.get(stored.numel())):
                        dtypes = {dtype for dtype, _ in alike}
                        if not any((dtype, _checksum(stored.to(dtype))) in alike for dtype in dtypes):
                            return False
                        matched = True
    except SafetensorError:
        return False
    return matched


def _checksum(weight: Float[Tensor, "..."]) -> int:
    """The sum of the entries' bits, which does not depend on their order."""
    bits = weight.detach().reshape(-1).view(torch.int16 if weight.itemsize > 1 else torch.int8)
    return sum(int(piece.sum(dtype=torch.int64)) for piece in bits.split(2**22))
