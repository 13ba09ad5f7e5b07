"""How much of a direction is sampling noise."""

import xarray as xr

from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError
from mfgeom.geometry.cosines import matched_cosine
from mfgeom.probes.adam import adam_probe
from mfgeom.probes.estimators import Estimator
from mfgeom.probes.fitting import split_halves


def stability(draws: Directions, dirs: Directions, *, absolute: bool = False) -> xr.DataArray:
    """The mean cosine between bootstrap draws and the full fit, over `(layer, concept)`.

    The paper takes the `absolute` value, which hides a draw that points the other way. Either way a resample
    shares most of its pairs with the full fit, so even pure noise scores about 0.7: compare `split_half`.
    `matched_cosine(draws, dirs)` gives the raw draws.
    """
    if not draws.has_draws:
        raise MfgeomError("The first argument has no `draw` axis. Pass the result of `bootstrap`.")
    cosines = matched_cosine(draws, dirs)
    return (abs(cosines) if absolute else cosines).mean("draw", keep_attrs=True).rename("stability")


def split_half(acts: Activations, estimator: Estimator = adam_probe, n: int = 20, seed: int = 0) -> xr.Dataset:
    """How well one concept agrees with itself, over `(layer, concept)`.

    `split_half` is the cosine between fits on disjoint halves. `ceiling` steps it up to the full sample
    (Spearman-Brown): about the most that two concepts could show if they were really the same.
    """
    half = matched_cosine(*split_halves(acts, estimator, n, seed)).mean("draw", keep_attrs=True)
    return xr.Dataset({"split_half": half, "ceiling": (2 * half / (1 + half)).where(half > 0)}, attrs=half.attrs)
