"""Do two stimulus sets, or two estimators, find the same directions?"""

import itertools
from collections.abc import Mapping

import einops
import numpy as np
import pandas as pd
import torch
import xarray as xr

from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.core.errors import Unsupported, listing
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.stimuli import COLUMNS, Stimuli
from mfgeom.core.storage.results import stack
from mfgeom.geometry.cosines import cosine, matched_cosine, off_diagonal
from mfgeom.geometry.noise.corrected import corrected_cosine
from mfgeom.probes.estimators import Estimator, mean_diff
from mfgeom.probes.fitting import fit, label_flips
from mfgeom.probes.scores import shared_layers
from mfgeom.stats.intervals import central
from mfgeom.stats.pvalues import p_value
from mfgeom.stats.relabelling import contrast_test, relabellings


@in_full_precision
def alignment(
    acts: Activations, other: Activations, estimator: Estimator = mean_diff, *, n: int = 200, seed: int = 0
) -> xr.Dataset:
    """Signed cosines between the directions of two stimulus sets, for the concepts that both hold.

    Args:
        acts: One set's labelled activations.
        other: The other's, from the same model.
        estimator: What fits the directions.
        n: How many times `other`'s labels are flipped for the null.
        seed: Seeds the flips.

    Returns:
        - `cosine` `(layer, concept, other)`, and its diagonal `matched`, with `p` against flipping `other`'s labels.
        - `specificity`: the diagonal's mean minus the rest's, with `specificity_p` from permuting the concepts.
          Concepts that share an axis align with each other anyway, so only this shows a concept-wise replication.
        - `corrected`: the mean differences' cosines without sampling noise, which do not depend on the sets' sizes.
          `corrected_same` is the mean of its diagonal, and `corrected_different` that of the rest.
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
    corrected = _corrected_across(acts, other, names)
    same = corrected["concept"] == corrected["other"]
    result["corrected"] = corrected
    result["corrected_same"] = corrected.where(same).mean(["concept", "other"])
    result["corrected_different"] = corrected.where(~same).mean(["concept", "other"])
    if len(names) < 2:
        return result
    rows, columns = einops.rearrange(np.indices((len(names), len(names))), "index a b -> index (a b)")
    cells = result["cosine"].isel(concept=xr.DataArray(rows, dims="cell"), other=xr.DataArray(columns, dims="cell"))
    deals = relabellings([1] * len(names), 10_000, seed, interchangeable=False)
    test = contrast_test(cells, "cell", deals, lambda labels: labels[:, rows] == columns)
    return result.assign(specificity=test["statistic"], specificity_p=test["p"], specificity_p_floor=test["p_floor"])


def _corrected_across(acts: Activations, other: Activations, names: list[str]) -> xr.DataArray:
    """The two sets are corrected as one, so that any texts that they share add nothing to a cosine."""
    layers = shared_layers(acts.layers, other.layers)
    frames = [
        side.stimuli.frame[COLUMNS].assign(concept=tag + side.stimuli.frame["concept"], split="train")
        for tag, side in (("a", acts), ("b", other))
    ]
    values = torch.cat([side.at(layers).values for side in (acts, other)], dim=1)
    both = corrected_cosine(Activations.from_tensor(values, Stimuli(pd.concat(frames)), layers))
    across = both.sel(concept=[f"a{name}" for name in names], other=[f"b{name}" for name in names])
    return across.reset_coords(drop=True).assign_coords(concept=names, other=names).drop_attrs()


def matrix_agreement(cosines: Mapping[str, xr.DataArray]) -> xr.DataArray:
    """How alike several models' geometries are, though their spaces differ.

    Args:
        cosines: For each model, one layer's cosines among the same concepts.

    Returns:
        The correlation between each two models' cosines, over `(model, other)`.
    """
    cells = [off_diagonal(matrix).to_numpy() for matrix in cosines.values()]
    if len(cells[0]) < 6:
        raise Unsupported("A correlation between cosine matrices needs at least four concepts.")
    return xr.DataArray(np.corrcoef(cells), {"model": list(cosines), "other": list(cosines)}, name="correlation")


@in_full_precision
def agreement(fits: Mapping[str, Directions], *, absolute: bool = False) -> xr.DataArray:
    """The cosine between each two fits of the same concepts, such as those of different estimators.

    Args:
        fits: Two or more sets of directions, by name.
        absolute: Drop the cosines' signs.

    Returns:
        The cosines over `(pair, layer, concept)`, with pairs named `a / b`.
    """
    pairs = list(itertools.combinations(fits, 2))
    if not pairs:
        raise Unsupported("Agreement needs at least two sets of directions.")
    cosines = stack("pair", {f"{a} / {b}": matched_cosine(fits[a], fits[b]) for a, b in pairs})
    return (abs(cosines) if absolute else cosines).rename("agreement")
