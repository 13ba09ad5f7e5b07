"""`readers`: which later heads and MLPs turn a direction into a change of the score.

1. Split the gradient at the edited layer by the component through which it flows back (`paths`).
2. Take each part's slope as `slopes` takes that of the whole, with the same nulls.
3. If asked, hide the edit from the top components, exactly (`hiding`).
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError
from mfgeom.core.limits import MAX_ROWS, require_count
from mfgeom.core.protocol import DoseScale, TermName
from mfgeom.core.storage.results import stack
from mfgeom.core.storage.tensors import unit
from mfgeom.core.text.positions import Positions
from mfgeom.core.vectors import Vectors
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model, uses_model
from mfgeom.steering.components.anatomy import (
    Component,
    component_names,
    removable,
    split_at,
)
from mfgeom.steering.components.confirmation import MOST_TESTED, RANDOM_SETS, Flipped, confirmed
from mfgeom.steering.components.hiding import effects_without
from mfgeom.steering.components.overlap import KEPT_DRAWS
from mfgeom.steering.components.paths import Paths
from mfgeom.steering.effects.experiment import Experiment
from mfgeom.steering.effects.first_order import FirstOrder
from mfgeom.steering.effects.kinds import EditChoice
from mfgeom.steering.evidence.choosing import held_back
from mfgeom.steering.evidence.nulls import run_tests
from mfgeom.steering.evidence.terms import Terms, summed
from mfgeom.steering.judged.task import Judged
from mfgeom.steering.scores.task import Metric, Prompts

DIRECT = "direct"


@uses_model
def readers(
    model: Model,
    dirs: Directions | Vectors,
    prompts: Prompts | Judged,
    layer: int,
    *,
    term: TermName = "on_target",
    edit: EditChoice = "add",
    scale: DoseScale | None = None,
    positions: Positions = "all",
    acts: Activations | None = None,
    controls: int | None = None,
    confirm: int = 0,
    confirm_on: int = MOST_TESTED,
    dose: float = 0.1,
    metric: Metric | None = None,
    seed: int = 0,
    config: HookConfig | None = None,
) -> xr.Dataset:
    """Split each direction's slope into the later heads and MLPs that take it as input, and the direct path.

    Args:
        model: From `load_model`.
        dirs: Directions in the residual stream.
        prompts: A prompt table, as from `read_prompts`, or a `Judged` task. Confirming on that is exact for the
            log-probabilities of its unedited replies, weighted by their ratings, and generates no new ones.
        layer: Where the direction is edited.
        term: Whose slope to split, as for `specificity`. By default, the mean over a concept's own items.
        edit: `"add"`, `"ablate"` or a function, as for `slopes`.
        scale: The unit of a dose, as for `add`: by default `relative`, and for `Vectors` `fitted`.
        positions: The tokens to edit.
        acts: The activations that `dirs` was fitted on, for the label test.
        controls: Draws of each null, as for `slopes`. 0 skips them all.
        confirm: Hide the edit from this many top components, exactly, on items that did not choose them.
        confirm_on: The most items a concept that this is done on. About half are kept to choose with.
        dose: For that confirmation.
        metric: A score of your own, as for `score`.
        seed: For the nulls and the halves.
        config: The template and protocol. By default the model's.

    Returns:
        `share` over `(concept, layer, component)`, which sums to `slope`. The components are each head and the
        `mlp`, and at the last layer the `direct` path to the logits; what cannot be split is one `attention` or
        `block`, and a component that a layer lacks is 0. `low` and `high` are 95% bounds over items. `p` is the
        largest of the tests' p-values, two-sided and corrected for all components and concepts. With `confirm`:
        `carried`, the share of the exact effect that goes with the top components; `carried_random` for as many
        at random; `carried_p` against those, and against what directions fitted on flipped labels lose with their own
        top components; and each top component's `exact` loss a dose beside its `estimate`. `flipped_share` holds the
        shares of some such directions, for `shared_heads`.

    >>> found = mg.steering.readers(model, dirs, mg.data.prompts()[:6], layer=1, controls=0)
    >>> found["component"].values[-2:].tolist()
    ['mlp', 'direct']
    """
    require_count("items to confirm on", confirm_on, MAX_ROWS)
    if isinstance(prompts, Judged):
        prompts.require_slopes()
    options: dict[str, Any] = {"edit": edit, "scale": scale, "positions": positions, "metric": metric}
    experiment = Experiment.of(model, dirs, prompts, layer, acts=acts, config=config, **options)
    if confirm and experiment.kind.has_dose and not 0 < abs(dose) < np.inf:
        raise MfgeomError(f"Confirming needs a finite dose other than 0, not {dose}.")
    info, terms = experiment.info, experiment.terms
    terms.choose(term)
    (layer,) = experiment.dirs.layers
    _, blocks = split_at(info, experiment.config, layer)
    cells = [(block.layer, name) for block in blocks for name in block.components] + [(info.layers[-1], DIRECT)]
    paths = Paths(experiment.config.hook(layer), blocks)
    first_order = FirstOrder(experiment, paths.tapped, paths.find, [0] * len(cells), controls, seed)
    effects, flips = first_order.run(), first_order.flips
    on_grid = partial(_on_grid, cells, [*component_names(blocks), DIRECT])
    estimate = terms.estimates(effects["effect"])[term]
    low, high = estimate.bounds()
    result = xr.Dataset({"share": on_grid(estimate.mean, 0.0), "low": on_grid(low), "high": on_grid(high)})
    if (tests := run_tests(effects, terms, term, abs)) is not None:
        result["p"] = on_grid(tests["p"])
    result["slope"] = result["share"].sum(["layer", "component"], skipna=False)
    if flips is not None:
        drawn = effects["null_term"].sel(null="flipped", term=term, drop=True).rename(control="draw")
        result["flipped_share"] = on_grid(drawn.isel(draw=slice(min(flips.count, KEPT_DRAWS))), 0.0)
    if confirm:
        candidates = removable(blocks)
        units, parts = experiment.units, {}
        for concept in np.flatnonzero(result["slope"].notnull()).tolist():
            effect = terms.comparable(effects["effect"]).isel(concept=concept, drop=True).reset_coords(drop=True)
            halves = _halved_weights(terms, term, concept, confirm_on, seed)
            choosing, testing = on_grid(summed(effect, halves, terms.axis), 0.0).transpose("half", ...)
            row_weights = halves.to_numpy()[1, units.of_row] * units.weights()
            without = partial(effects_without, experiment, concept, dose, row_weights, blocks)
            flipped = None
            if flips is not None:
                shares = result["flipped_share"].isel(concept=concept, draw=slice(RANDOM_SETS)).transpose("draw", ...)
                flipped = Flipped(shares, partial(_lost, without, flips.at(layer)[:RANDOM_SETS, concept]))
            parts[experiment.dirs.concepts[concept]] = confirmed(
                choosing, testing, candidates, confirm, without, flipped, seed
            )
        result = result.merge(stack("concept", parts), join="left")
    return result.transpose("concept", ...).assign_attrs(effects.attrs, at_layer=layer, term=term)


def _lost(
    without: Callable[..., Any], vectors: Float[Tensor, "draw d_model"], sets: list[list[Component]]
) -> Float[np.ndarray, " draw"]:
    """Each vector is applied at unit length, and its loss then counts by its own length."""
    whole, rest = without([[]] * len(sets) + sets, [*unit(vectors).nan_to_num()] * 2).reshape(2, -1)
    return (whole - rest) * torch.linalg.vector_norm(vectors, dim=-1).numpy()


def _on_grid(cells: list[Component], names: list[str], values: xr.DataArray, fill: float = np.nan) -> xr.DataArray:
    """From one `cell` axis to `(layer, component)`."""
    index = pd.MultiIndex.from_tuples(cells, names=["layer", "component"])
    labelled = values.assign_coords(xr.Coordinates.from_pandas_multiindex(index, "cell"))
    return labelled.unstack("cell", fill_value=fill).sel(component=names).assign_coords(component=names)


def _halved_weights(terms: Terms, term: str, concept: int, most: int, seed: int) -> xr.DataArray:
    """The term's weights on the prompts that choose and on those that test, over `(half, unit)`."""
    weights = terms.weights().sel(term=term).isel(concept=concept).to_numpy()
    is_own = terms.own.isel(concept=concept).to_numpy()[terms.of_prompt]
    halves, of_unit = np.zeros((2, len(weights))), terms.unit[terms.of_prompt]
    # The concept's own prompts and the others' are halved apart, so that each half holds both.
    for side in (is_own, ~is_own):
        counted = side & (weights != 0)
        if not counted.any():
            continue
        units = np.unique(of_unit[counted])
        if len(units) < 2:
            raise MfgeomError(
                "Confirming needs at least two independent items a concept: one to choose on, one to test on."
            )
        is_second = np.isin(of_unit, units[held_back(np.zeros(len(units)), seed, most)])
        for half, members in zip(halves, (counted & ~is_second, counted & is_second), strict=True):
            half[members] = weights[members] * abs(weights[counted]).sum() / abs(weights[members]).sum()
    return xr.DataArray(halves, dims=["half", terms.axis])
