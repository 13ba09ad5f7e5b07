"""Packing token sequences into trees, so that what they share at the start is computed once.

1. Sort the sequences, which puts those with a common prefix side by side.
2. Append each one to a row, leaving out what it shares with the one before.
3. Give each token its position in its own sequence, and let it attend to its own ancestors only.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import einops
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from mfgeom.engine.budget import batches
from mfgeom.models.text.tokens import common_length

WIDTH = 256
"""Attention pays for a row's whole square, so a row takes more sequences only up to this many tokens."""
SLACK = 32
"""A longer row may still grow this far past its longest sequence, to take those that differ at the end."""
_SPANS = ("max_position_embeddings", "sliding_window", "window_size", "attention_chunk_size")


class Packed(NamedTuple):
    """A batch of trees. Sequence `indices[i]` lies in row `rows[i]`, at the columns `paths[i]`."""

    tokens: Int[Tensor, "row column"]
    positions: Int[Tensor, "row column"]
    visible: Bool[Tensor, "row column column"] | None
    """Which columns each column attends to. None when every row is one plain, right-padded sequence."""
    indices: list[int]
    rows: list[int]
    paths: list[list[int]]

    def inputs(self, device: torch.device, dtype: torch.dtype) -> dict[str, Shaped[Tensor, "row ..."]]:
        """The keyword arguments that tell a Hugging Face model about the trees."""
        if self.visible is None:
            return {"attention_mask": torch.ones_like(self.tokens, device=device)}
        mask = torch.zeros(self.visible.shape, dtype=dtype).masked_fill(~self.visible, torch.finfo(dtype).min)
        mask = einops.rearrange(mask, "row query key -> row 1 query key")
        return {"attention_mask": mask.to(device), "position_ids": self.positions.to(device)}


@dataclass
class _Tree:
    tokens: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)


def pack(sequences: Sequence[Sequence[int]], budget: int, span: int) -> Iterator[Packed]:
    """Batches of at most `budget` tokens. Nothing is shared unless every sequence fits in `span` columns."""
    share = max(map(len, sequences)) <= span
    trees = _grow(sequences, min(span, budget) if share else 0)
    for chosen in batches([len(tree.tokens) for tree in trees], budget):
        yield _stack([trees[index] for index in chosen], share)


def safe_span(architecture: Any, run: Callable[[Packed], Float[Tensor, "sequence ..."]]) -> int:
    """The widest tree that a model reads correctly, or 0 if it misreads trees, as with ALiBi positions.

    `run` gives an output for each of a batch's sequences. A tree's mask would switch a sliding window off,
    so no row may be wider than the window.
    """
    sequences = [[1, 2, 3, 4, 5], [1, 2, 5], [1, 3, 2, 4], [4, 2]]

    def outputs(span: int) -> Float[Tensor, "sequence ..."]:
        parts = list(pack(sequences, WIDTH, span))
        order = torch.tensor([index for part in parts for index in part.indices]).argsort()
        return torch.cat([run(part) for part in parts])[order]

    expected = outputs(0)
    try:
        found = outputs(WIDTH)
    except Exception:  # Whatever goes wrong with the shortcut, the plain path is still right.
        return 0
    tolerance = max(1e-4, 4 * torch.finfo(expected.dtype).eps)
    if not (found - expected).float().norm() <= tolerance * expected.float().norm():
        return 0
    limits = [getattr(architecture.get_text_config(), name, None) for name in _SPANS]
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=WIDTH)


def _grow(sequences: Sequence[Sequence[int]], span: int) -> list[_Tree]:
    trees: list[_Tree] = []
    previous, longest = -1, 0
    for index in sorted(range(len(sequences)), key=lambda index: tuple(sequences[index])):
        sequence = sequences[index]
        shared = common_length(sequences[previous], sequence) if trees else 0
        longest = max(longest, len(sequence))
        room = min(span, max(WIDTH, longest + SLACK))
        if not trees or len(trees[-1].tokens) + len(sequence) - shared > room:
            trees.append(_Tree())
            shared, longest = 0, len(sequence)
        tree = trees[-1]
        new = range(len(tree.tokens), len(tree.tokens) + len(sequence) - shared)
        tree.paths[index] = [*tree.paths.get(previous, [])[:shared], *new]
        tree.tokens.extend(sequence[shared:])
        previous = index
    return trees


def _stack(trees: Sequence[_Tree], share: bool) -> Packed:
    width = max(len(tree.tokens) for tree in trees)
    tokens = torch.tensor([tree.tokens + tree.tokens[:1] * (width - len(tree.tokens)) for tree in trees])
    members = [(index, row, path) for row, tree in enumerate(trees) for index, path in tree.paths.items()]
    indices, rows, paths = (list(column) for column in zip(*members, strict=True))
    positions = torch.zeros_like(tokens)
    if not share:
        return Packed(tokens, positions, None, indices, rows, paths)
    # Padding attends to itself, which keeps its softmax finite.
    visible = torch.eye(width, dtype=torch.bool).repeat(len(trees), 1, 1)
    for row, path in zip(rows, map(torch.tensor, paths), strict=True):
        positions[row, path] = torch.arange(len(path))
        visible[row, einops.rearrange(path, "column -> column 1"), path] = True
    return Packed(tokens, positions, visible.tril(), indices, rows, paths)
