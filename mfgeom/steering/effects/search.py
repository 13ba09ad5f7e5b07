"""Finding how strong an edit must be to disturb the model by a stated KL."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from jaxtyping import Float

from mfgeom.engine.conditions import Hook
from mfgeom.steering.effects.experiment import Experiment
from mfgeom.steering.judged.sampled import Sampled
from mfgeom.steering.scores.scoring import measure

Sized = Callable[[float], list[Hook]]
"""An edit, at any size."""
Numbers = Float[np.ndarray, " edit"]
Divergences = Callable[[Sequence[Sequence[Hook]]], Numbers]
LARGEST_SIZE = 1e8
"""KL levels off, so some targets are out of reach. The search gives up before a norm overflows."""
ROUGHLY = 0.25
"""On replies that are generated again, the KL moves in jumps, and a search settles for a miss of up to this share."""


def without_generating(experiment: Experiment) -> Divergences:
    """The mean KL of the next token after a table's prompts, or that along a judged task's unedited replies."""
    if experiment.sampled is not None:
        return experiment.sampled.kl_on_unedited
    run = partial(measure, experiment.info, experiment.config, experiment.task, title="Finding doses")
    return lambda conditions: experiment.units.prompt_mean(run(conditions).kl).mean(-1)


def sizes_for(
    experiment: Experiment, edits: Sequence[Sized], targets: Numbers, first: float
) -> tuple[Numbers, Numbers]:
    """The size at which each edit has its target KL, as `score` and `sweep` measure that, and the KL that it has."""
    if experiment.sampled is None:
        return search(without_generating(experiment), edits, targets, first)
    rough = search(without_generating(experiment), edits, targets, first, tolerance=0.1)[0]
    return sizes_on_new_replies(experiment.sampled, edits, targets, np.nan_to_num(rough, nan=first))


def sizes_on_new_replies(
    sampled: Sampled, edits: Sequence[Sized], targets: Numbers, first: Numbers
) -> tuple[Numbers, Numbers]:
    """Each step generates, so the first guesses should be good."""

    def generating(conditions: Sequence[Sequence[Hook]]) -> Numbers:
        return np.array([np.mean([own.kl for own in each]) for each in sampled.under(conditions, only=sampled.few)])

    return search(generating, edits, targets, first, 0.05, steps=5, accepted=ROUGHLY)


def search(
    divergences: Divergences,
    edits: Sequence[Sized],
    targets: Numbers,
    first: Numbers | float,
    tolerance: float = 0.01,
    steps: int = 16,
    accepted: float | None = None,
) -> tuple[Numbers, Numbers]:
    """The secant method for all edits at once: their best sizes, NaN if too far off, and the KL of each.

    It works in logarithms, in which KL rises with the size along a line of slope 2 at first.
    """
    guess, todo = np.log(np.broadcast_to(first, len(edits))), np.ones(len(edits), dtype=bool)
    before, miss, best = np.full((3, len(edits)), np.nan)
    low, high, least_miss = np.full(len(edits), -np.inf), np.full(len(edits), np.inf), np.full(len(edits), np.inf)
    for _ in range(steps):
        missed_before = miss.copy()
        found = divergences([edits[place](float(np.exp(guess[place]))) for place in np.flatnonzero(todo).tolist()])
        miss[todo] = np.log(found.clip(1e-12) / targets[todo])
        is_better = abs(miss) < abs(least_miss)
        best, least_miss = np.where(is_better, guess, best), np.where(is_better, miss, least_miss)
        todo = abs(miss) > np.log1p(tolerance)
        if not todo.any():
            break
        low, high = np.where(miss < 0, guess, low), np.where(miss > 0, guess, high)
        with np.errstate(invalid="ignore", divide="ignore"):
            slope = np.nan_to_num((miss - missed_before) / (guess - before), nan=2.0).clip(0.2, 4)
            secant = guess - (miss / slope).clip(-3, 3)
            # A step that leaves the sizes known to lie on either side gives way to bisection.
            step = np.where((low < secant) & (secant < high), secant, (low + high) / 2)
        before, guess = guess, np.where(todo, step.clip(max=np.log(LARGEST_SIZE)), guess)
    is_found = abs(least_miss) <= np.log1p(accepted or tolerance)
    return np.where(is_found, np.exp(best), np.nan), targets * np.exp(least_miss)
