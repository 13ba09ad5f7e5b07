"""`shared_heads`: do different concepts go through the same heads?"""

import einops
import numpy as np
import xarray as xr
from jaxtyping import Float

from mfgeom.core.errors import Unsupported
from mfgeom.stats.intervals import central
from mfgeom.stats.pvalues import p_value


def shared_heads(result: xr.Dataset, n: int = 999, seed: int = 0) -> xr.Dataset:
    """Test whether concepts' shares lie on the same heads, beyond lying in the same layers.

    Directions that are alike must share their heads, so read this beside their cosines.

    Args:
        result: From `writers` or `readers`.
        n: Draws of the null, in which each concept's heads are shuffled within each layer.
        seed: For the shuffles.

    Returns:
        `overlap`, the mean correlation between two concepts' shares over all heads; the null's `null_mean`,
        `null_low` and `null_high`; and `p`.
    """
    heads = [name for name in result["component"].to_numpy() if name.startswith("head ")]
    shares = (
        result["share"].sel(component=heads).dropna("concept").transpose("concept", "layer", "component").to_numpy()
    )
    if len(shares) < 2 or len(heads) < 2:
        raise Unsupported("Comparing heads needs two concepts, and a model whose heads can be told apart.")
    generator = np.random.default_rng(seed)
    null = xr.DataArray([_mean_correlation(generator.permuted(shares, axis=-1)) for _ in range(n)], dims="draw")
    overlap, (low, high) = _mean_correlation(shares), central(null)
    found = {
        "overlap": overlap,
        "null_mean": null.mean(),
        "null_low": low,
        "null_high": high,
        "p": p_value(overlap, null),
    }
    return xr.Dataset(found, attrs=result.attrs)


def _mean_correlation(shares: Float[np.ndarray, "concept layer head"]) -> float:
    matrix = np.corrcoef(einops.rearrange(shares, "concept layer head -> concept (layer head)"))
    return float(matrix[np.triu_indices(len(matrix), 1)].mean())
