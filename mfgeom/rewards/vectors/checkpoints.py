"""Whether two checkpoints can be compared, told from their configs and tokenizers before any weights load."""

from typing import Any

from mfgeom.core.errors import MfgeomError, one_line
from mfgeom.models.config import HookConfig
from mfgeom.models.identity.source import resolve_revision
from mfgeom.models.info import model_name
from mfgeom.rewards.mazes.dialogue import Dialogue
from mfgeom.rewards.mazes.maze import Maze


def dialogue_for(config: HookConfig, maze: Maze) -> Dialogue:
    """Find how a model's turns are laid out, and check that it can see the tiles and name the moves.

    Args:
        config: The model. Only its config and tokenizer are loaded.
        maze: The maze's size, turns, glyphs and wording.

    Returns:
        The layout, for `trajectories`.
    """
    tokenizer = _describe(config)[1]
    dialogue = Dialogue.of(tokenizer)
    dialogue.letter_ids(tokenizer, maze)
    return dialogue


def require_comparable(trained: HookConfig, naive: HookConfig) -> None:
    """Raise `MfgeomError` unless two checkpoints have one shape, tokenizer and template, and different weights.

    Args:
        trained: The trained checkpoint.
        naive: The model that it was trained from.
    """
    (ours, our_tokenizer), (theirs, their_tokenizer) = _describe(trained), _describe(naive)
    pair = f"The checkpoints {model_name(trained)!r} and {model_name(naive)!r}"
    fix = "The naive checkpoint must be the model that the other was trained from."
    for name, key in (("width (d_model)", "hidden_size"), ("depth", "num_hidden_layers")):
        if getattr(ours, key) != getattr(theirs, key):
            raise MfgeomError(f"{pair} differ in {name}: {getattr(ours, key)} and {getattr(theirs, key)}. {fix}")
    if our_tokenizer.get_vocab() != their_tokenizer.get_vocab():
        raise MfgeomError(f"{pair} have different tokenizers, so they would not read the same tokens. {fix}")
    if Dialogue.of(our_tokenizer) != Dialogue.of(their_tokenizer):
        raise MfgeomError(f"{pair} have tokenizers with different chat templates, so their turns differ. {fix}")
    if resolve_revision(trained) == resolve_revision(naive):
        raise MfgeomError(f"{pair} hold the same weights, so there is nothing to compare. {fix}")


def _describe(config: HookConfig) -> tuple[Any, Any]:
    from transformers import AutoConfig, AutoTokenizer

    if config.module is not None:
        raise MfgeomError("The maze needs a Hugging Face model, and this config describes a custom module.")
    resolve_revision(config)
    source = {
        "revision": config.revision,
        "trust_remote_code": config.trust_remote_code,
        "cache_dir": config.download_folder,
    }
    try:
        architecture = AutoConfig.from_pretrained(config.model, **source).get_text_config()
        return architecture, AutoTokenizer.from_pretrained(config.model, **source)
    except (OSError, ValueError) as error:
        cause = one_line(error)
        raise MfgeomError(f"The config or tokenizer of {config.model!r} could not be loaded: {cause}") from error
