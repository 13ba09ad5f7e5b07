"""Fast paths reach past TransformerLens's public interface, so each is tried on a model before it is used.

A trial runs three short texts on the fast path and on the plain one. It compares their logits, or for a job with
a backward pass their gradients. A path that differs or fails is dropped for that model, and that is logged.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.errors import is_out_of_memory, one_line
from mfgeom.engine.attention import has_fused_attention
from mfgeom.engine.batch import Batch, ByToken
from mfgeom.engine.conditions import stream_point
from mfgeom.engine.forward import Mode, Pass
from mfgeom.engine.kernels import PackedWeights
from mfgeom.engine.prefill import run_opening
from mfgeom.engine.prefixes import run_prefix
from mfgeom.engine.resume import Replay
from mfgeom.engine.rounding import measured_rounding
from mfgeom.engine.wrappers import has_wrappers
from mfgeom.models.info import FLOAT32_TOLERANCE, ModelInfo
from mfgeom.models.text.rows import Role, Row

_TEXTS = ((1, 2, 3, 4, 5), (1, 2, 4), (1, 2, 2, 1))
"""Three rows and five columns, so that no axis can be mistaken for another."""
_OPENING = 2
"""The texts share this many tokens."""
GRADIENT_FACTOR = 30
"""Gradients round worse than logits do, so they may differ by this many times as much."""
Outcome = Float[Tensor, "_row _value"]


def trial_batch(texts: Sequence[tuple[int, ...]] = _TEXTS, left: bool = False) -> Batch:
    return Batch.pad(list(map(_row, texts)), left)


def _row(ids: tuple[int, ...]) -> Row:
    return Row(ids, (Role.USER,) * len(ids), len(ids), len(ids), False)


def relative_error(found: Float[Tensor, "..."], expected: Float[Tensor, "..."]) -> float:
    return float(torch.linalg.vector_norm(found - expected) / torch.linalg.vector_norm(expected))


@dataclass(frozen=True)
class Trials:
    """Each method says whether a fast path may be used on this model, and runs its trial the first time."""

    info: ModelInfo
    gradients: bool = False

    def kernels(self) -> bool:
        return self._passes("quick kernels", _outcome, Mode(kernels=True))

    def packing(self, packed: PackedWeights) -> bool:
        """The weights that the trial packs are kept in `packed`."""
        return self.kernels() and self._passes("packed weights", _outcome, Mode(kernels=True, packed=packed))

    def sharing(self) -> bool:
        return self._passes("shared positions", _outcome, Mode(self.kernels(), share=True))

    def fusing(self) -> bool:
        can_be_fused = has_fused_attention(self.info)
        return can_be_fused and self._passes("fused attention", _outcome, Mode(self.kernels(), fuse=True))

    def unwrapping(self) -> bool:
        mode = Mode(self.kernels(), share=self.sharing(), fuse=self.fusing(), unwrap=True)
        return has_wrappers(self.info) and self._passes("unwrapped modules", _outcome, mode)

    def opening(self) -> bool:
        return self._passes_with_cache("shared openings", _after_opening)

    def caching(self) -> bool:
        return self._passes_with_cache("key-value cache", _stepwise)

    def shifting(self) -> bool:
        from mfgeom.engine.cache import can_spread

        return can_spread(self.info) and self._passes_with_cache("shifted opening", _shifted)

    def resuming(self, block: int) -> bool:
        """Tried for each block, since some models hand more than the stream from certain blocks to later ones."""
        return block > 0 and self._passes(f"resuming at block {block}", partial(_resumed, block), Mode(self.kernels()))

    def recomputing(self) -> bool:
        return self._passes("recomputed blocks", _outcome, Mode(self.kernels(), recompute=True))

    def _passes_with_cache(self, path: str, outcome: Callable[[ModelInfo, Mode], Outcome]) -> bool:
        mode = Mode(self.kernels(), fuse=self.fusing(), unwrap=self.unwrapping())
        return self.info.kind.new_cache(1) is not None and self._passes(path, outcome, mode)

    def _passes(self, path: str, outcome: Callable[[ModelInfo, Mode], Outcome], mode: Mode) -> bool:
        """A lack of memory says nothing about a path. It is not used this time, and is tried again the next."""
        info, name = self.info, f"{path}, with gradients" if self.gradients else path
        if name not in info.fast_paths:
            try:
                fault = self._fault(outcome, replace(mode, gradients=self.gradients))
            except Exception as error:
                if is_out_of_memory(error):
                    return False
                fault = f"it fails ({type(error).__name__}: {one_line(error, 120)})"
            if fault:
                message = "mfgeom runs %s without the fast path %r, since %s. That costs only time."
                logging.getLogger("mfgeom").warning(message, info.identity().model, name, fault)
            info.fast_paths[name] = not fault
        return info.fast_paths[name]

    def _fault(self, outcome: Callable[[ModelInfo, Mode], Outcome], mode: Mode) -> str | None:
        """Half precision can hide a small fault and can fake a large one, so float32 arithmetic settles any doubt."""
        info, factor = self.info, GRADIENT_FACTOR if self.gradients else 1
        error, limit = relative_error(outcome(info, mode), self._plain(False)), factor * FLOAT32_TOLERANCE
        if info.dtype.itemsize < 4 and measured_rounding(info).float32:
            error = relative_error(outcome(info, replace(mode, float32=True)), self._plain(True))
        elif info.dtype.itemsize < 4:
            limit = info.tolerance
        return None if error < limit else f"it differs from the plain path by {error:.1e}"

    def _plain(self, float32: bool) -> Outcome:
        """The user may change the weights between one trial and the next."""
        key, revision = ("plain outcome", float32, self.gradients), self.info.revision
        if self.info.measured.get(key, [None])[0] != revision:
            self.info.measured[key] = revision, _outcome(self.info, Mode(float32=float32, gradients=self.gradients))
        return self.info.measured[key][1]


def _outcome(info: ModelInfo, mode: Mode, batch: Batch | None = None, **options: Any) -> Outcome:
    """The logits at each text's end, or a gradient of them at the first block's input, after the texts' opening."""
    batch = trial_batch() if batch is None else batch
    zeros: list[ByToken] = []

    def tap(stream: ByToken, hook: Any) -> ByToken:
        zeros.append(torch.zeros_like(stream, requires_grad=True))
        return stream + zeros[-1]

    taps = [(stream_point(info, 0, "resid_pre").name, tap)] if mode.gradients else []
    with Pass(info, batch, mode=mode, **options) as run:
        logits = run.logits(torch.arange(len(batch)), batch.known("prompt_length") - 1, taps)
        if not mode.gradients:
            return logits.cpu()
        (gradient,) = torch.autograd.grad(logits.log_softmax(-1)[:, 1].sum(), zeros[0])
    return gradient.float().cpu()[:, _OPENING - batch.window.start :].flatten(1)


