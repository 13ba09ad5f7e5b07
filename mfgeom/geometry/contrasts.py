"""Mean-difference vectors together with their sampling noise.

A concept's vector is a sum of one contribution a group. Centred, those contributions are `residuals` whose
squared lengths add up to an unbiased estimate of the noise in the vector's own squared length.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy import sparse, stats
from torch import Tensor

from mfgeom.core.activations import Activations
from mfgeom.probes.design import Design

SIGNAL_LEVEL = 0.001
"""A direction counts as real when noise alone would give one so long less often than this."""
MIN_GROUPS = 4
_SPECTRUM_SAMPLE = 512


class Contrast(NamedTuple):
    vector: Float[Tensor, "layer d_model"]
    residuals: Float[Tensor, "layer group d_model"]

    @property
    def noise(self) -> Float[Tensor, " layer"]:
        return self.residuals.square().sum((-2, -1))

    @property
    def signal(self) -> Float[Tensor, " layer"]:
        """An unbiased estimate of the true vector's squared length."""
        return self.vector.square().sum(-1) - self.noise


def contrast(values: Float[Tensor, "layer row d_model"], design: Design) -> Contrast:
    x = values[:, design.rows].double()
    labels = torch.from_numpy(design.labels)
    positive, negative = x[:, labels].mean(1), x[:, ~labels].mean(1)
    x -= torch.stack([negative, positive], dim=1)[:, labels.long()]
    x *= torch.from_numpy(2 * design.whole().weights[0] * (2 * design.labels - 1))[:, None]
    residuals = x.new_zeros(len(x), len(design.kinds), x.shape[-1]).index_add_(1, torch.from_numpy(design.groups), x)
    peers = np.bincount(design.kinds)[design.kinds]
    return Contrast(positive - negative, residuals * torch.from_numpy(np.sqrt(peers / (peers - 1).clip(1)))[:, None])


def is_real(estimate: Contrast, design: Design) -> torch.Tensor:
    """Whether each layer's vector is longer than noise would make it: an F test with Satterthwaite's degrees
    of freedom, since noise that lies along few axes varies more in length than noise spread over many."""
    if design.fewest_groups < MIN_GROUPS:
        return torch.zeros(len(estimate.vector), dtype=torch.bool)
    sample = estimate.residuals[:, :: -(-len(design.kinds) // _SPECTRUM_SAMPLE)]
    sample = sample / sample.norm(dim=-1, keepdim=True).clamp(min=1e-30)
    rows, columns = torch.triu_indices(sample.shape[1], sample.shape[1], 1)
    axes = (1 / (sample @ sample.mT)[:, rows, columns].var(-1).clamp(min=1e-12)).clamp(1, sample.shape[-1]).numpy()
    critical = stats.f.isf(SIGNAL_LEVEL, axes, axes * (design.fewest_groups - 1))
    return estimate.vector.square().sum(-1) > torch.from_numpy(critical) * estimate.noise


def shared_groups(
    acts: Activations, plans: list[Design]
) -> Iterator[tuple[int, int, Int[np.ndarray, " link"], Int[np.ndarray, " link"]]]:
    """For each two concepts that share rows: their indices, and the groups of each that are linked by one."""
    n_ids = acts.row_ids.max() + 1
    holds = [
        sparse.csr_array((np.ones(len(plan.rows)), (plan.groups, acts.row_ids[plan.rows])), (len(plan.kinds), n_ids))
        for plan in plans
    ]
    concepts = np.repeat(np.arange(len(plans)), [len(plan.rows) for plan in plans])
    uses = sparse.csr_array((np.ones(len(concepts)), (concepts, np.concatenate([acts.row_ids[p.rows] for p in plans]))))
    for a, b in zip(*sparse.triu(uses @ uses.T, 1).nonzero(), strict=True):
        # A stock text that recurs throughout a concept is fixed, not sampled, so it adds no shared noise.
        sampled = (holds[a].sum(0) <= MIN_GROUPS) & (holds[b].sum(0) <= MIN_GROUPS)
        first, second = (holds[a].multiply(sampled).tocsr() @ holds[b].T).nonzero()
        yield int(a), int(b), first.astype(np.int64), second.astype(np.int64)
