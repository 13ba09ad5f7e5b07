"""From activations to directions: the plain fit, and the fits on resampled rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import einops
import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.core.display import progress
from mfgeom.core.fitted import Fitted, row_hashes
from mfgeom.core.limits import MAX_DRAWS, require_count
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.protocol import Protocol
from mfgeom.core.storage.tensors import allocate
from mfgeom.probes.adam import adam_probe
from mfgeom.probes.design import Design, Draws, designs
from mfgeom.probes.device import fit_on
from mfgeom.probes.estimators import Estimator, mean_diff
from mfgeom.probes.flips import is_built_in, recorded_name
from mfgeom.probes.scores import check_readable

CHUNK_VALUES = 16_000_000
THREAD_VALUES = 2_000_000
"""With few threads, smaller chunks are quicker: they stay in the cache, and reuse the memory of the last one."""
CONTROLS = 20
"""With 20 controls a corrected p-value can reach 1/21, the first floor under 0.05."""


@in_full_precision
def fit(acts: Activations, estimator: Estimator = adam_probe, *, controls: int = CONTROLS, seed: int = 0) -> Directions:
    """One unit direction for each layer and concept. Uneven classes are weighted equally.

    Args:
        acts: Every row is used, so pass `acts.train`.
        estimator: `adam_probe`, `mean_diff`, `paired_pca` or a function of your own.
        controls: How many times each concept is refitted on coin-flipped labels, for `steering.sweep`.
        seed: For those flips.

    Returns:
        The directions, with their thresholds, lengths and controls, and the training mean and token norms.

    >>> mg.fit(acts.train, mg.mean_diff).concepts[:2]
    ('care', 'fairness')
    """
    acts.stimuli.require_both_classes()
    plans = designs(acts)
    vectors = allocate(1 + controls, len(acts.layers), len(plans), acts.values.shape[-1])
    bias, lengths = torch.empty(2, *vectors.shape[:-1])
    for index, design in enumerate(plans):
        real, flips = design.whole(), design.flipped(controls, seed)
        draws = Draws(np.concatenate([real.labels, flips.labels]), np.concatenate([real.weights, flips.weights]))
        bias[..., index] = _fit_concept(acts, design, draws, estimator, vectors[:, :, index])
        lengths[..., index] = _gap_lengths(acts, design, draws)
    # Draw 0 has the real labels. Each control is as long as its mean difference, as a share of the real one.
    shares = einops.rearrange(lengths[1:] / lengths[0], "control layer concept -> control layer concept 1")
    flipped = vectors[1:].mul_(shares)
    flipped[lengths[1:] == 0] = 0
    floors = {design.concept: design.label_floor for design in plans}
    own = None if is_built_in(estimator) else estimator
    return replace(
        _directions(acts, estimator, vectors[0].clone(), bias[0].clone()),
        controls=einops.rearrange(flipped, "control layer concept d -> layer control concept d") if controls else None,
        lengths=lengths[0].clone(),
        fitted=replace(Fitted.on(acts.stimuli), rows=row_hashes(acts.stimuli), label_floors=floors, estimator=own),
        **_scale_of(acts),
    )


@in_full_precision
def bootstrap(acts: Activations, estimator: Estimator = adam_probe, n: int = 200, seed: int = 0) -> Directions:
    """Refit the directions on resamples of the groups (pairs), drawn with replacement.

    Args:
        acts: Every row is used, so pass `acts.train`.
        estimator: What fits the directions, as for `fit`.
        n: How many resamples.
        seed: For the random draws.

    Returns:
        Directions with a leading `draw` axis, for `stability` and `interval`.

    >>> mg.cosine(mg.bootstrap(acts.train, mg.mean_diff, n=5)).dims
    ('draw', 'layer', 'concept', 'other')
    """
    require_count("bootstrap draws", n, MAX_DRAWS)
    return _fit_draws(acts, estimator, n, lambda design: design.bootstrapped(n, seed), "Bootstrap")


@in_full_precision
def label_flips(acts: Activations, estimator: Estimator = adam_probe, n: int = 200, seed: int = 0) -> Directions:
    """Refit the directions on labels flipped at random: what the estimator finds when there is no concept.

    Args:
        acts: Every row is used, so pass `acts.train`.
        estimator: What fits the directions, as for `fit`.
        n: How many refits. In each, a coin swaps each pair's labels, and unpaired labels are shuffled.
        seed: For the random draws.

    Returns:
        Directions with a leading `draw` axis: the null of `regime`.

    >>> mg.mean_cosine(mg.label_flips(acts.train, mg.mean_diff, n=5)).sizes["draw"]
    5
    """
    require_count("label flips", n, MAX_DRAWS)
    return _fit_draws(acts, estimator, n, lambda design: design.flipped(n, seed), "Label flips")


def split_halves(
    acts: Activations, estimator: Estimator = adam_probe, n: int = 20, seed: int = 0
) -> tuple[Directions, Directions]:
    """Directions from `n` random halves of the groups, and from the halves that those leave out."""
    require_count("splits", n, MAX_DRAWS)
    both = _fit_draws(acts, estimator, 2 * n, lambda design: design.halved(n, seed), "Split halves")
    return replace(both, values=both.values[:n], bias=None), replace(both, values=both.values[n:], bias=None)


@in_full_precision
def calibrate(dirs: Directions, acts: Activations) -> Directions:
    """Give directions that were made elsewhere what `fit` would have recorded for them.

    Args:
        dirs: The directions, such as those from `Directions.from_tensor`.
        acts: Labelled training activations of the same concepts and layers.

    Returns:
        The directions with a threshold midway between the class means, and the training `centre`, `norms` and
        `lengths`.
    """
    dirs.require_single()
    check_readable(dirs, acts)
    acts = acts.at(dirs.layers)
    acts = acts.select(acts.stimuli.of_concepts(*dirs.concepts))
    acts.stimuli.require_both_classes()
    plans = {design.concept: design for design in designs(acts)}
    midpoints = []
    for concept in dirs.concepts:
        _, weights = _as_tensors(plans[concept].whole())
        midpoints.append(weights[0] @ acts.values[:, plans[concept].rows])
    bias = -(torch.stack(midpoints, dim=1) * dirs.values).sum(-1)
    lengths = torch.stack([_gap_lengths(acts, plans[name], plans[name].whole())[0] for name in dirs.concepts], dim=1)
    return replace(dirs, bias=bias, lengths=lengths, **_scale_of(acts))


def protocol_probe(protocol: Protocol) -> Estimator:
    """The paper starts every probe from one seed, and we start from zero."""
    return adam_probe if protocol.probe_seed is None else partial(adam_probe, seed=protocol.probe_seed)


def _gap_lengths(acts: Activations, design: Design, draws: Draws) -> Float[Tensor, "draw layer"]:
    """The length of the classes' mean difference in each draw."""
    gaps = (mean_diff(values[design.rows], *_as_tensors(draws)) for values in acts.values)
    return torch.stack([torch.linalg.vector_norm(gap, dim=-1) for gap in gaps], dim=1)


