"""Does an estimated vector stand out from its noise, however that noise is spread over the axes?

1. With no signal, the estimate and some independent samples of its noise are interchangeable, and so is any
   rotation of them: a mixture of all, with weights of unit length.
2. The statistic is the estimate's entry in the square root of their Gram matrix. It is a length in which the
   noisiest axes count for less, which finds more real directions than the plain length does.
3. For a random rotation it depends on the eigenvalues alone, and its tail is Imhof's (1961) integral.

That test is exact for Gaussian noise of any covariance, from any number of samples. Noise that takes two values
along one axis, as the flipped pairs of a strong concept do, passes it too often unless the pairs are many. The same
statistic under sign flips is exact there.

The algebra is PyTorch's, as its callers' is. NumPy has threads of its own, and the two sets would wait for each other.
"""

from functools import cache

import einops
import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from mfgeom.stats.pvalues import p_value

FLIPS = 1999
MOST_FLIPPED = 63
"""A pattern of signs is held in the bits of one integer."""


def rotation_p(gram: Float[Tensor, "*batch vector vector"]) -> Float[Tensor, "*batch"]:
    """The p-value of the first vector, among vectors of noise alone.

    Args:
        gram: The products of the estimate, which comes first, and three or more samples of its noise.

    Returns:
        The p-values, to about 1e-5. They are NaN where all rotations are alike, as when every vector is zero.
    """
    squares, mixtures = torch.linalg.eigh(gram)
    lengths = squares.clamp(min=0).sqrt()
    observed = (mixtures[..., 0, :] ** 2 * lengths).sum(-1, keepdim=True)
    return _chance_of_positive(lengths - observed)


def sign_flip_p(gram: Float[Tensor, "batch pair pair"]) -> Float[Tensor, " batch"]:
    """The p-value of the sum of some vectors, among their sums with signs flipped.

    Args:
        gram: The products of at most `MOST_FLIPPED` vectors, such as the differences within pairs.

    Returns:
        The p-values, from every pattern of signs or from `FLIPS` different ones.
    """
    squares, mixtures = torch.linalg.eigh(gram)
    root = mixtures @ squares.clamp(min=0).sqrt().diag_embed() @ mixtures.mT
    signs = _sign_patterns(gram.shape[-1])
    null = torch.stack([((signs @ own) * signs).sum(-1) for own in root])
    observed = xr.DataArray(root.sum((1, 2)).numpy(), dims="batch")
    return torch.tensor(p_value(observed, xr.DataArray(null.numpy(), dims=("batch", "draw"))).to_numpy())


@cache
def _sign_patterns(count: int) -> Float[Tensor, "pattern pair"]:
    """Distinct, and none all positive. Flipping all signs changes nothing, so the last vector keeps its own."""
    others = 2 ** (count - 1) - 1
    patterns = 1 + np.random.default_rng(0).choice(others, min(others, FLIPS), replace=False)
    return torch.from_numpy(1.0 - 2 * (np.right_shift.outer(patterns, np.arange(count)) & 1))


def _chance_of_positive(weights: Float[Tensor, "*batch term"]) -> Float[Tensor, "*batch"]:
    """The chance that a weighted sum of squared standard normals is above zero."""
    weights = weights / weights.abs().amax(-1, keepdim=True)
    step = (weights.shape[-1] + 8) ** -0.5  # More terms make the integrand swing faster.
    points = torch.arange(-16, 10, step, dtype=weights.dtype).exp()
    scaled = einops.einsum(weights, points, "... term, point -> ... term point")
    angle, damping = scaled.arctan().sum(-2) / 2, scaled.square().log1p().sum(-2) / 4
    return (0.5 + step / torch.pi * (angle.sin() * (-damping).exp()).sum(-1)).clamp(0, 1)
