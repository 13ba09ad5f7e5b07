"""Reading a checkpoint at the last move letter of each trajectory, at the input of every block."""

import os
from typing import Any

from mfgeom.core.activations import Activations
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.sites import HOOK_NAME
from mfgeom.core.stimuli import Stimuli
from mfgeom.core.storage.files import PathLike
from mfgeom.hooks.cache import ActivationCache
from mfgeom.hooks.capture import capture
from mfgeom.models.config import HookConfig
from mfgeom.models.identity.source import as_config
from mfgeom.models.info import Model, info_of

SITE: dict[str, Any] = {
    "site": "resid_pre",
    "hook_name": HOOK_NAME,
    "layers": None,
    "chat_template": False,
    "system": None,
    "positions": None,
}
"""Layer 0 is the embedding, and the last block's output is never read, as in the authors' code."""


@in_full_precision
def extract(source: Model | PathLike | HookConfig, stimuli: Stimuli, cache: PathLike | None = None) -> Activations:
    """Read a checkpoint at the last move of each trajectory, at the input of every block.

    Args:
        source: A loaded model; or a hub id, folder, TOML file or `HookConfig`, which goes through the cache.
        stimuli: From `trajectories`.
        cache: The cache's folder, as for `ActivationCache`.

    Returns:
        One vector for each layer and trajectory. Layer 0 is the embedding.
    """
    if isinstance(source, str | os.PathLike | HookConfig):
        return ActivationCache(_at_last_move(as_config(source)), cache).capture(stimuli)
    return capture(source, stimuli, _at_last_move(info_of(source).config))


def _at_last_move(config: HookConfig) -> HookConfig:
    """The texts hold their chat markers already, and are tokenized exactly as in training."""
    return config.replace(**SITE, pooling="last", start_token="tokenizer", skip_tokens=0)
