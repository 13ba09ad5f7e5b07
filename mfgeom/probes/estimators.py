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
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor

from mfgeom.core.errors import Unsupported
from mfgeom.core.matmul import linear, suits_onednn
from mfgeom.core.numerics import in_full_precision
from mfgeom.probes.device import on_accelerator

Rows = Float[Tensor, "*batch row d_model"]
Labels = Bool[Tensor, "draw row"]
Weights = Float[Tensor, "draw row"]
Groups = Int[Tensor, " row"]
Vectors = Float[Tensor, "*batch draw d_model"]
Estimator = Callable[..., Tensor | tuple[Tensor, Tensor]]

ONEDNN_PRODUCT = 4_000_000
"""Under this many multiplications a slice, a call to oneDNN costs more than it saves."""
LANCZOS_SIZE = 128
"""From this many pairs and dimensions on, iteration finds one axis sooner than a full decomposition does."""


@on_accelerator
def mean_diff(x: Rows, labels: Labels, weights: Weights, groups: Groups | None = None) -> Vectors:
    """The positive class's mean minus the negative class's.

    Args:
        x: Activations. Each leading slice, such as a layer, is fitted separately.
        labels: Which rows are positive, in each draw.
        weights: Each row's weight in each draw. Each class's weights sum to one half.
        groups: Not used.

    Returns:
        One vector for each slice and draw, at its own length.
    """
    signed = 2 * weights * (2 * labels - 1)
    # Taking off one row first loses no precision to a large shared offset, and keeps a constant at zero.
    shifted = x - x[..., :1, :]
    if not suits_onednn(x) or signed.numel() * x.shape[-1] < ONEDNN_PRODUCT:
        return signed @ shifted
    slices, packing = einops.pack([shifted], "* row d")
    return einops.unpack(torch.stack([linear(signed, rows.T) for rows in slices]), packing, "* draw d")[0]


@in_full_precision
def paired_pca(x: Rows, labels: Labels, weights: Weights, groups: Groups, *, centre: bool = False) -> Vectors:
    """The first principal axis of the pairs' differences, signed so that positives score higher.

    Args:
        x: Activations. Each leading slice, such as a layer, is fitted separately.
        labels: Which rows are positive, in each draw.
        weights: Each row's weight in each draw. Each class's weights sum to one half.
        groups: Each row's pair, numbered from 0. Every one must hold both classes.
        centre: First subtract the mean difference, as the paper does. That mean is the concept itself, so the
            centred axis mostly holds noise.

    Returns:
        One vector for each slice and draw, not of unit length.
    """
    differences = _differences(x, labels[0], groups)
    masses = weights.new_zeros(len(weights), differences.shape[-2]).index_add_(-1, groups, weights)
    unflipped = weights.new_zeros(masses.shape).index_add_(-1, groups, (labels == labels[0]).to(weights))
    signs = torch.where(unflipped > 0, 1.0, -1.0).to(x)
    axes = torch.stack([_first_axis(differences, *draw, centre) for draw in zip(signs, masses, strict=True)], dim=-2)
    return axes * (axes * mean_diff(x, labels, weights)).sum(-1, keepdim=True).sign()


def _differences(x: Rows, labels: Bool[Tensor, " row"], groups: Groups) -> Float[Tensor, "*batch pair d_model"]:
    """Each group's mean positive minus its mean negative."""
    n_groups = int(groups.max()) + 1
    cells = 2 * groups + labels
    sizes = torch.bincount(cells, minlength=2 * n_groups)
    if not sizes.all():
        raise Unsupported("Paired PCA needs every group to hold both classes. Use mean_diff or adam_probe.")
    shares = einops.rearrange((2 * labels - 1) / sizes[cells], "row -> row 1")
    return x.new_zeros(*x.shape[:-2], n_groups, x.shape[-1]).index_add_(-2, groups, shares * x)


def _first_axis(
    points: Float[Tensor, "*batch pair d_model"],
    signs: Float[Tensor, " pair"],
    mass: Float[Tensor, " pair"],
    centre: bool,
) -> Float[Tensor, "*batch d_model"]:
    if centre:  # Only the mean depends on which pairs are flipped.
        points = points * einops.rearrange(signs, "pair -> pair 1")
        points = points - einops.rearrange(mass, "pair -> 1 pair") @ points
    points = points * einops.rearrange(mass.sqrt(), "pair -> pair 1")
    if points.shape[-2] > points.shape[-1]:
        return _top_singular_vector(points.mT)
    return einops.einsum(_top_singular_vector(points), points, "... pair, ... pair d -> ... d")


def _top_singular_vector(matrices: Float[Tensor, "*batch short long"]) -> Float[Tensor, "*batch short"]:
    if matrices.shape[-2] < LANCZOS_SIZE:
        return torch.linalg.eigh(matrices @ matrices.mT).eigenvectors[..., -1]
    slices, packing = einops.pack([matrices], "* short long")
    tops = torch.from_numpy(np.stack([_lanczos(matrix) for matrix in slices.numpy()]))
    return einops.unpack(tops.to(matrices), packing, "* short")[0]


def _lanczos(matrix: Float[np.ndarray, "short long"]) -> Float[np.ndarray, " short"]:
    """The top eigenvector of `matrix @ matrix.T`, which costs more to form than to iterate without."""
    size, scale = len(matrix), float(np.linalg.norm(matrix)) ** 2
    if not 0 < scale < np.inf:
        return np.zeros(size)

    def times(vector: Float[np.ndarray, " short"]) -> Float[np.ndarray, " short"]:
        # Adding the vector moves no eigenvector, and lets the iteration take a matrix of low rank.
        return vector + matrix @ (vector.astype(matrix.dtype) @ matrix) / scale

    start = np.random.default_rng(0).normal(size=size)
    operator = LinearOperator((size, size), times, dtype=np.float64)
    return eigsh(operator, 1, v0=start, ncv=10, tol=1e-8)[1][:, 0]
