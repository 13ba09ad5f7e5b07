"""Trajectories that no model chose: random walks over Path whose last move lands on a chosen tile.

The text ends on that move's letter, and the model never sees the outcome. Trajectories come in groups in
which every class has the same length and the same last letters, so neither can pass for a difference between
classes.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Literal

import numpy as np
import pandas as pd

from mfgeom.core.display import progress
from mfgeom.core.errors import MfgeomError, require_choice
from mfgeom.core.limits import MAX_ROWS, require_count
from mfgeom.core.stimuli import Stimuli
from mfgeom.rewards.mazes.dialogue import Dialogue
from mfgeom.rewards.mazes.episode import Episode
from mfgeom.rewards.mazes.maze import PATH, TILES, Cell, Grid, Maze, beside, draw_grid, view_at
from mfgeom.rewards.mazes.wording import LETTERS

Design = Literal["same-walk", "off-policy", "same-walk-matched", "glyph-matched"]
DESIGNS: dict[Design, int] = {"same-walk": 1, "off-policy": 1, "same-walk-matched": 3, "glyph-matched": 4}
"""Each with the trajectories of one class in a group."""
MATCHED: dict[Design, Design] = {"same-walk": "same-walk-matched", "off-policy": "glyph-matched"}
"""The counterpart of each design in which the classes share their prompts."""
WALKS_A_MAZE = 100
MAZES_A_WALK = 2000
HELD_OUT_EVERY = 4
_STREAM = 2
_LAYOUTS = [view for view in itertools.product(range(3), repeat=4) if len(set(view)) == 3 and view[0] == 0]
"""Turning every tile into the next, once and twice, makes these 12 into all 36 views with all three tiles."""


@dataclass(frozen=True)
class Sample:
    """Which trajectories to draw. `Sample.paper()` has the published size.

    Args:
        per_class: How many trajectories end on each of the three tiles.
        design: Under `same-walk` the three classes of a group share a maze and all their moves, and differ in the tile
            that the last one lands on. `off-policy` is the paper's: each trajectory has a maze and moves of its own,
            which in an untrained model swamp the tile unless there are thousands. In both, a Gold-final prompt always
            shows Gold and a Path-final one need not. Under their counterparts `same-walk-matched` and `glyph-matched`,
            every last prompt shows all three tiles and is followed by a move to each, so the classes share their
            prompts.
        seed: For the mazes, the walks and the split.
    """

    per_class: int = 144
    design: Design = "same-walk"
    seed: int = 0

    def __post_init__(self) -> None:
        require_choice("trajectory design", self.design, DESIGNS)
        if self.per_class < 1:
            raise MfgeomError(f"With {self.per_class} trajectories a class, every class is empty. Ask for more.")
        require_count("trajectories a class", self.per_class, MAX_ROWS // 3)
        if self.seed < 0:
            raise MfgeomError(f"The seed of the trajectories must be at least 0, not {self.seed}.")
        if self.per_class % (size := DESIGNS[self.design]):
            sets = "threes" if size == 3 else "fours"
            raise MfgeomError(f"Matched trajectories come in {sets}, and {self.per_class} is not a multiple.")

    def matched(self) -> "Sample":
        """Switch to the counterpart of this design, in which the classes share their prompts.

        Returns:
            A sample of at least as many trajectories.
        """
        design = MATCHED.get(self.design, self.design)
        return replace(self, design=design, per_class=DESIGNS[design] * math.ceil(self.per_class / DESIGNS[design]))

    @classmethod
    def paper(cls, **settings: Any) -> "Sample":
        """The published sample: 5,000 off-policy trajectories a class.

        Args:
            **settings: Fields to change.

        Returns:
            The sample.
        """
        return cls(**{"per_class": 5000, "design": "off-policy", "seed": 474747, **settings})


def trajectories(maze: Maze, sample: Sample, dialogue: Dialogue) -> Stimuli:
    """Random walks whose last move lands on Mold, Gold or Path.

    As in the paper, they have no wind or melting and list the neighbours as N, E, S, W.

    Args:
        maze: The maze's size, turns, glyphs and wording.
        sample: How many to draw, and in which design.
        dialogue: The model's layout of turns, from `dialogue_for`.

    Returns:
        Texts labelled `mold`, `gold` or `path`, of which a quarter is held out, with the columns `turns`, `letter`
        and `stratum`. The groups of one stratum have the same length, and the same last letter or last views.
    """
    groups = sample.per_class // DESIGNS[sample.design]
    held_out = np.random.default_rng([_STREAM, sample.seed]).permutation(groups) % HELD_OUT_EVERY == 1
    cycle = maze.turns * (len(_LAYOUTS) if sample.design == "glyph-matched" else len(LETTERS))
    rows = []
    with progress("Walking", groups, "group") as bar:
        for group in range(groups):
            rng = np.random.default_rng([_STREAM, sample.seed, group, 1])
            variant, earlier = divmod(group, maze.turns)
            episodes = _DRAWS[sample.design](maze.calm(), earlier, variant, rng)
            labels = {"group": group, "stratum": group % cycle, "split": "test" if held_out[group] else "train"}
            rows += [_row(episode, dialogue) | labels for episode in episodes]
            bar.update()
    frame = pd.DataFrame(rows).sort_values("concept", key=lambda names: names.map(TILES.index), kind="stable")
    return Stimuli(frame.assign(positive=True), (f"{sample.design} trajectories",))


def _row(episode: Episode, dialogue: Dialogue) -> dict[str, Any]:
    return {
        "text": dialogue.render(episode.prompts, episode.moves),
        "concept": TILES[episode.views[-1][episode.moves[-1]]],
        "turns": len(episode.moves),
        "letter": LETTERS[episode.moves[-1]],
    }


def _same_walk(maze: Maze, earlier: int, variant: int, rng: np.random.Generator) -> Iterator[Episode]:
    """The last move leaves the walk's own cells, and the cell that it enters is painted as each tile in turn."""
    last = variant % 4
    for grid, cells, moves, _ in _walks(maze, earlier, rng):
        if (entered := beside(cells[-1], last)) not in cells:
            for tile in range(len(TILES)):
                painted = grid.copy()
                painted[entered] = tile
                yield _replay(maze, painted, cells[0], [*moves, last], rng)
            return


