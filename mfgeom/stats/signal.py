"""Does an estimated vector stand out from its noise, however that noise is spread over the axes?

1. With no signal, the estimate and some independent samples of its noise are interchangeable, and so is any
   rotation of them: a mixture of all, with weights of unit length.
2. The statistic is the estimate's entry in the square root of their Gram matrix. It is a length in which the
   noisiest axes count for less, which finds more real directions than the plain length does.
3. For a random rotation it depends on the eigenvalues alone, and its tail is Imhof's (1961) integral.

That test is exact for Gaussian noise of any covariance, from any number of samples. Noise that takes two values
along one axis, as the flipped pairs of a strong concept do, passes it too often unless the pairs are many. The same
statistic under sign flips is exact there.
"""

import einops
import numpy as np
import xarray as xr
from jaxtyping import Float

from mfgeom.stats.pvalues import p_value

FLIPS = 1999
MOST_FLIPPED = 63
"""A pattern of signs is held in the bits of one integer."""


def rotation_p(gram: Float[np.ndarray, "*batch vector vector"]) -> Float[np.ndarray, "*batch"]:
    """The p-value of the first vector, among vectors of noise alone.

    Args:
        gram: The products of the estimate, which comes first, and three or more samples of its noise.

    Returns:
        The p-values, to about 1e-5. They are NaN where all rotations are alike, as when every vector is zero.
    """
    squares, mixtures = np.linalg.eigh(gram)
    lengths = np.sqrt(squares.clip(0))
    observed = (mixtures[..., 0, :] ** 2 * lengths).sum(-1, keepdims=True)
    return _chance_of_positive(lengths - observed)


def sign_flip_p(gram: Float[np.ndarray, "batch pair pair"]) -> Float[np.ndarray, " batch"]:
    """The p-value of the sum of some vectors, among their sums with signs flipped.

    Args:
        gram: The products of at most `MOST_FLIPPED` vectors, such as the differences within pairs.

    Returns:
        The p-values, from every pattern of signs or from `FLIPS` different ones.
    """
    squares, mixtures = np.linalg.eigh(gram)
    root = einops.einsum(mixtures, np.sqrt(squares.clip(0)), "batch pair part, batch part -> batch pair part")
    root = root @ mixtures.mT
    # Flipping all signs changes nothing, so the last vector keeps its own.
    others = 2 ** (gram.shape[-1] - 1) - 1
    patterns = 1 + np.random.default_rng(0).choice(others, min(others, FLIPS), replace=False)
    signs = 1.0 - 2 * (np.right_shift.outer(patterns, np.arange(gram.shape[-1])) & 1)
    null = [((signs @ own) * signs).sum(-1) for own in root]
    return p_value(xr.DataArray(root.sum((1, 2)), dims="batch"), xr.DataArray(null, dims=("batch", "draw"))).to_numpy()


def _chance_of_positive(weights: Float[np.ndarray, "*batch term"]) -> Float[np.ndarray, "*batch"]:
    """The chance that a weighted sum of squared standard normals is above zero."""
    with np.errstate(invalid="ignore"):
        weights = weights / abs(weights).max(-1, keepdims=True)
    step = (weights.shape[-1] + 8) ** -0.5  # More terms make the integrand swing faster.
    scaled = einops.einsum(weights, np.exp(np.arange(-16, 10, step)), "... term, point -> ... term point")
    angle, damping = np.arctan(scaled).sum(-2) / 2, np.log1p(scaled**2).sum(-2) / 4
    return np.asarray(np.clip(0.5 + step / np.pi * (np.sin(angle) * np.exp(-damping)).sum(-1), 0, 1))
