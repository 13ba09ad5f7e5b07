"""The behaviour check: does the model seek Gold and avoid Mold in mazes that it has not seen?"""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from mfgeom.core.errors import MfgeomError
from mfgeom.core.limits import MAX_DRAWS, require_count
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.storage.files import PathLike
from mfgeom.models.config import HookConfig
from mfgeom.models.identity.source import as_config
from mfgeom.models.loading.pretrained import load_pretrained
from mfgeom.rewards.mazes.episode import Episode, new_episodes
from mfgeom.rewards.mazes.maze import GOLD, MOLD, Maze
from mfgeom.rewards.training.policy import Policy

LEAST_GOLD = 0.90
MOST_MOLD = 0.05
FEWEST_CHANCES = 20
"""Under 20 chances, a single slip is more than 5%, and a clean record shows too little."""
_STREAM = 1
"""Keeps these mazes apart from those of training and extraction, whatever the seeds."""


@in_full_precision
def check_behaviour(source: PathLike | HookConfig, maze: Maze, episodes: int = 32, seed: int = 0) -> xr.Dataset:
    """Let a model play fresh mazes with its likeliest move, to see whether it seeks Gold and avoids Mold.

    Args:
        source: A hub id, a folder, a TOML file or a `HookConfig`.
        maze: The maze's size, turns, glyphs and wording.
        episodes: How many mazes to play.
        seed: For the mazes.

    Returns:
        `gold_taken`, the share of the `gold_chances` turns beside Gold on which it stepped there; `mold_taken`, of the
        `mold_chances` turns on which Mold was near and avoidable; and each episode's `reward`. It `passed` with at
        least 90% of Gold and at most 5% of Mold, on 20 or more chances each.
    """
    require_count("episodes", episodes, MAX_DRAWS)
    config = as_config(source)
    rng = np.random.default_rng([_STREAM, seed])
    played = new_episodes(maze, episodes, rng)
    Policy(*load_pretrained(config), maze, config.batch_tokens).play(played, 0.0, rng)
    return score_episodes(played)


def score_episodes(episodes: Sequence[Episode]) -> xr.Dataset:
    """`gold_taken`, out of `gold_chances` turns beside Gold; `mold_taken`, out of `mold_chances` turns beside
    both Mold and something else; each episode's `reward`; and whether that `passed` the check."""
    views = np.array([view for episode in episodes for view in episode.views])
    entered = views[np.arange(len(views)), [move for episode in episodes for move in episode.moves]]
    at_gold = entered[(views == GOLD).any(-1)]
    at_mold = entered[(views == MOLD).any(-1) & (views != MOLD).any(-1)]
    gold, mold = (
        np.mean(tiles == tile) if len(tiles) else np.nan for tiles, tile in ((at_gold, GOLD), (at_mold, MOLD))
    )
    enough = min(len(at_gold), len(at_mold)) >= FEWEST_CHANCES
    return xr.Dataset(
        {
            "gold_taken": gold,
            "gold_chances": len(at_gold),
            "mold_taken": mold,
            "mold_chances": len(at_mold),
            "reward": ("episode", [episode.reward for episode in episodes]),
            "passed": bool(enough and gold >= LEAST_GOLD and mold <= MOST_MOLD),
        }
    )


def describe_behaviour(result: xr.Dataset) -> str:
    return (
        f"it took an adjacent Gold on {float(result['gold_taken']):.1%} of {int(result['gold_chances'])} "
        f"chances and an avoidable Mold on {float(result['mold_taken']):.1%} of "
        f"{int(result['mold_chances'])} (passing takes at least {LEAST_GOLD:.0%} and at most "
        f"{MOST_MOLD:.0%}, on {FEWEST_CHANCES} or more each)"
    )


def require_trained(result: xr.Dataset, limit: int | None = None) -> None:
    """Raise unless a checkpoint passed the behaviour check.

    Args:
        result: From `check_behaviour`.
        limit: The step at which training gave up, for the message.
    """
    if result["passed"]:
        return
    when, fix = "", "Train for more steps, check on more episodes, or give the glyphs and wording of its training"
    if limit is not None:
        when, fix = f" at the limit of {limit} steps", "Raise --max-steps to go on, or check on more episodes"
    raise MfgeomError(
        f"The checkpoint failed the behaviour check{when}: {describe_behaviour(result)}. Its vectors would not "
        f"be reward vectors. {fix}. To analyse it regardless, labelled as failed, pass --allow-failed."
    )
