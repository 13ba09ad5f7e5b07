"""The cosine between Mold and Gold with the sampling noise taken out, and its variance.

1. Turn the groups of rows into residuals: uncorrelated pieces whose squares add up to the class means' noise.
2. Subtract that noise from the two vectors' squared lengths and from their product.
3. Keep how each residual, and each pair of residuals, moves those products. All of this adds up over layers.
4. Divide. By the delta method the same terms give the variance of a cosine, or of a difference between models.

`geometry.noise.corrected` does the like for concepts with two classes, one layer and one model at a time.
"""

import einops
import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float, Int
from scipy import linalg, sparse

from mfgeom.core.activations import Activations
from mfgeom.core.errors import Unsupported
from mfgeom.geometry.means.differences import TOLERANCE
from mfgeom.rewards.mazes.maze import TILES
from mfgeom.stats.intervals import t_interval

CONTRASTS = xr.DataArray(
    [[[1, -0.5, -0.5], [-0.5, 1, -0.5]], [[1, 0, -1], [0, 1, -1]]],
    {"measure": ["one_vs_rest", "common_reference"]},
    ("measure", "vector", "tile"),
)
"""The Mold and the Gold vector, as weights on the means of Mold, Gold and Path."""
CLEAR = 3.0
"""A vector has a direction when its squared length is this many standard errors above zero."""
_MIRRORED = "tile other term -> other tile term"
FEWEST_RESIDUALS = 3
PAIRED_RESIDUALS = 128
"""The second-order term is estimated from the pairs among this many residuals."""


def mean_products(acts: Activations) -> xr.Dataset:
    """Unbiased products of the class means over `(layer, tile, other)`, as a `value` with its variance's terms.

    They are relative to the layer's mean squared activation, so a sum over layers favours none for its scale.
    """
    frame = acts.stimuli.frame
    rows = np.flatnonzero(frame["positive"])
    labels = pd.Index(TILES).get_indexer(frame["concept"].iloc[rows])
    mixing = _residual_weights(frame.iloc[rows], labels)
    layers = []
    for layer_values in acts.values:
        values = layer_values[rows].double().numpy()
        values = values / (np.sqrt(np.square(values).sum(-1).mean()) or 1.0)
        means = np.stack([values[labels == tile].mean(0) for tile in range(len(TILES))])
        residuals = einops.rearrange(mixing @ (values - means[labels]), "(tile residual) d -> tile residual d", tile=3)
        # No contrast holds what the three classes share, and leaving it out keeps the products precise.
        layers.append(_products(means - means.mean(0), residuals - residuals.mean(0)))
    return xr.concat(layers, "layer").assign_coords(layer=list(acts.layers))


def linearised_cosine(products: xr.Dataset) -> xr.Dataset:
    """Each `measure`'s corrected cosine from `mean_products`, as a `value` with its variance's terms.

    All are NaN where a vector cannot be told from noise. The value can lie a little outside -1 to 1.
    """
    mold, gold = CONTRASTS.transpose("vector", ...)
    between, mold_square, gold_square = (
        products.map(xr.dot, args=[first * second.rename(tile="other")], dim=["tile", "other"])
        for first, second in ((mold, gold), (mold, mold), (gold, gold))
    )
    mold_square, gold_square = _if_clear(mold_square), _if_clear(gold_square)
    lengths = (mold_square["value"] * gold_square["value"]) ** 0.5
    cosine = between["value"] / lengths
    stretch = mold_square / mold_square["value"] + gold_square / gold_square["value"]
    return (between / lengths - stretch * cosine / 2).assign(value=cosine)


