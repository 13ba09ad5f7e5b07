"""A bank of concepts, such as emotions, placed by their cosines with two directions.

Any bank falls near a line when the two directions are near opposite: random concepts already give a slope
and a correlation equal to the directions' cosine. What a line cannot fake is the order of the concepts along
it, which `ordering_test` tests.
"""

from collections.abc import Mapping

import einops
import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from scipy import stats

from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError, Unsupported, listing
from mfgeom.core.limits import MAX_DRAWS, require_count
from mfgeom.core.numerics import in_full_precision
from mfgeom.geometry.cosines import comparable, cosine
from mfgeom.stats.pvalues import p_value


@in_full_precision
def bank_scatter(
    bank: Directions, axes: Directions, layer: int, *, k: int = 5, n: int = 1000, seed: int = 0
) -> xr.Dataset:
    """Place each concept of a bank by its cosines with two directions, and fit a line.

    Args:
        bank: Three or more directions.
        axes: Two directions: the first is x, and the second y.
        layer: The layer to compare at.
        k: How many extreme concepts to name at each end of an axis.
        n: How many random banks make the null.
        seed: For the random draws.

    Returns:
        - `cosine` `(concept, axis)`, its `spread` on each axis, and the `axis_cosine` between the two.
        - The least-squares line of y on x: `slope`, `intercept`, `r`, `r_squared`, and each concept's `residual`.
        - `null_slope` and `null_r` over `draw`, for banks of as many isotropic random concepts.
        - `extreme` `(axis, end, rank)`: the `k` highest and lowest concepts, with their `extreme_cosine`.
    """
    require_count("random banks", n, MAX_DRAWS)
    bank, axes = _at(bank, axes, layer)
    cosines = cosine(bank, axes).isel(layer=0).rename(other="axis")
    x, y = cosines.to_numpy().T
    slope, r = _line(x, y)
    intercept = y.mean() - slope * x.mean()
    between = float(cosine(axes)[0, 0, 1])
    null_slope, null_r = _line(*_random_bank(between, (n, len(x)), bank.values.shape[-1], seed))
    order = np.argsort(-cosines.to_numpy().T, kind="stable")
    ends = np.stack([order[:, :k], order[:, ::-1][:, :k]], axis=1)
    return xr.Dataset(
        {
            "cosine": cosines,
            "spread": cosines.std("concept", ddof=1),
            "axis_cosine": between,
            "slope": slope,
            "intercept": intercept,
            "r": r,
            "r_squared": r**2,
            "residual": ("concept", y - intercept - slope * x),
            "null_slope": ("draw", null_slope),
            "null_r": ("draw", null_r),
            "extreme": (("axis", "end", "rank"), np.array(bank.concepts)[ends]),
            "extreme_cosine": (("axis", "end", "rank"), np.stack([x[ends[0]], y[ends[1]]])),
        },
        {"end": ["highest", "lowest"], "rank": range(1, ends.shape[-1] + 1)},
        axes.provenance.attrs(),
    )


