"""One forward pass. This is the one place that changes a model for a pass, and that puts it back afterwards."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import einops
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mfgeom.core import undo
from mfgeom.core.errors import MfgeomError
from mfgeom.core.numerics import set_inference_mode
from mfgeom.engine.attention import fuse_attention
from mfgeom.engine.batch import Batch, ByToken, HookValue
from mfgeom.engine.conditions import (
    Hook,
    Placed,
    attach,
    first_block_after,
    is_between_blocks,
    place,
    require_fired,
    stream_point,
)
from mfgeom.engine.kernels import PackedWeights, use_quick_kernels
from mfgeom.engine.precision import freeze, widen
from mfgeom.engine.resume import Replay
from mfgeom.engine.sharing import share_positions
from mfgeom.engine.wrappers import unwrap
from mfgeom.models.attached import set_aside, uncompiled
from mfgeom.models.info import ModelInfo
from mfgeom.models.kinds import Logits

Result = TypeVar("Result")
ROWS_WORTH_SHARING = 32
"""A step with fewer rows waits for the weights to be read, however many of the rows are alike."""
UNEMBEDDING = "unembed.hook_in"


class _Finished(Exception):
    """Ends a pass once the last wanted activation has been read."""


@dataclass(frozen=True)
class Mode:
    """How to run. The default is the plain path, which every fast path is checked against."""

    kernels: bool = False
    packed: PackedWeights | None = None
    """Quicker copies of the weights, which the passes of a long job fill in and share."""
    share: bool = False
    fuse: bool = False
    unwrap: bool = False
    cached: bool = False
    """Generate with a key-value cache."""
    shift: bool = False
    """In that cache, an opening may be copied to rows with other padding."""
    float32: bool = False
    gradients: bool = False
    recompute: bool = False
    """Keep only each block's input for the backward pass."""
    alone: bool = False
    """The batch is one text under hooks that mfgeom does not know, which must see what a plain forward shows."""


