"""Generating one batch, token by token.

1. The batch is padded on the left, and already has room for every new token.
2. Each step runs the newest column against the cache, or without one the whole text so far.
3. A row's random numbers depend on its prompt and the step alone, so all conditions get the same ones.
4. Finished rows are dropped once there are enough of them to repay the copy.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import einops
import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mfgeom.core.errors import MfgeomError
from mfgeom.engine import keyed
from mfgeom.engine.conditions import Hook
from mfgeom.engine.forward import Pass
from mfgeom.engine.sites import as_vectors
from mfgeom.steering.sampling import Sampler

DROP_SHARE = 0.2


class Reply(NamedTuple):
    tokens: list[int]
    projection: Float[np.ndarray, "layer concept token"] | None


@dataclass(frozen=True)
class Decoder:
    sampler: Sampler
    steps: int
    seed: int
    stops: Sequence[int]
    repeats: Int[np.ndarray, " prompt"]
    """How often each prompt has been given before."""
    monitored: dict[str, Float[Tensor, "concept d_model"]]
    """Directions to read each new token along, by hook name."""

    def __call__(self, run: Pass) -> dict[tuple[int, int], Reply]:
        """The reply of each (condition, prompt) of the pass."""
        from mfgeom.engine.cache import preallocate

        batch, start = run.batch, run.batch.window.stop
        cache = run.info.kind.new_cache(len(batch)) if run.mode.cached else None
        preallocate(cache, start + self.steps)
        repeats = torch.from_numpy(self.repeats[list(run.rows)]).repeat(len(run.conditions))
        keys = keyed.mix(keyed.position_keys(batch, self.seed)[:, start - 1], -2 - repeats)
        tokens = torch.zeros(len(batch), self.steps, dtype=torch.long)
        lengths = torch.full((len(batch),), self.steps)
        concepts = max(map(len, self.monitored.values()), default=0)
        seen = torch.zeros(len(batch), len(self.monitored), concepts, self.steps)
        live, finished = torch.arange(len(batch)), torch.zeros(len(batch), dtype=torch.bool)
        # A token is seen in the step after the one that chose it, so monitoring takes one more.
        for step in range(self.steps + bool(self.monitored)):
            stop = start + step
            projections: list[tuple[int, Tensor]] = []
            run.batch = batch.at(stop - 1 if step and cache is not None else 0, stop)
            readers = self._readers(projections) if step else []
            logits = run.logits(torch.arange(len(live)), torch.full_like(live, stop - 1), readers, cache)
            if projections:
                seen[live, ..., step - 1] = torch.stack(
                    [own.cpu() for _, own in sorted(projections, key=lambda p: p[0])], 1
                )
            if step == self.steps:
                break
            chosen = self.sampler(logits, keyed.mix(keys[live], step)).cpu()
            if not logits.amax(-1).isfinite().all():
                raise MfgeomError("The model gave non-finite logits under these hooks. Lower the dose, or use float32.")
            tokens[live, step] = batch.known("tokens")[:, stop] = chosen
            stopping = torch.isin(chosen, torch.tensor(self.stops, dtype=torch.long)) & ~finished
            lengths[live[stopping]] = step
            finished |= stopping
            if finished.all():
                break
            if finished.float().mean() >= DROP_SHARE:
                kept = (~finished).nonzero()[:, 0]
                batch, live, finished = batch.take(kept), live[kept], finished[kept]
                if cache is not None:
                    run.info.kind.select_rows(cache, kept.to(run.info.device))
        cells = [(condition, row) for condition in run.conditions for row in run.rows]
        return {
            cell: Reply(own[:length].tolist(), along[..., :length].double().numpy() if self.monitored else None)
            for cell, own, along, length in zip(cells, tokens, seen, lengths.tolist(), strict=True)
        }

    def _readers(self, found: list[tuple[int, Tensor]]) -> list[Hook]:
        def read(place: int, vectors: Tensor, stream: Tensor, hook: Any) -> None:
            newest = as_vectors(stream)[:, -1].float()
            found.append((place, einops.einsum(newest, vectors.to(newest), "batch d, concept d -> batch concept")))

        return [(name, partial(read, place, vectors)) for place, (name, vectors) in enumerate(self.monitored.items())]