def two_sided(cosine: xr.Dataset) -> xr.Dataset:
    """`linearised_cosine` with a set of terms for each `side` of its interval, `low` and `high`.

    A cosine varies less the nearer it is to -1 or 1, so an even interval would miss mostly on the inner side.
    That side's terms are stretched to reach as far as the interval does on Fisher's z scale.
    """
    value, error = cosine["value"], variance(cosine) ** 0.5
    margin = t_interval(xr.zeros_like(value), error**2, cosine.sizes["residual"])[1]
    step = margin * xr.DataArray([-1, 1], {"side": ["low", "high"]})
    # Fisher's z needs room, so the estimate is kept one standard error from either end.
    edge = (1 - error).clip(0, 1 - TOLERANCE)
    inside = value.clip(-edge, edge)
    bounds = xr.ufuncs.tanh(xr.ufuncs.arctanh(inside) + step / (1 - inside**2))
    stretch = ((bounds - inside) / step).where(margin != 0, 1.0).clip(min=1)
    return (cosine * stretch).assign(value=value)


def difference(first: xr.Dataset, second: xr.Dataset) -> xr.Dataset:
    """Of two `two_sided` cosines on the same trajectories. It is high where the second one is low."""
    return first - second.sel(side=["high", "low"]).assign_coords(side=["low", "high"])


def variance(linearised: xr.Dataset) -> xr.DataArray:
    """The squared standard error of a `value`, from its terms."""
    first = (linearised["first_order"] ** 2).sum("residual", skipna=False)
    second = (linearised["second_order"] ** 2).sum("residual_pair", skipna=False)
    # The first-order terms are taken at the noisy means, so they hold the second-order part twice.
    return (first - second).clip(min=second)


def _if_clear(square: xr.Dataset) -> xr.Dataset:
    return square.where(square["value"] > CLEAR * variance(square) ** 0.5 + TOLERANCE**2)


def _products(means: Float[np.ndarray, "tile d"], residuals: Float[np.ndarray, "tile residual d"]) -> xr.Dataset:
    noise = einops.einsum(residuals, residuals, "tile residual d, other residual d -> tile other")
    along = einops.rearrange(residuals @ means.T, "tile residual other -> tile other residual")
    count = residuals.shape[1]
    size = min(count, PAIRED_RESIDUALS)
    sample = einops.rearrange(residuals[:, np.arange(size) * count // size], "tile one d -> (tile one) d")
    among = einops.rearrange(sample @ sample.T, "(tile one) (other two) -> tile other one two", one=size, two=size)
    one, two = np.triu_indices(size, 1)
    # The variance of noise times noise is a sum over half of count^2 pairs, of which these are a sample.
    pairs = among[..., one, two] * count / np.sqrt(2 * len(one))
    return xr.Dataset(
        {
            "value": (("tile", "other"), means @ means.T - noise),
            "first_order": (("tile", "other", "residual"), along + einops.rearrange(along, _MIRRORED)),
            "second_order": (("tile", "other", "residual_pair"), pairs + einops.rearrange(pairs, _MIRRORED)),
        }
    )


def _residual_weights(frame: pd.DataFrame, labels: Int[np.ndarray, " row"]) -> sparse.csr_array:
    """A matrix from the rows to each class's residuals, which are contrasts among the groups of one stratum.

    Strata are fixed by the design, so what differs between them is no noise. Groups that hold different
    classes are always in different strata. The column `stratum` divides them further, if it leaves none alone.
    """
    groups = pd.factorize(frame["group"])[0]
    strata = pd.factorize(pd.Series(labels).groupby(groups).agg(frozenset))[0]
    if "stratum" in frame:
        designed = pd.factorize(frame["stratum"].groupby(groups).first(), use_na_sentinel=False)[0]
        finer = pd.factorize(strata * len(strata) + designed)[0]
        strata = finer if np.bincount(finer).min() > 1 else strata
    sizes = np.bincount(strata)
    if sizes.min() < 2 or (sizes - 1).sum() < FEWEST_RESIDUALS:
        raise Unsupported("There are too few trajectories to tell their differences from noise. Use more.")
    contrasts = sparse.block_diag([linalg.helmert(size) * (size / (size - 1)) ** 0.5 for size in sizes], "csc")
    place_of_group = strata.argsort(kind="stable").argsort()
    of_rows = contrasts[:, place_of_group[groups]]
    shares = [(labels == tile) / (labels == tile).sum() for tile in range(len(TILES))]
    return sparse.csr_array(sparse.vstack([of_rows @ sparse.diags_array(share) for share in shares]))
