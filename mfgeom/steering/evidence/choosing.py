"""Choosing layers by their slopes on some items, and checking the slopes against exact effects on the others."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Bool, Shaped

from mfgeom.steering.effects.kinds import expected_sign
from mfgeom.steering.evidence.confounds import unit_of_row
from mfgeom.steering.evidence.terms import Terms

LEAST_GAP = 0.15
"""Between chosen layers, as a share of the depth. Neighbours would say the same twice."""


def held_back(kinds: Shaped[np.ndarray, " unit"], seed: int, most: int | None = None) -> Bool[np.ndarray, " unit"]:
    """A random half of the units of each kind, but no more than `most`. An odd one out is held back too."""
    draws = pd.Series(np.random.default_rng([seed, 4]).random(len(kinds)))
    rank = draws.groupby(kinds).rank().to_numpy()
    return (rank % 2 == 1) & (rank < 2 * (most or len(kinds)))


def choosing_half(table: pd.DataFrame, seed: int) -> Bool[np.ndarray, " row"]:
    """The rows of a random half of each concept's units, so that the other half shares no prompt with them."""
    units = unit_of_row(table)
    concepts = table["concept"].groupby(units).first().to_numpy()
    return ~held_back(concepts, seed)[units]


def best_layers(slopes: xr.Dataset, count: int, term: str | None = None) -> list[int]:
    """Where a term stands furthest from 0 in standard errors, the way that the edit should move it.

    Concepts are averaged. The last layer is passed over, since only the unembedding reads it.
    """
    terms, layers = Terms(slopes), slopes["layer"].to_numpy()
    found = terms.estimates(slopes["effect"])[terms.choose(term)]
    sign = expected_sign(slopes.attrs)
    clarity = (sign * found.mean / found.variance**0.5).mean("concept").to_series().dropna()
    ranked = clarity.drop(layers.max(), errors="ignore").sort_values(ascending=False).index
    chosen: list[int] = []
    for layer in ranked if len(ranked) else [layers[len(layers) // 2]]:
        if len(chosen) < count and all(abs(layer - other) >= LEAST_GAP * np.ptp(layers) for other in chosen):
            chosen.append(int(layer))
    return sorted(chosen)


def prediction(slopes: xr.Dataset, exact: xr.Dataset) -> xr.Dataset:
    """Over all cells and items, for each dose: the `correlation` of the two, and the `ratio` of exact to predicted."""
    predicted = slopes["effect"].sel(layer=exact["layer"], concept=exact["concept"]) * exact.coords.get("dose", 1.0)
    # Items are matched by their order, since a table's half may label them otherwise than the whole.
    predicted, effect = (
        part.reset_coords(drop=True).drop_vars("item", errors="ignore") for part in (predicted, exact["effect"])
    )
    cells: Sequence[str] = [str(dim) for dim in effect.dims if dim != "dose"]
    ratio = (predicted * effect).sum(cells) / (predicted**2).sum(cells)
    return xr.Dataset({"correlation": xr.corr(predicted, effect, cells), "ratio": ratio, "n": effect.count(cells)})
