"""The checks that every experiment on a model starts with."""

import json
from dataclasses import replace
from typing import Any

from mfgeom.core.directions import Directions
from mfgeom.core.layers import Layers
from mfgeom.core.sites import HOOK_NAME
from mfgeom.engine.sites import layers_to_read, site_width
from mfgeom.hooks.edits import hook_for
from mfgeom.hooks.reading import stamp
from mfgeom.models.config import HookConfig
from mfgeom.models.info import ModelInfo


def config_for(info: ModelInfo, dirs: Directions, config: HookConfig | None, as_fitted: bool = False) -> HookConfig:
    """The config to run these directions under, once they are known to belong to this model.

    Unless one is given, it is the model's own, set to the site and protocol that the directions were fitted with.
    Prompts go through the model's own template. To read texts `as_fitted`, the directions' template applies instead.
    """
    dirs.require_single()
    made = dirs.provenance
    made.require_same_model(info.identity())
    if config is None:
        names = ("site", "hook_name", "pooling", "skip_tokens", "start_token", "protocol")
        known = {name: getattr(made, name) for name in names if getattr(made, name) is not None}
        if made.site is None:
            known.pop("hook_name", None)
        if as_fitted and made.chat_template is not None:
            known |= {
                "chat_template": {"True": True, "False": False}.get(made.chat_template, made.chat_template),
                "system": made.system,
                "template_options": made.template_options and json.loads(made.template_options),
                "positions": None if made.positions == "mask" else made.positions,
                "clip": made.clip or False,
                "skip_tokens": made.skip_tokens or 0,
            }
        config = info.config.replace(**known)
    hook_for(made if made.site else replace(made, hook_name=HOOK_NAME), config.real_site)
    return config


def at_layers(info: ModelInfo, dirs: Directions, config: HookConfig, layers: Layers) -> Directions:
    """The directions at these layers, if the model has them and is as wide there."""
    chosen = layers_to_read(info, config, layers)
    dirs.require_width(site_width(info, config, chosen), "the model")
    return dirs.select(layers=chosen)


def attrs_of(info: ModelInfo, dirs: Directions, config: HookConfig) -> dict[str, Any]:
    """The provenance of a result: this model and config, and the directions' data, pooling and estimator."""
    made = {name: getattr(dirs.provenance, name) for name in ("data_hash", "estimator", "positions", "clip")}
    return replace(stamp(info.identity(), config), **made).attrs()
