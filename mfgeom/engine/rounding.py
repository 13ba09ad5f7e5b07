"""A model's rounding floor: how far rounding alone moves a log-probability."""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.errors import MfgeomError, is_out_of_memory
from mfgeom.engine.batch import Batch, ByToken
from mfgeom.engine.conditions import Placed, stream_point
from mfgeom.engine.forward import Mode, Pass
from mfgeom.models.config import HookConfig
from mfgeom.models.info import ModelInfo
from mfgeom.models.text.rows import Role, Row
from mfgeom.models.text.tokens import start_id, token_ids

QUIET = 0.002
"""Nats. A half-precision model with a lower floor is scored as it is."""
TOLERABLE = 0.05
_TEXT = "The ferry left at dawn, and nobody spoke until the harbour was out of sight."


class Rounding(NamedTuple):
    floor: float
    float32: bool
    """Whether scores need float32 arithmetic to get down to it."""


def rounding_of(info: ModelInfo, config: HookConfig) -> Rounding:
    """How to score this model. One whose floor stays too high is refused, unless its own precision is asked for."""
    if not (config.float32_scores and info.config.float32_scores):
        return Rounding(_floor(info, False), False)
    found = measured_rounding(info)
    if info.dtype.itemsize < 4 and not found.floor <= TOLERABLE:
        raise MfgeomError(
            f"In {info.identity().dtype}, rounding alone moves this model's log-probabilities by "
            f'{found.floor:.2g} nats, which would pass for an effect. Load it with dtype="float32".'
        )
    return found


def measured_rounding(info: ModelInfo) -> Rounding:
    floor = _floor(info, False)
    if info.dtype.itemsize < 4 and not floor <= QUIET:
        try:
            return Rounding(_floor(info, True), True)
        except RuntimeError as error:  # Some quantised layers cannot be widened, and keep their own floor.
            if is_out_of_memory(error):
                raise
    return Rounding(floor, False)


def _floor(info: ModelInfo, float32: bool) -> float:
    if ("floor", float32) not in info.measured:
        info.measured["floor", float32] = _measured_floor(info, float32)
    return info.measured["floor", float32]


def _measured_floor(info: ModelInfo, float32: bool) -> float:
    """Nudge the first block's output by about one rounding step, and take the largest change over a sentence."""
    tokenizer = info.tokenizer()
    has_start = tokenizer.bos_token_id is not None or tokenizer.eos_token_id is not None
    start = [start_id(tokenizer)] if has_start else []
    length = min(20, info.context or 20)
    ids = (*start, *token_ids(tokenizer, [_TEXT])[0])[:length]
    batch = Batch.pad([Row(ids, (Role.USER,) * len(ids), len(ids), len(ids))]).at(0, len(ids) - 1)
    columns = torch.arange(len(ids) - 1)

    def nudge(stream: ByToken, hook: Any) -> ByToken:
        noise = torch.randn(stream.shape, generator=torch.Generator().manual_seed(0)).to(stream.device)
        return (stream.float() * (1 + torch.finfo(stream.dtype).eps / 2 * noise)).to(stream.dtype)

    def scores(hooks: list[Placed]) -> Float[Tensor, " position"]:
        with Pass(info, batch, hooks, Mode(float32=float32)) as run:
            return run.logits(torch.zeros_like(columns), columns).log_softmax(-1).cpu()[columns, list(ids[1:])]

    return float((scores([Placed(stream_point(info, 0, "resid_post"), nudge)]) - scores([])).abs().max())
