"""Running a batch again from the middle of the model, without recomputing the blocks below an edit.

The bridge's `start_at_layer` still runs the lower blocks, so this replaces their `forward` for one pass:
they hand on the stream that the first pass recorded. That is outside TransformerLens's public interface, so
each model is tested once, and one that does not reproduce its own logits takes the plain path.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import einops
from torch import Tensor

from mfgeom.engine.forward import logits_at, relative_error, trial_batch
from mfgeom.engine.swap import forward_replaced
from mfgeom.models.config import HOOK_NAME, HookConfig
from mfgeom.models.info import ModelInfo


class Replay:
    """Run a batch inside `recording()`, then again, with edits at `layer` or above, inside `from_layer(layer)`."""

    def __init__(self, info: ModelInfo, config: HookConfig, layers: Sequence[int]) -> None:
        self.info = info
        # An edit at a block's output needs nothing of that block but its hook point.
        offset = 0 if (config.site, config.hook_name) == ("resid_post", HOOK_NAME) else 1
        self._last_skipped = {
            layer: layer - offset for layer in layers if layer >= offset and info.trusts("resume", resume_error)
        }
        self._streams: dict[int, Tensor] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Streams are recorded before any hook changes them, since those hooks fire again in the replay."""
        with ExitStack() as stack:
            for block in set(self._last_skipped.values()):
                handle = self._exit_of(block).register_forward_pre_hook(partial(self._record, block))
                stack.callback(handle.remove)
            yield

    @contextmanager
    def from_layer(self, layer: int, copies: int = 1) -> Iterator[None]:
        """The pass must hold the recorded batch `copies` times over, as `Layout.repeat` gives it."""
        last = self._last_skipped.get(layer)
        with ExitStack() as stack:
            if last is not None:
                stream = einops.repeat(self._streams[last], "b ... -> (copy b) ...", copy=copies).clone()
                exit_point = self._exit_of(last)
                for block in list(self.info.model.blocks)[:last]:
                    stack.enter_context(forward_replaced(block, lambda *_, **__: stream))
                stack.enter_context(forward_replaced(self.info.model.blocks[last], lambda *_, **__: exit_point(stream)))
            yield

    def _exit_of(self, block: int) -> Any:
        return self.info.model.hook_dict[HookConfig().hook(block)]

    def _record(self, block: int, module: Any, args: tuple[Any, ...]) -> None:
        self._streams[block] = args[0].clone()


def resume_error(info: ModelInfo) -> float:
    """The relative difference in logits between a full pass and one resumed, with the same edit."""
    layout = trial_batch(info)
    rows, columns = layout.real.nonzero().T
    config, layer = HookConfig(), (len(info.layers) - 1) // 2
    replay = Replay(info, config, [layer])
    with replay.recording():
        logits_at(info, layout, rows, columns)
    edit = [(config.hook(layer), lambda stream, hook: stream.flip(-1))]
    full = logits_at(info, layout, rows, columns, edit)
    with replay.from_layer(layer):
        resumed = logits_at(info, layout, rows, columns, edit)
    return relative_error(resumed, full)
