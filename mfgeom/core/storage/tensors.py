"""Tensor files with a format name and version, and tensors too large for memory."""

import errno
import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from jaxtyping import Float, Shaped
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mfgeom.core.errors import MfgeomError
from mfgeom.core.storage.files import PathLike, atomic, cache_folder, existing_file

FORMAT_VERSIONS = {"directions": 3, "vectors": 3, "activations": 2, "progress": 2, "ratings": 1, "monitor": 1}
MEMORY_SHARE = 0.25
"""A tensor that needs more than this share of the free memory is kept on disk."""


def save_tensors(
    path: PathLike, kind: str, tensors: Mapping[str, Shaped[Tensor, "..."]], header: Mapping[str, Any]
) -> None:
    metadata = {"format": f"mfgeom.{kind}", "format_version": str(FORMAT_VERSIONS[kind]), "header": json.dumps(header)}
    with atomic(path) as scratch:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, scratch, metadata)
        _sort_header(scratch)


def _sort_header(file: Path) -> None:
    """safetensors writes metadata in a random order. Sorted, the same contents always give the same bytes."""
    with file.open("r+b") as opened:
        size = int.from_bytes(opened.read(8), "little")
        header = json.loads(opened.read(size))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        opened.seek(8)
        opened.write(json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode().ljust(size))


def load_tensors(
    path: PathLike, kind: str, only: list[str] | None = None
) -> tuple[dict[str, Shaped[Tensor, "..."]], dict[str, Any]]:
    """The tensors (all, or `only` some) and the header of a file that `save_tensors` wrote."""
    file = existing_file(path)
    try:
        with safe_open(file, framework="pt") as opened:
            metadata = opened.metadata() or {}
            if metadata.get("format") != f"mfgeom.{kind}":
                raise MfgeomError(f"{file} is a safetensors file, but not one of mfgeom's {kind} files.")
            version = int(metadata["format_version"])
            if version > FORMAT_VERSIONS[kind]:
                raise MfgeomError(
                    f"{file} has format version {version}, newer than the version "
                    f"{FORMAT_VERSIONS[kind]} that this mfgeom reads. Upgrade mfgeom."
                )
            names = opened.keys() if only is None else only
            return {name: opened.get_tensor(name) for name in names}, json.loads(metadata["header"])
    except MfgeomError:
        raise
    except (SafetensorError, KeyError, ValueError) as error:
        raise MfgeomError(
            f"{file} is truncated, damaged or not an mfgeom {kind} file ({error}). Save or copy it again."
        ) from error


def kind_of_file(path: PathLike) -> str | None:
    """Such as `vectors`. None if it is no file of mfgeom's."""
    with suppress(SafetensorError), safe_open(existing_file(path), framework="pt") as opened:
        return (opened.metadata() or {}).get("format", "").removeprefix("mfgeom.")
    return None


def allocate(*shape: int) -> Float[Tensor, "..."]:
    """An uninitialised float32 tensor, backed by a nameless file if memory would not hold it."""
    size = 4 * math.prod(shape)
    if size <= MEMORY_SHARE * psutil.virtual_memory().available or size == 0:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    for folder in (cache_folder(), None):
        with suppress(OSError):
            return _on_disk(folder, shape, size)
    if size > psutil.virtual_memory().available:
        raise MfgeomError(
            f"This needs {size / 1e9:.1f} GB, more than is free in memory or can be written to {cache_folder()}. "
            "Use fewer layers or rows, or set MFGEOM_CACHE to a larger disk."
        )
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def _on_disk(folder: Path | None, shape: tuple[int, ...], size: int) -> Float[Tensor, "..."]:
    """In this folder, or else in the system's temporary one."""
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
    if size > shutil.disk_usage(folder or tempfile.gettempdir()).free:
        raise OSError(errno.ENOSPC, "The disk is full")
    with tempfile.TemporaryFile(dir=folder) as file:
        if hasattr(os, "posix_fallocate"):  # A mapped file that later meets a quota kills the process.
            os.posix_fallocate(file.fileno(), 0, size)
        return torch.from_numpy(np.memmap(file, dtype=np.float32, mode="w+", shape=shape))


def chunks(length: int, cost: int, budget: int) -> Iterator[slice]:
    """Even slices of `range(length)` that cost about `budget` at most, when one item costs `cost`."""
    count = math.ceil(length / max(1, budget // max(1, cost)))
    for index in range(count):
        yield slice(index * length // count, (index + 1) * length // count)


def unit(vectors: Float[Tensor, "*batch width"]) -> Float[Tensor, "*batch width"]:
    """Unit vectors along the last axis. A zero vector has no direction, and gives NaN."""
    return vectors / torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)


def stacked(parts: Sequence[Shaped[Tensor, "*shape"]]) -> Shaped[Tensor, "part *shape"]:
    """On the last part's device, so that one transfer then brings all of them to the CPU."""
    return torch.stack([part.to(parts[-1].device) for part in parts])
