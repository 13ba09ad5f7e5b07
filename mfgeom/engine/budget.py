"""How much one pass may hold, and cutting rows into batches that keep to it."""

import gc
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import psutil
import torch

from mfgeom.models.config import HookConfig
from mfgeom.models.info import ModelInfo
from mfgeom.models.loading.pretrained import free_bytes

CPU_TOKENS, ACCELERATOR_TOKENS = 2048, 16384
CPU_BYTES = 2**30
LOGIT_COPIES = 8
"""Logits are held as such, as log-probabilities and for the unedited pass, and a softmax or a KL needs more."""


class Budget(NamedTuple):
    tokens: int
    """Padded tokens. More would be no quicker."""
    memory: int
    """Bytes for logits, the key-value cache and what a backward pass keeps."""

    @classmethod
    def of(cls, info: ModelInfo, config: HookConfig) -> "Budget":
        if info.device.type == "cpu":
            return cls(config.batch_tokens or CPU_TOKENS, CPU_BYTES)
        memory = 4 * CPU_BYTES
        if info.device.type == "cuda":
            memory = free_bytes(info.device) // 2
        return cls(config.batch_tokens or ACCELERATOR_TOKENS, memory)


class Costs(NamedTuple):
    """Bytes, as rough upper estimates."""

    logits: int
    """For each position that is unembedded."""
    cache: int
    """For each token in a key-value cache."""
    backward: int
    """For each token whose activations are kept for a backward pass."""

    @classmethod
    def of(cls, info: ModelInfo) -> "Costs":
        cfg = info.model.cfg
        heads = getattr(cfg, "n_heads", None) or 1
        key_width = cfg.d_model * (getattr(cfg, "n_key_value_heads", None) or heads) // heads
        kept = 8 * cfg.d_model + 3 * (getattr(cfg, "d_mlp", None) or 4 * cfg.d_model)
        cache = 2 * info.dtype.itemsize * cfg.n_layers * key_width
        return cls(4 * LOGIT_COPIES * info.vocabulary, cache, 4 * cfg.n_layers * kept)


def has_room_to_pack(info: ModelInfo) -> bool:
    """Whether a second copy of the weights fits with ease."""
    size = sum(weight.numel() * weight.element_size() for weight in info.kind.root.parameters())
    return info.device.type == "cpu" and size < psutil.virtual_memory().available / 4


def release_memory(device: torch.device) -> None:
    """Give back what a failed pass left behind."""
    gc.collect()
    if empty_cache := getattr(torch.get_device_module(device), "empty_cache", None):
        empty_cache()


def batches(
    lengths: Sequence[int], tokens: int, waste: float = 1 / 96, costs: Sequence[float] | None = None
) -> Iterator[list[int]]:
    """Indices of rows of similar length, longest first, so that a lack of memory shows at once.

    Args:
        lengths: Each row's tokens.
        tokens: The most padded tokens in a batch.
        waste: A batch also ends when the rows of the next length would waste this share of `tokens` on padding.
        costs: Each row's share of the memory. A batch's sum to 1 at most.
    """
    order = np.argsort(-np.asarray(lengths), kind="stable").tolist()
    counts = np.bincount(lengths)
    batch: list[int] = []
    spent = 0.0
    for index in order:
        cost = 0.0 if costs is None else costs[index]
        if batch:
            width, length = lengths[batch[0]], lengths[index]
            wasteful = length != lengths[batch[-1]] and (width - length) * counts[length] > waste * tokens
            if wasteful or (len(batch) + 1) * width > tokens or spent + cost > 1:
                yield batch
                batch, spent = [], 0.0
        batch.append(index)
        spent += cost
    if batch:
        yield batch
