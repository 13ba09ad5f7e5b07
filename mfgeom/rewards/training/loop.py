"""`train`: from a maze-naive model to a checkpoint.

1. Add seeded LoRA weights, or free all weights.
2. At each step, draw fresh mazes from the seed and the step's number, so that a resumed run repeats exactly.
3. Take one AdamW step, and save the state every so often.
4. Write the checkpoint. Only `check_behaviour` can say whether it has learned the maze.
"""

import math
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr

from mfgeom.core.display import progress
from mfgeom.core.errors import MfgeomError
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.storage.files import PathLike
from mfgeom.models.config import HookConfig
from mfgeom.models.identity.source import as_config, resolve_revision
from mfgeom.models.loading.pretrained import load_pretrained
from mfgeom.rewards.mazes.episode import new_episodes
from mfgeom.rewards.mazes.maze import Maze
from mfgeom.rewards.training import state, updates
from mfgeom.rewards.training.behaviour import score_episodes
from mfgeom.rewards.training.policy import Policy
from mfgeom.rewards.training.recipe import Recipe

SAVE_SECONDS = 30.0
PATIENCE = 3
"""By default, training gives up at this multiple of the recipe's steps."""
_STREAM = 0


@in_full_precision
def train(source: PathLike | HookConfig, folder: PathLike, maze: Maze, recipe: Recipe) -> tuple[HookConfig, xr.Dataset]:
    """Train in `folder`, going on from any state that is there, also when `recipe.steps` has been raised.

    Args:
        source: The maze-naive model.
        folder: Where the resumable state and the checkpoint go.
        maze: The maze's size, glyphs and wording.
        recipe: The method and its settings.

    Returns:
        The checkpoint's config, and each step's `loss`, `reward`, `gold_taken` and `mold_taken`. Under
        supervision the last three are the teacher's.
    """
    config, out = as_config(source), Path(folder).resolve()
    _require_trainable(config, recipe)
    settings = {"model": resolve_revision(config), "dtype": config.dtype, **asdict(maze), **asdict(recipe)}
    record = {**settings}
    del settings["steps"]
    history = state.read_history(out, settings)
    if len(history) > recipe.steps:
        raise MfgeomError(
            f"{out} holds a run of {len(history)} steps, past the {recipe.steps} asked for. Use another folder."
        )
    if len(history) < recipe.steps or not state.has_checkpoint(out, record):
        module, tokenizer = load_pretrained(config)
        policy = Policy(_trainable(module, recipe), tokenizer, maze, config.batch_tokens)
        _optimise(policy, maze, recipe, out, settings, history)
        state.save_checkpoint(out, record, policy.module, *([] if recipe.rank else [tokenizer]))
    saved = str(out / state.CHECKPOINT)
    result = config.replace(adapter=saved) if recipe.rank else config.replace(model=saved, revision=None, adapter=None)
    steps = pd.RangeIndex(1, len(history) + 1, name="step")
    return result, xr.Dataset.from_dataframe(pd.DataFrame(history, steps)).assign_attrs(method=recipe.method)


def train_until(
    passes: Callable[[HookConfig], bool],
    source: PathLike | HookConfig,
    folder: PathLike,
    maze: Maze,
    recipe: Recipe,
    max_steps: int | None = None,
) -> tuple[HookConfig, xr.Dataset]:
    """`train` for `recipe.steps`, and then a fifth as many at a time, until the checkpoint `passes`.

    Args:
        passes: Judges a checkpoint.
        source: The maze-naive model.
        folder: Where the resumable state and the checkpoint go.
        maze: The maze's size, glyphs and wording.
        recipe: The method and its settings.
        max_steps: Where to give up. Default: three times `recipe.steps`, or where the learning rate reaches 0.

    Returns:
        What `train` does, for the first checkpoint that passes or else the last one.
    """
    if max_steps is None:
        max_steps = min(PATIENCE * recipe.steps, recipe.decay_steps or PATIENCE * recipe.steps)
    if not recipe.steps <= max_steps <= (recipe.decay_steps or max_steps):
        ceiling = f", and at most the {recipe.decay_steps} of its decay" if recipe.decay_steps else ""
        raise MfgeomError(f"max_steps is {max_steps}. It must be at least the recipe's {recipe.steps} steps{ceiling}.")
    done = state.steps_done(Path(folder))
    for steps in range(recipe.steps, max_steps, math.ceil(recipe.steps / 5)):
        if steps >= done:
            checkpoint, history = train(source, folder, maze, replace(recipe, steps=steps))
            if passes(checkpoint):
                return checkpoint, history
            if steps > done:  # This call wrote it on the way, so it is no earlier run to keep.
                shutil.rmtree(Path(folder) / state.CHECKPOINT)
    return train(source, folder, maze, replace(recipe, steps=max_steps))


def _require_trainable(config: HookConfig, recipe: Recipe) -> None:
    if config.module is not None:
        raise MfgeomError("Maze training needs a Hugging Face model, and this config describes a custom module.")
    if config.adapter and recipe.rank:
        raise MfgeomError("LoRA cannot be trained on top of an adapter. Merge that adapter and save the model.")
    if config.dtype == "float16" or (config.dtype == "bfloat16" and not recipe.rank):
        raise MfgeomError(
            f"Updates this small are lost or overflow in {config.dtype}. Train in float32, or LoRA in bfloat16."
        )


def _trainable(module: Any, recipe: Recipe) -> Any:
    """The model stays in evaluation mode: with no dropout, the seed alone fixes the run."""
    if recipe.rank is None:
        return module.requires_grad_(True)
    import peft

    transposed = any(type(layer).__name__ == "Conv1D" for layer in module.modules())
    lora = peft.LoraConfig(
        r=recipe.rank,
        lora_alpha=2 * recipe.rank,
        target_modules="all-linear",
        fan_in_fan_out=transposed,
        task_type="CAUSAL_LM",
    )
    with torch.random.fork_rng():
        torch.manual_seed(recipe.seed)
        return peft.get_peft_model(module, lora).eval()


def _optimise(
    policy: Policy, maze: Maze, recipe: Recipe, folder: Path, settings: dict[str, Any], history: state.History
) -> None:
    """Extend `history` to `recipe.steps` entries."""
    weights = [weight for weight in policy.module.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(weights, weight_decay=0.01, foreach=True)
    if history:
        state.restore_state(folder, weights, optimiser)
    saved_at = time.monotonic()
    with progress("Training", recipe.steps, "step", initial=len(history)) as bar, torch.enable_grad():
        for step in range(len(history), recipe.steps):
            history.append(_gradient(policy, maze, recipe, step))
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimiser.param_groups[0]["lr"] = recipe.learning_rate * recipe.schedule(step)
            optimiser.step()
            optimiser.zero_grad()
            if step + 1 == recipe.steps or time.monotonic() - saved_at >= SAVE_SECONDS:
                state.save_state(folder, settings, history, weights, optimiser)
                saved_at = time.monotonic()
            bar.update()


def _gradient(policy: Policy, maze: Maze, recipe: Recipe, step: int) -> dict[str, float]:
    rng = np.random.default_rng([_STREAM, recipe.seed, step])
    episodes = new_episodes(maze, recipe.mazes, rng, recipe.rollouts, recipe.rotate)
    if recipe.method == "grpo":
        loss = updates.grpo(policy, episodes, rng, recipe, step)
    else:
        loss = updates.supervised(policy, episodes, rng, recipe)
    played = score_episodes(episodes)
    return {"loss": loss} | {name: float(played[name].mean()) for name in ("reward", "gold_taken", "mold_taken")}
