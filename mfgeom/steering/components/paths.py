"""The gradient at a layer, split by the later component through which it flows back.

1. It is the gradient at the last block's output, plus what flows back through each later sublayer.
2. For a head, send the gradient at its output back to its block's input, through queries, keys, values and norm.
3. What a block's heads and its skip connection leave over has gone through its MLP.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mfgeom.engine.batch import ByToken
from mfgeom.steering.components.anatomy import HEADS, Block
from mfgeom.steering.effects.gradients import Taps


class Paths(NamedTuple):
    edited: str
    """The hook point of the edit."""
    blocks: Sequence[Block]
    """All that come after it."""

    @property
    def streams(self) -> list[str]:
        """Each block's input, and then the last one's output."""
        return [self.edited, *(block.hook("resid_post") for block in self.blocks)]

    @property
    def tapped(self) -> list[str]:
        return [*self.streams, *(_attention(block) for block in self.blocks if "attention" in block.sublayers)]

    def find(self, total: Float[Tensor, ""], taps: Taps) -> Iterator[ByToken]:
        """One gradient for each of each block's `components`, and then the direct path's."""
        at = dict(zip(self.tapped, taps.gradients(total, None, self.tapped, keep=True), strict=True))
        for block, before, after in zip(self.blocks, self.streams, self.streams[1:], strict=False):
            rest = at[before] - at[after].to(at[before].device)
            for part in _attention_parts(block, at):
                (through,) = taps.gradients(taps.outputs[_attention(block)], part, [before], keep=True)
                rest = rest - through
                yield through
            if block.sublayers != ("attention",):  # The MLP, or a block that cannot be split.
                yield rest
        yield at[self.streams[-1]]


def _attention(block: Block) -> str:
    return block.hook(HEADS if block.heads else "attn_out")


def _attention_parts(block: Block, at: dict[str, ByToken]) -> Iterator[ByToken]:
    """The gradient at the attention's output: one head of it at a time, or all of it if it has no heads."""
    if "attention" not in block.sublayers:
        return
    whole = at[_attention(block)]
    if not block.heads:
        yield whole
    for head in range(block.heads):
        part = torch.zeros_like(whole)
        part[:, :, head] = whole[:, :, head]
        yield part
