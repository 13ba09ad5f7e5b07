"""The one loop of passes. Capture, scores, sweeps, slopes, attribution and generation all run through it.

1. Choose the fast paths that have passed their trials.
2. Cut the rows into batches that keep to the budget, after running once any long opening that they share.
3. Run each batch unedited, recording the stream below each condition's first edit.
4. Stack conditions along the batch axis, and resume from there.
5. If memory runs out, halve the budget and go on.

Under a hook that mfgeom does not know, each text runs whole and alone instead, in the order given.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np
from jaxtyping import Bool

from mfgeom.core.display import progress
from mfgeom.core.errors import MfgeomError, excerpt, is_out_of_memory
from mfgeom.core.storage.tensors import chunks
from mfgeom.engine.allocator import freed_memory_kept
from mfgeom.engine.batch import Batch
from mfgeom.engine.budget import Budget, Costs, batches, has_room_to_pack, release_memory
from mfgeom.engine.conditions import (
    Hook,
    Placed,
    are_known,
    fired,
    first_block_after,
    is_between_blocks,
    place,
    users_hooks,
)
from mfgeom.engine.forward import Mode, Pass
from mfgeom.engine.kernels import PackedWeights
from mfgeom.engine.prefixes import families, prefix_length, run_prefix
from mfgeom.engine.resume import Replay
from mfgeom.engine.rounding import rounding_of
from mfgeom.engine.trials import Trials
from mfgeom.models.config import HookConfig
from mfgeom.models.info import ModelInfo
from mfgeom.models.text.rows import Row

Result = TypeVar("Result")
TOKENS_WORTH_PACKING = 8192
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
    unedited: bool = True
    """Whether each batch first runs without any of the conditions."""
    gradients: bool = False
    precise: bool = False
    """Whether the arithmetic is that of scores, which is float32 even on most half-precision models."""
    held: int = 0
    """The bytes that `read` keeps for each token until its pass ends."""
    copies: int = 1
    """How many times each condition's part of a batch holds the rows."""


def passes(info: ModelInfo, config: HookConfig, job: Job, read: Callable[[Pass], Result]) -> Iterator[Result]:
    """Call `read` on passes that cover every row under every condition, and yield what it returns.

    A batch's passes come one after another, the unedited one first. After a lack of memory, `read` may be
    called on some rows again, so it must leave it to its caller to add results up.
    """
    return Loop(info, config, job, read).run()