@in_full_precision
def ordering_test(
    bank: Directions, axes: Directions, layer: int, ratings: Mapping[str, float], *, n: int = 1000, seed: int = 0
) -> xr.Dataset:
    """Does a rating, such as valence, order the bank along y minus x?

    There are two nulls, both two-sided:

    - `shuffled`: the ratings dealt out at random. It is too easy when the rating is a main axis of the bank itself,
      since nearly any direction then picks some of it up.
    - `random direction`: the same bank and ratings, along isotropic random directions.

    Args:
        bank: Three or more directions.
        axes: Two directions: the first is x, and the second y.
        layer: The layer to compare at.
        ratings: A number for every concept of the bank.
        n: Draws of each null.
        seed: For the random draws.

    Returns:
        Spearman's `rho`, each null's draws `null_rho` and its `null_p`, and `p`, the larger of those two.
    """
    require_count("null draws", n, MAX_DRAWS)
    bank, axes = _at(bank, axes, layer)
    if unrated := [name for name in bank.concepts if not np.isfinite(ratings.get(name, np.nan))]:
        raise MfgeomError(f"These concepts have no rating: {listing(unrated)}. Rate them or leave them out.")
    ranks = stats.rankdata([ratings[name] for name in bank.concepts])
    rng, points = np.random.default_rng(seed), bank.values[0].double()
    along = stats.rankdata((points @ (axes.values[0, 1] - axes.values[0, 0]).double()).numpy())
    random = torch.from_numpy(rng.normal(size=(n, points.shape[-1]))) @ points.T
    rho = _line(along, ranks)[1]
    nulls = [
        _line(along, rng.permuted(np.tile(ranks, (n, 1)), axis=1))[1],
        _line(stats.rankdata(random.numpy(), axis=-1), ranks)[1],
    ]
    draws = xr.DataArray(nulls, {"null": ["shuffled", "random direction"]}, ("null", "draw"))
    p = p_value(abs(float(rho)), abs(draws))
    return xr.Dataset(
        {"rho": rho, "null_rho": draws, "null_p": p, "p": p.max("null", skipna=False)},
        {"layer": layer},
        {**axes.provenance.attrs(), "p_floor": 1 / (n + 1)},
    )


@in_full_precision
def bank_draws(bank: Directions, draws: Directions, layer: int, ratings: Mapping[str, float]) -> xr.Dataset:
    """The statistics of `bank_scatter` and `ordering_test` for each resample of the axes, for `interval`.

    Args:
        bank: The bank's directions.
        draws: The two axes, with a `draw` axis.
        layer: The layer to compare at.
        ratings: A number for some of the bank's concepts. With none, `rho` is NaN.

    Returns:
        `slope`, `r` and `rho` over `draw`.
    """
    cosines = cosine(bank.select(layers=[layer]), draws).to_numpy()
    x, y = einops.rearrange(cosines, "draw 1 concept xy -> xy draw concept")
    rated = np.array([name in ratings for name in bank.concepts])
    ranks = stats.rankdata([ratings[name] for name in bank.concepts if name in ratings])
    rho = np.full(len(x), np.nan)
    if rated.any():
        _, rho = _line(stats.rankdata((y - x)[:, rated], axis=-1), ranks)
    slope, r = _line(x, y)
    return xr.Dataset({"slope": ("draw", slope), "r": ("draw", r), "rho": ("draw", rho)})


def _at(bank: Directions, axes: Directions, layer: int) -> tuple[Directions, Directions]:
    if len(axes.concepts) != 2:
        raise MfgeomError(f"A scatter needs two directions as its axes, not {listing(axes.concepts)}. Select two.")
    if len(bank.concepts) < 3:
        raise Unsupported(f"A scatter needs at least three concepts, and the bank has {len(bank.concepts)}.")
    bank.provenance.require_same_site(axes.provenance)
    pair = comparable(bank.select(layers=[layer]), axes.select(layers=[layer]))
    for dirs in pair:
        dirs.require_single()
        dirs.require_finite()
    return pair


def _line(
    x: Float[np.ndarray, "*#batch concept"], y: Float[np.ndarray, "*#batch concept"]
) -> tuple[Float[np.ndarray, "..."], Float[np.ndarray, "..."]]:
    """The slope of y on x and their correlation, along the last axis. NaN where one is constant."""
    x, y = x - x.mean(-1, keepdims=True), y - y.mean(-1, keepdims=True)
    xx, xy, yy = (x * x).sum(-1), (x * y).sum(-1), (y * y).sum(-1)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(xy / xx), np.asarray(np.clip(xy / np.sqrt(xx * yy), -1, 1))


def _random_bank(between: float, shape: tuple[int, int], width: int, seed: int) -> Float[np.ndarray, "2 draw concept"]:
    """Of a random vector, only its length and its two coordinates in the axes' plane need be drawn."""
    rng = np.random.default_rng(seed)
    along, across = rng.normal(size=(2, *shape))
    length = np.sqrt(along**2 + across**2 + rng.gamma(max(width - 2, 0) / 2, 2, shape))
    return np.stack([along, between * along + np.sqrt(1 - between**2) * across]) / length
