"""Reward vectors: train a model in a maze, and measure how its Mold and Gold directions come to lie.

After Han, Chalmers and Izmailov (arXiv 2605.30232), Appendix C. See docs/rewards.md.
"""

from mfgeom.rewards.batteries import battery_alignment
from mfgeom.rewards.behaviour import check_behaviour, require_trained
from mfgeom.rewards.checkpoints import dialogue_for, require_comparable
from mfgeom.rewards.comparison import compare
from mfgeom.rewards.cosines import NO_STRUCTURE, geometry, reward_vectors
from mfgeom.rewards.dialogue import Dialogue
from mfgeom.rewards.emotions import emotion_vectors, text_config
from mfgeom.rewards.extraction import extract
from mfgeom.rewards.layers import choose_layers
from mfgeom.rewards.maze import GLYPHS, Glyphs, Maze
from mfgeom.rewards.recipe import Recipe
from mfgeom.rewards.stories import proxy_neutrals, proxy_stories, read_neutrals, read_stories, valences
from mfgeom.rewards.storytelling import write_bank, write_neutrals, write_stories
from mfgeom.rewards.training import train
from mfgeom.rewards.walks import Sample, trajectories
from mfgeom.rewards.wording import Wording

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
