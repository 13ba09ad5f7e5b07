"""Collapse, isolation or integration: the paper's three outcomes, judged against a null."""

import numpy as np
import xarray as xr

from mfgeom.stats.intervals import central
from mfgeom.stats.pvalues import p_value

COLLAPSE = 0.95


def regime(
    observed: xr.DataArray,
    null: xr.DataArray,
    corrected: xr.DataArray | None = None,
    halves: xr.DataArray | None = None,
) -> xr.Dataset:
    """Name each layer's geometry from its mean cosine and the mean cosines of `label_flips`.

    - `isolation`: inside the null's central 95%. `opposition`: below it.
    - `collapse`: above 0.95. Noise keeps a raw cosine from getting there, so pass the `corrected` mean cosine.
    - `integration`: above the null, short of collapse.
    - `undetermined`: the mean differences cannot be told from noise (`corrected` is NaN). Probes can succeed there,
      so a cosine outside the null still counts if their mean split-half cosine is above it.

    The null rules out sampling noise and nothing else. Any contrasts that share something, if only a style, show
    integration: see `cue_test`, and compare `corrected_mean` with that of a matched control.

    Args:
        observed: The mean cosine by layer.
        null: The same for each `draw` of `label_flips`.
        corrected: The mean corrected cosine.
        halves: The mean split-half cosine.

    Returns:
        The `regime`, the `mean_cosine`, its one-sided `p`, and the null's `null_mean`, `null_low` and `null_high`.
    """
    low, high = central(null)
    best = observed if corrected is None else corrected
    redeemed = xr.DataArray(False) if halves is None else (halves > high) & ((observed < low) | (observed > high))
    cases = {
        "undetermined": observed.isnull() | high.isnull() | (best.isnull() & ~redeemed),
        "collapse": (observed > COLLAPSE) | ((observed > high) & (best > COLLAPSE)),
        "integration": observed > high,
        "opposition": observed < low,
    }
    names = np.select([case.to_numpy() for case in cases.values()], list(cases), "isolation")
    return xr.Dataset(
        {
            "mean_cosine": observed,
            "null_mean": null.mean("draw"),
            "null_low": low,
            "null_high": high,
            "p": p_value(observed, null),
            "regime": observed.copy(data=names),
        },
        attrs={**observed.attrs, "p_floor": 1 / (null.sizes["draw"] + 1)},
    )