class Loop(Generic[Result]):
    pads_left = False

    def __init__(self, info: ModelInfo, config: HookConfig, job: Job, read: Callable[[Pass], Result]) -> None:
        self.info, self.config, self.job, self.read = info, config, job, read
        self.budget, self.costs = Budget.of(info, config), Costs.of(info)
        self.fast, self.trials = config.fast and info.config.fast, Trials(info, job.gradients)
        self.users_hooks = users_hooks(info)
        self.placed = [place(info, hooks) for hooks in job.conditions] or [[]]
        self.last = (1, 1, 0)
        """The rows, tokens and first row of the latest pass."""

    def run(self) -> Iterator[Result]:
        job = self.job
        if any(getattr(hook.function, "gates", ()) for hook in itertools.chain(self.users_hooks, *self.placed)):
            fired(self.info, itertools.chain(*self.placed), job.rows)
        pending = np.ones((len(self.placed), len(job.rows)), dtype=bool) if job.pending is None else job.pending
        is_alone = np.array([not are_known([*self.users_hooks, *hooks]) for hooks in self.placed])
        if job.copies > 1 and is_alone.any():
            raise MfgeomError(
                "This runs each text twice in one batch, so a hook that mfgeom does not know could not see it alone. "
                "Take the hook off, or write it with `mg.edit`."
            )
        keeps_memory = freed_memory_kept(self.fast and self.info.device.type == "cpu")
        with keeps_memory, progress(job.title, pending.size, "text", int((~pending).sum())) as self.bar:
            for alone in (False, True):
                self.pending = pending & (is_alone == alone)[:, np.newaxis]
                if self.pending.any():
                    self.mode = self._mode(alone)
                    yield from self._run_pending()

    def _mode(self, alone: bool) -> Mode:
        """How this job's passes run."""
        job, info, trials = self.job, self.info, self.trials
        mode = Mode(
            float32=job.precise and rounding_of(info, self.config).float32, gradients=job.gradients, alone=alone
        )
        if not self.fast:
            return mode
        if alone:
            points = {hook.point for hook in itertools.chain(self.users_hooks, *self.placed)}
            is_outside = all(point is not None and is_between_blocks(info, point) for point in points)
            return replace(mode, kernels=trials.kernels(), fuse=is_outside and trials.fusing())
        packed: PackedWeights = {}
        packs = self._repays_packing() and has_room_to_pack(info) and trials.packing(packed)
        mode = replace(mode, kernels=trials.kernels(), packed=packed if packs else None)
        return replace(mode, share=trials.sharing(), fuse=trials.fusing(), unwrap=trials.unwrapping())

    def _repays_packing(self) -> bool:
        tokens = self.pending.sum(0) @ np.array([stop for _, stop in self.job.spans])
        return not self.job.gradients and int(tokens) >= TOKENS_WORTH_PACKING

    def _run_pending(self) -> Iterator[Result]:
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

    def _shrink(self, error: BaseException) -> None:
        rows, tokens, first = self.last
        if self.mode.packed:
            self.mode = replace(self.mode, packed=None)
        elif rows > 1:
            self.budget = self.budget._replace(tokens=max(1, tokens // 2))
        elif self.job.gradients and not self.mode.recompute and self.trials.recomputing():
            self.mode = replace(self.mode, recompute=True)
        else:
            raise MfgeomError(
                f"The device ran out of memory on the one text {excerpt(self.job.rows[first].label)}, of "
                f'{tokens:,} tokens. Shorten it, free some memory, or set dtype = "bfloat16".'
            ) from error

    def _families(self) -> Iterator[list[int]]:
        """Rows that may share a batch, sorted so that those which start alike do."""
        rows, todo = self.job.rows, np.flatnonzero(self.pending.any(0)).tolist()
        if self.mode.alone:
            yield from ([index] for index in todo)
            return
        todo.sort(key=lambda index: (self._kind(index), rows[index].ids))
        for _, members in itertools.groupby(todo, self._kind):
            yield from self._by_opening(list(members))

    def _kind(self, index: int) -> int:
        """Equal for rows that may share a batch."""
        return self._is_past_switch(index)

    def _by_opening(self, indices: list[int]) -> Iterator[list[int]]:
        return families(self.job.rows, indices)

    def _is_past_switch(self, index: int) -> bool:
        """LongRoPE changes its frequencies for a whole batch, once that is longer than some length."""
        return len(self.job.rows[index].ids) > (self.info.rope_switch or np.inf)

    def _run_family(self, indices: list[int]) -> Iterator[Result]:
        job, skipped = self.job, self._prefix_length(indices)
        self.last = (1, skipped, indices[0])
        prefix = run_prefix(self.info, job.rows[indices[0]], skipped, self.mode) if skipped else None
        lengths = [self._stop(index) - skipped for index in indices]
        shares = [self._bytes(index, skipped) / self.budget.memory for index in indices]
        for places in batches(lengths, self.budget.tokens // job.copies, self._padding_allowed(), shares):
            rows = [indices[place] for place in places]
            batch = Batch.pad([job.rows[index] for index in rows] * job.copies, self.pads_left)
            batch = batch.at(skipped, skipped + max(lengths[place] for place in places))
            share = sum(shares[place] for place in places)
            mode = self._batch_mode(rows, share)
            yield from self._run_batch(Pass(self.info, batch, (), mode, rows, (), self.users_hooks, prefix), share)

    def _padding_allowed(self) -> float:
        """As a share of the budget. Padding costs little where positions are shared."""
        return 1 / 12 if self.mode.share and not self.job.gradients else 1 / 96

    def _batch_mode(self, rows: list[int], memory_share: float) -> Mode:
        if self.job.gradients and (self.mode.recompute or (memory_share > 1 and self.trials.recomputing())):
            return replace(self.mode, recompute=True, share=False, fuse=False, unwrap=False)
        return self.mode

    def _run_batch(self, clean: Pass, memory_share: float) -> Iterator[Result]:
        job = self.job
        todo = np.flatnonzero(self.pending[:, clean.rows].any(-1)).tolist() if job.conditions else []
        starts = {index: self._first_block(self.placed[index]) for index in todo}
        clean.replay = Replay(self.info, starts.values())
        if job.unedited:
            yield self._read(clean)
        tokens = len(clean.batch) * (clean.batch.window.stop - clean.batch.window.start)
        most = 1 if self.mode.alone else int(min(self.budget.tokens // tokens, 1 / max(memory_share, 1e-9)))
        for start, members in itertools.groupby(sorted(todo, key=starts.__getitem__), starts.__getitem__):
            alike = list(members)
            for conditions in (alike[part] for part in chunks(len(alike), 1, most)):
                hooks = [
                    hook._replace(condition=place if len(conditions) > 1 else None)
                    for place, index in enumerate(conditions)
                    for hook in self.placed[index]
                ]
                batch = clean.batch.repeat(len(conditions))
                yield self._read(replace(clean, batch=batch, hooks=hooks, conditions=conditions, first_block=start))

    def _first_block(self, hooks: list[Placed]) -> int:
        """The block at which a condition's passes start."""
        if self.mode.alone or not (self.fast and self.job.unedited):
            return 0
        block = min((first_block_after(self.info, hook.point) for hook in hooks), default=len(self.info.layers))
        return block if self.trials.resuming(block) else 0

    def _read(self, run: Pass) -> Result:
        window = run.batch.window
        self.last = (len(run.batch) // self.job.copies, len(run.batch) * (window.stop - window.start), run.rows[0])
        with run:
            result = self.read(run)
        if run.conditions or not self.job.conditions:
            cells = np.ix_(run.conditions or [0], run.rows)
            self.bar.update(int(self.pending[cells].sum()))
            self.pending[cells] = False
        return result

    def _stop(self, index: int) -> int:
        """How many of a row's tokens are run."""
        stop, switch = self.job.spans[index][1], self.info.rope_switch
        if self.mode.alone and self.job.unembedded is None:  # An unknown hook may look at the tokens that follow.
            return len(self.job.rows[index].ids)
        return max(stop, switch + 1) if switch and self._is_past_switch(index) else stop

    def _bytes(self, index: int, skipped: int) -> int:
        job, costs = self.job, self.costs
        logits = 0 if job.unembedded is None else job.unembedded[index] * costs.logits
        cache = len(job.rows[index].ids) * costs.cache if skipped else 0
        per_token = job.held + costs.backward if job.gradients else job.held
        return job.copies * (logits + cache + (self._stop(index) - skipped) * per_token)

    def _prefix_length(self, indices: list[int]) -> int:
        job = self.job
        too_long = job.gradients and max(self._bytes(index, 0) for index in indices) > self.budget.memory
        if self.info.rope_switch or self.mode.recompute or too_long or not self.mode.share:
            return 0
        hooks = [*self.users_hooks, *itertools.chain(*(self.placed[n] for n in np.flatnonzero(self.pending.any(-1))))]
        length = prefix_length([job.rows[i] for i in indices], min(job.spans[i][0] for i in indices), hooks)
        return length if length and self.trials.opening() else 0
