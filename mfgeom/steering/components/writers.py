"""`writers`: which heads and MLPs put the classes apart along a direction.

1. The stream at a layer is the embedding plus the output of every sublayer below it.
2. Pool each of those with the weights that pool the stream, so that clipped tokens are clipped in every part.
3. Heads are pooled before their output projection, and the direction is pulled back through it instead.
4. A component's share is the gap between the classes' mean projections of its output.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import einops
import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError
from mfgeom.core.results import stack
from mfgeom.core.stimuli import Stimuli
from mfgeom.core.tensors import allocate, unit
from mfgeom.engine.conditions import Hook
from mfgeom.engine.forward import Pass
from mfgeom.engine.loop import Job, passes
from mfgeom.engine.rounding import rounding_of
from mfgeom.engine.sites import as_vectors
from mfgeom.hooks.pooling import Pooler
from mfgeom.hooks.reading import Reading, readings_of, stamp
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model, ModelInfo, info_of
from mfgeom.probes.design import Design, designs
from mfgeom.probes.flips import FlippedFits
from mfgeom.stats.intervals import interval
from mfgeom.stats.pvalues import corrected_p
from mfgeom.steering.components.ablation import gaps_without
from mfgeom.steering.components.anatomy import (
    HEADS,
    SITES,
    Block,
    anatomy,
    component_names,
    head_name,
    last_block_below,
    token_scales,
)
from mfgeom.steering.components.confirmation import confirmed, second_half
from mfgeom.steering.experiment import DRAWS, require_controls
from mfgeom.steering.setup import at_layers, attrs_of, config_for

_Key = tuple[int, str]
_STREAM, _SCALE = (-1, "stream"), "scale"


def writers(
    model: Model,
    dirs: Directions,
    stimuli: Stimuli,
    layer: int,
    *,
    controls: int = DRAWS,
    confirm: int = 0,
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
    info = info_of(model)
    config = config_for(info, dirs, config, as_fitted=True)
    if config.pooling == "none":
        raise MfgeomError('Writers split a gap between pooled texts. Set pooling to "mean" or "last".')
    given = stimuli
    dirs = at_layers(info, dirs, config, layer).select(
        [c for c in dirs.concepts if c in given.concepts] or given.concepts
    )
    dirs.require_finite()
    stimuli = given.select(given.of_concepts(*dirs.concepts))
    stimuli.require_both_classes()
    blocks = anatomy(info)[: last_block_below(config, layer) + 1]
    readings, ids = readings_of(info, stimuli, config)
    outputs = {key: values[ids] for key, values in _pooled_outputs(info, config, readings, blocks, layer).items()}
    acts = Activations(outputs.pop(_STREAM).unsqueeze(0), stimuli, dirs.layers, stamp(info.identity(), config))
    split = _Split(info, blocks, outputs)
    plans = {design.concept: design for design in designs(acts)}
    parts = {}
    for concept, direction in zip(dirs.concepts, dirs.values[0], strict=True):
        design = plans[concept]
        by_row = split.shares(design.rows, None, direction.unsqueeze(0))
        gap = design.whole().signed[0] @ (acts.values[0, design.rows] @ direction).double().numpy()
        parts[concept] = part = xr.Dataset({"share": _mixed(by_row, design.whole().signed).isel(draw=0), "gap": gap})
        _require_sum(info, part, float((acts.values[0, design.rows] @ direction).abs().max()))
        if controls:
            bounds = interval(part["share"], _mixed(by_row, design.bootstrapped(controls, seed).signed))
            part.update(bounds[["low", "high"]])
            part["tested"], part["null"] = _label_null(
                split, acts, dirs.select(concept), by_row, design, given, controls, seed
            )
        if confirm:
            part.update(_confirmed(info, config, dirs.select(concept), stimuli, design, by_row, blocks, confirm, seed))
    result = stack("concept", parts)
    if controls:
        result["p"] = corrected_p(abs(result["tested"]), abs(result["null"]))
        result = result.drop_vars(["tested", "null"])
    return result.transpose("concept", ...).assign_attrs(attrs_of(info, dirs, config), at_layer=int(layer), seed=seed)


def _pooled_outputs(
    info: ModelInfo, config: HookConfig, readings: Sequence[Reading], blocks: Sequence[Block], layer: int
) -> dict[_Key, Float[Tensor, "reading _width"]]:
    """Every component's pooled output. A token's weight is known only at `layer`, so tokens are kept until then."""
    first = Block(0, ())
    names = {config.hook(layer), first.hook("resid_pre")}
    for block in blocks:
        sites = [SITES[name] for name in block.sublayers] or ["resid_pre", "resid_post"]
        names |= {block.hook(site) for site in (*sites, *[HEADS] * bool(block.heads))}

    def read(run: Pass) -> tuple[list[int], dict[_Key, Tensor]]:
        seen: dict[str, Tensor] = {}

        def keep(name: str, stream: Tensor, hook: Any) -> None:
            seen[name] = as_vectors(stream)

        hooks: list[Hook] = [(name, partial(keep, name)) for name in names]
        run.read(hooks)
        stream = seen[config.hook(layer)]
        weights = Pooler(run, readings, config, []).weights(torch.linalg.vector_norm(stream.float(), dim=-1))
        tokens = {_STREAM: stream, (0, "embedding"): seen[first.hook("resid_pre")]}
        for block in blocks:
            tokens |= _token_outputs(info, block, seen)
        return list(run.rows), {key: _pool(weights, values) for key, values in tokens.items()}

    rows, spans = [reading.row for reading in readings], [reading.span for reading in readings]
    held, float32 = 4 * len(names) * info.model.cfg.d_model, rounding_of(info).float32
    outputs: dict[_Key, Tensor] = {}
    for places, part in passes(info, config, Job("Writers", rows, spans, float32=float32, held=held), read):
        for key, values in part.items():
            if key not in outputs:
                outputs[key] = allocate(len(rows), values.shape[-1])
            outputs[key][places] = values
    return outputs


def _token_outputs(info: ModelInfo, block: Block, seen: dict[str, Tensor]) -> dict[_Key, Tensor]:
    if not block.sublayers:
        return {(block.layer, "block"): seen[block.hook("resid_post")] - seen[block.hook("resid_pre")]}
    found = {(block.layer, name): seen[block.hook(SITES[name])] for name in block.sublayers}
    if block.heads:
        heads, output = seen[block.hook(HEADS)], found.pop((block.layer, "attention"))
        scales = (
            torch.ones_like(heads[..., 0])
            if block.gain is None
            else token_scales(info, block, heads.to(info.dtype), output)
        )
        scales = scales.unsqueeze(-1)
        found |= {(block.layer, HEADS): heads if block.gain is None else heads * scales, (block.layer, _SCALE): scales}
    return found


def _pool(
    weights: Float[Tensor, "batch position"], values: Float[Tensor, "batch position d"]
) -> Float[Tensor, "batch d"]:
    return einops.einsum(weights.to(values.device), values.float(), "batch position, batch position d -> batch d").cpu()


class _Split(NamedTuple):
    info: ModelInfo
    blocks: Sequence[Block]
    outputs: dict[_Key, Tensor]

    def shares(
        self, rows: np.ndarray, mixtures: np.ndarray | None, vectors: Float[Tensor, "#draw d_model"]
    ) -> xr.DataArray:
        """Each component along `vectors`, with a `draw` for each mixture of `rows`, or else for each row."""
        names = ["embedding", *component_names(self.blocks), "biases"]
        layers = [block.layer for block in self.blocks] or [0]
        found = torch.zeros(len(rows if mixtures is None else mixtures), len(layers), len(names))
        mixed = {key: values[rows] for key, values in self.outputs.items()}
        if mixtures is not None:
            mixed = {key: torch.from_numpy(mixtures).float() @ values for key, values in mixed.items()}
        for (layer, name), values in mixed.items():
            if name == HEADS:
                pulled, bias = self._pulled_back(self.blocks[layer], vectors, values.shape[-1])
                by_head = einops.reduce(
                    values * pulled, "draw (head d) -> draw head", "sum", head=self.blocks[layer].heads
                )
                found[:, layer, names.index(head_name(0)) :][:, : by_head.shape[1]] = by_head
                found[:, layer, -1] = mixed[layer, _SCALE][:, 0] * bias
            elif name != _SCALE:
                found[:, layer, names.index(name)] = (values * vectors).sum(-1)
        return xr.DataArray(
            found.double().numpy(), {"layer": layers, "component": names}, ["draw", "layer", "component"]
        )

    def _pulled_back(self, block: Block, vectors: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """The vectors as the heads' outputs meet them, and their products with the projection's bias."""
        info = self.info
        with torch.inference_mode(False), torch.enable_grad():
            device = next(info.model.blocks[block.layer].parameters()).device
            zeros = torch.zeros(
                len(vectors), width, dtype=info.dtype, device=info.device if device.type == "meta" else device
            )
            biases = info.kind.merge_heads(block.layer, zeros.requires_grad_())
            wanted = vectors.to(biases.device) * (1 if block.gain is None else block.gain.to(biases.device))
            (pulled,) = torch.autograd.grad(biases, zeros, wanted.to(biases.dtype))
        return pulled.float().cpu(), (biases.detach() * wanted).sum(-1).float().cpu()


def _mixed(by_row: xr.DataArray, mixtures: Float[np.ndarray, "draw row"]) -> xr.DataArray:
    values = np.tensordot(mixtures, by_row.to_numpy(), 1)
    return xr.DataArray(values, by_row.coords, by_row.dims)


def _require_sum(info: ModelInfo, part: xr.Dataset, size: float) -> None:
    total, gap = float(part["share"].sum()), float(part["gap"])
    if not abs(total - gap) <= 10 * info.tolerance * max(size, float(abs(part["share"]).sum())):
        raise MfgeomError(
            f"The components add up to {total:.4g}, but the gap is {gap:.4g}. Something else writes to the stream, "
            "such as an active hook. Remove it, or move its edit to attn_out or mlp_out."
        )


def _label_null(
    split: _Split,
    acts: Activations,
    dirs: Directions,
    by_row: xr.DataArray,
    design: Design,
    given: Stimuli,
    n: int,
    seed: int,
) -> tuple[xr.DataArray, xr.DataArray]:
    """The tested shares and their null. A direction separates the rows that it was fitted on, whatever their labels."""
    is_train = (acts.stimuli.frame["split"] == "train").to_numpy()
    own = acts.stimuli.of_concepts(*dirs.concepts)
    for keep, source in ((own, given), (own & is_train, given.train if is_train.any() else given)):
        if acts.stimuli.frame["positive"][keep].nunique() < 2:
            continue
        fitted = acts.select(keep)
        (plan,), rows = designs(fitted), np.flatnonzero(keep)
        difference = torch.from_numpy(plan.whole().signed).float() @ fitted.values[0]
        if dirs.provenance.data_hash == source.data_hash or float(unit(difference[0]) @ dirs.values[0, 0]) > 0.9999:
            flips = FlippedFits(replace(fitted, provenance=dirs.provenance), dirs, n, seed)
            null = split.shares(rows, flips.draws[0].signed, flips.at(dirs.layers[0])[:, 0])
            return split.shares(rows, plan.whole().signed, dirs.values[0]).isel(draw=0), null
    return _mixed(by_row, design.whole().signed).isel(draw=0), _mixed(by_row, design.flipped(n, seed).signed)


def _confirmed(
    info: ModelInfo,
    config: HookConfig,
    dirs: Directions,
    stimuli: Stimuli,
    design: Design,
    by_row: xr.DataArray,
    blocks: Sequence[Block],
    count: int,
    seed: int,
) -> xr.Dataset:
    second_half(design.fewest_groups, seed)
    halves = design.halved(1, seed).signed
    choosing, testing = _mixed(by_row, halves)
    tested = halves[1] != 0
    held_out = Stimuli(stimuli.frame.iloc[design.rows[tested]])
    candidates = [(block.layer, name) for block in blocks for name in block.components if name != "block"]
    without = partial(gaps_without, info, config, dirs, held_out, halves[1][tested], blocks)
    return confirmed(choosing, testing, candidates, count, without, seed)
