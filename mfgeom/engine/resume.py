"""Running a batch again from the middle of the model, without recomputing the blocks below an edit.

The bridge's `start_at_layer` still runs the lower blocks, so this replaces their `forward` for one pass:
they hand on the stream that the first pass recorded.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import einops

from mfgeom.engine.batch import ByToken
from mfgeom.engine.conditions import stream_point
from mfgeom.engine.swap import forward_replaced
from mfgeom.models.info import ModelInfo


class Replay:
    """Run a batch inside `recording()`, and then again inside `from_block(block)`, for any of `blocks`."""

    def __init__(self, info: ModelInfo, blocks: Iterable[int]) -> None:
        self.info, self.blocks = info, set(blocks) - {0}
        self._streams: dict[int, ByToken] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Streams are recorded before any hook changes them, since those hooks fire again in the replay."""
        with ExitStack() as stack:
            for block in self.blocks:
                stack.enter_context(self._entry_of(block).register_forward_pre_hook(partial(self._record, block)))
            yield

    @contextmanager
    def from_block(self, block: int, copies: int = 1) -> Iterator[None]:
        """The pass must hold the recorded batch `copies` times over, as `Batch.repeat` gives it."""
        with ExitStack() as stack:
            if block in self._streams:
                stream = einops.repeat(self._streams[block], "b ... -> (copy b) ...", copy=copies).clone()
                *lower, last = list(self.info.model.blocks)[:block]
                for skipped in lower:
                    stack.enter_context(forward_replaced(skipped, lambda *_, **__: stream))
                stack.enter_context(forward_replaced(last, lambda *_, **__: self._entry_of(block)(stream)))
            yield

    def _entry_of(self, block: int) -> Any:
        return stream_point(self.info, block - 1, "resid_post")

    def _record(self, block: int, module: Any, args: tuple[Any, ...]) -> None:
        self._streams[block] = args[0].detach().clone()
