"""Is a compound concept, such as a care-fairness dilemma, made of its components?

Everything here follows from one cosine matrix over components and compounds, so it serves raw cosines,
noise-corrected cosines and published ones alike.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence

import einops
import numpy as np
import xarray as xr
from jaxtyping import Bool, Float

from mfgeom.core.errors import Unsupported, require_choice
from mfgeom.core.storage.results import stack
from mfgeom.geometry.cosines import off_diagonal, split_means, square
from mfgeom.stats.relabelling import contrast_test, relabellings

Components = Mapping[str, tuple[str, str]]
"""Each compound's two components."""


def components_of(compounds: Iterable[str], concepts: Sequence[str]) -> dict[str, tuple[str, str]]:
    """Find the compounds that are named `a-b` after two other concepts.

    Args:
        compounds: The names to try.
        concepts: The names that a component may have.

    Returns:
        The two components of each name that has them. Other names are left out.

    >>> mg.components_of(["care-fairness", "well-being"], ["care", "fairness"])
    {'care-fairness': ('care', 'fairness')}
    """
    known, found = set(concepts), {}
    for name in compounds:
        for cut in (index for index, character in enumerate(name) if character == "-"):
            if {name[:cut], name[cut + 1 :]} <= known and name[:cut] != name[cut + 1 :]:
                found[name] = (name[:cut], name[cut + 1 :])
    return found


def composition(cosines: xr.DataArray, components: Components) -> xr.Dataset:
    """Measure how much of each compound's direction lies in the plane of its two components.

    Args:
        cosines: The cosines among the components and the compounds, raw or corrected.
        components: Each compound's two components, from `components_of`.

    Returns:
        For each compound, along `concept`:
        - `matched`: its squared projection on that plane; `residual`: the length left over.
        - `mismatched`: the mean of the same for the planes of other compounds that share no component with it.
        - `balance`: |cos a| / (|cos a| + |cos b|), and `imbalance`, its distance from one half.
    """
    parts = _parts(cosines, components)
    matrix = square(cosines, [*parts, *components])
    values, index = matrix.to_numpy(), {name: i for i, name in enumerate(parts)}
    a, b = np.array([(index[first], index[second]) for first, second in components.values()]).T
    to_a, to_b = values[..., len(parts) :, :][..., a], values[..., len(parts) :, :][..., b]
    between = einops.rearrange(values[..., a, b], "... plane -> ... 1 plane")
    inside = _plane_membership(to_a, to_b, between)
    usable = ~_overlaps(components) & np.isfinite(inside)
    own_a, own_b = (abs(np.diagonal(part, axis1=-2, axis2=-1)) for part in (to_a, to_b))
    matched = np.diagonal(inside, axis1=-2, axis2=-1)
    with np.errstate(invalid="ignore"):
        balance = own_a / (own_a + own_b)
        mismatched = np.where(usable, inside, 0).sum(-1) / usable.sum(-1)
    template = matrix.sel(concept=list(components)).isel(other=0, drop=True)
    results = {
        "matched": matched,
        "mismatched": mismatched,
        "residual": np.sqrt(1 - matched),
        "balance": balance,
        "imbalance": abs(balance - 0.5),
    }
    return xr.Dataset({name: template.copy(data=value) for name, value in results.items()}, attrs=cosines.attrs)


def composition_summary(result: xr.Dataset) -> xr.Dataset:
    """Means over compounds, taken over all layers and at each compound's own `peak` layer.

    The peak is chosen by `matched`, which favours it over `mismatched`; lead with the cross-layer mean.

    Args:
        result: From `composition`, with a `layer` axis.

    Returns:
        Each of its measures over `summary`: `cross-layer mean` and `peak`.
    """
    peak = result.isel(layer=result["matched"].fillna(-1).argmax("layer")).drop_vars("layer")
    means = {"cross-layer mean": result.mean("layer").mean("concept"), "peak": peak.mean("concept")}
    return stack("summary", means).assign_attrs(result.attrs)


def shared_component_test(
    cosines: xr.DataArray, components: Components, *, n: int = 10_000, seed: int = 0
) -> xr.Dataset:
    """Test, one-sided, whether compounds that share a component are closer than those that share none.

    Args:
        cosines: A matrix that holds the cosines among the compounds.
        components: Each compound's two components, from `components_of`.
        n: How many relabellings to sample, if they cannot all be listed.
        seed: Seeds that sample.

    Returns:
        The mean cosines `shared` and `unshared`, their difference `statistic`, its `p` and `p_floor`, and the `lowest`
        and `highest` statistic of any relabelling.
    """
    _parts(cosines, components)
    rows, columns = np.triu_indices(len(components), 1)
    overlaps = _overlaps(components)
    shared = overlaps[rows, columns]
    if shared.all() or not shared.any():
        raise Unsupported("The shared-component test needs compounds that share a component, and some that do not.")
    cells = off_diagonal(square(cosines, list(components)))
    deals = relabellings([1] * len(components), n, seed, interchangeable=False)
    if deals.exact:
        ties = (overlaps[deals.labels[:, rows], deals.labels[:, columns]] == shared).all(-1)
        deals = deals._replace(floor=float(ties.mean()))
    result = contrast_test(cells, "cell", deals, lambda labels: overlaps[labels[:, rows], labels[:, columns]])
    with_component, without_component = split_means(cells, shared)
    return result.assign(shared=with_component, unshared=without_component)


def shared_component_gap(cosines: xr.DataArray, components: Components) -> xr.DataArray:
    """The statistic of `shared_component_test` alone, for bootstrap draws."""
    cells = off_diagonal(square(cosines, list(components)))
    shared, unshared = split_means(cells, _overlaps(components)[np.triu_indices(len(components), 1)])
    return shared - unshared


def _parts(cosines: xr.DataArray, components: Components) -> list[str]:
    if not components:
        raise Unsupported("No concept is a compound of two others. Name compounds `a-b` after their components.")
    parts = list(dict.fromkeys(itertools.chain(*components.values())))
    for name in components:
        require_choice("concept", name, cosines["concept"].to_numpy().tolist())
    return parts


def _overlaps(components: Components) -> Bool[np.ndarray, "compound compound"]:
    """Whether each two compounds share a component."""
    pairs = [set(pair) for pair in components.values()]
    return np.array([[not one.isdisjoint(other) for other in pairs] for one in pairs])


def _plane_membership(
    to_a: Float[np.ndarray, "*batch compound plane"],
    to_b: Float[np.ndarray, "*batch compound plane"],
    between: Float[np.ndarray, "*batch 1 plane"],
) -> Float[np.ndarray, "*batch compound plane"]:
    """The part along a, plus the part along what is left of b. Parallel components span only a line."""
    left = 1 - between**2
    return (to_a**2 + (to_b - between * to_a) ** 2 / np.where(left < 1e-10, np.inf, left)).clip(0, 1)
