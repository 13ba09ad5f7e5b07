"""An effect with two confounds held at zero: the intercept of a regression over items.

1. An edit that only pulls every margin toward zero helps the items that the model gets wrong. So the effect is
   regressed on the item's unedited margin.
2. An edit that only pushes "Yes" helps the items whose target is "Yes". So the effect is regressed on each
   fixed answer's weight.

The intercept is a weighted sum of the effects, like any other term, so the nulls' draws get the same weights.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array

MOST_LEAN = 0.6
"""A task is too uneven if an answer's mean weight is over this: with two answers, if one is the target in over 80%."""


class Regression(NamedTuple):
    weights: Float[np.ndarray, " prompt"]
    """The intercept is the sum of the effects times these. NaN if it cannot be told from the confounds."""
    basis: Float[np.ndarray, "prompt rank"]
    """Orthonormal, for all that the regression explains. Zero outside the chosen prompts."""

    @classmethod
    def of(
        cls,
        counts: Float[np.ndarray, " prompt"],
        confounds: Float[np.ndarray, "prompt _"],
        chosen: Bool[np.ndarray, " prompt"],
    ) -> "Regression":
        design = np.column_stack([counts, confounds]) * chosen[:, np.newaxis]
        sizes = np.linalg.norm(design, axis=0).clip(1e-12)
        left, values, right = np.linalg.svd(design / sizes, full_matrices=False)
        kept = values > 1e-6
        weights = left[:, kept] @ (right[kept, 0] / values[kept]) / sizes[0]
        is_told_apart = np.allclose(weights @ design, np.eye(design.shape[1])[0], atol=1e-5 * sizes.max())
        return cls(weights if is_told_apart else weights * np.nan, left[:, kept])

    def residuals(self, effects: Float[np.ndarray, "prompt cell"]) -> Float[np.ndarray, "prompt cell"]:
        return effects - self.basis @ (self.basis.T @ effects)

    def variance(
        self, effects: Float[np.ndarray, "prompt cell"], units: Int[np.ndarray, " prompt"]
    ) -> Float[np.ndarray, " cell"]:
        """Of the intercept. A unit's residuals are summed, and scaled up for the part that the fit has absorbed."""
        left_over = 1 - np.bincount(units, (self.basis**2).sum(1))
        squares = by_unit(units, self.weights[:, np.newaxis] * self.residuals(effects)) ** 2
        return (squares / left_over.clip(0.01)[:, np.newaxis]).sum(0)


def by_unit(
    units: Int[np.ndarray, " prompt"], values: Float[np.ndarray, "prompt ..."]
) -> Float[np.ndarray, "_unit ..."]:
    members = csr_array((np.ones(len(units)), (units, np.arange(len(units)))))
    return (members @ values.reshape(len(units), -1)).reshape(-1, *values.shape[1:])
