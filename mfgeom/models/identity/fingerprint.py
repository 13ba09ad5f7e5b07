"""An exact hash of a model's weights, as they are in memory now."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

import torch
import xxhash
from jaxtyping import Int, Shaped
from torch import Tensor, nn

COPY_BYTES = 2**28
"""The most that is copied from an accelerator at a time."""
READ_WHOLE = 2**14
"""A spot check reads every entry of a weight that has no more than these."""


def fingerprint(module: nn.Module) -> str:
    """A hash that changes with any bit, dtype or shape of any weight, and not with the device.

    Args:
        module: Any module, a TransformerLens model included. Offloaded weights are read from where they lie.

    Returns:
        32 hexadecimal digits.
    """
    total = xxhash.xxh3_128()
    tied: dict[int, bytes] = {}
    for weight, is_resident in _walk(module):
        if not is_resident:
            total.update(_hash(weight))
            continue
        if id(weight) not in tied:
            tied[id(weight)] = _hash(weight)
        total.update(tied[id(weight)])
    return total.hexdigest()


def spot_check(modules: Sequence[nn.Module]) -> str:
    """A hash that is quick enough for every call, and that changes if the weights of these modules do.

    PyTorch counts a weight's changes in place, except those made through `.data`. To notice these too, one entry of
    every row and of every column is read.
    """
    counts, samples = [], {}  # type: ignore[var-annotated]
    for weight in (weight for module in modules if module._parameters for weight in _own_weights(module)):
        if not (weight.is_meta or weight.is_inference()):
            counts.append((id(weight), weight._version))
        if weight.is_floating_point() and not weight.is_meta and not hasattr(weight, "__tensor_flatten__"):
            places = _diagonal(weight.numel(), weight.shape[-1] if weight.ndim else 1, weight.device)
            samples.setdefault(weight.device, []).append(weight.data.take(places))
    entries = [torch.cat(own).float() for own in samples.values()]
    return xxhash.xxh3_128(repr(counts).encode() + b"".join(map(_hash, entries))).hexdigest()


@lru_cache(64)
def _diagonal(size: int, columns: int, device: torch.device) -> Int[Tensor, " entry"]:
    """Flat indices along a diagonal that wraps around until it has crossed every row and every column."""
    if size <= READ_WHOLE:
        return torch.arange(size, device=device)
    rows = size // columns
    steps = torch.arange(max(rows, columns), device=device)
    return steps % rows * columns + steps % columns


def weights_of(module: nn.Module) -> Iterator[Shaped[Tensor, "..."]]:
    """Every weight in turn. An offloaded one is in memory only until the next is asked for."""
    return (weight for weight, _ in _walk(module))


def checksum(tensors: Mapping[str, Shaped[Tensor, "..."]]) -> str:
    """A hash of named tensors, by which a damaged file is told from a sound one."""
    return xxhash.xxh3_128(b"".join(name.encode() + _hash(tensors[name]) for name in sorted(tensors))).hexdigest()


def brought_to_memory(module: nn.Module) -> AbstractContextManager[Any]:
    """A block in which the module's own weights can be read, even if a device map has offloaded them.

    Args:
        module: The module that holds the weights itself, not a parent of it.

    Returns:
        A context manager.
    """
    if "_hf_hook" not in vars(module):
        return nullcontext()
    from accelerate.utils import align_module_device

    return align_module_device(module)


def _walk(module: nn.Module) -> Iterator[tuple[Shaped[Tensor, "..."], bool]]:
    """Each weight, and whether it stays in memory."""
    # A bridge's own tree of modules leaves out whatever TransformerLens has no name for.
    for part in vars(module).get("original_model", module).modules():
        is_resident = not any(weight.is_meta for weight in _own_weights(part))
        with nullcontext() if is_resident else brought_to_memory(part):
            yield from ((weight, is_resident) for weight in _own_weights(part))


def _own_weights(module: nn.Module) -> Iterator[Shaped[Tensor, "..."]]:
    """Its parameters, and the buffers that a checkpoint would store, such as a quantised layer's scales."""
    for name, weight in (*module._parameters.items(), *module._buffers.items()):
        if weight is not None and name not in module._non_persistent_buffers_set:
            yield weight


def _hash(weight: Shaped[Tensor, "..."]) -> bytes:
    total = xxhash.xxh3_128(f"{weight.dtype} {tuple(weight.shape)}".encode())
    if hasattr(weight, "__tensor_flatten__"):  # A quantised tensor, made of plain ones.
        for name in weight.__tensor_flatten__()[0]:
            total.update(_hash(getattr(weight, name)))
    elif weight.numel() and not weight.is_meta:
        for piece in weight.detach().contiguous().view(-1).view(torch.uint8).split(COPY_BYTES):
            total.update(piece.cpu().numpy().data)
    return total.digest()