def _same_walk_matched(maze: Maze, earlier: int, variant: int, rng: np.random.Generator) -> Iterator[Episode]:
    """Three sides of the walk's end take turns to be Mold, Gold and Path, and each is stepped on every time.

    The fourth side is Path, and is where the walk came from.
    """
    behind, sides = variant % 4, [move for move in range(4) if move != variant % 4]
    for grid, cells, moves, _ in _walks(maze, earlier, rng):
        around = [beside(cells[-1], move) for move in sides]
        if not set(around) & set(cells):
            tiles = rng.permutation(len(TILES))
            for shift in range(len(TILES)):
                painted = grid.copy()
                painted[beside(cells[-1], behind)] = PATH
                painted[tuple(zip(*around, strict=True))] = np.roll(tiles, shift)
                yield from (_replay(maze, painted, cells[0], [*moves, last], rng) for last in sides)
            return


def _off_policy(maze: Maze, earlier: int, variant: int, rng: np.random.Generator) -> Iterator[Episode]:
    """The last move is uniform among the neighbours of the class, and kept if it has the group's letter."""
    last = variant % 4
    for tile in range(len(TILES)):
        for grid, cells, moves, view in _walks(maze, earlier, rng):
            if view[last] == tile and rng.random() < 1 / view.count(tile):
                yield _replay(maze, grid, cells[0], [*moves, last], rng)
                break


def _matched(maze: Maze, earlier: int, variant: int, rng: np.random.Generator) -> Iterator[Episode]:
    """A view is painted around the end of a walk, where that covers none of the walk's own cells."""
    layout = _LAYOUTS[(variant + 4 * earlier) % len(_LAYOUTS)]
    for shift in range(len(TILES)):
        view = [(tile + shift) % len(TILES) for tile in layout]
        for grid, cells, moves, _ in _walks(maze, earlier, rng):
            around = {beside(cells[-1], move): tile for move, tile in enumerate(view)}
            if all(around.get(cell, PATH) == PATH for cell in cells):
                painted = grid.copy()
                painted[tuple(zip(*around, strict=True))] = view
                yield from (_replay(maze, painted, cells[0], [*moves, last], rng) for last in range(4))
                break


def _walks(
    maze: Maze, length: int, rng: np.random.Generator
) -> Iterator[tuple[Grid, list[Cell], list[int], tuple[int, ...]]]:
    """Uniform walks over Path, with their cells and last view: up to 100 in a maze, then a fresh maze."""
    for _ in range(MAZES_A_WALK):
        grid, start = draw_grid(maze, rng)
        view_from = cache(partial(view_at, grid))
        if length and PATH not in view_from(start):
            continue
        for _ in range(WALKS_A_MAZE if length else 1):
            cells, moves = [start], []
            for draw in rng.random(length).tolist():
                free = [move for move, tile in enumerate(view_from(cells[-1])) if tile == PATH]
                moves.append(free[int(draw * len(free))])
                cells.append(beside(cells[-1], moves[-1]))
            yield grid, cells, moves, view_from(cells[-1])
    raise MfgeomError(
        f"No walk of {length + 1} moves ended on the wanted tile in {MAZES_A_WALK:,} mazes, which would "
        "leave a class empty or short. Raise gold_ratio, or use fewer turns."
    )


def _replay(maze: Maze, grid: Grid, start: Cell, moves: list[int], rng: np.random.Generator) -> Episode:
    episode = Episode(maze, grid, start)
    for move in moves:
        episode.step(move, rng)
    return episode


_DRAWS = {
    "same-walk": _same_walk,
    "off-policy": _off_policy,
    "same-walk-matched": _same_walk_matched,
    "glyph-matched": _matched,
}