@dataclass(eq=False)
class Pass:
    """A batch that is ready to run. Use it in a `with` block, which leaves the model as it was."""

    info: ModelInfo
    batch: Batch
    hooks: Sequence[Placed] = ()
    mode: Mode = Mode()
    rows: Sequence[int] = ()
    """Which of the caller's rows the batch holds, once for each of `conditions`."""
    conditions: Sequence[int] = ()
    """Which of the caller's conditions. Empty for a pass without any."""
    users_hooks: Sequence[Placed] | None = None
    """What the user has attached to the model. None takes all of that off, as for a trial."""
    prefix: Any = None
    """A cache of one row that holds the columns before the batch's window."""
    replay: Replay | None = None
    first_block: int = 0
    """Above 0, the pass starts there, from the stream in `replay`. Otherwise it records streams for `replay`."""
    _lasting: list[Placed] = field(default_factory=list, init=False)

    def __enter__(self) -> "Pass":
        self._turn = undo.Scope()
        try:
            self.info.take_turn()
            self._changes = undo.Scope()
            self._prepare()
        except BaseException:
            self._turn.undo()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self._turn.undo()

    def outside(self, work: Callable[[], Result]) -> Result:
        """Call the user's function with the model as they left it, so that it may call the model or mfgeom."""
        self._changes.undo()
        with undo.Scope():
            undo.later(torch.set_grad_enabled, torch.is_grad_enabled())
            set_inference_mode(False)
            torch.set_grad_enabled(self.mode.gradients)
            result = self.info.kind.watcher.out_of_turn(work)
        if self.mode.gradients:  # The backward pass is still to come.
            self._prepare()
        return result

    def _prepare(self) -> None:
        """The order matters where several changes wrap one `forward`: the later one runs first."""
        info, mode = self.info, self.mode
        undo.set_attribute(info, "batch", self.batch)
        undo.set_attribute(info.kind.watcher, "is_resting", True)
        if self.users_hooks is None:
            set_aside(info)
        for module in (info.model, *info.modules):
            _plain(module)
        # Inference tensors can never take gradients, which an unknown hook or a reloaded offloaded weight may need.
        set_inference_mode(not (mode.gradients or mode.alone or info.is_offloaded))
        torch.set_grad_enabled(mode.gradients)
        if mode.gradients:
            freeze(info)
        if mode.kernels:
            use_quick_kernels(info.modules, mode.packed, mode.float32)
        running = list(info.model.blocks)[self.first_block :]
        if mode.float32:
            widen(info, running, mode.gradients and not mode.recompute)
        for block in running if mode.recompute else ():
            undo.set_forward(block, partial(checkpoint, block.forward, use_reentrant=False))
        if self.replay is not None and self.first_block:
            self.replay.skip_below(self.first_block, len(self.batch))
        elif self.replay is not None:
            self.replay.record()
        hooks = list(self.hooks)
        if mode.gradients and mode.alone:  # PyTorch refuses a backward hook whose input needs no gradient.
            hooks.insert(0, Placed(stream_point(info, 0, "resid_pre"), _needing_gradient))
        self._waiting = attach(info, hooks)
        attach(info, self._lasting)

    def read(self, readers: Sequence[Hook]) -> None:
        """Run only until every one of these hooks has fired. No logits are computed."""
        placed = place(self.info, readers)

        def finish(stream: HookValue, hook: Any) -> None:
            if not waiting:
                raise _Finished

        with undo.Scope():
            waiting = attach(self.info, [*placed, *(Placed(hook.point, finish) for hook in placed)])
            with suppress(_Finished):
                self._forward(placed, None, None)
        require_fired(waiting)

    def logits(
        self,
        rows: Int[Tensor, " site"],
        columns: Int[Tensor, " site"],
        readers: Sequence[Hook] = (),
        cache: Any = None,
    ) -> Float[Tensor, "site vocabulary"]:
        """Logits at these positions. The rest are not unembedded, unless an unknown hook may look at them."""
        window, placed = self.batch.window, place(self.info, readers)
        columns = columns - window.start

        def gather(stream: Float[Tensor, "batch position width"], hook: Any = None) -> Float[Tensor, "1 site width"]:
            chosen = stream[rows.to(stream.device), columns.to(stream.device)]
            return einops.rearrange(chosen, "site d -> 1 site d")

        wanted = torch.zeros(len(self.batch), window.stop - window.start, dtype=torch.bool)
        wanted[rows, columns] = True
        gathering = [] if self.mode.alone else [Placed(self.info.point(UNEMBEDDING), gather)]
        with undo.Scope():
            waiting = attach(self.info, [*placed, *gathering])
            logits = self._forward(placed, None if readers else wanted, cache)
        require_fired(waiting | self._waiting)
        if self.mode.recompute:  # Blocks that are recomputed in the backward pass must meet the same hooks again.
            self._lasting = placed
            attach(self.info, placed)
        if logits.shape[:2] != ((1, len(rows)) if gathering else wanted.shape):
            raise MfgeomError(
                "This model's unembedding does not see one vector for each token, so it cannot be scored."
            )
        return (logits if gathering else gather(logits))[0].float()

    def logits_of(self, states: Float[Tensor, "copy site d_model"]) -> Float[Tensor, "copy site vocabulary"]:
        """The model's own unembedding of these states, with any scale or cap that follows it."""
        with undo.Scope():
            attach(self.info, [Placed(self.info.point(UNEMBEDDING), lambda stream, hook: states.to(stream))])
            return self._forward([], None, None).float()

    def _forward(self, readers: list[Placed], read_at_end: Bool[Tensor, "batch new"] | None, cache: Any) -> Logits:
        info, batch, mode = self.info, self.batch, self.mode
        edits = [*(self.users_hooks or ()), *self.hooks]
        tokens, real = batch.known("tokens")[:, batch.window], batch.known("real")[:, : batch.window.stop]
        if cache is None and self.prefix is not None:
            from mfgeom.engine.cache import for_every_row

            cache = for_every_row(info, self.prefix, len(batch))
        info.batch = batch
        points = {hook.point for hook in (*edits, *readers)}
        is_fused = mode.fuse and not any(".attn." in point.name for point in points)
        if is_fused:
            fuse_attention(info)
        unwrapped = {}
        if mode.unwrap:
            inside = {first_block_after(info, point) for point in points if not is_between_blocks(info, point)}
            unwrapped = unwrap(info, inside, is_fused)
        if mode.share and self._repays_sharing():
            only_linear = mode.gradients or self._looks_inside(edits, readers)
            share_positions(info, batch, edits, read_at_end, only_linear, mode.gradients, unwrapped)
        return info.kind.forward(tokens.to(info.device), real.to(info.device), cache)

    def _repays_sharing(self) -> bool:
        """In a step of generation, conditions share the blocks below their edits for as long as their replies agree."""
        window = self.batch.window
        is_large_grid = len(self.conditions) > 1 and len(self.batch) >= ROWS_WORTH_SHARING
        return window.stop - window.start > 1 or (is_large_grid and self.info.device.type == "cpu")

    def _looks_inside(self, edits: list[Placed], readers: list[Placed]) -> bool:
        """A hook inside a shared MLP would see only the distinct positions. None is inside a linear layer."""
        reads_mlp = any(".mlp." in hook.point.name for hook in readers)
        return reads_mlp or not all(is_between_blocks(self.info, point) for point in {hook.point for hook in edits})


def _plain(module: Any) -> None:
    """Switch dropout off, and run what `torch.compile` was given, since a compiled graph would miss our hooks."""
    own = vars(module)
    if own["training"]:
        undo.set_item(own, "training", False)
    if own.get("_compiled_call_impl"):
        undo.set_item(own, "_compiled_call_impl", None)
    if "forward" in own and uncompiled(own["forward"]) is not own["forward"]:
        undo.set_forward(module, uncompiled(own["forward"]))


def _needing_gradient(stream: ByToken, hook: Any) -> ByToken:
    return stream + stream.new_zeros((), requires_grad=True)