def _after_opening(info: ModelInfo, mode: Mode) -> Outcome:
    prefix, batch = run_prefix(info, _row(_TEXTS[0]), _OPENING, mode), trial_batch()
    return _outcome(info, mode, batch.at(_OPENING, batch.window.stop), prefix=prefix)


def _resumed(block: int, info: ModelInfo, mode: Mode) -> Outcome:
    """Two copies of the batch, so that anything left over from the first pass has the wrong shape."""
    replay = Replay(info, [block])
    _outcome(info, mode, replay=replay)
    return _outcome(info, mode, trial_batch().repeat(2), replay=replay, first_block=block)[len(_TEXTS) :]


def _stepwise(info: ModelInfo, mode: Mode) -> Outcome:
    """As in generation: padding on the left, then a token a step, and on the way the rows change places."""
    from mfgeom.engine.cache import new_cache

    batch, order = trial_batch(left=True), torch.tensor([2, 0, 1])
    width, rows = batch.window.stop, torch.arange(len(batch))
    cache = new_cache(info, len(batch), width)
    with Pass(info, batch, mode=mode) as run:
        for start, stop in ((0, width - 2), (width - 2, width - 1), (width - 1, width)):
            if stop == width:
                batch = batch.take(order)
                info.kind.select_rows(cache, order.to(info.device))
            run.batch = batch.at(start, stop)
            logits = run.logits(rows, torch.full_like(rows, stop - 1), cache=cache)
    return logits.cpu()[order.argsort()]


def _shifted(info: ModelInfo, mode: Mode) -> Outcome:
    from mfgeom.engine.cache import new_cache

    batch = trial_batch(left=True)
    width, rows = batch.window.stop, torch.arange(len(batch))
    cache = new_cache(info, len(batch), width)
    with Pass(info, batch, mode=mode) as run:
        run_opening(run, batch, _OPENING, cache)
        run.batch = batch.at(_OPENING, width)
        return run.logits(rows, torch.full_like(rows, width - 1), cache=cache).cpu()
