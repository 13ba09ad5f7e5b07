"""The checks that every experiment on a model starts with."""

from dataclasses import replace
from typing import Any

from mfgeom.core.directions import Directions
from mfgeom.hooks.capture import stamp
from mfgeom.hooks.edits import hook_for
from mfgeom.models.config import HookConfig
from mfgeom.models.info import ModelInfo


def config_for(info: ModelInfo, dirs: Directions, config: HookConfig | None) -> HookConfig:
    """The config to run these directions under, once they are known to belong to this model.

    Unless one is given, it is the model's own, set to the site and protocol that the directions were fitted with.
    """
    dirs.require_single()
    dirs.require_width(info.model.cfg.d_model, "the model")
    made = dirs.provenance
    made.require_same_model(info.identity())
    if config is None:
        settings = {
            name: getattr(made, name)
            for name in ("site", "hook_name", "pooling", "skip_tokens", "start_token", "protocol")
        }
        template = {"True": True, "False": False}.get(str(made.chat_template), made.chat_template)
        known = {name: value for name, value in {**settings, "chat_template": template}.items() if value is not None}
        config = info.config.replace(**known)
    hook_for(replace(made, hook_name=config.hook_name), config.site)
    return config


def attrs_of(info: ModelInfo, dirs: Directions, config: HookConfig) -> dict[str, Any]:
    """The provenance of a result: this model and config, and the directions' data and estimator."""
    made = dirs.provenance
    return replace(stamp(info.identity(), config), data_hash=made.data_hash, estimator=made.estimator).attrs()
