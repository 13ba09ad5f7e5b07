"""Checking that a site exists, is passed, and holds one vector for each token."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import einops
from jaxtyping import Float, Shaped
from torch import Tensor

from mfgeom.core.errors import MfgeomError
from mfgeom.core.layers import Layers, choose_layers
from mfgeom.engine.batch import HookValue
from mfgeom.engine.forward import Pass
from mfgeom.engine.trials import trial_batch
from mfgeom.models.config import HookConfig
from mfgeom.models.info import ModelInfo

_NOT_BY_TOKEN = ("hook_pattern", "hook_attn_scores")


def as_vectors(stream: Shaped[Tensor, "batch position ..."]) -> Float[Tensor, "batch position width"]:
    """At a site with a vector for each head, a token's heads are laid end to end."""
    return einops.rearrange(stream, "batch position ... -> batch position (...)")


def require_by_token(name: str) -> None:
    if name.endswith(_NOT_BY_TOKEN):
        raise MfgeomError(f"The hook name {name!r} has two position axes, not one vector a token. Choose another.")


def layers_to_read(info: ModelInfo, config: HookConfig, layers: Layers | None) -> tuple[int, ...]:
    """These layers, or the config's, or all that have the site: a hybrid model lacks some sites in some blocks."""
    wanted = config.layers if layers is None else layers
    having = [layer for layer in info.layers if config.hook(layer) in info.points]
    if wanted is None and having:
        wanted = having
    chosen = choose_layers(wanted, info.layers, "the model")
    site_width(info, config, chosen)
    return chosen


def site_width(info: ModelInfo, config: HookConfig, layers: Sequence[int]) -> int:
    names = [config.hook(layer) for layer in layers]
    for name in names:
        info.point(name)
        require_by_token(name)
    if config.real_site in ("resid_pre", "resid_post"):
        return int(info.model.cfg.d_model)
    if unmeasured := [name for name in names if name not in info.measured]:
        with Pass(info, trial_batch()) as run:
            run.read([(name, partial(_measure, run, name)) for name in unmeasured])
    if len(widths := {info.measured[name] for name in names}) > 1:
        raise MfgeomError(f"The site {config.real_site} has the widths {sorted(widths)}. Choose layers of one width.")
    return widths.pop()


def _measure(run: Pass, name: str, stream: HookValue, hook: Any) -> None:
    if stream.ndim < 3 or stream.shape[:2] != run.batch.known("real").shape:
        raise MfgeomError(
            f"The hook name {name!r} gives the shape {list(stream.shape)} for 3 texts of 5 tokens, "
            "not [batch, position, ...]. Name a hook point with one vector a token."
        )
    run.info.measured[name] = as_vectors(stream).shape[-1]
