"""Generating one batch, token by token.

1. The batch is padded on the left, and already has room for every new token.
2. Each step runs the newest column against the cache, or without one the whole text so far.
3. A row's random numbers depend on its prompt and the step alone, so all conditions get the same ones.
4. Finished rows are dropped once there are enough of them to repay the copy.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import einops
import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mfgeom.core.errors import MfgeomError
from mfgeom.core.storage.tensors import stacked
from mfgeom.engine import keyed
from mfgeom.engine.batch import Batch, ByToken
from mfgeom.engine.forward import Pass
from mfgeom.engine.sites import as_vectors
from mfgeom.models.config import HookConfig
from mfgeom.models.info import ModelInfo
from mfgeom.models.text.chat import Template
from mfgeom.models.text.render import template_of
from mfgeom.models.text.rows import Role, Row
from mfgeom.models.text.tokens import decoded
from mfgeom.steering.generation.sampling import Sampler

DROP_SHARE = 0.2


class Reply(NamedTuple):
    tokens: list[int]
    projection: Float[np.ndarray, "layer concept token"] | None


class Thinker(NamedTuple):
    """Tells the thoughts of a reasoning model from its answer as they are written, for edits that keep to one."""

    template: Template
    cues: list[str | None]
    """For each prompt."""

    @classmethod
    def of(cls, info: ModelInfo, config: HookConfig, heads: Sequence[Row]) -> "Thinker | None":
        if all(head.cue is None for head in heads):
            return None
        template = template_of(info, config)
        return cls(template, [head.cue for head in heads]) if any(template.thoughts) else None

    def note_roles(self, batch: Batch, start: int, column: int) -> Batch:
        """The batch, with a role for each token in this column. Once an answer has begun, it goes on."""
        roles, tokens = batch.known("roles"), batch.known("tokens")
        for row, prompt in enumerate(batch.known("place")[:, 0].tolist()):
            cue, role = self.cues[prompt], int(Role.ASSISTANT)
            if cue is not None and roles[row, column - 1] != Role.ASSISTANT:
                reply = decoded(self.template.tokenizer, tokens[row, start : column + 1].tolist())
                role = self.template.thoughts.newest_role(cue, reply)
            roles[row, column] = role
        return replace(batch, memo={}, may_go_on=True)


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
    thinker: Thinker | None = None

    def __call__(self, run: Pass) -> dict[tuple[int, int], Reply]:
        """The reply of each (condition, prompt) of the pass."""
        from mfgeom.engine.cache import new_cache

        batch, start = run.batch, run.batch.window.stop
        cache = new_cache(run.info, len(batch), start + self.steps) if run.mode.cached else None
        keys = self._keys(run)
        tokens = torch.zeros(len(batch), self.steps, dtype=torch.long)
        lengths = torch.full((len(batch),), self.steps)
        concepts = max(map(len, self.monitored.values()), default=0)
        seen = torch.zeros(len(batch), len(self.monitored), concepts, self.steps)
        stops = torch.tensor(self.stops, dtype=torch.long)
        live = torch.arange(len(batch))  # Each row's place before any were dropped.
        finished = torch.zeros(len(batch), dtype=torch.bool)
        # A token is seen in the step after the one that chose it, so monitoring takes one more.
        for step in range(self.steps + 1 if self.monitored else self.steps):
            stop = start + step
            run.batch = batch.at(stop - 1 if step and cache is not None else 0, stop)
            projections: dict[str, Float[Tensor, "batch concept"]] = {}
            readers = [(name, partial(self._project, projections, name)) for name in self.monitored if step]
            logits = run.logits(torch.arange(len(live)), torch.full_like(live, stop - 1), readers, cache)
            if projections:
                seen[live, ..., step - 1] = (
                    stacked([projections[name] for name in self.monitored]).cpu().transpose(0, 1)
                )
            if step == self.steps:
                break
            chosen = self.sampler(logits, keyed.mix(keys[live], step)).cpu()
            if not logits.amax(-1).isfinite().all():
                raise MfgeomError("The model gave non-finite logits under these hooks. Lower the dose, or use float32.")
            tokens[live, step] = batch.known("tokens")[:, stop] = chosen
            if self.thinker is not None:
                batch = self.thinker.note_roles(batch, start, stop)
            stopping = torch.isin(chosen, stops) & ~finished
            lengths[live[stopping]] = step
            finished |= stopping
            if finished.all():
                break
            if finished.float().mean() >= DROP_SHARE:
                kept = (~finished).nonzero()[:, 0]
                batch, live, finished = batch.take(kept), live[kept], finished[kept]
                if cache is not None:
                    run.info.kind.select_rows(cache, kept.to(run.info.device))
        replies = {}
        for place, cell in enumerate(itertools.product(run.conditions, run.rows)):
            length = int(lengths[place])
            projection = seen[place, ..., :length].double().numpy() if self.monitored else None
            replies[cell] = Reply(tokens[place, :length].tolist(), projection)
        return replies

    def _keys(self, run: Pass) -> Int[Tensor, " batch"]:
        """What decides each row's random numbers: the seed, the prompt, and how often that has come before."""
        of_prompt = keyed.mix(keyed.position_keys(run.batch)[:, run.batch.window.stop - 1], self.seed)
        repeats = torch.from_numpy(self.repeats[list(run.rows)]).repeat(len(run.conditions))
        return keyed.mix(of_prompt, -2 - repeats)

    def _project(self, found: dict[str, Float[Tensor, "batch concept"]], name: str, stream: ByToken, hook: Any) -> None:
        newest = as_vectors(stream)[:, -1].float()
        self.monitored[name] = vectors = self.monitored[name].to(newest)  # They are sent to the device only once.
        found[name] = einops.einsum(newest, vectors, "batch d, concept d -> batch concept")
