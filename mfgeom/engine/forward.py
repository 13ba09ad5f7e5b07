"""One forward pass, the same way on every kind of model, with whichever fast paths it is told to take."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import einops
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mfgeom.core.errors import MfgeomError
from mfgeom.engine.attention import fused_attention
from mfgeom.engine.batch import Batch, HookValue
from mfgeom.engine.conditions import (
    Hook,
    Placed,
    TokenWise,
    attached,
    first_block_after,
    is_between_blocks,
    place,
    require_fired,
    users_hooks,
)
from mfgeom.engine.kernels import PackedWeights, quick_kernels
from mfgeom.engine.precision import in_float32
from mfgeom.engine.sharing import shared_positions
from mfgeom.engine.swap import forward_replaced
from mfgeom.models.info import ModelInfo
from mfgeom.models.kinds import Logits

ROWS_WORTH_SHARING = 32
"""A step with fewer rows waits for the weights to be read, however many of the rows are alike."""


class _Finished(Exception):
    """Ends a pass once the last wanted activation has been read."""


@dataclass(frozen=True)
class Mode:
    """How to run. The default is the plain path, which every fast path is checked against."""

    share: bool = False
    fuse: bool = False
    float32: bool = False
    gradients: bool = False
    recompute: bool = False
    """Keep only each block's input for the backward pass."""
    cached: bool = False
    """Generate with a key-value cache."""
    packed: PackedWeights | None = None
    """Quicker copies of the weights, which the passes of a long job fill in and share."""


@dataclass(eq=False)
class Pass:
    """A batch that is ready to run. Use it inside `running()`."""

    info: ModelInfo
    batch: Batch
    hooks: Sequence[Placed] = ()
    mode: Mode = Mode()
    rows: Sequence[int] = ()
    """Which of the caller's rows the batch holds, once for each of `conditions`."""
    conditions: Sequence[int] = ()
    """Which of the caller's conditions. Empty for a pass without any."""
    prefix: Any = None
    """A cache of one row that holds the columns before the batch's window."""
    _theirs: list[Placed] = field(default_factory=list)
    _waiting: set[Any] = field(default_factory=set)

    @contextmanager
    def running(self) -> Iterator["Pass"]:
        """Attach the hooks, switch dropout off, and leave the model as it was."""
        info, mode = self.info, self.mode
        self._theirs = users_hooks(info)
        if mode.float32:
            info.identity()  # A first look at the weights must not find them widened.
        with ExitStack() as stack:
            stack.callback(setattr, info, "batch", info.batch)
            for module in (module for module in info.modules if module.training):
                stack.callback(setattr, module, "training", True)
                module.training = False
            # A device map makes offloaded weights anew in each pass, and inference tensors could never take gradients.
            stack.enter_context(torch.inference_mode(not (mode.gradients or info.is_offloaded)))
            stack.enter_context(torch.set_grad_enabled(mode.gradients))
            if mode.gradients:
                stack.enter_context(_frozen(info.kind.root))
            stack.enter_context(quick_kernels(info.modules, mode.float32, mode.packed))
            if mode.float32:
                stack.enter_context(in_float32(info, mode.gradients and not mode.recompute))
            for block in info.model.blocks if mode.recompute else ():
                stack.enter_context(forward_replaced(block, partial(checkpoint, block.forward, use_reentrant=False)))
            self._waiting = stack.enter_context(attached(info, self.hooks))
            self._stack = stack
            yield self

    def read(self, readers: Sequence[Hook]) -> None:
        """Run only until every one of these hooks has fired. No logits are computed."""
        placed = place(self.info, readers)

        def finish(stream: HookValue, hook: Any) -> None:
            if not waiting:
                raise _Finished

        with attached(self.info, [*placed, *(Placed(hook.point, finish) for hook in placed)]) as waiting:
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
        """Logits at these positions only; the rest are never unembedded. Soft caps still apply."""
        window, placed = self.batch.window, place(self.info, readers)
        columns = columns - window.start

        def gather(stream: Float[Tensor, "batch position d_model"], hook: Any) -> Float[Tensor, "1 site d_model"]:
            chosen = stream[rows.to(stream.device), columns.to(stream.device)]
            return einops.rearrange(chosen, "site d -> 1 site d")

        wanted = torch.zeros(len(self.batch), window.stop - window.start, dtype=torch.bool)
        wanted[rows, columns] = True
        hooks = attached(self.info, [*placed, Placed(self.info.point("unembed.hook_in"), gather)])
        with ExitStack() as stack:
            # Blocks that are recomputed in the backward pass must meet the same hooks again.
            waiting = (self._stack if self.mode.recompute else stack).enter_context(hooks)
            logits = self._forward(placed, None if readers else wanted, cache)
        require_fired(waiting | self._waiting)
        if logits.shape[:2] != (1, len(rows)):
            raise MfgeomError(
                "This model's unembedding does not see one vector for each token, so it cannot be scored."
            )
        return logits[0].float()

    def _forward(self, readers: list[Placed], read_at_end: Bool[Tensor, "batch new"] | None, cache: Any) -> Logits:
        info, batch, mode = self.info, self.batch, self.mode
        edits = [*self._theirs, *self.hooks]
        points = [hook.point for hook in (*edits, *readers)]
        tokens, real = batch.known("tokens")[:, batch.window], batch.known("real")[:, : batch.window.stop]
        if cache is None and self.prefix is not None:
            from mfgeom.engine.cache import for_every_row

            cache = for_every_row(info, self.prefix, len(batch))
        info.batch = batch
        with ExitStack() as stack:
            if mode.share and self._repays_sharing():
                wanted = None if any(map(self._sees_last_mlp, edits)) else read_at_end
                only_linear = mode.gradients or self._looks_inside(edits, readers)
                stack.enter_context(shared_positions(info, batch, edits, wanted, only_linear, mode.gradients))
            if mode.fuse and not any(".attn." in point.name for point in points):
                stack.enter_context(fused_attention(info))
            return info.kind.forward(tokens.to(info.device), real.to(info.device), cache)

    def _repays_sharing(self) -> bool:
        """In a step of generation, conditions share the blocks below their edits for as long as their replies agree."""
        window = self.batch.window
        is_large_grid = len(self.conditions) > 1 and len(self.batch) >= ROWS_WORTH_SHARING
        return window.stop - window.start > 1 or (is_large_grid and self.info.device.type == "cpu")

    def _sees_last_mlp(self, hook: Placed) -> bool:
        """Whether a hook may look at the last MLP's work at any position, and not only at those that give logits."""
        info, block = self.info, first_block_after(self.info, hook.point)
        is_in_last = block == info.layers[-1] and not is_between_blocks(info, hook.point)
        return (is_in_last or block == len(info.layers)) and not isinstance(hook.function, TokenWise)

    def _looks_inside(self, edits: list[Placed], readers: list[Placed]) -> bool:
        """A hook inside a shared MLP would see only the distinct positions. None is inside a linear layer."""
        reads_mlp = any(".mlp." in hook.point.name for hook in readers)
        return reads_mlp or not all(is_between_blocks(self.info, hook.point) for hook in edits)


@contextmanager
def _frozen(module: nn.Module) -> Iterator[None]:
    """No weight takes a gradient. They are found again by name, since a device map replaces offloaded ones."""
    learning = {name for name, weight in module.named_parameters() if weight.requires_grad}
    try:
        for weight in module.parameters():
            weight.requires_grad_(False)
        yield
    finally:
        for name, weight in module.named_parameters():
            weight.requires_grad_(name in learning)
