"""How the loop of passes differs for generation, in which a pass lasts for all of a batch's steps."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from mfgeom.engine.forward import Mode, Pass
from mfgeom.engine.loop import Job, Loop
from mfgeom.models.config import HookConfig
from mfgeom.models.info import ModelInfo

Result = TypeVar("Result")
STEPS_WORTH_PACKING = 8


class GenerationLoop(Loop[Result]):
    """Each row of the job ends in `steps` tokens that are still to be chosen, and its span ends before them."""

    pads_left = True

    def __init__(
        self, info: ModelInfo, config: HookConfig, job: Job, read: Callable[[Pass], Result], steps: int, use_cache: bool
    ) -> None:
        super().__init__(info, config, job, read)
        self.steps, self.use_cache = steps, use_cache
        if config.batch_tokens is None:  # Each step runs only one token a row.
            self.budget = self.budget._replace(tokens=4 * self.budget.tokens)

    def _mode(self, alone: bool) -> Mode:
        """An unknown hook is promised one token a step, so for it the cache is no mere fast path."""
        cached = self.use_cache and (self.fast or alone) and self.trials.caching()
        mode = replace(super()._mode(alone), cached=cached)
        return replace(mode, shift=cached and mode.share and len(self.job.rows) > 1 and self.trials.shifting())

    def _repays_packing(self) -> bool:
        """A single row is quicker on the weights as they are."""
        return self.steps >= STEPS_WORTH_PACKING and int(self.pending.sum()) > 1

    def _kind(self, index: int) -> int:
        """Without a cache there is no mask, so rows must be of one length."""
        return len(self.job.rows[index].ids) if self._is_past_switch(index) or not self.mode.cached else 0

    def _batch_mode(self, rows: list[int], memory_share: float) -> Mode:
        """Cached keys would go out of date when LongRoPE changes its frequencies."""
        return replace(self.mode, cached=False, shift=False) if self._is_past_switch(rows[0]) else self.mode

    def _by_opening(self, indices: list[int]) -> Iterator[list[int]]:
        yield indices

    def _padding_allowed(self) -> float:
        """A large batch gains more than its padding costs."""
        return 1.0

    def _prefix_length(self, indices: list[int]) -> int:
        return 0

    def _stop(self, index: int) -> int:
        return self.job.spans[index][1]

    def _bytes(self, index: int, skipped: int) -> int:
        return self.costs.logits + len(self.job.rows[index].ids) * self.costs.cache
