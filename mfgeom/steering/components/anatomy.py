"""What a block is made of, found by trial rather than by its architecture's name.

A block splits into attention and MLP if their outputs add up to its change of the stream. Its attention splits
into heads if its output is their projection, times at most a gain and one number a token, as under an RMS norm.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import einops
import torch
from jaxtyping import Float
from torch import Tensor

from mfgeom.core import undo
from mfgeom.core.errors import Unsupported
from mfgeom.core.sites import hook_pattern
from mfgeom.engine.batch import HookValue
from mfgeom.engine.conditions import attach, place
from mfgeom.engine.forward import Pass
from mfgeom.engine.sites import as_vectors
from mfgeom.engine.trials import relative_error, trial_batch
from mfgeom.models.config import HookConfig
from mfgeom.models.info import ModelInfo

HEADS = "attn.hook_z"
SITES = {"attention": "attn_out", "mlp": "mlp_out"}
"""Where a sublayer that is not split has its output."""
Component = tuple[int, str]
"""A layer and a name."""


@dataclass(frozen=True)
class Block:
    layer: int
    sublayers: tuple[str, ...]
    """Those of `SITES` that it has. Empty if it can only be taken whole."""
    heads: int = 0
    """0 if its attention cannot be split."""
    gain: Float[Tensor, " d_model"] | None = None
    """Of a norm after the attention, or ones for a plain factor. None if the projection goes straight in."""

    def hook(self, site: str) -> str:
        return hook_pattern(site).format(layer=self.layer)

    @property
    def components(self) -> list[str]:
        """Those whose outputs depend on the input."""
        wholes = [name for name in self.sublayers if name != "attention" or not self.heads]
        return [*map(head_name, range(self.heads)), *wholes] or ["block"]


def head_name(head: int) -> str:
    return f"head {head}"


def component_names(blocks: Sequence[Block]) -> list[str]:
    """Every name that some block has, in one order."""
    found = {name for block in blocks for name in block.components}
    heads = max((block.heads for block in blocks), default=0)
    return [*map(head_name, range(heads)), *(name for name in (*SITES, "block") if name in found)]


def removable(blocks: Sequence[Block]) -> list[Component]:
    """The heads and sublayers that can be taken out one by one."""
    return [(block.layer, name) for block in blocks for name in block.components if name != "block"]


def split_at(info: ModelInfo, config: HookConfig, layer: int) -> tuple[list[Block], list[Block]]:
    """The blocks that have written to the stream at the directions' site, and those that read it."""
    if config.real_site not in ("resid_post", "resid_pre"):
        raise Unsupported(f"Heads and MLPs share the residual stream, not {config.real_site}. Fit at resid_post.")
    blocks, first_reader = anatomy(info), layer + (config.real_site == "resid_post")
    return blocks[:first_reader], blocks[first_reader:]


def anatomy(info: ModelInfo) -> list[Block]:
    if info.measured.get("anatomy", [None])[0] == info.revision:
        return info.measured["anatomy"][1]
    seen: dict[str, HookValue] = {}
    sites = ("resid_pre", "resid_post", *SITES.values(), HEADS)
    names = [hook_pattern(site).format(layer=layer) for layer in info.layers for site in sites]

    def keep(name: str, stream: HookValue, hook: Any) -> None:
        seen[name] = stream.clone()

    hooks = place(info, [(name, partial(keep, name)) for name in names if name in info.points])
    with Pass(info, trial_batch()) as run:
        with undo.Scope():
            attach(info, hooks)
            run.logits(torch.tensor([0]), torch.tensor([0]))
        info.measured["anatomy"] = info.revision, [_block(info, Block(layer, ()), seen) for layer in info.layers]
    return info.measured["anatomy"][1]


def token_scales(
    info: ModelInfo,
    block: Block,
    heads: Float[Tensor, "batch position width"],
    output: Float[Tensor, "batch position d"],
) -> Float[Tensor, "batch position"]:
    """The factor by which a norm after the attention has multiplied each token."""
    assert block.gain is not None
    unscaled = info.kind.merge_heads(block.layer, heads).float() * block.gain.to(heads.device)
    return (unscaled * output.float()).sum(-1) / unscaled.square().sum(-1).clamp(min=1e-30)


def _block(info: ModelInfo, block: Block, seen: dict[str, HookValue]) -> Block:
    tolerance = 10 * info.tolerance
    before, after = seen[block.hook("resid_pre")].float(), seen[block.hook("resid_post")].float()
    before = before.to(after.device)  # A device map moves the stream only once it is inside the block.
    outputs = {name: seen[block.hook(site)].float() for name, site in SITES.items() if block.hook(site) in seen}
    outputs = {name: output for name, output in outputs.items() if output.shape == after.shape}
    if not outputs or not relative_error(before + sum(outputs.values()), after) < tolerance:
        return block
    heads, whole = seen.get(block.hook(HEADS)), Block(block.layer, tuple(outputs))
    if heads is None or heads.ndim != 4 or "attention" not in outputs:
        return whole
    return _with_heads(info, whole, heads, outputs["attention"], tolerance)


def _with_heads(
    info: ModelInfo,
    whole: Block,
    heads: Float[Tensor, "batch position head d_head"],
    attention: Float[Tensor, "batch position d_model"],
    tolerance: float,
) -> Block:
    """The block with its attention split, if the heads' projection explains the attention's output."""
    module, ones = info.model.blocks[whole.layer], torch.ones_like(attention[:1, :1])
    norms = [getattr(module, name, None) for name in ("ln1_post", "ln1")]
    with suppress(AttributeError, NotImplementedError, RuntimeError):
        merged = info.kind.merge_heads(whole.layer, as_vectors(heads)).float()
        if not relative_error(merged, attention) >= tolerance:  # NaN for a block that writes nothing.
            return replace(whole, heads=heads.shape[2])
        # An RMS norm turns a constant vector into its gain, however it stores that.
        gains = [norm(100 * ones.to(heads.dtype)).float() for norm in norms if norm is not None]
        for gain in (ones, *gains):
            split = replace(whole, heads=heads.shape[2], gain=einops.rearrange(gain, "1 1 d -> d"))
            scales = token_scales(info, split, as_vectors(heads), attention)
            scales = einops.rearrange(scales, "batch position -> batch position 1")
            if relative_error(merged * gain * scales, attention) < tolerance:
                return split
    return whole
