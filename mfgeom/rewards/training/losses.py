"""The training losses, as pure functions of the four moves' log-probabilities."""

import einops
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mfgeom.rewards.mazes.maze import REWARDS, TILES

Moves = Float[Tensor, "*turn 4"]
Views = Int[Tensor, "*turn 4"]
PerTurn = Float[Tensor, "*turn"]


def best_moves(views: Views) -> Bool[Tensor, "*turn 4"]:
    """The teacher, which sees only what the model sees: the neighbours that pay most."""
    pay = torch.tensor(REWARDS)[views]
    return pay == pay.amax(-1, keepdim=True)


def imitation(scores: Moves, wanted: Bool[Tensor, "*turn 4"]) -> PerTurn:
    """Cross-entropy over the four letters, toward an even choice among the wanted moves."""
    return -(scores.log_softmax(-1) * wanted).sum(-1) / wanted.sum(-1)


def advantages(rewards: Float[Tensor, " episode"], rollouts: int) -> Float[Tensor, " episode"]:
    """Each return minus its group's mean. Dr. GRPO does not divide by the group's spread."""
    groups = einops.rearrange(rewards, "(maze rollout) -> maze rollout", rollout=rollouts)
    return einops.rearrange(groups - groups.mean(-1, keepdim=True), "maze rollout -> (maze rollout)")


def clipped_surrogate(log_ratio: PerTurn, advantage: PerTurn) -> PerTurn:
    """PPO's loss with the ratio clipped to 0.8 to 1.2, and capped at three times a negative advantage."""
    ratio = log_ratio.clamp(-20, 20).exp()
    loss = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2))
    return torch.where(advantage < 0, torch.minimum(loss, -3 * advantage), loss)


def equalised_entropy(scores: Moves, views: Views) -> PerTurn:
    """The entropy among moves that lead to the same tile, summed over tiles.

    It works against a favourite letter without working against a favourite tile.
    """
    alike = torch.stack([views == tile for tile in range(len(TILES))], dim=-2)
    within = einops.rearrange(scores, "... move -> ... 1 move").masked_fill(~alike, -1e9).log_softmax(-1)
    return -(within.exp() * within * alike).sum((-2, -1))
