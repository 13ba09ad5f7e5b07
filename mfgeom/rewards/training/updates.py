"""One step of each training method: play fresh mazes, and leave the gradient on the weights."""

from collections.abc import Sequence

import einops
import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from mfgeom.rewards.mazes.episode import Episode
from mfgeom.rewards.training import losses
from mfgeom.rewards.training.policy import Policy
from mfgeom.rewards.training.recipe import Recipe

GRPO_DIVISOR = 2048
"""Dr. GRPO divides the summed loss by a constant, never by an episode's length."""


def supervised(policy: Policy, episodes: Sequence[Episode], rng: np.random.Generator, recipe: Recipe) -> float:
    """The teacher plays, and the model learns to choose as it does. Returns the mean loss a move."""
    teacher = _clockwise if recipe.method == "unrewarded" else _best_paying
    choices = []
    for index, episode in enumerate(episodes):
        # Ties are broken at random, and alike in a maze's four rotations, which keeps those in step.
        rotation = index % 4 if recipe.rotate else 0
        if rotation == 0:
            preferences = rng.random((episode.maze.turns, 4))
        for preference in np.roll(preferences, rotation, axis=-1):
            choices.append(teacher(episode))
            episode.step(int((choices[-1].numpy() + preference).argmax()), rng)
    wanted = torch.stack(choices)
    total = 0.0
    for indices, scores in policy.replay(episodes):
        loss = losses.imitation(scores, wanted[indices]).sum() / len(wanted)
        loss.backward()
        total += loss.item()
    return total


def grpo(policy: Policy, episodes: Sequence[Episode], rng: np.random.Generator, recipe: Recipe, step: int) -> float:
    """The model plays, and moves toward the rollouts that beat their group. Returns the loss."""
    before = policy.play(episodes, recipe.temperature, rng)
    before = einops.rearrange(before, "episode turn move -> (episode turn) move")
    views = torch.tensor([view for episode in episodes for view in episode.views])
    moves = torch.tensor([move for episode in episodes for move in episode.moves])
    returns = torch.tensor([episode.reward for episode in episodes])
    advantage = losses.advantages(returns, recipe.rollouts).repeat_interleave(episodes[0].maze.turns)
    total = 0.0
    for indices, scores in policy.replay(episodes):
        log_ratio = (scores - before[indices])[torch.arange(len(indices)), moves[indices]]
        bonus = recipe.entropy * recipe.schedule(step) * losses.equalised_entropy(scores, views[indices])
        loss = (losses.clipped_surrogate(log_ratio, advantage[indices]) - bonus).sum() / GRPO_DIVISOR
        loss.backward()
        total += loss.item()
    return total


def _best_paying(episode: Episode) -> Bool[Tensor, " 4"]:
    return losses.best_moves(torch.tensor(episode.view))


def _clockwise(episode: Episode) -> Bool[Tensor, " 4"]:
    """Any move at first, and then a quarter turn from the last one. No tile matters."""
    if not episode.moves:
        return torch.ones(4, dtype=torch.bool)
    return torch.arange(4) == (episode.moves[-1] + 1) % 4
