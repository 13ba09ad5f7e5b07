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

    def tempered(self, logits: Float[Tensor, "*batch vocabulary"]) -> Float[Tensor, "*batch vocabulary"]:
        """At the temperature, or at 1 if decoding is greedy. Tokens that the model suppresses are ruled out."""
        ids = [token for token in self.suppressed if token < logits.shape[-1]]
        logits = logits.index_fill(-1, torch.tensor(ids, device=logits.device), -torch.inf) if ids else logits
        return logits if self.temperature in (0, 1) else logits / self.temperature

    def __call__(self, logits: Float[Tensor, "batch vocabulary"], keys: Int[Tensor, " batch"]) -> Int[Tensor, " batch"]:
        logits, keys = self.tempered(logits), keys.to(logits.device)
        if self.temperature == 0:
            return logits.argmax(-1)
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
