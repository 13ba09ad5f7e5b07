"""The one loop of passes. Capture, scores, sweeps, slopes, attribution and generation all run through it.

1. Cut the rows into batches that keep to the budget, after running once any long opening that they share.
2. Run each batch unedited, recording the stream below each condition's first edit.
3. Stack conditions along the batch axis, and resume from there.
4. If memory runs out, halve the budget and go on.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np
from jaxtyping import Bool

from mfgeom.core.errors import MfgeomError, excerpt
from mfgeom.core.progress import progress
from mfgeom.core.storage.tensors import chunks
from mfgeom.engine.allocator import freed_memory_kept
from mfgeom.engine.batch import Batch
from mfgeom.engine.budget import Budget, Costs, batches, has_room_to_pack, is_out_of_memory, release_memory
from mfgeom.engine.conditions import Hook, Placed, TokenWise, first_block_after, place, users_hooks
from mfgeom.engine.forward import Mode, Pass
from mfgeom.engine.prefixes import families, prefix_length, run_prefix
from mfgeom.engine.resume import Replay
from mfgeom.engine.trials import can_cache, can_fuse, can_resume, can_share, can_share_prefix
from mfgeom.models.config import HookConfig
from mfgeom.models.info import ModelInfo
from mfgeom.models.text.render import Row

Result = TypeVar("Result")
STEPS_WORTH_PACKING, TOKENS_WORTH_PACKING = 8, 8192
"""Packing the weights takes as long as 300 tokens do, and then saves 10% to 30%."""


@dataclass(frozen=True)
class Job:
    """What to run."""

    title: str
    rows: Sequence[Row]
    spans: Sequence[tuple[int, int]]
    """For each row, the first position that is read, and how many tokens must be run."""
    unembedded: Sequence[int] | None = None
    """For each row, how many positions give logits."""
    conditions: Sequence[Sequence[Hook]] = ()
    pending: Bool[np.ndarray, "condition row"] | None = None
    """What is left to do, when a job is resumed."""
    gradients: bool = False
    float32: bool = False
    new_tokens: int = 0
    """For generation: how many of each row's last tokens are still to be chosen. There is no unedited pass."""
    cached: bool = True
    """Whether generation may use a key-value cache."""
    held: int = 0
    """The bytes that `read` keeps for each token until its pass ends."""
    copies: int = 1
    """How many times each condition's part of a batch holds the rows."""


def passes(info: ModelInfo, config: HookConfig, job: Job, read: Callable[[Pass], Result]) -> Iterator[Result]:
    """Call `read` on passes that cover every row under every condition, and yield what it returns.

    A batch's passes come one after another, the unedited one first. After a lack of memory, `read` may be
    called on some rows again, so it must leave it to its caller to add results up.
    """
    return _Loop(info, config, job, read).run()


