"""Intervals against SciPy and NumPy."""

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import mfgeom as mg
from mfgeom.stats.intervals import central, t_interval


def test_t_interval_equals_scipys():
    sample = xr.DataArray(np.random.default_rng(0).normal(size=9))
    ours = t_interval(sample.mean(), sample.var(ddof=1) / 9, 8, level=0.9)
    np.testing.assert_allclose(ours, stats.ttest_1samp(sample.to_numpy(), 0).confidence_interval(0.9))


def test_central_keeps_infinite_draws_and_is_blanked_by_a_missing_one():
    values = np.tile(np.arange(1.0, 100), (3, 1))
    values[1, :10], values[2, 50] = -np.inf, np.nan
    low, high = central(xr.DataArray(values, dims=("cell", "draw")), 0.9)
    np.testing.assert_allclose([low, high], [[5, -np.inf, np.nan], [95, 95, np.nan]])
    with pytest.raises(mg.MfgeomError, match="between 0 and 1"):
        central(xr.DataArray(values[0], dims="draw"), 95)
