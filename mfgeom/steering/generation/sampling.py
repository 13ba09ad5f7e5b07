"""Choosing the next token, with random numbers that depend only on a key."""

from typing import NamedTuple

import einops
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mfgeom.engine import keyed

_BLOCK = 256


class Sampler(NamedTuple):
    temperature: float
    top_p: float
    suppressed: tuple[int, ...] = ()

    def allowed(self, logits: Float[Tensor, "*batch vocabulary"]) -> Float[Tensor, "*batch vocabulary"]:
        """The logits without the tokens that the model's settings suppress."""
        ids = [token for token in self.suppressed if token < logits.shape[-1]]
        return logits.index_fill(-1, torch.tensor(ids, device=logits.device), -torch.inf) if ids else logits

    def __call__(self, logits: Float[Tensor, "batch vocabulary"], keys: Int[Tensor, " batch"]) -> Int[Tensor, " batch"]:
        logits = self.allowed(logits)
        if self.temperature == 0:
            return logits.argmax(-1)
        logits, keys = logits / self.temperature, keys.to(logits.device)
        if self.top_p < 1:
            ranked = logits.sort(-1, descending=True).values
            kept = (ranked.softmax(-1).cumsum(-1) < self.top_p).sum(-1, keepdim=True).clamp(max=ranked.shape[-1] - 1)
            logits = logits.masked_fill(logits < ranked.gather(-1, kept), -torch.inf)
        # A block of tokens first, and then one of them: the same distribution from far fewer random numbers.
        padded = torch.nn.functional.pad(logits, (0, -logits.shape[-1] % _BLOCK), value=-torch.inf)
        blocks = einops.rearrange(padded, "batch (block token) -> batch block token", token=_BLOCK)
        block = _draw(blocks.logsumexp(-1), keyed.mix(keys, 0))
        return _BLOCK * block + _draw(blocks[torch.arange(len(block), device=block.device), block], keyed.mix(keys, 1))


def _draw(logits: Float[Tensor, "batch option"], keys: Int[Tensor, " batch"]) -> Int[Tensor, " batch"]:
    """The Gumbel-max trick. Unlike a search of the cumulative sum, it is hardly ever swayed by rounding."""
    options = torch.arange(logits.shape[-1], device=keys.device)
    uniform = keyed.uniform(keyed.mix(einops.rearrange(keys, "batch -> batch 1"), options))
    return (logits - (-uniform.log()).log()).argmax(-1)
