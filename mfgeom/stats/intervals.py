"""Intervals: from draws, from a count, and from a mean with its variance. One NaN draw makes the bounds NaN."""

import numpy as np
import xarray as xr
from scipy import stats

from mfgeom.core.errors import MfgeomError


def central(draws: xr.DataArray, level: float = 0.95, dim: str = "draw") -> tuple[xr.DataArray, xr.DataArray]:
    """The bounds that hold the middle of some draws, such as the band of a null.

    Args:
        draws: Values with the axis `dim`. They may be infinite.
        level: The chance that one more draw falls between the bounds. NumPy's default quantiles fall short of it.
        dim: The axis of the draws.

    Returns:
        The low and the high bound, over the other axes.
    """
    tail = _tail(level)
    with np.errstate(invalid="ignore"):
        bounds = draws.quantile([tail, 1 - tail], dim, method="weibull", skipna=False)
    if np.isinf(draws).any():  # There is no interpolating next to infinity, so take the outer neighbour.
        lower = draws.quantile([tail], dim, method="lower", skipna=False)
        higher = draws.quantile([1 - tail], dim, method="higher", skipna=False)
        bounds = bounds.where(np.isfinite(bounds), xr.concat([lower, higher], "quantile"))
    low, high = bounds.drop_vars("quantile")
    return low, high


def interval(
    estimate: xr.DataArray, draws: xr.DataArray, stability: xr.DataArray | float = 1.0, level: float = 0.95
) -> xr.Dataset:
    """A bootstrap interval, with the draws recentred on the estimate.

    A resample holds fewer distinct pairs than the data, so its cosines are shrunk. A plain percentile interval
    inherits that bias and can miss its own estimate, as the paper's does.

    Args:
        estimate: The statistic on all the data.
        draws: The statistic on each resample, along `draw`.
        stability: The draws' spread is divided by this. It shrinks with their cosines, so for a statistic of
            cosines pass the directions' mean `stability`.
        level: How often the interval should cover.

    Returns:
        The `estimate`, with `low` and `high`.

    >>> draws = mg.mean_cosine(mg.bootstrap(acts.train, mg.mean_diff, n=40))
    >>> list(mg.interval(mg.mean_cosine(dirs), draws))
    ['estimate', 'low', 'high']
    """
    low, high = (estimate + side / stability for side in central(draws - draws.mean("draw"), level))
    return xr.Dataset({"estimate": estimate, "low": low, "high": high}, attrs=estimate.attrs)


def binomial_interval(share: xr.DataArray, level: float = 0.95) -> xr.Dataset:
    """Exact (Clopper-Pearson) bounds for a share, such as the result of `accuracy` or `pair_accuracy`.

    Args:
        share: Shares, with the number of trials as the coordinate `n`.
        level: How often the interval should cover, at the least.

    Returns:
        `low` and `high`.
    """
    hits = (share * share["n"]).round()
    misses, tail = share["n"] - hits, _tail(level)
    low = xr.apply_ufunc(stats.beta.ppf, tail, hits, misses + 1).where(hits != 0, 0.0)
    high = xr.apply_ufunc(stats.beta.isf, tail, hits + 1, misses).where(misses != 0, 1.0)
    return xr.Dataset({"low": low, "high": high.transpose(*low.dims)}, attrs=share.attrs)


def pooled_share(shares: xr.DataArray, dim: str = "concept", level: float = 0.95) -> xr.Dataset:
    """Several shares as one, with its exact interval.

    Args:
        shares: Shares, with the number of trials as the coordinate `n`. Those that are NaN are left out.
        dim: The axis to pool over.
        level: How often the interval should cover, at the least.

    Returns:
        The `estimate`, with `low` and `high`.
    """
    trials = shares["n"].where(shares.notnull()).sum(dim)
    share = ((shares * shares["n"]).sum(dim) / trials.where(trials > 0)).assign_coords(n=trials)
    return binomial_interval(share, level).assign(estimate=share)


def t_interval(
    mean: xr.DataArray, variance: xr.DataArray, degrees: xr.DataArray | float, level: float = 0.95
) -> tuple[xr.DataArray, xr.DataArray]:
    """Student's interval around an estimate.

    Args:
        mean: The estimate.
        variance: The variance of the estimate itself: its squared standard error.
        degrees: The degrees of freedom. With none, the bounds are NaN.
        level: How often the interval should cover.

    Returns:
        The low and the high bound.
    """
    margin = variance**0.5 * xr.apply_ufunc(stats.t.isf, _tail(level), degrees)
    return mean - margin, mean + margin


def mean_interval(values: xr.DataArray) -> tuple[float, float, float]:
    """The mean of independent values, and the bounds of its 95% interval. NaN values are left out."""
    low, high = t_interval(values.mean(), values.var(ddof=1) / values.count(), values.count() - 1)
    return float(values.mean()), float(low), float(high)


def _tail(level: float) -> float:
    if not 0 < level < 1:
        raise MfgeomError(f"The level of an interval must lie between 0 and 1, as 0.95 does, not {level}.")
    return (1 - level) / 2
