"""Activations of Mold, Gold and Path trajectories with a known geometry."""

import numpy as np
import pandas as pd

import mfgeom as mg

WIDTH = 48


def tiles(k, size=1.0, groups=40, layers=2, seed=0, nuisance=3.0, noise=0.1):
    """Mold and Gold lie `size` from Path, at the cosine k. A group's three rows share a large nuisance.

    `noise` is the spread of a row along every axis, or along each. Each layer is a fresh experiment.
    """
    rng = np.random.default_rng(seed)
    offsets = np.zeros((3, WIDTH))
    offsets[0, 0], offsets[1, :2] = 1, (k, (1 - k**2) ** 0.5)
    values = size * offsets[:, None] + rng.normal(0, noise, (layers, 3, groups, WIDTH))
    values += rng.normal(0, nuisance, (layers, 1, groups, WIDTH)) + 10
    group = np.tile(np.arange(groups), 3)
    frame = {"concept": np.repeat(["mold", "gold", "path"], groups), "group": group, "positive": True}
    frame |= {"text": [f"row {row}" for row in range(3 * groups)], "split": np.where(group % 4, "train", "test")}
    return mg.Activations.from_tensor(values.reshape(layers, -1, WIDTH), mg.Stimuli(pd.DataFrame(frame)))


def one_vs_rest(k):
    """The paper's Equation 1 for equally long offsets at the cosine k."""
    return (5 * k - 4) / (5 - 4 * k)
