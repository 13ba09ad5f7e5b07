"""How much of a direction is sampling noise."""

import xarray as xr

from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError
from mfgeom.core.numerics import in_full_precision
from mfgeom.geometry.cosines import matched_cosine
from mfgeom.probes.adam import adam_probe
from mfgeom.probes.estimators import Estimator
from mfgeom.probes.fitting import split_halves


@in_full_precision
def stability(draws: Directions, dirs: Directions, *, absolute: bool = False) -> xr.DataArray:
    """The mean cosine between bootstrap draws and the full fit.

    A resample shares most of its pairs with the full fit, so even pure noise scores about 0.7: compare `split_half`.
    `matched_cosine(draws, dirs)` gives the raw draws.

    Args:
        draws: From `bootstrap`.
        dirs: From `fit`, on the same rows and with the same estimator.
        absolute: Drop the cosines' signs, as the paper does. That hides a draw that points the other way.

    Returns:
        The mean cosine over `(layer, concept)`.

    >>> mg.stability(mg.bootstrap(acts.train, mg.mean_diff, n=5), dirs).dims
    ('layer', 'concept')
    """
    if not draws.has_draws:
        raise MfgeomError("The first argument has no `draw` axis. Pass the result of `bootstrap`.")
    cosines = matched_cosine(draws, dirs)
    return (abs(cosines) if absolute else cosines).mean("draw", keep_attrs=True).rename("stability")


@in_full_precision
def split_half(acts: Activations, estimator: Estimator = adam_probe, n: int = 20, seed: int = 0) -> xr.Dataset:
    """Measure how well each concept agrees with itself.

    Args:
        acts: Labelled activations, usually the training ones.
        estimator: What fits the directions, as for `fit`.
        n: How many random splits of the groups into two halves to average over.
        seed: For the random draws.

    Returns:
        Over `(layer, concept)`: `split_half`, the cosine between fits on disjoint halves, and `ceiling`, which steps
        it up to the full sample (Spearman-Brown). That is about the most that two concepts could show if they were
        really the same.
    """
    half = matched_cosine(*split_halves(acts, estimator, n, seed)).mean("draw", keep_attrs=True)
    return xr.Dataset({"split_half": half, "ceiling": (2 * half / (1 + half)).where(half > 0)}, attrs=half.attrs)
