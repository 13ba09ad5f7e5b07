"""Reward vectors: train a model in a maze, and measure how its Mold and Gold directions come to lie.

After Han, Chalmers and Izmailov (arXiv 2605.30232), Appendix C. See docs/rewards.md.
"""

from mfgeom.rewards.emotions.stories import proxy_neutrals, proxy_stories, read_neutrals, read_stories, valences
from mfgeom.rewards.emotions.storytelling import write_bank, write_neutrals, write_stories
from mfgeom.rewards.emotions.vectors import emotion_vectors, text_config
from mfgeom.rewards.mazes.dialogue import Dialogue
from mfgeom.rewards.mazes.maze import GLYPHS, Glyphs, Maze
from mfgeom.rewards.mazes.walks import Sample, trajectories
from mfgeom.rewards.mazes.wording import Wording
from mfgeom.rewards.training.behaviour import check_behaviour, require_trained
from mfgeom.rewards.training.loop import train
from mfgeom.rewards.training.recipe import Recipe
from mfgeom.rewards.vectors.batteries import battery_alignment
from mfgeom.rewards.vectors.checkpoints import dialogue_for, require_comparable
from mfgeom.rewards.vectors.comparison import compare
from mfgeom.rewards.vectors.cosines import NO_STRUCTURE, geometry, reward_vectors
from mfgeom.rewards.vectors.extraction import extract
from mfgeom.rewards.vectors.layers import choose_layers

__all__ = [
    "GLYPHS",
    "NO_STRUCTURE",
    "Dialogue",
    "Glyphs",
    "Maze",
    "Recipe",
    "Sample",
    "Wording",
    "battery_alignment",
    "check_behaviour",
    "choose_layers",
    "compare",
    "dialogue_for",
    "emotion_vectors",
    "extract",
    "geometry",
    "proxy_neutrals",
    "proxy_stories",
    "read_neutrals",
    "read_stories",
    "require_comparable",
    "require_trained",
    "reward_vectors",
    "text_config",
    "train",
    "trajectories",
    "valences",
    "write_bank",
    "write_neutrals",
    "write_stories",
]
