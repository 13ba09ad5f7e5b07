"""How a model is trained."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from mfgeom.core.errors import MfgeomError, require_choice

Method = Literal["supervised", "grpo", "unrewarded"]
METHODS = get_args(Method)


@dataclass(frozen=True)
class Recipe:
    """How a model is trained in the maze.

    `Recipe.small(method)` suits a 135M model on a CPU, and `Recipe.paper(method)` a 4B model on a GPU.

    Args:
        method: `supervised` imitates a teacher. `grpo` is Dr. GRPO, which learns from rewards alone. `unrewarded` is
            the control: it imitates a teacher that turns clockwise at every move, whatever the tiles.
        steps: How many steps of the optimiser to take.
        mazes: Fresh mazes in each step.
        rollouts: Episodes in each maze.
        rotate: Show each maze in its four rotations. Every letter is then right equally often in a step, so that a
            small batch teaches the glyphs instead of swinging between favourite letters.
        learning_rate: AdamW's.
        rank: LoRA's rank, on every linear layer and with an alpha of twice the rank. None trains all weights.
        temperature: At which Dr. GRPO's rollouts choose their moves.
        entropy: The weight of Dr. GRPO's equalised entropy bonus.
        warmup_steps: The steps over which the learning rate and the entropy bonus rise to their full size.
        decay_steps: The step at which a cosine decay takes the learning rate and the entropy bonus to zero.
        seed: For the mazes, the rollouts and LoRA's first weights.
    """

    method: Method = "supervised"
    steps: int = 50
    mazes: int = 4
    rollouts: int = 1
    rotate: bool = True
    learning_rate: float = 1e-3
    rank: int | None = 8
    temperature: float = 0.7
    entropy: float = 0.0
    warmup_steps: int = 0
    decay_steps: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        require_choice("training method", self.method, METHODS)
        least = {"steps": 1, "mazes": 1, "rollouts": 2 if self.method == "grpo" else 1, "rank": 1}
        least |= {"warmup_steps": 0, "decay_steps": self.steps, "seed": 0, "entropy": 0}
        for name, bound in least.items():
            if (value := getattr(self, name)) is not None and not bound <= value < math.inf:
                raise MfgeomError(f"The recipe's {name} must be at least {bound}, not {value}.")
        for name in ("learning_rate", "temperature"):
            if not 0 < getattr(self, name) < math.inf:
                raise MfgeomError(f"The recipe's {name} must be above 0, not {getattr(self, name)}.")

    @classmethod
    def small(cls, method: Method = "supervised", full: bool = False, **settings: Any) -> "Recipe":
        """A recipe that suits a 135M model on a CPU.

        Args:
            method: How to train: see the field `method`.
            full: Train all weights instead of LoRA's.
            **settings: Fields to change.

        Returns:
            The recipe.
        """
        recipe = cls("grpo", 50, rollouts=32, entropy=2.0) if method == "grpo" else cls(method)
        if full:
            recipe = replace(recipe, rank=None, learning_rate=5e-5)
        return replace(recipe, **settings)

    @classmethod
    def paper(cls, method: Method = "grpo", full: bool = False, **settings: Any) -> "Recipe":
        """The published recipe, for a 4B model on a GPU.

        Args:
            method: How to train: see the field `method`.
            full: Train all weights instead of LoRA's.
            **settings: Fields to change.

        Returns:
            The recipe.
        """
        if method == "grpo":
            mazes, rollouts = (32, 32) if full else (8, 64)
            recipe = cls(method, 95, mazes, rollouts, False, 3e-6, entropy=0.01, decay_steps=500)
        else:
            steps, rate = (3125, 1e-5) if full else (9375, 2e-5)
            recipe = cls(method, steps, 16, 1, False, rate, warmup_steps=steps // 10, decay_steps=steps)
        return replace(recipe, **{"rank": None if full else 32, **settings})

    def control(self) -> "Recipe":
        """As many steps, on the same mazes and with the same optimiser, at a task with no reward.

        Returns:
            This recipe with the method `unrewarded`.
        """
        return replace(self, method="unrewarded", rollouts=1, entropy=0.0)

    def schedule(self, step: int) -> float:
        """Scale the learning rate and the entropy bonus, by the warm-up and the decay.

        Args:
            step: The step, counted from 0.

        Returns:
            A factor from 0 to 1.
        """
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        if self.decay_steps is None:
            return 1.0
        return (1 + math.cos(math.pi * (step - self.warmup_steps) / (self.decay_steps - self.warmup_steps))) / 2
