"""What training leaves on disk: the state to resume from, and the finished checkpoint."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.errors import MfgeomError, listing
from mfgeom.core.storage.files import set_aside
from mfgeom.core.storage.tensors import load_tensors, save_tensors
from mfgeom.models.identity.bases import ADAPTER_CONFIG, record_base

STATE = "training.safetensors"
CHECKPOINT = "checkpoint"
_RECORD = "maze-training.json"

History = list[dict[str, float]]


def read_history(folder: Path, settings: dict[str, Any]) -> History:
    """One entry for each step that this run has done. Another run's folder is refused, never overwritten."""
    target = folder / CHECKPOINT
    if target.exists() and not (target / _RECORD).is_file():
        raise MfgeomError(f"{target} exists, and mfgeom did not write it. Move it, or use another folder.")
    if not (folder / STATE).exists():
        return []
    header = load_tensors(folder / STATE, "progress", only=[])[1]
    saved, wanted = header.get("settings", {}), json.loads(json.dumps(settings))
    if changed := [name for name in wanted if saved.get(name) != wanted[name]]:
        raise MfgeomError(
            f"{folder} holds a training run with other settings ({listing(changed)}). "
            f"Use another folder, or delete {STATE} there to start again."
        )
    return header["history"]


def steps_done(folder: Path) -> int:
    if not (folder / STATE).exists():
        return 0
    return len(load_tensors(folder / STATE, "progress", only=[])[1]["history"])


def save_state(
    folder: Path, settings: dict[str, Any], history: History, weights: list[Float[Tensor, "..."]], optimiser: Any
) -> None:
    tensors = {f"weight.{index}": weight.detach().cpu() for index, weight in enumerate(weights)}
    for index, moments in optimiser.state_dict()["state"].items():
        tensors |= {f"{name}.{index}": value.cpu() for name, value in moments.items()}
    save_tensors(folder / STATE, "progress", tensors, {"settings": settings, "history": history})


def restore_state(folder: Path, weights: list[Float[Tensor, "..."]], optimiser: Any) -> None:
    moments: dict[int, dict[str, Float[Tensor, "..."]]] = {}
    for key, tensor in load_tensors(folder / STATE, "progress")[0].items():
        name, index = key.split(".")
        if name == "weight":
            with torch.no_grad():
                weights[int(index)].copy_(tensor)
        else:
            moments.setdefault(int(index), {})[name] = tensor.clone()
    optimiser.load_state_dict({**optimiser.state_dict(), "state": moments})


def has_checkpoint(folder: Path, record: dict[str, Any]) -> bool:
    file = folder / CHECKPOINT / _RECORD
    return file.is_file() and file.read_text(encoding="utf-8") == json.dumps(record, indent=1)


def save_checkpoint(folder: Path, record: dict[str, Any], *parts: Any) -> None:
    """Call `save_pretrained` on each part. The folder appears whole or not at all, and an earlier one is kept."""
    target = folder / CHECKPOINT
    with tempfile.TemporaryDirectory(dir=folder, prefix=".", suffix=".partial") as scratch:
        new = Path(scratch) / "new"
        for part in parts:
            part.save_pretrained(new)
        (new / _RECORD).write_text(json.dumps(record, indent=1), encoding="utf-8")
        if (new / ADAPTER_CONFIG).is_file():
            record_base(new, record["model"])
        for file in new.glob("*.safetensors"):
            shutil.copymode(new / _RECORD, file)  # safetensors makes its files private, whatever the umask.
        if target.exists():
            set_aside(folder, [CHECKPOINT], "earlier checkpoint")
        new.rename(target)
