"""Reading a checkpoint at the last move letter of each trajectory, at the input of every block."""

from typing import Any

import torch

from mfgeom.core.activations import Activations
from mfgeom.core.files import PathLike
from mfgeom.core.sites import HOOK_NAME
from mfgeom.core.stimuli import Stimuli
from mfgeom.hooks.cache import ActivationCache
from mfgeom.hooks.capture import capture
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model, info_of
from mfgeom.models.source import as_config

SITE: dict[str, Any] = {
    "site": "resid_pre",
    "hook_name": HOOK_NAME,
    "layers": None,
    "chat_template": False,
    "system": None,
    "positions": None,
}
"""Layer 0 is the embedding, and the last block's output is never read, as in the authors' code."""


def extract(source: Model | PathLike | HookConfig, stimuli: Stimuli, cache: PathLike | None = None) -> Activations:
    """Activations for `trajectories`, from a loaded model, or through the activation cache from its name."""
    loaded = isinstance(source, torch.nn.Module)
    config = info_of(source).config if loaded else as_config(source)
    # The texts hold their chat markers already, and are tokenized exactly as in training.
    config = config.replace(**SITE, pooling="last", start_token="tokenizer", skip_tokens=0)
    return capture(source, stimuli, config) if loaded else ActivationCache(config, cache).capture(stimuli)
