"""Fast paths reach past TransformerLens's public interface, so each is tried on a model before it is used.

A trial gives the relative difference in logits between the fast path and the plain one. `ModelInfo.trusts`
runs it once, and drops a path that differs or fails.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from mfgeom.engine.attention import has_fused_attention
from mfgeom.engine.batch import Batch
from mfgeom.engine.forward import Mode, Pass
from mfgeom.engine.precision import in_float32
from mfgeom.engine.prefixes import run_prefix
from mfgeom.engine.resume import Replay
from mfgeom.engine.rounding import measured_rounding
from mfgeom.models.info import FLOAT32_TOLERANCE, ModelInfo
from mfgeom.models.text.render import Role, Row

_TEXTS = ((1, 2, 3, 4, 5), (1, 2, 4), (4, 3, 2))
"""Three rows and five columns, so that no axis can be mistaken for another."""


def trial_batch(texts: Sequence[tuple[int, ...]] = _TEXTS, left: bool = False) -> Batch:
    return Batch.pad(list(map(_row, texts)), left)


def _row(ids: tuple[int, ...]) -> Row:
    return Row(ids, (Role.USER,) * len(ids), len(ids), len(ids), False)


def relative_error(found: Float[Tensor, "..."], expected: Float[Tensor, "..."]) -> float:
    return float(torch.linalg.vector_norm(found - expected) / torch.linalg.vector_norm(expected))


def can_share(info: ModelInfo) -> bool:
    return not info.has_torch_hooks() and _trusts(info, "share", partial(_mode_error, Mode(share=True)))


def can_fuse(info: ModelInfo) -> bool:
    return has_fused_attention(info) and _trusts(info, "fused attention", partial(_mode_error, Mode(fuse=True)))


def can_resume(info: ModelInfo, block: int) -> bool:
    """Tried for each block, since some models hand more than the stream from certain blocks to later ones.

    PyTorch's own hooks would fire on the skipped blocks too, and could edit the recorded stream.
    """
    if block == 0 or info.has_torch_hooks_between_blocks():
        return False
    return _trusts(info, f"resume {block}", partial(_resume_error, block))


def can_cache(info: ModelInfo) -> bool:
    return _trusts(info, "cache", _cache_error)


def can_share_prefix(info: ModelInfo) -> bool:
    return _trusts(info, "prefix", _prefix_error)


def _trusts(info: ModelInfo, shortcut: str, error: Callable[[ModelInfo], float]) -> bool:
    """Half precision can hide a small fault and can fake a large one, so float32 arithmetic settles any doubt."""

    def trial() -> bool:
        found = error(info)
        if found < FLOAT32_TOLERANCE or info.dtype.itemsize >= 4 or not measured_rounding(info).float32:
            return found < info.tolerance
        with in_float32(info):
            return error(info) < FLOAT32_TOLERANCE

    return info.trusts(shortcut, trial)


def _last_logits(info: ModelInfo, mode: Mode) -> Float[Tensor, "row vocabulary"]:
    batch = trial_batch()
    with Pass(info, batch, mode=mode).running() as run:
        return run.logits(torch.arange(len(batch)), batch.known("prompt_length") - 1)


def _mode_error(mode: Mode, info: ModelInfo) -> float:
    return relative_error(_last_logits(info, mode), _last_logits(info, Mode()))


def _resume_error(block: int, info: ModelInfo) -> float:
    replay = Replay(info, [block])
    with replay.recording():
        expected = _last_logits(info, Mode())
    # Two copies, so that anything left over from the first pass has the wrong shape.
    batch = trial_batch().repeat(2)
    with replay.from_block(block, copies=2), Pass(info, batch).running() as run:
        found = run.logits(torch.arange(len(batch)), batch.known("prompt_length") - 1)
    return relative_error(found, expected.repeat(2, 1))


def _cache_error(info: ModelInfo) -> float:
    """Run all but the last two tokens with left padding, drop a row, and then run those two."""
    batch, kept = trial_batch(left=True), torch.tensor([2, 0])
    width, cache = batch.window.stop, info.kind.new_cache(len(batch))
    with Pass(info, batch.at(0, width - 2), mode=Mode(fuse=can_fuse(info))).running() as run:
        run.logits(torch.tensor([0]), torch.tensor([0]), cache=cache)
        info.kind.select_rows(cache, kept.to(info.device))
        run.batch = batch.take(kept).at(width - 2, width)
        found = run.logits(torch.arange(2), torch.full((2,), width - 1), cache=cache)
    return relative_error(found, _last_logits(info, Mode())[kept])


def _prefix_error(info: ModelInfo) -> float:
    """The first two texts open with the same two tokens."""
    batch, mode = trial_batch(_TEXTS[:2]), Mode(fuse=can_fuse(info))
    prefix = run_prefix(info, _row(_TEXTS[0]), 2, mode)
    with Pass(info, batch.at(2, batch.window.stop), mode=mode, prefix=prefix).running() as run:
        found = run.logits(torch.arange(2), batch.known("prompt_length") - 1)
    return relative_error(found, _last_logits(info, Mode())[:2])
