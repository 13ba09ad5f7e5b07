"""Vectors as differences of class means. All of them keep a `draw` axis.

Each construction has a cosine of its own when there is no structure at all: with `k` classes,
one-against-the-rest and centred vectors meet at `-1 / (k - 1)`, and vectors with a common reference at
`+0.5`.
"""

from dataclasses import replace

import torch
import xarray as xr
from torch import Tensor

from mfgeom.core.errors import MfgeomError, Unsupported
from mfgeom.core.vectors import Vectors

TOLERANCE = 1e-6
"""Activations are float32, so a difference this much shorter than the means is rounding error."""


def centred(means: Vectors) -> Vectors:
    """Each class's mean minus the mean of all the class means."""
    if len(means.concepts) < 2:
        raise Unsupported("Differences between classes need at least two classes, and there is one.")
    return _minus(means, means.values.mean(-2, keepdim=True))


def one_vs_rest(means: Vectors) -> Vectors:
    """Each class's mean minus the mean of the other classes' means: `k / (k - 1)` times the centred one."""
    k, middle = len(means.concepts), centred(means)
    return replace(middle, values=middle.values * (k / (k - 1)))


def common_reference(means: Vectors, reference: str) -> Vectors:
    """Every other class's mean minus that of `reference`, so that no vector holds another's class."""
    base = means.select(reference).values
    return _minus(means.select([name for name in means.concepts if name != reference]), base)


def norm_matched(control: Vectors, target: Vectors) -> Vectors:
    """`control`'s vectors at the lengths of `target`'s, for steering at equal doses. NaN where zero."""
    control = control.select(target.concepts, target.layers)
    if control.values.shape != target.values.shape:
        raise MfgeomError(
            f"The control vectors have the shape {list(control.values.shape)} and the target's "
            f"{list(target.values.shape)}. They must come from checkpoints of one width."
        )
    return replace(control, values=control.values * (_length(target.values) / _length(control.values)))


def over_layers(curve: xr.DataArray) -> xr.Dataset:
    """A curve's `mean`, `minimum` and `argmin` (a layer) over the `layers` at which it is not NaN."""
    count = curve.notnull().sum("layer")
    lowest = curve.fillna(float("inf"))
    return xr.Dataset(
        {
            "mean": curve.sum("layer") / count.where(count > 0),
            "minimum": lowest.min("layer").where(count > 0),
            "argmin": lowest.idxmin("layer").where(count > 0),
            "layers": count,
        },
        attrs=curve.attrs,
    )


def _minus(means: Vectors, base: Tensor) -> Vectors:
    gaps = means.values - base
    return replace(means, values=gaps * (_length(gaps) > TOLERANCE * _length(means.values)))


def _length(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values, dim=-1, keepdim=True)
