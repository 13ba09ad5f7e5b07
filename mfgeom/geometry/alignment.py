"""Do two stimulus sets, or two estimators, find the same directions?"""

import itertools
from collections.abc import Mapping

import numpy as np
import xarray as xr

from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.core.errors import Unsupported, listing
from mfgeom.core.results import stack
from mfgeom.geometry.cosines import cosine, matched_cosine
from mfgeom.probes.estimators import Estimator, mean_diff
from mfgeom.probes.fitting import fit, label_flips
from mfgeom.stats.intervals import central
from mfgeom.stats.pvalues import p_value
from mfgeom.stats.relabelling import contrast_test, relabellings


def alignment(
    acts: Activations, other: Activations, estimator: Estimator = mean_diff, *, n: int = 200, seed: int = 0
) -> xr.Dataset:
    """Signed cosines between the directions of two stimulus sets, for the concepts that both hold.

    - `cosine` `(layer, concept, other)`, and its diagonal `matched`, with `p` against flipping `other`'s labels.
    - `specificity`: the diagonal's mean minus the rest's, with `specificity_p` from permuting the concepts.
      Concepts that share an axis align with each other anyway, so only this shows a concept-wise replication.
    """
    names = [name for name in acts.stimuli.concepts if name in other.stimuli.concepts]
    if not names:
        raise Unsupported(
            f"The two sets have no concept in common: {listing(acts.stimuli.concepts)} against "
            f"{listing(other.stimuli.concepts)}. Give matching concepts the same name."
        )
    acts, other = (side.select(side.stimuli.of_concepts(*names)) for side in (acts, other))
    ours, theirs = (fit(side, estimator, controls=0).select(names) for side in (acts, other))
    matched, null = matched_cosine(ours, theirs), matched_cosine(ours, label_flips(other, estimator, n, seed))
    result = xr.Dataset(
        {
            "cosine": cosine(ours, theirs),
            "matched": matched,
            "null_high": central(null, 0.9)[1],
            "p": p_value(matched, null),
        },
        attrs={**matched.attrs, "p_floor": 1 / (n + 1), "other_data_hash": other.stimuli.data_hash},
    )
    if len(names) < 2:
        return result
    rows, columns = np.indices((len(names), len(names))).reshape(2, -1)
    cells = result["cosine"].isel(concept=xr.DataArray(rows, dims="cell"), other=xr.DataArray(columns, dims="cell"))
    deals = relabellings([1] * len(names), 10_000, seed, interchangeable=False)
    test = contrast_test(cells, "cell", deals, lambda labels: labels[:, rows] == columns)
    return result.assign(specificity=test["statistic"], specificity_p=test["p"], specificity_p_floor=test["p_floor"])


def agreement(fits: Mapping[str, Directions], *, absolute: bool = False) -> xr.DataArray:
    """The cosine between each two named fits of the same concepts, over `(pair, layer, concept)`."""
    pairs = list(itertools.combinations(fits, 2))
    if not pairs:
        raise Unsupported("Agreement needs at least two sets of directions.")
    cosines = stack("pair", {f"{a} / {b}": matched_cosine(fits[a], fits[b]) for a, b in pairs})
    return (abs(cosines) if absolute else cosines).rename("agreement")
