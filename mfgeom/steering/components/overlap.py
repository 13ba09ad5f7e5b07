"""`shared_heads`: do different concepts go through the same heads?"""

import einops
import numpy as np
import xarray as xr
from jaxtyping import Float

from mfgeom.core.errors import Unsupported
from mfgeom.stats.intervals import central
from mfgeom.stats.pvalues import p_value

KEPT_DRAWS = 199
"""The results of `writers` and `readers` keep the shares of this many directions that were fitted on flipped labels."""


def shared_heads(result: xr.Dataset, n: int = KEPT_DRAWS, seed: int = 0) -> xr.Dataset:
    """Test whether concepts' shares lie on the same heads more than those of meaningless concepts do.

    Some heads are simply larger, so directions that were fitted on flipped labels share heads too. They are the null.
    Directions that are alike must share their heads, so read this beside their cosines.

    Args:
        result: From `writers` or `readers`.
        n: The most draws of the null.
        seed: Which of the result's draws are used, if it has more than `n`.

    Returns:
        `overlap`, the mean correlation between two concepts' shares over all heads; the null's `null_mean`,
        `null_low` and `null_high`; and `p`. Those four are NaN for directions that have no label test.
    """
    heads = [name for name in result["component"].to_numpy() if name.startswith("head ")]
    found = result.sel(component=heads, concept=result["share"].notnull().all(["layer", "component"]))
    if found.sizes["concept"] < 2 or len(heads) < 2:
        raise Unsupported("Comparing heads needs two concepts, and a model whose heads can be told apart.")
    shares = found["share"].transpose("concept", "layer", "component").to_numpy()
    if "flipped_share" not in found:
        unknown = dict.fromkeys(["null_mean", "null_low", "null_high", "p"], np.nan)
        return xr.Dataset({"overlap": _mean_correlation(shares), **unknown}, attrs=result.attrs)
    flipped = found["flipped_share"].transpose("draw", "concept", "layer", "component").to_numpy()
    null = xr.DataArray(list(map(_mean_correlation, np.random.default_rng(seed).permutation(flipped)[:n])), dims="draw")
    overlap, (low, high) = _mean_correlation(shares), central(null)
    figures = {
        "overlap": overlap,
        "null_mean": null.mean(),
        "null_low": low,
        "null_high": high,
        "p": p_value(overlap, null),
    }
    return xr.Dataset(figures, attrs=result.attrs)


def _mean_correlation(shares: Float[np.ndarray, "concept layer head"]) -> float:
    matrix = np.corrcoef(einops.rearrange(shares, "concept layer head -> concept (layer head)"))
    return float(matrix[np.triu_indices(len(matrix), 1)].mean())