def _fit_draws(
    acts: Activations, estimator: Estimator, n: int, scheme: Callable[[Design], Draws], what: str
) -> Directions:
    acts.stimuli.require_both_classes()
    plans = designs(acts)
    values = allocate(n, len(acts.layers), len(plans), acts.values.shape[-1])
    bias = torch.empty(values.shape[:-1])
    with progress(what, len(plans), "concept") as bar:
        for index, design in enumerate(plans):
            bias[:, :, index] = _fit_concept(acts, design, scheme(design), estimator, values[:, :, index])
            bar.update()
    return _directions(acts, estimator, values, bias)


def _fit_concept(
    acts: Activations, design: Design, draws: Draws, estimator: Estimator, out: Float[Tensor, "draw layer d_model"]
) -> Float[Tensor, "draw layer"]:
    """Write unit directions to `out`, and return their biases."""
    fit_on(acts.device)
    labels, weights = _as_tensors(draws)
    rows, groups = torch.from_numpy(design.rows), torch.from_numpy(design.groups)
    whole = _as_tensors(design.whole())
    # Flips of pairs all have the same weights, and so the same midpoint between the classes.
    midway = weights[:1] if (weights == weights[0]).all() else weights
    biases = torch.empty(out.shape[:-1])
    for layers in _layer_chunks(len(acts.layers), (len(rows) + len(labels)) * out.shape[-1]):
        x = acts.values[layers].index_select(1, rows)
        result = estimator(x, labels, weights, groups)
        vectors, bias = result if isinstance(result, tuple) else (result, -torch.linalg.vecdot(midway @ x, result))
        length = torch.linalg.vector_norm(vectors, dim=-1)
        # Where the classes do not differ, an estimator can only have amplified rounding error.
        gap = mean_diff(x, *whole)[:, 0]
        length[gap.norm(dim=-1) <= 1e-6 * x[:, 0].norm(dim=-1)] = torch.nan
        target = einops.rearrange(out[:, layers], "draw layer d -> layer draw d")
        torch.div(vectors, einops.rearrange(length, "layer draw -> layer draw 1"), out=target)
        biases[:, layers] = (bias / length).T
    return biases


def _layer_chunks(count: int, cost: int) -> list[slice]:
    """Each holds the same number of layers for every thread, if that many fit, so that no thread waits."""
    threads = torch.get_num_threads()
    size = max(1, min(CHUNK_VALUES, THREAD_VALUES * threads) // cost)
    if size > threads:
        size -= size % threads
    return [slice(first, first + size) for first in range(0, count, size)]


def _as_tensors(draws: Draws) -> tuple[Bool[Tensor, "draw row"], Float[Tensor, "draw row"]]:
    return torch.from_numpy(draws.labels), torch.from_numpy(draws.weights).float()


def _directions(
    acts: Activations,
    estimator: Estimator,
    values: Float[Tensor, "*draw layer concept d_model"],
    bias: Float[Tensor, "*draw layer concept"],
) -> Directions:
    provenance = replace(acts.provenance, estimator=recorded_name(estimator, _name(estimator)))
    return Directions(values, acts.stimuli.concepts, acts.layers, provenance, bias)


def _scale_of(acts: Activations) -> dict[str, Any]:
    return {"centre": acts.values.mean(1), "norms": None if acts.norms is None else acts.norms.nanmedian(1).values}


def _name(estimator: Estimator) -> str:
    if isinstance(estimator, partial):
        settings = ", ".join(f"{key}={value!r}" for key, value in estimator.keywords.items())
        return f"{_name(estimator.func)}({settings})"
    return getattr(estimator, "__name__", type(estimator).__name__)
