"""Reading a checkpoint at the last move letter of each trajectory, at the input of every block."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from mfgeom.core.activations import Activations
from mfgeom.core.files import PathLike
from mfgeom.core.stimuli import Stimuli
from mfgeom.hooks.cache import ActivationCache
from mfgeom.hooks.capture import capture
from mfgeom.models.config import HOOK_NAME, HookConfig
from mfgeom.models.info import Model, info_of
from mfgeom.models.source import as_config

SITE: dict[str, Any] = {"site": "resid_pre", "hook_name": HOOK_NAME, "layers": None, "chat_template": False}
"""Layer 0 is the embedding, and the last block's output is never read, as in the authors' code."""


def extract(source: Model | PathLike | HookConfig, stimuli: Stimuli, cache: PathLike | None = None) -> Activations:
    """Activations for `trajectories`, from a loaded model, or through the activation cache from its name."""
    loaded = isinstance(source, torch.nn.Module)
    config = info_of(source).config if loaded else as_config(source)
    # The texts hold their chat markers already, and are tokenized exactly as in training.
    config = config.replace(**SITE, pooling="last", start_token="tokenizer", skip_tokens=0)
    if loaded:
        return _in_text_order(lambda ordered: capture(source, ordered, config), stimuli)
    return _in_text_order(ActivationCache(config, cache).capture, stimuli)


def _in_text_order(read: Callable[[Stimuli], Activations], stimuli: Stimuli) -> Activations:
    """Sorted texts that start alike land in one batch, where `capture` computes what they share once."""
    order = np.argsort(np.array(stimuli.texts, dtype=object), kind="stable")
    return read(Stimuli(stimuli.frame.iloc[order])).take(torch.from_numpy(order.argsort()), stimuli)
