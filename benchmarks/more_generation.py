"""Generation on inputs unlike the headline's grid."""

from collections.abc import Iterator

from benchmarks.common import GPT2, Row
from benchmarks.generation import compare


def rows() -> Iterator[Row]:
    yield compare("Generation, one chat, 32 tokens", prompts=1, conditions=1)
    yield compare("Generation, 8 chats, 2 conditions, 256 tokens", conditions=2, steps=256)
    yield compare("Generation, the grid, sampled", temperature=0.7)
    yield compare("Generation, the grid, GPT-2", GPT2)