class _Loop(Generic[Result]):
    def __init__(self, info: ModelInfo, config: HookConfig, job: Job, read: Callable[[Pass], Result]) -> None:
        self.info, self.job, self.read = info, job, read
        self.budget, self.costs = Budget.of(info, config), Costs.of(info)
        if job.new_tokens and config.batch_tokens is None:  # Each step runs only one token a row.
            self.budget = self.budget._replace(tokens=4 * self.budget.tokens)
        self.mode = Mode(can_share(info), can_fuse(info), job.float32, job.gradients)
        if job.new_tokens and job.cached:
            self.mode = replace(self.mode, cached=can_cache(info))
        self.placed = [place(info, hooks) for hooks in job.conditions]
        self.first_blocks = [self._first_block(hooks) for hooks in self.placed]
        everything = np.ones((max(1, len(job.conditions)), len(job.rows)), dtype=bool)
        self.pending = everything if job.pending is None else job.pending.copy()
        if self._repays_packing() and has_room_to_pack(info):
            self.mode = replace(self.mode, packed={})
        self.last = (1, 1, 0)
        """The rows, tokens and first row of the latest pass."""

    def run(self) -> Iterator[Result]:
        done = int(self.pending.size - self.pending.sum())
        with freed_memory_kept(), progress(self.job.title, self.pending.size, "text", done) as self.bar:
            while self.pending.any():
                try:
                    for family in self._families():
                        yield from self._run_family(family)
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    self._shrink(error)
                else:
                    return
                release_memory(self.info.device)

    def _repays_packing(self) -> bool:
        job = self.job
        if job.new_tokens:  # A single row is quicker on the weights as they are.
            return job.new_tokens >= STEPS_WORTH_PACKING and self.pending.size > 1
        tokens = self.pending.sum(0) @ np.array([stop for _, stop in job.spans])
        return not job.gradients and int(tokens) >= TOKENS_WORTH_PACKING

    def _first_block(self, hooks: list[Placed]) -> int:
        """The unedited pass runs the last MLP only where logits are read, so an unknown hook needs it run again."""
        latest = len(self.info.layers) - any(not isinstance(hook.function, TokenWise) for hook in hooks)
        return min([latest, *(first_block_after(self.info, hook.point) for hook in hooks)])

    def _shrink(self, error: BaseException) -> None:
        rows, tokens, first = self.last
        if self.mode.packed:
            self.mode = replace(self.mode, packed=None)
        elif rows > 1:
            self.budget = self.budget._replace(tokens=max(1, tokens // 2))
        elif self.job.gradients and not self.mode.recompute:
            self.mode = replace(self.mode, recompute=True)
        else:
            raise MfgeomError(
                f"The device ran out of memory on the one text {excerpt(self.job.rows[first].label)}, of "
                f'{tokens:,} tokens. Shorten it, free some memory, or set dtype = "bfloat16".'
            ) from error

    def _families(self) -> Iterator[list[int]]:
        """Rows that may share a batch, sorted so that those which start alike do."""
        rows = self.job.rows
        todo = sorted(np.flatnonzero(self.pending.any(0)).tolist(), key=lambda index: rows[index].ids)
        if not (self.job.new_tokens or self.info.rope_switch):
            return families(rows, todo)
        return (list(members) for _, members in itertools.groupby(sorted(todo, key=self._kind), self._kind))

    def _kind(self, index: int) -> tuple[bool, int]:
        """Equal for rows that may share a batch in generation, or under LongRoPE."""
        is_past = self._is_past_switch(index)
        # Without a cache, and on the way past LongRoPE's switch, generation needs rows of one length.
        needs_one_length = self.job.new_tokens and (is_past or not self.mode.cached)
        return is_past, len(self.job.rows[index].ids) if needs_one_length else 0

    def _is_past_switch(self, index: int) -> bool:
        return len(self.job.rows[index].ids) > (self.info.rope_switch or np.inf)

    def _run_family(self, indices: list[int]) -> Iterator[Result]:
        job, skipped = self.job, self._prefix_length(indices)
        self.last = (1, skipped, indices[0])
        prefix = run_prefix(self.info, job.rows[indices[0]], skipped, self.mode) if skipped else None
        lengths = [self._stop(index) - skipped for index in indices]
        shares = [self._bytes(index, skipped) / self.budget.memory for index in indices]
        # Padding costs little where positions are shared, and generation gains more from a large batch.
        waste = 1 / 12 if self.mode.share and not job.gradients else 1 / 96
        if job.new_tokens:
            waste = 1.0
        for places in batches(lengths, self.budget.tokens // job.copies, waste, shares):
            rows = [indices[place] for place in places]
            batch = Batch.pad([job.rows[index] for index in rows] * job.copies, left=job.new_tokens > 0)
            batch = batch.at(skipped, skipped + max(lengths[place] for place in places))
            share = sum(shares[place] for place in places)
            mode = self.mode
            if job.new_tokens and self._is_past_switch(rows[0]):  # Its cached keys would go out of date.
                mode = replace(mode, cached=False)
            if job.gradients and (share > 1 or mode.recompute):
                mode = replace(mode, recompute=True, share=False, fuse=False)
            yield from self._run_batch(Pass(self.info, batch, (), mode, rows, prefix=prefix), share)

    def _run_batch(self, clean: Pass, memory_share: float) -> Iterator[Result]:
        job, info = self.job, self.info
        todo = np.flatnonzero(self.pending[:, clean.rows].any(-1)).tolist() if job.conditions else []
        starts = {index: 0 if job.new_tokens else self.first_blocks[index] for index in todo}
        replay = Replay(info, [block for block in set(starts.values()) if can_resume(info, block)])
        if not job.new_tokens:
            yield self._read(clean, replay.recording())
        tokens = len(clean.batch) * (clean.batch.window.stop - clean.batch.window.start)
        most = int(min(self.budget.tokens // tokens, 1 / max(memory_share, 1e-9)))
        for start, members in itertools.groupby(sorted(todo, key=starts.__getitem__), starts.__getitem__):
            alike = list(members)
            for conditions in (alike[part] for part in chunks(len(alike), 1, most)):
                hooks = [
                    hook._replace(condition=place if len(conditions) > 1 else None)
                    for place, index in enumerate(conditions)
                    for hook in self.placed[index]
                ]
                edited = replace(clean, batch=clean.batch.repeat(len(conditions)), hooks=hooks, conditions=conditions)
                yield self._read(edited, replay.from_block(start, len(conditions)))

    def _read(self, run: Pass, replay: AbstractContextManager[None]) -> Result:
        window = run.batch.window
        self.last = (len(run.batch) // self.job.copies, len(run.batch) * (window.stop - window.start), run.rows[0])
        with replay, run.running():
            result = self.read(run)
        if run.conditions or not self.job.conditions:
            cells = np.ix_(run.conditions or [0], run.rows)
            self.bar.update(int(self.pending[cells].sum()))
            self.pending[cells] = False
        return result

    def _stop(self, index: int) -> int:
        """LongRoPE goes by a pass's length, so a row that is past its switch must not be cut short of it."""
        stop, switch = self.job.spans[index][1], self.info.rope_switch
        return max(stop, switch + 1) if switch and self._is_past_switch(index) and not self.job.new_tokens else stop

    def _bytes(self, index: int, skipped: int) -> int:
        job, costs = self.job, self.costs
        logits = 0 if job.unembedded is None else job.unembedded[index] * costs.logits
        cache = len(job.rows[index].ids) * costs.cache if skipped or job.new_tokens else 0
        per_token = job.held + costs.backward if job.gradients else job.held
        kept = (self._stop(index) - skipped) * per_token
        return job.copies * (logits + cache + kept)

    def _prefix_length(self, indices: list[int]) -> int:
        job, info = self.job, self.info
        too_long = job.gradients and max(self._bytes(index, 0) for index in indices) > self.budget.memory
        if job.new_tokens or info.rope_switch or self.mode.recompute or too_long or not self.mode.share:
            return 0
        hooks = [*users_hooks(info), *itertools.chain(*self.placed)]
        length = prefix_length([job.rows[i] for i in indices], min(job.spans[i][0] for i in indices), hooks)
        return length if length and can_share_prefix(info) else 0
