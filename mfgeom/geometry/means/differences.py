"""Vectors as differences of class means. All of them keep a `draw` axis.

Each construction has a cosine of its own when there is no structure at all: with `k` classes,
one-against-the-rest and centred vectors meet at `-1 / (k - 1)`, and vectors with a common reference at
`+0.5`.
"""

from dataclasses import replace

import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.errors import MfgeomError, Unsupported
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.vectors import Vectors

TOLERANCE = 1e-6
"""Activations are float32, so a difference this much shorter than the means is rounding error."""


@in_full_precision
def centred(means: Vectors) -> Vectors:
    """Each class's mean minus the mean of all the class means.

    Args:
        means: Two or more classes' means, from `class_means`.

    Returns:
        One vector for each layer and class.
    """
    if len(means.concepts) < 2:
        raise Unsupported("Differences between classes need at least two classes, and there is one.")
    return _minus(means, means.values.mean(-2, keepdim=True))


@in_full_precision
def one_vs_rest(means: Vectors) -> Vectors:
    """Each class's mean minus the mean of the other classes' means.

    Args:
        means: Two or more classes' means, from `class_means`.

    Returns:
        One vector for each layer and class. With `k` classes, it is `k / (k - 1)` times the `centred` one.
    """
    k, middle = len(means.concepts), centred(means)
    return replace(middle, values=middle.values * (k / (k - 1)))


@in_full_precision
def common_reference(means: Vectors, reference: str) -> Vectors:
    """Every other class's mean minus that of one class, so that no vector holds another's class.

    Args:
        means: The classes' means, from `class_means`.
        reference: The class to subtract.

    Returns:
        One vector for each layer and each other class.
    """
    base = means.select(reference).values
    return _minus(means.select([name for name in means.concepts if name != reference]), base)


@in_full_precision
def norm_matched(control: Vectors, target: Vectors) -> Vectors:
    """Rescale control vectors, for steering at equal doses.

    Args:
        control: The vectors to rescale.
        target: The vectors whose concepts, layers and lengths to match.

    Returns:
        The control's vectors at the target's lengths. NaN where a control is zero.
    """
    control = control.select(target.concepts, target.layers)
    if control.values.shape != target.values.shape:
        raise MfgeomError(
            f"The control vectors have the shape {list(control.values.shape)} and the target's "
            f"{list(target.values.shape)}. They must come from checkpoints of one width."
        )
    return replace(control, values=control.values * (_length(target.values) / _length(control.values)))


def over_layers(curve: xr.DataArray) -> xr.Dataset:
    """Summarise a curve over the layers at which it is not NaN.

    Args:
        curve: Any result with a `layer` axis.

    Returns:
        Its `mean` and `minimum`, the layer `argmin` of that minimum, and how many `layers` counted.
    """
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


def _minus(means: Vectors, base: Float[Tensor, "*draw layer 1 d_model"]) -> Vectors:
    gaps = means.values - base
    return replace(means, values=gaps * (_length(gaps) > TOLERANCE * _length(means.values)))


def _length(values: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch 1"]:
    return torch.linalg.vector_norm(values, dim=-1, keepdim=True)
