"""Several sets of directions as one, with all that they carry."""

from collections.abc import Sequence
from dataclasses import fields
from itertools import combinations

import einops
import torch
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError
from mfgeom.core.fitted import joined
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.provenance import Provenance
from mfgeom.geometry.cosines import comparable, with_draws_of

LISTED = ("data_hash", "estimator", "dtype", "versions")
"""Provenance that may differ between the sets. The result lists every value."""
PARALLEL = 1e-3
"""Directions that differ by less than this cannot each keep a centre of their own."""


@in_full_precision
def concatenate(*sets: Directions) -> Directions:
    """Several sets of directions as one, at the layers of the first.

    Thresholds and controls are kept if every set has them. `norms` is the mean of those that the sets have, and
    `centre` is placed so that each concept is ablated to the same point as in its own set.

    Args:
        *sets: Directions of one model, read in one way, with no concept's name in common.

    Returns:
        All their concepts, in order. The provenance lists each set's data and estimator.
    """
    if not sets:
        raise MfgeomError("There is nothing to concatenate. Give at least one set of directions.")
    parts = [comparable(sets[0], other)[1].select(layers=sets[0].layers) for other in sets]
    names = tuple(name for part in parts for name in part.concepts)
    if len(set(names)) < len(names):
        raise MfgeomError("The sets share a concept's name. Rename it in one of them.")
    drawn = max(parts, key=lambda part: part.values.ndim)
    values = torch.cat([with_draws_of(part, drawn).values for part in parts], dim=-2)
    norms = [part.norms for part in parts if part.norms is not None]
    return Directions(
        values,
        names,
        sets[0].layers,
        _provenance([part.provenance for part in parts]),
        bias=_by_concept([part.bias for part in parts]),
        centre=_centre([part for part in parts if not part.has_draws]),
        norms=torch.stack(norms).mean(0) if norms else None,
        controls=_controls(parts),
        lengths=_by_concept([part.lengths for part in parts]),
        fitted=joined([part.fitted for part in parts]),
    )


def _provenance(sources: Sequence[Provenance]) -> Provenance:
    for first, second in combinations(sources, 2):
        first.require_same_model(second)
        first.require_same_site(second)
    joint = {}
    for name in (field.name for field in fields(Provenance)):
        distinct = dict.fromkeys(getattr(source, name) for source in sources)
        known = [value for value in distinct if value is not None]
        if name in LISTED:
            known = [" + ".join(known)] if known else []
        if len(known) > 1 and name != "model":  # One model can go by two names.
            raise MfgeomError(
                f"The sets differ in `{name}` ({known[0]!r} and {known[1]!r}), and one set of directions is read in "
                "one way. Capture both alike, or compare them with `cosine(a, b)`."
            )
        if known:
            joint[name] = known[0]
    return Provenance(**joint)


def _by_concept(
    parts: Sequence[Float[Tensor, "... layer _concept"] | None],
) -> Float[Tensor, "*draw layer concept"] | None:
    known = [part for part in parts if part is not None]
    if len(known) < len(parts):
        return None
    leading = torch.broadcast_shapes(*(part.shape[:-1] for part in known))
    return torch.cat([part.expand(*leading, -1) for part in known], dim=-1)


def _controls(parts: Sequence[Directions]) -> Float[Tensor, "layer control concept d_model"] | None:
    """As many as every set has. Those of a version 1 file serve each of its concepts."""
    known = [(part.controls, len(part.concepts)) for part in parts if part.controls is not None]
    if len(known) < len(parts):
        return None
    count = min(controls.shape[1] for controls, _ in known)
    for_each_concept = "layer control d -> layer control concept d"
    by_concept = [own if own.ndim == 4 else einops.repeat(own, for_each_concept, concept=size) for own, size in known]
    return torch.cat([own[:, :count] for own in by_concept], dim=2)


def _centre(parts: Sequence[Directions]) -> Float[Tensor, "layer d_model"] | None:
    """The mean of the sets' centres, moved as little as gives each direction its own set's coordinate."""
    known = [(part.values.double().nan_to_num(), part.centre.double()) for part in parts if part.centre is not None]
    if not known:
        return None
    mean = torch.stack([centre for _, centre in known]).mean(0)
    misses = [einops.einsum(own, centre - mean, "layer concept d, layer d -> layer concept") for own, centre in known]
    inverse = torch.linalg.pinv(torch.cat([own for own, _ in known], dim=1), rtol=PARALLEL)
    shift = einops.einsum(inverse, torch.cat(misses, dim=1), "layer d concept, layer concept -> layer d")
    return (mean + shift).float()
