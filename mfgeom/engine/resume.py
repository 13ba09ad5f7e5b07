"""Running a batch again from the middle of the model, without recomputing the blocks below an edit.

The bridge's `start_at_layer` still runs the lower blocks, so this replaces their `forward` for one pass:
they hand on the stream that the first pass recorded.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import einops

from mfgeom.core import undo
from mfgeom.engine.batch import ByToken
from mfgeom.engine.conditions import stream_point
from mfgeom.models.info import ModelInfo


class Replay:
    """The streams that enter some blocks. One pass records them, and later passes on its rows start from them."""

    def __init__(self, info: ModelInfo, blocks: Iterable[int] = ()) -> None:
        self.info, self.blocks = info, set(blocks) - {0}
        self._streams: dict[int, ByToken] = {}

    def record(self) -> None:
        """Streams are recorded before any hook changes them, since those hooks fire again in the replay."""
        for block in self.blocks - self._streams.keys():
            undo.set_forward(self._entry_of(block), partial(self._record, block))

    def skip_below(self, block: int, rows: int) -> None:
        """The pass must hold the recorded batch a whole number of times, as `Batch.repeat` gives it."""
        recorded = self._streams[block]
        stream = einops.repeat(recorded, "b ... -> (copy b) ...", copy=rows // len(recorded)).clone()
        *lower, last = list(self.info.model.blocks)[:block]
        for skipped in lower:
            undo.set_forward(skipped, lambda *_, **__: stream)
        undo.set_forward(last, lambda *_, **__: self._entry_of(block)(stream))

    def _entry_of(self, block: int) -> Any:
        return stream_point(self.info, block - 1, "resid_post")

    def _record(self, block: int, stream: ByToken) -> ByToken:
        self._streams[block] = stream.detach().clone()
        return stream
