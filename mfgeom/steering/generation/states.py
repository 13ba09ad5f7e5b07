"""How far apart two conditions' next-token distributions lie, summed over whole replies.

The distributions of many replies would not fit in memory. So we keep each token's final state, which is what the
unembedding reads, and turn a few hundred states at a time into logits.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.storage.tensors import chunks
from mfgeom.engine.conditions import Hook
from mfgeom.engine.forward import UNEMBEDDING, Mode, Pass
from mfgeom.engine.loop import Job, passes
from mfgeom.engine.trials import Trials, trial_batch
from mfgeom.models.config import HookConfig
from mfgeom.models.info import ModelInfo
from mfgeom.models.text.rows import Row
from mfgeom.steering.generation.sampling import Sampler
from mfgeom.steering.scores.sequences import divergence

States = Float[Tensor, "_token d_model"]
"""One for each token of a reply: the state from which that token was predicted."""
MOST_LOGITS = 24_000_000


def final_states(
    info: ModelInfo, config: HookConfig, rows: Sequence[Row], conditions: Sequence[Sequence[Hook]] = ((),)
) -> Iterator[dict[tuple[int, int], States]]:
    """Run rows that end in their replies. Each pass yields the states of its (condition, row) cells."""
    spans = [(row.prompt_length - 1, len(row.ids) - 1) for row in rows]

    def read(run: Pass) -> dict[tuple[int, int], States]:
        found: dict[tuple[int, int], States] = {}
        cells, skipped = [(c, row) for c in run.conditions for row in run.rows], run.batch.window.start

        def keep(stream: Float[Tensor, "batch position d_model"], hook: Any) -> None:
            for cell, own in zip(cells, stream.cpu(), strict=False):
                start, stop = spans[cell[1]]
                found[cell] = own[start - skipped : stop - skipped].clone()

        run.read([(UNEMBEDDING, keep)])
        return found

    # An unedited pass lets the conditions start at their first edit.
    job = Job("Comparing", rows, spans, [0] * len(rows), conditions, unedited=len(conditions) > 2)
    return passes(info, config, job, read)


def compared(
    info: ModelInfo,
    config: HookConfig,
    sampler: Sampler,
    rows: Sequence[Row],
    edited: Sequence[States],
    unedited: Sequence[States],
) -> tuple[Float[np.ndarray, " reply"], list[Float[np.ndarray, " _token"]]]:
    """Each reply's KL(edited || unedited) at the sampler's temperature, and its tokens' unedited log-probabilities."""
    tokens = torch.tensor([token for row in rows for token in row.ids[row.prompt_length :]])
    both = torch.stack([torch.cat(list(edited)), torch.cat(list(unedited))])
    kl, log_probs = torch.empty(2, len(tokens))
    mode = Mode(kernels=config.fast and info.config.fast and Trials(info).kernels())
    with Pass(info, trial_batch([(1,)]), mode=mode) as run:
        for part in chunks(len(tokens), info.vocabulary, MOST_LOGITS):
            logits = run.logits_of(both[:, part])
            chosen = logits[1].log_softmax(-1).gather(-1, tokens[part, None].to(logits.device))
            tempered = sampler.tempered(logits).log_softmax(-1)
            kl[part], log_probs[part] = divergence(tempered[:1], tempered[1:])[0].cpu(), chosen[:, 0].cpu()
    lengths = [len(own) for own in edited]
    return np.array([float(own.sum()) for own in kl.split(lengths)]), [own.numpy() for own in log_probs.split(lengths)]
