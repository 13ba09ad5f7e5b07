"""Does an estimated vector stand out from its noise, however that noise is spread over the axes?

1. With no signal, the estimate and some independent samples of its noise are interchangeable, and so is any
   rotation of them: a mixture of all, with weights of unit length.
2. The statistic is the estimate's entry in the square root of their Gram matrix. It is a length in which the
   noisiest axes count for less, which finds more real directions than the plain length does.
3. For a random rotation it depends on the eigenvalues alone, and its tail is Imhof's (1961) integral.

The test is exact for Gaussian noise of any covariance, from any number of samples.
"""

import einops
import numpy as np
from jaxtyping import Float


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


def _chance_of_positive(weights: Float[np.ndarray, "*batch term"]) -> Float[np.ndarray, "*batch"]:
    """The chance that a weighted sum of squared standard normals is above zero."""
    with np.errstate(invalid="ignore"):
        weights = weights / abs(weights).max(-1, keepdims=True)
    step = (weights.shape[-1] + 8) ** -0.5  # More terms make the integrand swing faster.
    scaled = einops.einsum(weights, np.exp(np.arange(-16, 10, step)), "... term, point -> ... term point")
    angle, damping = np.arctan(scaled).sum(-2) / 2, np.log1p(scaled**2).sum(-2) / 4
    return np.asarray(0.5 + step / np.pi * (np.sin(angle) * np.exp(-damping)).sum(-1)).clip(0, 1)
