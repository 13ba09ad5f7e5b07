"""Random numbers that depend only on a seed and on the text so far.

A stateful generator would give a text different numbers in another batch, on a second pass or with a
key-value cache. Here each position's key is a hash of the tokens up to it, and each number is a hash of that
key (the SplitMix64 finaliser), computed on the device.
"""

import math

import einops
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mfgeom.engine.batch import Batch

_GOLDEN, _FIRST, _SECOND = (n - 2**64 for n in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def mix(key: Int[Tensor, "..."], salt: Int[Tensor, "..."] | int) -> Int[Tensor, "..."]:
    """A new key from a key and a salt. Arithmetic wraps around, and masks make the shifts unsigned."""
    step = ((salt if isinstance(salt, Tensor) else int(salt)) + 1) * _GOLDEN
    x = key + (step if isinstance(step, Tensor) else (step + 2**63) % 2**64 - 2**63)
    x = (x ^ (x >> 30) & (2**34 - 1)) * _FIRST
    x = (x ^ (x >> 27) & (2**37 - 1)) * _SECOND
    return x ^ (x >> 31) & (2**33 - 1)


def position_keys(batch: Batch) -> Int[Tensor, "batch position"]:
    """A hash of each text up to each position."""
    return (mix(mix(batch.known("tokens").long(), 0), batch.position) * batch.known("real")).cumsum(-1)


def uniform(keys: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """One number in (0, 1) for each key."""
    return ((keys >> 8 & (2**23 - 1)).float() + 0.5) / 2**23


def normal(keys: Int[Tensor, "*shape"], width: int) -> Float[Tensor, "*shape width"]:
    """`width` independent standard normal numbers for each key."""
    spread = mix(einops.rearrange(keys, "... -> ... 1"), torch.arange(width, device=keys.device))
    return torch.erfinv(2 * uniform(spread) - 1) * math.sqrt(2)
