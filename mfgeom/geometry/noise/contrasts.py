"""Mean-difference vectors together with their sampling noise.

A concept's vector is a sum of one contribution a group. Centred, those contributions are `residuals` whose
squared lengths add up to an unbiased estimate of the noise in the vector's own squared length.
"""

from collections.abc import Iterator
from typing import NamedTuple

import einops
import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from scipy import sparse
from torch import Tensor

from mfgeom.core.activations import Activations
from mfgeom.probes.design import MIXED, Design
from mfgeom.stats.signal import MOST_FLIPPED, rotation_p, sign_flip_p

SIGNAL_LEVEL = 0.001
"""A direction counts as real when noise alone would stand out as far less often than this."""
MIN_GROUPS = 4
FEWEST_FLIPPED = 11
"""Fewer pairs have too few patterns of signs for a p-value to reach that level."""
MOST_NOISE_SAMPLES = 127


class Contrast(NamedTuple):
    vector: Float[Tensor, "layer d_model"]
    residuals: Float[Tensor, "layer group d_model"]
    signal: Float[Tensor, " layer"]
    """An unbiased estimate of the true vector's squared length."""


def contrast(values: Float[Tensor, "layer row d_model"], design: Design) -> Contrast:
    x = values[:, design.rows].double()
    labels = torch.from_numpy(design.labels)
    positive, negative = x[:, labels].mean(1), x[:, ~labels].mean(1)
    x -= torch.stack([negative, positive], dim=1)[:, labels.long()]
    x *= einops.rearrange(torch.from_numpy(design.whole().signed), "1 row -> row 1")
    residuals = x.new_zeros(len(x), len(design.kinds), x.shape[-1]).index_add_(1, torch.from_numpy(design.groups), x)
    peers = np.bincount(design.kinds)[design.kinds]
    # Bessel's correction, since each group was centred on the mean of its peers.
    correction = torch.from_numpy(np.sqrt(peers / (peers - 1).clip(1)))
    residuals *= einops.rearrange(correction, "group -> group 1")
    vector, noise = positive - negative, torch.linalg.vector_norm(residuals, dim=(1, 2)).square()
    return Contrast(vector, residuals, vector.square().sum(-1) - noise)


def is_real(estimate: Contrast, design: Design) -> Bool[Tensor, " layer"]:
    """Whether each layer's vector stands out from noise, and has some length left once that is taken out."""
    if design.fewest_groups < MIN_GROUPS:
        return torch.zeros(len(estimate.vector), dtype=torch.bool)
    samples = torch.from_numpy(_noise_mixtures(design)) @ estimate.residuals
    vectors, _ = einops.pack([estimate.vector, samples], "layer * d")
    real = (rotation_p(vectors @ vectors.mT) <= SIGNAL_LEVEL) & (estimate.signal > 0)
    count = len(design.kinds)
    if (design.kinds == MIXED).all() and FEWEST_FLIPPED <= count <= MOST_FLIPPED and real.any():
        share = einops.rearrange(estimate.vector[real] / count, "layer d -> layer 1 d")
        pairs = share + estimate.residuals[real] * np.sqrt((count - 1) / count)
        real[real.clone()] = sign_flip_p(pairs @ pairs.mT) <= SIGNAL_LEVEL
    return real


def _noise_mixtures(design: Design) -> Float[np.ndarray, "sample group"]:
    """Weights that turn the residuals into independent samples of the vector's noise.

    Each sample adds up one contrast among the pairs, one among the lone positives and one among the lone negatives.
    """
    count, rng = min(design.fewest_groups - 1, MOST_NOISE_SAMPLES), np.random.default_rng(0)
    weights = np.zeros((count, len(design.kinds)))
    for members in design.strata():
        if own := min(count, len(members) - 1):
            draws = rng.normal(size=(len(members), own))
            contrasts = torch.linalg.qr(torch.from_numpy(draws - draws.mean(0))).Q.T.numpy()
            weights[:own, members] = contrasts * np.sqrt((len(members) - 1) * count / own)
    return weights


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
