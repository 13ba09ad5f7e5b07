"""P-values against the draws of a null. All are one-sided: negate both sides for the lower tail, `abs` for both.

1. The observation counts as one more draw, so a p-value is never under 1 / (draws + 1).
2. A draw that ties with the observation, up to rounding, counts against it.
3. A draw that is NaN counts against it too. An observation that is NaN has the p-value NaN.
"""

from collections.abc import Hashable, Sequence

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float
from scipy import stats

from mfgeom.core.errors import MfgeomError

ALPHA = 0.05
"""The level at which verdicts are given."""
TIE = 1e-5
"""Values that differ by under this share of their size are equal. That covers the rounding of float32 sums."""


def p_value(observed: xr.DataArray | float, null: xr.DataArray, dim: str = "draw") -> xr.DataArray:
    """The share of draws that are at least as large as the observation, which counts as one of them.

    Args:
        observed: The statistic, over any axes.
        null: The same statistic under the null, with the further axis `dim`.
        dim: The axis of the draws.

    Returns:
        The p-values, over the axes of both arguments but `dim`.

    >>> p_value(3.0, xr.DataArray([1.0, 2.0, 3.0, 0.0], dims="draw")).item()
    0.4
    """
    seen, draws = _side_by_side(observed, null, dim)
    values, others = seen.to_numpy(), draws.to_numpy()
    return _share(seen, as_extreme(values, others, _size(values, others)))


def corrected_p(
    observed: xr.DataArray,
    null: xr.DataArray,
    dim: str = "draw",
    cells: str | Sequence[Hashable] | None = None,
) -> xr.DataArray:
    """As `p_value`, but each cell has to beat the largest of all cells in each draw.

    Under the null, the chance that any cell has a p-value of 0.05 or less is then at most 5%. Each cell is first
    standardised by the mean and spread of its draws and its observation together, which keeps the test exact.
    A cell with no spread has the p-value 1. It is left out of the maximum, as is any NaN.

    Args:
        observed: The statistic in each cell.
        null: The same under the null, with the further axis `dim`. One draw must hold one relabelling for all cells.
        dim: The axis of the draws.
        cells: The axes to correct over; by default all of `observed`. Any other axis holds separate families.

    Returns:
        The corrected p-values, over the axes of both arguments but `dim`.
    """
    cells = [cells] if isinstance(cells, str) else cells
    family = observed.dims if cells is None else cells
    seen, draws = _side_by_side(observed, null, dim)
    values, others = seen.to_numpy(), draws.to_numpy()
    size = _size(values, others)
    observed_first = np.concatenate([[values], others])
    scores = _standardised(observed_first, size)
    largest = scores[1:].max(axis=draws.get_axis_num(list(family)), keepdims=True)
    return _share(seen, as_extreme(values, others, size) | as_extreme(np.asarray(scores[0]), largest, 1.0))


def corrected_threshold(observed: xr.DataArray, null: xr.DataArray, dim: str, alpha: float) -> xr.DataArray:
    """The value that each cell would have to exceed for `corrected_p` to reach `alpha`. NaN where none was observed."""
    draws = null.where(observed.notnull())
    mean, spread = draws.mean(dim), draws.std(dim)
    scores = ((draws - mean) / spread.where(spread > 0)).fillna(-np.inf)
    largest = np.sort(scores.max([axis for axis in scores.dims if axis != dim]).to_numpy())
    place = int(np.ceil((1 - alpha) * (len(largest) + 1))) - 1
    return mean + spread * (largest[place] if place < len(largest) else np.nan)


def t_p(mean: xr.DataArray, variance: xr.DataArray, degrees: xr.DataArray | float) -> xr.DataArray:
    """Student's one-sided p-value for an estimate above 0. `variance` is its squared standard error."""
    return xr.apply_ufunc(stats.t.sf, mean / variance**0.5, degrees)


def as_extreme(
    observed: Float[np.ndarray, "..."], null: Float[np.ndarray, "..."], size: Float[np.ndarray, "..."] | float
) -> Bool[np.ndarray, "..."]:
    """Whether each draw counts against the observation: it is larger, NaN, or within `TIE * size` of it."""
    return ~(null < observed - TIE * size)


def _side_by_side(observed: xr.DataArray | float, null: xr.DataArray, dim: str) -> tuple[xr.DataArray, xr.DataArray]:
    """Both in float64 over the same cells, with the draws as the first axis."""
    if dim not in null.dims:
        raise MfgeomError(f"The null has no {dim!r} axis, only {list(null.dims)}. Name the axis of its draws in `dim`.")
    seen, draws = xr.align(xr.DataArray(observed), null, join="left", copy=False)
    seen, draws = xr.broadcast(seen, draws, exclude=[dim])
    return seen.astype(float, copy=False), draws.transpose(dim, *seen.dims).astype(float, copy=False)


def _size(observed: Float[np.ndarray, "*cell"], null: Float[np.ndarray, "draw *cell"]) -> Float[np.ndarray, "*cell"]:
    """What ties are relative to: the observation, or a typical draw if that is larger."""
    typical = np.median(abs(np.nan_to_num(null, posinf=0, neginf=0)), axis=0) if len(null) else 0.0
    return np.asarray(np.maximum(abs(np.nan_to_num(observed, posinf=0, neginf=0)), typical))


def _standardised(
    values: Float[np.ndarray, "draw *cell"], size: Float[np.ndarray, "*cell"]
) -> Float[np.ndarray, "draw *cell"]:
    """Z-scores within each cell, whose first row is the observation. Minus infinity marks what is left out."""
    known = np.isfinite(values) & np.isfinite(values[0])
    count = known.sum(0).clip(1)
    centred = np.where(known, values - values.sum(0, where=known) / count, 0.0)
    spread = np.sqrt(np.square(centred).sum(0) / count)
    varies = abs(centred).max(0) > TIE * size
    return np.divide(centred, spread, out=np.full(values.shape, -np.inf), where=known & varies)


def _share(observed: xr.DataArray, against: Bool[np.ndarray, "draw *cell"]) -> xr.DataArray:
    p = (against.sum(0) + 1) / (len(against) + 1)
    return xr.DataArray(p, observed.coords, observed.dims).where(observed.notnull())
