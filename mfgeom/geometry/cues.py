"""Is what the concepts share only a cue, such as length or source, that differs between their classes?

1. Within each concept, regress the labels on the cue. What is left of them is the contrast at an equal cue.
2. Weight the rows by what is left. With a balanced cue, that gives the plain mean difference.
3. Compare the mean cosine of those directions with the plain one, and with the same under flipped labels.
"""

import einops
import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Float

from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.core.errors import Unsupported
from mfgeom.core.limits import MAX_DRAWS, require_count
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.stimuli import COLUMNS
from mfgeom.core.storage.results import stack
from mfgeom.core.storage.tensors import unit
from mfgeom.geometry.cosines import mean_cosine
from mfgeom.probes.baselines import text_lengths
from mfgeom.probes.design import MIXED, Design, designs
from mfgeom.stats.pvalues import ALPHA, p_value

LENGTH = "text length"
MOST_VALUES = 12
"""A column with more values than this is a measure if it holds numbers, and else a name or a text."""
NOT_CUES = (*COLUMNS, "pair", "messages")
LEAST_KEPT = 0.5
"""A cue is ruled out only if this share of the mean cosine is left without it."""
LEAST_LEFT = 1e-6


@in_full_precision
def cue_test(acts: Activations, layer: int, *, n: int = 199, seed: int = 0) -> xr.Dataset:
    """Test whether mean differences still share a component when length, or another column, is held equal.

    Args:
        acts: Labelled activations of two or more concepts, usually the training ones.
        layer: The layer to test.
        n: How many times the labels are flipped for the null.
        seed: Seeds the flips.

    Returns:
        Over `cue`: the share of the labels' variance that it `explains`, the mean cosine `before` and `after` it is
        held equal, the `p` of the latter, and whether it is `ruled_out`: p is at most 0.05, and at least half the
        cosine is left. A concept whose labels the cue gives away is left out; if under two remain, they are NaN.
    """
    require_count("label flips", n, MAX_DRAWS)
    acts.stimuli.require_both_classes()
    if len(acts.stimuli.concepts) < 2:
        raise Unsupported("Cues are tested on what concepts share, which needs at least two concepts.")
    acts = acts.at(layer)
    plans = designs(acts)
    labels = [np.concatenate([plan.whole().labels, plan.flipped(n, seed).labels]).astype(float) for plan in plans]
    plain = [_centred(own.T, plan) for own, plan in zip(labels, plans, strict=True)]
    results = {}
    for name, cue in cues_of(acts.stimuli.frame).items():
        left = [_without(own, _centred(cue[plan.rows], plan)) for own, plan in zip(plain, plans, strict=True)]
        # Column 0 has the real labels. A share is how much of their variance the cue leaves.
        shares = np.array(
            [np.square(rest[:, 0]).sum() / np.square(own[:, 0]).sum() for rest, own in zip(left, plain, strict=True)]
        )
        usable = [own[:, :1] * (share > LEAST_LEFT) for own, share in zip(plain, shares, strict=True)]
        before, after = _mean_cosine(acts, plans, usable), _mean_cosine(acts, plans, left)
        found = {"before": before[0], "after": after[0], "p": p_value(after[0], after[1:])}
        results[name] = xr.Dataset({"explains": max(0.0, 1 - shares.mean()), **found})
    result = stack("cue", results)
    ruled_out = (result["p"] <= ALPHA) & (result["after"] >= LEAST_KEPT * result["before"])
    return result.assign(ruled_out=ruled_out).assign_attrs(acts.provenance.attrs(), layer=layer, p_floor=1 / (n + 1))


def cues_of(frame: pd.DataFrame) -> dict[str, Float[np.ndarray, "row _feature"]]:
    """The texts' length, and each further column that holds a few kinds or a number, as regressors."""
    cues = {LENGTH: np.log(text_lengths(frame["text"]))}
    for name, column in frame.drop(columns=list(NOT_CUES), errors="ignore").items():
        kinds = column.map(str)
        if 2 <= kinds.nunique() <= MOST_VALUES:
            cues[f"column {name!r}"] = pd.get_dummies(kinds).to_numpy(float)
        elif pd.api.types.is_float_dtype(column) and np.isfinite(column).all() and column.nunique() > 1:
            cues[f"column {name!r}"] = (column / column.std()).to_frame().to_numpy(float)
    return cues


def _centred(values: Float[np.ndarray, "row column"], design: Design) -> Float[np.ndarray, "row column"]:
    """Less the mean of each pair, or of all lone rows, since that is what a row is contrasted with."""
    blocks = np.where(design.kinds[design.groups] == MIXED, design.groups, -1)
    return values - pd.DataFrame(values).groupby(blocks).transform("mean").to_numpy()


def _without(
    labels: Float[np.ndarray, "row draw"], cue: Float[np.ndarray, "row feature"]
) -> Float[np.ndarray, "row draw"]:
    """What a regression on the cue leaves of the labels: zero where that is only rounding."""
    axes, sizes, _ = np.linalg.svd(cue, full_matrices=False)
    axes = axes[:, sizes > 1e-8]
    left = labels - axes @ (axes.T @ labels)
    return left * (np.square(left).sum(0) > LEAST_LEFT * np.square(labels).sum(0))


def _mean_cosine(acts: Activations, plans: list[Design], weights: list[Float[np.ndarray, "_row draw"]]) -> xr.DataArray:
    vectors = [
        unit(torch.from_numpy(own.T) @ acts.values[0, plan.rows].double()).float()
        for own, plan in zip(weights, plans, strict=True)
    ]
    values = einops.rearrange(vectors, "concept draw d -> draw 1 concept d")
    return mean_cosine(Directions(values, acts.stimuli.concepts, acts.layers)).isel(layer=0, drop=True)
