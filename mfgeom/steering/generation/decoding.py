"""Generating one batch, token by token.

1. The batch is padded on the left, and already has room for every new token.
2. The first step runs the prompts (`engine.prefill`). Each later one runs
   the newest column against the cache, or without one the whole text so far.
3. A row's random numbers depend on its prompt and the step alone, so all conditions get the same ones.
4. Finished rows are dropped once there are enough of them to repay the copy.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import einops
import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mfgeom.core.errors import MfgeomError
from mfgeom.core.storage.tensors import stacked
from mfgeom.engine import keyed
from mfgeom.engine.batch import Batch, ByToken
from mfgeom.engine.conditions import Hook
from mfgeom.engine.forward import UNEMBEDDING, Pass
from mfgeom.engine.generation import GenerationLoop
from mfgeom.engine.loop import Job
from mfgeom.engine.prefill import distinct_prompts, opening_length, run_opening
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
    stop: list[int]
    """The token that ended it, if one did."""
    projection: Float[np.ndarray, "layer concept token"] | None
    states: Float[Tensor, "_token d_model"] | None
    """What the unembedding read when each token was chosen, the stop included."""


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
    keys: Int[Tensor, " row"]
    """What decides each row's random numbers."""
    monitored: dict[str, Float[Tensor, "concept d_model"]] = field(default_factory=dict)
    """Directions to read each new token along, by hook name."""
    keeps_states: bool = False
    thinker: Thinker | None = None

    def run(
        self,
        info: ModelInfo,
        config: HookConfig,
        heads: Sequence[Row],
        edits: Sequence[Sequence[Hook]],
        use_cache: bool,
    ) -> Iterator[dict[tuple[int, int], Reply]]:
        """Continue each row under each list of edits, a batch at a time."""
        thinker = Thinker.of(info, config, heads)
        roles = None if thinker is None else [Role.REASONING, *[Role.ASSISTANT] * (self.steps - 1)]
        # Any token will do to hold the place of those that are still to be chosen.
        rows = [head.extended(head.ids[:1] * self.steps, roles) for head in heads]
        job = Job("Generating", rows, [(0, len(head.ids)) for head in heads], [1] * len(rows), edits, unedited=False)
        return GenerationLoop(info, config, job, replace(self, thinker=thinker), self.steps, use_cache).run()

    def __call__(self, run: Pass) -> dict[tuple[int, int], Reply]:
        """The reply of each (condition, prompt) of the pass."""
        from mfgeom.engine.cache import new_cache

        batch, start = run.batch, run.batch.window.stop
        firsts, copies = distinct_prompts(run)
        cache = new_cache(run.info, len(firsts), start + self.steps) if run.mode.cached else None
        keys = self.keys[list(run.rows)].repeat(len(run.conditions))
        tokens = torch.zeros(len(batch), self.steps, dtype=torch.long)
        lengths = torch.full((len(batch),), self.steps)
        concepts = max(map(len, self.monitored.values()), default=0)
        seen = torch.zeros(len(batch), len(self.monitored), concepts, self.steps)
        stops = torch.tensor(
            [token for token in (run.info.tokenizer().eos_token_id, *run.info.kind.stop_ids) if token is not None]
        )
        states: list[Float[Tensor, "_row d_model"]] = []
        live = torch.arange(len(batch))  # Each row's place before any were dropped.
        finished = torch.zeros(len(batch), dtype=torch.bool)
        # A token is seen in the step after the one that chose it, so monitoring takes one more.
        for step in range(self.steps + 1 if self.monitored else self.steps):
            stop = start + step
            shared = copies if step == 0 and len(firsts) < len(batch) else None
            running = batch if shared is None else batch.take(firsts)
            done = stop - 1 if step and cache is not None else 0
            if not step and (done := opening_length(run, running)):
                run_opening(run, running, done, cache)
            run.batch = running.at(done, stop)
            projections: dict[str, Float[Tensor, "batch concept"]] = {}
            readers = [(name, partial(self._project, projections, name)) for name in self.monitored if step]
            if self.keeps_states:
                readers.append((UNEMBEDDING, partial(_keep_state, states, shared, live, len(tokens))))
            logits = run.logits(torch.arange(len(running)), torch.full((len(running),), stop - 1), readers, cache)
            if shared is not None:
                logits = logits[shared.to(logits.device)]
                run.info.kind.select_rows(cache, shared.to(run.info.device))
            if projections:
                seen[live, ..., step - 1] = (
                    stacked([projections[name] for name in self.monitored]).cpu().transpose(0, 1)
                )
            if step == self.steps:
                break
            chosen = self.sampler(logits, keyed.mix(keys[live], step)).cpu()
            if (chosen < 0).any():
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
        replies, kept_states = {}, stacked(states).cpu() if states else None
        for place, cell in enumerate(itertools.product(run.conditions, run.rows)):
            length = int(lengths[place])
            projection = seen[place, ..., :length].double().numpy() if self.monitored else None
            own = None if kept_states is None else kept_states[: min(length + 1, self.steps), place]
            chosen_ids = tokens[place].tolist()
            replies[cell] = Reply(chosen_ids[:length], chosen_ids[length : length + 1], projection, own)
        return replies

    def _project(self, found: dict[str, Float[Tensor, "batch concept"]], name: str, stream: ByToken, hook: Any) -> None:
        newest = as_vectors(stream)[:, -1].float()
        self.monitored[name] = vectors = self.monitored[name].to(newest)  # They are sent to the device only once.
        found[name] = einops.einsum(newest, vectors, "batch d, concept d -> batch concept")


def random_keys(heads: Sequence[Row], seed: int) -> Int[Tensor, " row"]:
    """From the seed, the prompt, and how often that prompt has come before."""
    prompts = pd.Series([head.ids for head in heads])
    repeats = torch.tensor(prompts.groupby(prompts).cumcount().to_numpy())
    of_prompt = {
        ids: keyed.position_keys(Batch.pad([head]))[0, -1]
        for ids, head in dict(zip(prompts, heads, strict=True)).items()
    }
    return keyed.mix(keyed.mix(torch.stack([of_prompt[ids] for ids in prompts]), seed), -2 - repeats)


def _keep_state(
    states: list[Float[Tensor, "_row d_model"]],
    copies: Int[Tensor, " live"] | None,
    live: Int[Tensor, " live"],
    rows: int,
    stream: ByToken,
    hook: Any,
) -> None:
    newest = stream[:, -1] if copies is None else stream[copies.to(stream.device), -1]
    states.append(stream.new_zeros(rows, stream.shape[-1]).index_copy_(0, live.to(stream.device), newest))
