"""`readers`: which later heads and MLPs turn a direction into a change of the score.

1. The gradient at a layer is that at the last block's output, plus what flows back through each later sublayer.
2. For a head, send the gradient at its output back to its block's input, through queries, keys, values and norm.
3. For an MLP, do the same with the attention's output held fixed.
4. Price each of those gradients as `slopes` prices the whole, with the same nulls.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.core.positions import Positions
from mfgeom.core.results import stack
from mfgeom.core.vectors import Vectors
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model
from mfgeom.steering.components.anatomy import HEADS, Block, anatomy, component_names, last_block_below
from mfgeom.steering.components.blinding import effects_without
from mfgeom.steering.components.confirmation import Component, confirmed, second_half
from mfgeom.steering.experiment import DRAWS, Experiment
from mfgeom.steering.gradients import Gradient, Pricing, Taps
from mfgeom.steering.nulls import run_tests
from mfgeom.steering.task import Metric, Prompts
from mfgeom.steering.terms import summed

DIRECT = "direct"


def readers(
    model: Model,
    dirs: Directions | Vectors,
    prompts: Prompts,
    layer: int,
    *,
    term: str = "on_target",
    edit: str = "add",
    scale: str = "relative",
    positions: Positions = "all",
    acts: Activations | None = None,
    controls: int = DRAWS,
    confirm: int = 0,
    dose: float = 0.1,
    metric: Metric | None = None,
    seed: int = 0,
    config: HookConfig | None = None,
) -> xr.Dataset:
    """Split each direction's slope into the later heads and MLPs that take it as input, and the direct path.

    Args:
        model: From `load_model`.
        dirs: Directions in the residual stream.
        prompts: A prompt table, as from `read_prompts`.
        layer: Where the direction is edited.
        term: Whose slope to split, as for `specificity`. By default, the mean over a concept's own items.
        edit: `"add"` or `"ablate"`.
        scale: The unit of a dose, as for `add`.
        positions: The tokens to edit.
        acts: The activations that `dirs` was fitted on, for the label test.
        controls: Draws of each null. 0 skips them all.
        confirm: Hide the edit from this many top components, exactly, on items that did not choose them.
        dose: For that confirmation.
        metric: A score of your own, as for `score`.
        seed: For the nulls and the halves.
        config: The template and protocol. By default the model's.

    Returns:
        `share` over `(concept, layer, component)`, which sums to `slope`. The components are each head and the
        `mlp`, and at the last layer the `direct` path to the logits; what cannot be split is one `attention` or
        `block`, and a component that a layer lacks is 0. `low` and `high` are 95% bounds over items. `p` is the
        largest of the tests' p-values, two-sided and corrected for all components and concepts. With `confirm`:
        `carried`, the share of the exact effect that goes with the top components; `carried_random` and
        `carried_p` for as many at random; and each top component's `exact` loss a dose beside its `estimate`.

    >>> found = mg.steering.readers(model, dirs, mg.data.prompts()[:6], layer=1, controls=0)
    >>> found["component"].values[-2:].tolist()
    ['mlp', 'direct']
    """
    options: dict[str, Any] = {"edit": edit, "scale": scale, "positions": positions, "metric": metric}
    experiment = Experiment.of(model, dirs, prompts, layer, config=config, **options)
    info, terms = experiment.info, experiment.terms
    terms.choose(term)
    blocks = anatomy(info)[last_block_below(experiment.config, layer) + 1 :]
    cells = [(block.layer, name) for block in blocks for name in block.components] + [(info.layers[-1], DIRECT)]
    # The edited point comes first, and then each block's output, which is the next one's input.
    streams = [experiment.config.hook(layer), *(block.hook("resid_post") for block in blocks)]
    inner = [block.hook(HEADS if block.heads else "attn_out") for block in blocks if "attention" in block.sublayers]
    pricing = Pricing(experiment, [0] * len(cells), controls, acts, seed)
    effects = pricing.run([*streams, *inner], partial(_gradients, blocks, streams, inner))
    estimate = terms.estimates(effects["effect"])[term]
    result = xr.Dataset(dict(zip(("share", "low", "high"), (estimate.mean, *estimate.bounds()), strict=True)))
    if (tests := run_tests(effects, terms, term, abs)) is not None:
        result["p"] = tests["p"]
    on_grid = partial(_on_grid, cells, [*component_names(blocks), DIRECT])
    result = result.map(lambda values: on_grid(values, 0.0 if values.name == "share" else np.nan))
    result["slope"] = result["share"].sum(["layer", "component"], skipna=False)
    if confirm:
        candidates = [cell for cell in cells if cell[1] not in (DIRECT, "block")]
        tested = np.flatnonzero(result["slope"].notnull())
        check = partial(
            _confirmed, experiment, effects["effect"], term, on_grid, candidates, blocks, confirm, dose, seed
        )
        result = result.merge(
            stack("concept", {experiment.dirs.concepts[k]: check(int(k)) for k in tested}), join="left"
        )
    return result.transpose("concept", ...).assign_attrs(effects.attrs, at_layer=int(layer), term=term)


def _gradients(
    blocks: Sequence[Block], streams: list[str], inner: list[str], total: Tensor, taps: Taps
) -> Iterator[tuple[int, Gradient]]:
    at = dict(zip([*streams, *inner], taps.gradients(total, None, [*streams, *inner], keep=True), strict=True))
    return enumerate(_each_gradient(blocks, streams, at, taps))


def _each_gradient(
    blocks: Sequence[Block], streams: list[str], at: dict[str, Tensor], taps: Taps
) -> Iterator[Gradient]:
    for block, before, after in zip(blocks, streams, streams[1:], strict=False):
        rest = at[before] - at[after]
        name = block.hook(HEADS if block.heads else "attn_out")
        for head in range(block.heads or "attention" in block.sublayers):
            only = at[name]
            if block.heads:
                only = torch.zeros_like(at[name])
                only[:, :, head] = at[name][:, :, head]
            (through,) = taps.gradients(taps.outputs[name], only, [before], keep=True)
            rest = rest - through
            yield through
        if block.sublayers != ("attention",):  # What is left has gone through the MLP, or the block as a whole.
            yield rest
    yield at[streams[-1]]


def _on_grid(cells: list[Component], names: list[str], values: xr.DataArray, fill: float = 0.0) -> xr.DataArray:
    index = xr.Coordinates.from_pandas_multiindex(
        pd.MultiIndex.from_tuples(cells, names=["layer", "component"]), "cell"
    )
    grid = values.assign_coords(index).unstack("cell", fill_value=fill).reindex(component=names)
    return grid.assign_coords(component=names)


def _confirmed(
    experiment: Experiment,
    effect: xr.DataArray,
    term: str,
    on_grid: Any,
    candidates: list[Component],
    blocks: Sequence[Block],
    count: int,
    dose: float,
    seed: int,
    concept: int,
) -> xr.Dataset:
    terms = experiment.terms
    weights = terms.weights().sel(term=term, drop=True).isel(concept=concept, drop=True)
    # The concept's own prompts and the others are halved apart, and each half's weights keep their sums.
    own, halves = terms.own.isel(concept=concept).to_numpy(), np.zeros((2, len(terms.about)))
    for members in (np.flatnonzero(own), np.flatnonzero(~own)):
        if np.isin(terms.of_prompt[weights.to_numpy() != 0], members).any():
            second = second_half(len(members), seed)
            halves[:, members] = np.stack([~second / np.mean(~second), second / np.mean(second)])
    by_half = [weights * half[terms.of_prompt] for half in halves]
    effect = effect.isel(concept=concept, drop=True).reset_coords(drop=True)
    choosing, testing = (on_grid(summed(effect, half, terms.axis)) for half in by_half)
    row_weights = by_half[1].to_numpy()[experiment.units.of_row] * experiment.units.weights()
    without = partial(effects_without, experiment, concept, dose, row_weights, blocks)
    sign = 1 if experiment.edit == "add" else -1
    return confirmed(sign * choosing, testing, candidates, count, without, seed)
