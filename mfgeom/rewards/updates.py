"""One step of each training method: play fresh mazes, and leave the gradient on the weights."""

from collections.abc import Sequence

import numpy as np
import torch

from mfgeom.rewards import losses
from mfgeom.rewards.episode import Episode
from mfgeom.rewards.policy import Policy
from mfgeom.rewards.recipe import Recipe

GRPO_DIVISOR = 2048
"""Dr. GRPO divides the summed loss by a constant, never by an episode's length."""


def supervised(policy: Policy, episodes: Sequence[Episode], rng: np.random.Generator, recipe: Recipe) -> float:
    """The teacher plays, and the model learns to choose as it does. Returns the mean loss a move."""
    for index, episode in enumerate(episodes):
        # Ties are broken at random, and alike in a maze's four rotations, which keeps those in step.
        rotation = index % 4 if recipe.rotate else 0
        if rotation == 0:
            preferences = rng.random((episode.maze.turns, 4))
        for preference in np.roll(preferences, rotation, axis=-1):
            best = losses.best_moves(torch.tensor(episode.view)).numpy()
            episode.step(int((best + preference).argmax()), rng)
    views = torch.tensor([episode.views for episode in episodes])
    total = 0.0
    for indices, scores in policy.replay(episodes):
        loss = losses.imitation(scores, views[indices]).sum() / views[..., 0].numel()
        loss.backward()
        total += loss.item()
    return total


def grpo(policy: Policy, episodes: Sequence[Episode], rng: np.random.Generator, recipe: Recipe, step: int) -> float:
    """The model plays, and moves toward the rollouts that beat their group. Returns the loss."""
    before = policy.play(episodes, recipe.temperature, rng)
    views = torch.tensor([episode.views for episode in episodes])
    moves = torch.tensor([episode.moves for episode in episodes])
    returns = torch.tensor([episode.reward for episode in episodes])
    advantage = losses.advantages(returns, recipe.rollouts)[:, None].expand_as(moves)
    total = 0.0
    for indices, scores in policy.replay(episodes):
        log_ratio = (scores - before[indices]).gather(-1, moves[indices, :, None])[..., 0]
        bonus = recipe.entropy * recipe.schedule(step) * losses.equalised_entropy(scores, views[indices])
        loss = (losses.clipped_surrogate(log_ratio, advantage[indices]) - bonus).sum() / GRPO_DIVISOR
        loss.backward()
        total += loss.item()
    return total
