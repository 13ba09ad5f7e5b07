"""Planted geometry: activations whose true directions are known, to test a method or plan a study."""

from collections.abc import Sequence
from typing import Any

import einops
import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.stimuli import Stimuli


@in_full_precision
def planted(
    cosines: Any,
    concepts: int | Sequence[str] = 6,
    *,
    pairs: int = 32,
    test_pairs: int = 8,
    d_model: int = 128,
    layers: int = 1,
    noise: float = 1.0,
    anisotropy: float = 0.0,
    seed: int = 0,
) -> tuple[Activations, Directions]:
    """Simulate paired activations whose true directions are known.

    Twins share a random topic vector, and differ by their concept's unit direction plus Gaussian noise.

    Args:
        cosines: The true cosine between each two concepts: one number, or a matrix.
        concepts: Their names, or how many there are.
        pairs: Training pairs for each concept.
        test_pairs: Held-out pairs for each concept.
        d_model: The width.
        layers: How many layers, each with directions and noise of its own.
        noise: The noise's length once averaged over the training pairs. A raw mean-difference cosine comes out at
            about `1 / (1 + noise**2)` of the true one.
        anisotropy: The noise's variance along its i-th axis goes as `i ** -anisotropy`. Real models are near 1.
        seed: For the random draws.

    Returns:
        The activations, and the true directions.

    >>> acts, truth = planted(0.3, concepts=4, pairs=16, test_pairs=4, d_model=32)
    >>> tuple(acts.values.shape), tuple(truth.values.shape)
    ((1, 160, 32), (1, 4, 32))
    """
    matrix = np.asarray(cosines, dtype=float)
    if isinstance(concepts, int):
        concepts = [f"c{index}" for index in range(len(matrix) if matrix.ndim else concepts)]
    names = list(concepts)
    k, total = len(names), pairs + test_pairs
    matrix = matrix if matrix.ndim else np.where(np.eye(k), 1.0, matrix)
    if matrix.shape != (k, k) or k > d_model:
        raise MfgeomError(f"{k} concepts need a {k} by {k} cosine matrix, and a d_model of at least {k}.")
    rng = np.random.default_rng(seed)
    frames = np.linalg.qr(rng.normal(size=(layers, d_model, k))).Q
    truth = coordinates(matrix) @ einops.rearrange(frames, "layer d k -> layer k d")
    spread = np.arange(1, d_model + 1) ** -float(anisotropy)
    spread = np.sqrt(spread / spread.sum() * pairs / 2, dtype=np.float32) * np.float32(noise)
    values = rng.standard_normal((layers, k, total, 2, d_model), dtype=np.float32) * spread
    values += rng.standard_normal((layers, k, total, 1, d_model), dtype=np.float32) / np.sqrt(d_model)
    values[..., 0, :] += einops.rearrange(truth, "layer concept d -> layer concept 1 d")
    concept, pair, side = einops.rearrange(np.indices((k, total, 2)), "index k pair side -> index (k pair side)")
    frame = {
        "text": [f"planted row {row}" for row in range(len(side))],
        "concept": np.array(names)[concept],
        "positive": side == 0,
        "group": concept * total + pair,
        "split": np.where(pair < pairs, "train", "test"),
    }
    rows = einops.rearrange(torch.from_numpy(values), "layer concept pair side d -> layer (concept pair side) d")
    return Activations.from_tensor(rows, Stimuli(pd.DataFrame(frame))), Directions.from_tensor(truth, names)


def coordinates(matrix: Float[np.ndarray, "concept concept"]) -> Float[np.ndarray, "concept concept"]:
    """Unit vectors with these cosines."""
    values, vectors = np.linalg.eigh(matrix)
    if values.min() < -1e-6 or not np.allclose(matrix, matrix.T) or not np.allclose(np.diag(matrix), 1):
        raise MfgeomError("No unit vectors have these cosines. The matrix must be a valid correlation matrix.")
    return (vectors * np.sqrt(values.clip(0))) @ vectors.T
