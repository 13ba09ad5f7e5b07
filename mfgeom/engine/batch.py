"""What a forward pass holds: its tokens, its padding, and where the prompt ends.

TransformerLens hands a hook only a tensor. A `Layout` tells our hooks which positions are real, which is the
start token, and which were computed in earlier, cached steps.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import einops
import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mfgeom.core.errors import require_choice

Positions = str | int | Sequence[int]
"""`all`, `prompt`, `generated`, or indices: from the start token (0), or back from the prompt's end (-1)."""


@dataclass(frozen=True)
class Layout:
    tokens: Int[Tensor, "batch position"]
    """Every token so far, cached ones included."""
    real: Bool[Tensor, "batch position"]
    prompt_length: Int[Tensor, " batch"]
    has_start: bool = True
    """Whether each row's first token is a start token, which edits spare."""
    cached: int = 0
    """How many leading columns earlier passes computed."""
    copies: int = 1
    """How many experimental conditions lie along the batch axis, each with its own copy of the texts."""

    @classmethod
    def pad(cls, rows: Sequence[Sequence[int]], device: torch.device, has_start: bool, left: bool = False) -> "Layout":
        """Masks come from lengths, never from a pad id, which is often the start token's too."""
        lengths = np.array([len(row) for row in rows])
        real = np.arange(lengths.max()) < lengths[:, None]
        real = real[:, ::-1].copy() if left else real
        tokens = np.full(real.shape, rows[0][0], dtype=np.int64)
        tokens[real] = np.concatenate(rows)
        on_device = (torch.from_numpy(array).to(device) for array in (tokens, real, lengths))
        return cls(next(on_device), next(on_device), next(on_device), has_start)

    @cached_property
    def position(self) -> Int[Tensor, "batch position"]:
        """Each token's index within its own text, whichever side the padding is on."""
        return self.real.cumsum(-1) - 1

    @property
    def condition(self) -> Int[Tensor, " batch"]:
        return torch.arange(len(self.tokens), device=self.tokens.device) // (len(self.tokens) // self.copies)

    def repeat(self, copies: int) -> "Layout":
        """The texts once for each of `copies` conditions."""
        parts = {name: getattr(self, name) for name in ("tokens", "real", "prompt_length")}
        tiled = {name: einops.repeat(part, "b ... -> (copy b) ...", copy=copies) for name, part in parts.items()}
        return replace(self, copies=copies, **tiled)

    def select(self, positions: Positions, spare_start: bool) -> Bool[Tensor, "batch new"]:
        """Which of the positions that this pass computes are among `positions`.

        `generated` includes the prompt's last position, since that is where the first new token is chosen.
        """
        chosen = self.real & (self.position > 0) if spare_start and self.has_start else self.real
        from_end = self.position - self.prompt_length[:, None]
        if not isinstance(positions, str):
            index = torch.tensor(positions, device=self.real.device).reshape(-1)
            counted = torch.where(index < 0, from_end[..., None], self.position[..., None])
            chosen = chosen & (counted == index).any(-1)
        elif positions != "all":
            chosen = chosen & (from_end < 0 if positions == "prompt" else from_end >= -1)
        return chosen[:, self.cached :]


def check_positions(positions: Positions) -> None:
    if isinstance(positions, str):
        require_choice("positions", positions, ["all", "prompt", "generated"])


def batches(lengths: Sequence[int], budget: int, shared: bool = False) -> Iterator[list[int]]:
    """Indices of rows of similar length, at most `budget` padded tokens a batch, longest first.

    A batch also ends when the rows of the next length would waste more on padding than another pass costs.
    Padding costs little if positions are `shared`. Longest first means that a lack of memory shows at once.
    """
    order = np.argsort(-np.asarray(lengths), kind="stable").tolist()
    counts = np.bincount(lengths)
    batch: list[int] = []
    for index in order:
        if batch:
            width, length = lengths[batch[0]], lengths[index]
            wasteful = length != lengths[batch[-1]] and (width - length) * counts[length] > budget / (
                12 if shared else 96
            )
            if wasteful or (len(batch) + 1) * width > budget:
                yield batch
                batch = []
        batch.append(index)
    if batch:
        yield batch
