"""`writers`: which heads and MLPs put the classes apart along a direction.

1. Project each component's pooled output on the direction (`outputs`).
2. A component's share is the gap between the classes' mean projections.
3. Resample the pairs for its interval, and flip their labels for its null.
4. If asked, mean-ablate the top components, exactly (`ablation`).
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import einops
import numpy as np
import xarray as xr
from jaxtyping import Bool, Float
from torch import Tensor

from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError, Unsupported
from mfgeom.core.fitted import row_hashes
from mfgeom.core.limits import MAX_ROWS, require_count
from mfgeom.core.stimuli import Stimuli
from mfgeom.core.storage.results import stack
from mfgeom.hooks.reading import stamp
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model, info_of, uses_model
from mfgeom.probes.design import Design, Draws, designs
from mfgeom.probes.estimators import mean_diff
from mfgeom.probes.flips import CarriedFits, FlippedFits, estimator_of, is_refitted
from mfgeom.stats.intervals import interval
from mfgeom.stats.pvalues import TIE, corrected_p
from mfgeom.steering.components.ablation import gaps_without
from mfgeom.steering.components.anatomy import (
    Component,
    removable,
    split_at,
)
from mfgeom.steering.components.confirmation import MOST_TESTED, RANDOM_SETS, Flipped, confirmed
from mfgeom.steering.components.outputs import Outputs
from mfgeom.steering.components.overlap import KEPT_DRAWS
from mfgeom.steering.effects.experiment import DRAWS, require_controls
from mfgeom.steering.evidence.choosing import held_back
from mfgeom.steering.setup import at_layers, attrs_of, config_for

SAME_DIRECTION = 0.9999
"""The cosine above which a refit has found the given direction again, and not one from most of the same rows."""


class _Null(NamedTuple):
    """The rows on which one concept is tested, and their flipped labels."""

    design: Design
    draws: Draws
    vectors: Float[Tensor, "_draw d_model"] | None
    """Directions that were fitted on flipped labels, if there are any."""
    is_refitted: bool
    """Whether those were fitted on these very draws. A direction separates its own rows whatever their labels."""


@uses_model
def writers(
    model: Model,
    dirs: Directions,
    stimuli: Stimuli,
    layer: int,
    *,
    controls: int = DRAWS,
    confirm: int = 0,
    confirm_on: int = MOST_TESTED,
    seed: int = 0,
    config: HookConfig | None = None,
) -> xr.Dataset:
    """Split the gap between the classes along each direction into what each head and MLP writes. The split is exact.

    Args:
        model: From `load_model`.
        dirs: Directions in the residual stream.
        stimuli: Labelled texts of those concepts. If they are the very texts that `dirs` was fitted on, the null
            refits the directions too. Otherwise they should be held out.
        layer: Where the gap is measured.
        controls: Draws for the intervals and the label null. 0 skips both.
        confirm: Mean-ablate this many top components, on pairs that did not choose them.
        confirm_on: The most pairs a concept that this is done on. It is never more than half of them.
        seed: For the draws.
        config: How to read the texts. By default, as the directions' own were read.

    Returns:
        `share` over `(concept, layer, component)`, which sums to `gap`. The components are the `embedding`, each
        head, the `mlp` and the attention's `biases`; what cannot be split is one `attention` or `block`, and a
        component that a layer lacks is 0. `low` and `high` are 95% bounds over pairs, and `p` is two-sided and
        corrected for all components and concepts. With `confirm`: `carried`, the share of the gap that goes with
        the top components; `carried_random` for as many at random; `carried_p` against those, and against what
        directions fitted on flipped labels lose with their own top components; and each top component's `exact` loss
        beside its `estimate`. `flipped_share` holds the shares of some such directions, for `shared_heads`.

    >>> found = mg.steering.writers(model, dirs, acts.test.stimuli, layer=2)
    >>> bool(abs(found["share"].sum(["layer", "component"]) - found["gap"]).max() < 1e-3)
    True
    """
    require_controls(controls)
    require_count("pairs to confirm on", confirm_on, MAX_ROWS)
    info = info_of(model)
    config = config_for(info, dirs, config, as_fitted=True)
    if config.pooling == "none":
        raise MfgeomError('Writers split a gap between pooled texts. Set pooling to "mean" or "last".')
    dirs = at_layers(info, dirs, config, layer)
    dirs = dirs.select([name for name in dirs.concepts if name in stimuli.concepts] or stimuli.concepts)
    dirs.require_finite()
    (layer,) = dirs.layers
    used = stimuli.select(stimuli.of_concepts(*dirs.concepts))
    used.require_both_classes()
    blocks, _ = split_at(info, config, layer)
    outputs = Outputs.of(info, config, used, blocks, layer)
    one_layer = einops.rearrange(outputs.stream, "row d -> 1 row d")
    acts = Activations(one_layer, used, dirs.layers, stamp(info.identity(), config), device=str(info.device))
    plans = {design.concept: design for design in designs(acts)}
    parts = {}
    for concept in dirs.concepts:
        own, design = dirs.select(concept), plans[concept]
        by_row = outputs.along(own.values[0], design.rows)
        parts[concept] = part = _shares(outputs, own, design, by_row)
        null = _null_of(acts, own, max(controls, RANDOM_SETS), seed) if controls or confirm else None
        if controls:
            bounds = interval(part["share"], _mixed(by_row, design.bootstrapped(controls, seed).signed))
            part.update(bounds[["low", "high"]])
            part.update(_tests(outputs, own, by_row, null, controls))
        if confirm:
            part.update(_confirmed(outputs, config, own, used, design, null, confirm, confirm_on, seed))
    result = stack("concept", parts)
    if controls:
        result["p"] = corrected_p(abs(result["tested"]), abs(result["null"]))
        result = result.drop_vars(["tested", "null"])
        result = result.rename(kept="draw") if "kept" in result.dims else result
    return result.transpose("concept", ...).assign_attrs(attrs_of(info, dirs, config), at_layer=layer, seed=seed)


def _mixed(by_row: xr.DataArray, mixtures: Float[np.ndarray, "draw row"]) -> xr.DataArray:
    values = np.tensordot(mixtures, by_row.to_numpy(), 1)
    return xr.DataArray(values, by_row.coords, by_row.dims)


def _shares(outputs: Outputs, dirs: Directions, design: Design, by_row: xr.DataArray) -> xr.Dataset:
    """The shares and the gap, once it is sure that they agree."""
    signed = design.whole().signed
    projections = (outputs.stream[design.rows] @ dirs.values[0, 0]).double().numpy()
    share, gap = _mixed(by_row, signed).isel(draw=0), signed[0] @ projections
    total, size = float(share.sum()), max(abs(projections).max(), float(abs(share).sum()))
    if not abs(total - gap) <= 10 * outputs.info.tolerance * size:
        raise MfgeomError(
            f"The components add up to {total:.4g}, but the gap is {gap:.4g}. Something else writes to the stream, "
            "such as an active hook. Remove it, or move its edit to mlp_out."
        )
    return xr.Dataset({"share": share, "gap": gap})


def _null_of(acts: Activations, dirs: Directions, n: int, seed: int) -> _Null | None:
    """For the rows that the direction was fitted on if they are all here, and else for those that it has not seen."""
    frame, own = acts.stimuli.frame, acts.stimuli.of_concepts(*dirs.concepts)
    estimator, is_train = estimator_of(dirs), (frame["split"] == "train").to_numpy()
    is_seen = np.array([bool(dirs.fitted and dirs.fitted.holds(text)) for text in acts.stimuli.inputs])
    for keep, is_training_set in ((own & is_seen, True), (own, True), (own & is_train, True), (own & ~is_seen, False)):
        if frame["positive"][keep].nunique() < 2:
            continue
        part = acts.select(keep)
        design = replace(designs(part)[0], rows=np.flatnonzero(keep))
        if not is_training_set:
            carried = CarriedFits(dirs, n)
            return _Null(design, design.flipped(n, seed), carried.values[0, :, 0] if carried.count else None, False)
        is_listed = dirs.fitted is not None and row_hashes(part.stimuli).items() <= dirs.fitted.rows.items()
        if (is_listed and estimator) or is_refitted(part, dirs, estimator or mean_diff, SAME_DIRECTION):
            flips = FlippedFits(part, dirs, estimator or mean_diff, n, seed)
            return _Null(design, flips.draws[0], flips.at(dirs.layers[0])[:, 0], True)
    return None


def _tests(
    outputs: Outputs, dirs: Directions, by_row: xr.DataArray, null: _Null | None, n: int
) -> dict[str, xr.DataArray]:
    """The shares that are `tested`, their `null`, and the shares of directions fitted on flipped labels."""
    if null is None:
        unknown = np.nan * by_row.isel(draw=0)
        return {"tested": unknown, "null": unknown.expand_dims(draw=n)}
    rows, signed = null.design.rows, null.draws.signed[:n]
    vectors = null.vectors[:n] if null.is_refitted and null.vectors is not None else dirs.values[0]
    # What a component writes alike for every text has a gap only by rounding, which may go with length.
    varies = by_row.std("draw") > TIE * abs(by_row).max("draw")
    found = {
        "tested": outputs.along(dirs.values[0], rows, null.design.whole().signed).isel(draw=0).where(varies, 0),
        "null": outputs.along(vectors, rows, signed).where(varies, 0),
    }
    if null.vectors is not None:
        kept = slice(min(len(null.vectors), n, KEPT_DRAWS))
        found["flipped_share"] = outputs.along(null.vectors[kept], rows, signed[kept]).rename(draw="kept")
    return found


def _confirmed(
    outputs: Outputs,
    config: HookConfig,
    dirs: Directions,
    stimuli: Stimuli,
    design: Design,
    null: _Null | None,
    count: int,
    most: int,
    seed: int,
) -> xr.Dataset:
    design = design if null is None else null.design
    blocks, rows = design.blocks, design.rows
    if blocks.fewest_groups < 2:
        raise Unsupported(f"Concept {design.concept!r} needs two independent groups a class to be split in half.")
    is_held = held_back(blocks.kinds, seed, most)
    is_tested = is_held[blocks.groups]
    gaps = partial(
        gaps_without, outputs.info, config, dirs.layers[0], Stimuli(stimuli.frame.iloc[rows[is_tested]]), outputs.blocks
    )

    def halves(labels: Bool[np.ndarray, "draw row"]) -> list[Float[np.ndarray, "draw row"]]:
        """The rows' weights in the gap of the half that chooses, and in that of the half that tests."""
        counts = (np.tile(half, (len(labels), 1)).astype(float) for half in (~is_held, is_held))
        return [np.nan_to_num(blocks.balanced(labels, own).signed) for own in counts]

    real, flipped = halves(design.whole().labels), None
    choosing, testing = (outputs.along(dirs.values[0], rows, half).isel(draw=0) for half in real)
    if null is not None and null.vectors is not None:
        vectors = null.vectors[:RANDOM_SETS]
        first, second = halves(null.draws.labels[: len(vectors)])

        def lost(sets: list[list[Component]]) -> Float[np.ndarray, " draw"]:
            found = gaps(vectors, second[:, is_tested], [[], *sets])
            return found[:, 0] - found[:, 1:].diagonal()

        flipped = Flipped(outputs.along(vectors, rows, first), lost)
    without = partial(gaps, dirs.values[0], real[1][:, is_tested])
    return confirmed(choosing, testing, removable(outputs.blocks), count, lambda sets: without(sets)[0], flipped, seed)
