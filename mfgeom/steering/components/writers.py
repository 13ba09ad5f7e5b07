"""`writers`: which heads and MLPs put the classes apart along a direction.

1. Project each component's pooled output on the direction (`outputs`).
2. A component's share is the gap between the classes' mean projections.
3. Resample the pairs for its interval, and flip their labels for its null.
4. If asked, mean-ablate the top components, exactly (`ablation`).
"""

from dataclasses import replace
from functools import partial

import einops
import numpy as np
import xarray as xr
from jaxtyping import Bool, Float

from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError
from mfgeom.core.limits import MAX_ROWS, require_count
from mfgeom.core.stimuli import Stimuli
from mfgeom.core.storage.results import stack
from mfgeom.hooks.reading import stamp
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model, info_of, uses_model
from mfgeom.probes.design import Design, designs
from mfgeom.probes.estimators import mean_diff
from mfgeom.probes.fitting import fit
from mfgeom.probes.flips import FlippedFits, estimator_of
from mfgeom.stats.intervals import interval
from mfgeom.stats.pvalues import TIE, corrected_p
from mfgeom.steering.components.ablation import gaps_without
from mfgeom.steering.components.anatomy import (
    removable,
    split_at,
)
from mfgeom.steering.components.confirmation import MOST_TESTED, confirmed
from mfgeom.steering.components.outputs import Outputs
from mfgeom.steering.effects.experiment import DRAWS, require_controls
from mfgeom.steering.setup import at_layers, attrs_of, config_for

SAME_DIRECTION = 0.9999
"""The cosine above which a refit has found the given direction again."""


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
        the top components; `carried_random` and `carried_p` for as many at random; and each top component's
        `exact` loss beside its `estimate`.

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
    acts = Activations(one_layer, used, dirs.layers, stamp(info.identity(), config))
    plans = {design.concept: design for design in designs(acts)}
    parts = {}
    for concept in dirs.concepts:
        own, design = dirs.select(concept), plans[concept]
        by_row = outputs.along(own.values[0], design.rows)
        parts[concept] = part = _shares(outputs, own, design, by_row)
        if controls:
            bounds = interval(part["share"], _mixed(by_row, design.bootstrapped(controls, seed).signed))
            part.update(bounds[["low", "high"]])
            fitted_on = _fitted_rows(acts, own, stimuli)
            if fitted_on is None:
                tested, null = part["share"], _mixed(by_row, design.flipped(controls, seed).signed)
            else:
                tested, null = _refitted_null(outputs, acts, own, fitted_on, controls, seed)
            # What a component writes alike for every text has a gap only by rounding, which may go with length.
            varies = by_row.std("draw") > TIE * abs(by_row).max("draw")
            part["tested"], part["null"] = tested.where(varies, 0), null.where(varies, 0)
        if confirm:
            part.update(_confirmed(outputs, config, own, used, design, by_row, confirm, confirm_on, seed))
    result = stack("concept", parts)
    if controls:
        result["p"] = corrected_p(abs(result["tested"]), abs(result["null"]))
        result = result.drop_vars(["tested", "null"])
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


def _fitted_rows(acts: Activations, dirs: Directions, given: Stimuli) -> Bool[np.ndarray, " row"] | None:
    """The rows that one concept's direction was fitted on, if they are all of its rows or their training split."""
    frame, own = acts.stimuli.frame, acts.stimuli.of_concepts(*dirs.concepts)
    choices = [(own, given)]
    own_train = own & (frame["split"] == "train").to_numpy()
    if frame["positive"][own_train].nunique() == 2:
        choices.append((own_train, given.train))
    for keep, source in choices:
        if dirs.provenance.data_hash == source.data_hash:
            return keep
        # The hash covers every concept, so it does not tell one concept's training texts when they come alone.
        refit = fit(acts.select(keep), estimator_of(dirs) or mean_diff, controls=0)
        if refit.values[0, 0] @ dirs.values[0, 0] > SAME_DIRECTION:
            return keep
    return None


def _refitted_null(
    outputs: Outputs, acts: Activations, dirs: Directions, keep: Bool[np.ndarray, " row"], n: int, seed: int
) -> tuple[xr.DataArray, xr.DataArray]:
    """The shares on the kept rows, and their null. A direction separates its own rows whatever their labels."""
    rows = np.flatnonzero(keep)
    flips = FlippedFits(replace(acts.select(keep), provenance=dirs.provenance), dirs, n, seed)
    tested = outputs.along(dirs.values[0], rows, flips.plans[0].whole().signed)
    null = outputs.along(flips.at(dirs.layers[0])[:, 0], rows, flips.draws[0].signed)
    return tested.isel(draw=0), null


def _confirmed(
    outputs: Outputs,
    config: HookConfig,
    dirs: Directions,
    stimuli: Stimuli,
    design: Design,
    by_row: xr.DataArray,
    count: int,
    most: int,
    seed: int,
) -> xr.Dataset:
    halves = design.halved(1, seed, most).signed
    choosing, testing = _mixed(by_row, halves)
    tested = halves[1] != 0
    held_out = Stimuli(stimuli.frame.iloc[design.rows[tested]])
    without = partial(gaps_without, outputs.info, config, dirs, held_out, halves[1][tested], outputs.blocks)
    return confirmed(choosing, testing, removable(outputs.blocks), count, without, seed)
