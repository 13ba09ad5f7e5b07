"""Choosing the next token, with random numbers that depend only on a key."""

import math
from typing import NamedTuple

import einops
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mfgeom.core.storage.tensors import chunks
from mfgeom.engine import keyed

_BLOCK = 256
_CACHED_VALUES = 500_000


class Sampler(NamedTuple):
    temperature: float
    top_p: float
    suppressed: tuple[int, ...] = ()

    def tempered(self, logits: Float[Tensor, "*batch vocabulary"]) -> Float[Tensor, "*batch vocabulary"]:
        """At the temperature, or at 1 if decoding is greedy. Tokens that the model suppresses are ruled out."""
        ids = [token for token in self.suppressed if token < logits.shape[-1]]
        logits = logits.index_fill(-1, torch.tensor(ids, device=logits.device), -torch.inf) if ids else logits
        return logits if self.temperature in (0, 1) else logits / self.temperature

    def __call__(self, logits: Float[Tensor, "batch vocabulary"], keys: Int[Tensor, " batch"]) -> Int[Tensor, " batch"]:
        """-1 for a row whose logits are not finite."""
        if self.temperature == 0:
            best, chosen = self.tempered(logits).max(-1)
            return chosen.where(best.isfinite(), -1)
        keys = keys.to(logits.device)
        # On a CPU, a few rows at a time stay in its cache.
        parts = chunks(len(logits), logits.shape[-1], _CACHED_VALUES) if logits.is_cpu else [slice(None)]
        # A block of tokens first, and then one of them: the same distribution from far fewer random numbers.
        picked, for_blocks = [], _gumbel(keyed.mix(keys, 0), math.ceil(logits.shape[-1] / _BLOCK))
        for part in parts:
            blocks = einops.rearrange(
                self._chances(logits[part]), "batch (block token) -> batch block token", token=_BLOCK
            )
            block = (blocks.sum(-1).log() + for_blocks[part]).argmax(-1)
            picked.append((block, blocks[torch.arange(len(block), device=block.device), block]))
        block, chances = map(torch.cat, zip(*picked, strict=True))
        token = (chances.log() + _gumbel(keyed.mix(keys, 1), _BLOCK)).argmax(-1)
        return (_BLOCK * block + token).where(chances.sum(-1).isfinite(), -1)

    def _chances(self, logits: Float[Tensor, "batch vocabulary"]) -> Float[Tensor, "batch _padded"]:
        chances = self.tempered(logits).softmax(-1)
        if self.top_p < 1:
            ranked = chances.sort(-1, descending=True).values
            kept = (ranked.cumsum(-1) < self.top_p).sum(-1, keepdim=True).clamp(max=ranked.shape[-1] - 1)
            chances = chances.masked_fill(chances < ranked.gather(-1, kept), 0)
        missing = -chances.shape[-1] % _BLOCK
        return torch.nn.functional.pad(chances, (0, missing)) if missing else chances


def _gumbel(keys: Int[Tensor, " batch"], count: int) -> Float[Tensor, "batch _option"]:
    """For the Gumbel-max trick. Unlike a search of the cumulative sum, that is hardly ever swayed by rounding."""
    uniform = keyed.uniform(
        keyed.mix(einops.rearrange(keys, "batch -> batch 1"), torch.arange(count, device=keys.device))
    )
    return -(-uniform.log()).log()
