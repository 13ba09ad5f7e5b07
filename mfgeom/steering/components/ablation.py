"""The gap between the classes when some heads and MLPs write their mean output at every token."""

from collections.abc import Sequence

import einops
import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.sites import HOOK_NAME
from mfgeom.core.stimuli import Stimuli
from mfgeom.engine.conditions import Hook
from mfgeom.engine.forward import Pass
from mfgeom.engine.loop import Job, passes
from mfgeom.hooks.capture import capture
from mfgeom.hooks.placement import Edit, on_device
from mfgeom.hooks.pooling import Pooler
from mfgeom.hooks.reading import readings_of
from mfgeom.models.config import HookConfig
from mfgeom.models.info import ModelInfo
from mfgeom.steering.components.anatomy import HEADS, SITES, Block, Component


def gaps_without(
    info: ModelInfo,
    config: HookConfig,
    layer: int,
    stimuli: Stimuli,
    blocks: Sequence[Block],
    vectors: Float[Tensor, "draw d_model"],
    signed: Float[np.ndarray, "draw row"],
    sets: list[list[Component]],
) -> Float[np.ndarray, "draw set"]:
    """Along each of the vectors, with the rows' `signed` weights in that vector's gap."""
    means = _mean_outputs(info, config, stimuli, {cell for cells in sets for cell in cells})
    edited = [place for place, cells in enumerate(sets) if cells]
    unedited = [place for place, cells in enumerate(sets) if not cells]
    conditions = [[_ablation(blocks[layer], name, means) for layer, name in sets[place]] for place in edited]
    readings, ids = readings_of(info, stimuli, config)
    along = np.empty((len(sets), len(readings), len(vectors)))

    def read(run: Pass) -> None:
        pooler = Pooler(run, readings, config, [layer])
        run.read(pooler.hooks)
        projections = (pooler.values[0] @ vectors.T).numpy()
        found = einops.rearrange(projections, "(condition row) draw -> condition row draw", row=len(run.rows))
        places = [edited[index] for index in run.conditions] if run.conditions else unedited
        along[np.ix_(places, run.rows)] = found

    rows, spans = [reading.row for reading in readings], [reading.span for reading in readings]
    job = Job("Ablating", rows, spans, conditions=conditions, precise=True)
    for _ in passes(info, config, job, read):
        pass
    return einops.einsum(along[:, ids], signed, "set row draw, draw row -> draw set")


def _mean_outputs(
    info: ModelInfo, config: HookConfig, stimuli: Stimuli, cells: set[Component]
) -> dict[tuple[int, str], Float[Tensor, " _width"]]:
    """By layer and site: the mean over the texts of the mean over their tokens."""
    wanted: dict[str, set[int]] = {}
    for layer, name in cells:
        wanted.setdefault(SITES.get(name, HEADS), set()).add(layer)
    means: dict[tuple[int, str], Float[Tensor, " _width"]] = {}
    for site, layers in wanted.items():
        plain = config.replace(site=site, hook_name=HOOK_NAME, pooling="mean", positions="all", clip=False)
        acts = capture(info.model, stimuli, plain, sorted(layers))
        means |= {(layer, site): values.mean(0) for layer, values in zip(acts.layers, acts.values, strict=True)}
    return means


def _ablation(block: Block, name: str, means: dict[tuple[int, str], Float[Tensor, " _width"]]) -> Hook:
    site = SITES.get(name, HEADS)
    mean = means[block.layer, site]
    kept = torch.zeros_like(mean)
    if site == HEADS:
        is_other_head = torch.arange(block.heads) != block.components.index(name)
        kept = einops.repeat(is_other_head.to(mean), "head -> (head d)", d=len(mean) // block.heads)
    change = on_device(lambda stream, kept, mean: kept * stream + (1 - kept) * mean, kept, mean)
    return block.hook(site), Edit(f"mean-ablate {name}", change)
