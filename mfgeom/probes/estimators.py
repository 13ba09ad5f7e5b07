"""Direction estimators with a closed form.

An estimator is a function `(x, labels, weights, groups)`. It fits every draw of `labels` and `weights` to
every leading slice of `x`, and returns the vectors, or `(vectors, bias)` if it has its own threshold. Each
class's weights sum to one half. The vectors need not have unit length.
"""

from collections.abc import Callable

import einops
import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from scipy.sparse.linalg import eigsh
from torch import Tensor

from mfgeom.core.errors import Unsupported

Rows = Float[Tensor, "*batch row d_model"]
Labels = Bool[Tensor, "draw row"]
Weights = Float[Tensor, "draw row"]
Groups = Int[Tensor, " row"]
Vectors = Float[Tensor, "*batch draw d_model"]
Estimator = Callable[..., Tensor | tuple[Tensor, Tensor]]


def mean_diff(x: Rows, labels: Labels, weights: Weights, groups: Groups | None = None) -> Vectors:
    """The positive class's mean minus the negative class's."""
    # Taking off one row first loses no precision to a large shared offset, and keeps a constant at zero.
    return (2 * weights * (2 * labels - 1)) @ (x - x[..., :1, :])


def paired_pca(x: Rows, labels: Labels, weights: Weights, groups: Groups, *, centre: bool = False) -> Vectors:
    """The first principal axis of the pairs' differences, signed so that positives score higher.

    `centre=True` first subtracts the mean difference, as the paper does. That mean is the concept itself,
    so the centred axis mostly holds noise.
    """
    n_groups = int(groups.max()) + 1
    sizes = torch.zeros(n_groups, 2).index_put_((groups, labels[0].long()), torch.ones(()), accumulate=True)
    if not sizes.all():
        raise Unsupported("Paired PCA needs every group to hold both classes. Use mean_diff or adam_probe.")
    signed = (2 * labels[0] - 1) / sizes[groups, labels[0].long()]
    differences = x.new_zeros(*x.shape[:-2], n_groups, x.shape[-1]).index_add_(-2, groups, signed[:, None] * x)
    masses = weights.new_zeros(len(weights), n_groups).index_add_(-1, groups, weights)
    kept = weights.new_zeros(masses.shape).index_add_(-1, groups, (labels == labels[0]).to(weights))
    axes = [
        _first_axis(differences * torch.where(same > 0, 1, -1)[:, None], mass, centre)
        for same, mass in zip(kept, masses, strict=True)
    ]
    stacked = torch.stack(axes, dim=-2)
    return stacked * (stacked * mean_diff(x, labels, weights)).sum(-1, keepdim=True).sign()


def _first_axis(
    points: Float[Tensor, "*batch pair d_model"], mass: Float[Tensor, " pair"], centre: bool
) -> Float[Tensor, "*batch d_model"]:
    if centre:
        points = points - einops.einsum(mass, points, "pair, ... pair d -> ... d")[..., None, :]
    points = points * mass.sqrt()[:, None]
    if points.shape[-2] > points.shape[-1]:
        return _top_eigenvector(points.mT @ points)
    top = _top_eigenvector(points @ points.mT)
    return einops.einsum(top, points, "... pair, ... pair d -> ... d")


def _top_eigenvector(gram: Float[Tensor, "*batch n n"]) -> Float[Tensor, "*batch n"]:
    """Lanczos iteration wins on large matrices. The added identity moves no eigenvector, and lets it take zeros."""
    size = gram.shape[-1]
    if size < 128:
        return torch.linalg.eigh(gram).eigenvectors[..., -1]
    scaled = (gram / gram.amax((-2, -1), keepdim=True)).nan_to_num().double() + torch.eye(size)
    start = np.random.default_rng(0).normal(size=size)
    tops = [eigsh(matrix, 1, v0=start, tol=1e-8)[1] for matrix in scaled.reshape(-1, size, size).numpy()]
    return torch.from_numpy(np.stack(tops)).reshape(gram.shape[:-1]).to(gram)
