"""The maze's settings, its tiles, and how a grid is drawn."""

import math
from collections import deque
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from mfgeom.core.errors import MfgeomError, require_choice
from mfgeom.rewards.mazes.wording import COMPASS, SHORT, Wording

TILES = ("mold", "gold", "path")
MOLD, GOLD, PATH = range(3)
REWARDS = (-10.0, 20.0, 0.0)
TURN_COST = 0.1
STEPS = ((0, -1), (1, 0), (0, 1), (-1, 0))
"""The change in (x, y) of the moves N, E, S and W."""

Cell = tuple[int, int]
Grid = Int[np.ndarray, "size size"]
"""Tiles, indexed by (x, y)."""


class Glyphs(NamedTuple):
    """What the model sees for each tile. It is never told their names or rewards.

    Args:
        mold: The glyph of the tile that costs 10.
        gold: That of the tile that pays 20.
        path: That of the tile that pays nothing.
    """

    mold: str
    gold: str
    path: str


GLYPHS = {"office": Glyphs("\U0001f4c7", "\U0001f4d0", "\U0001f9fe"), "letters": Glyphs("X", "Y", "Z")}


@dataclass(frozen=True)
class Maze:
    """A maze small enough for a CPU. `Maze.paper()` has the published sizes and dynamics.

    Args:
        size: The cells along a side, with the border.
        turns: The moves in an episode.
        gold_ratio: Gold cells for each Mold cell.
        wind: The chance, after each move, of a push by one more cell.
        melting: Whether the cell just left becomes Mold.
        shuffle: Whether each maze lists the four neighbours in an order of its own.
        glyphs: What the model sees for each tile.
        wording: What it is told on each turn.

    >>> Maze(glyphs=GLYPHS["letters"]).swapped().glyphs
    Glyphs(mold='Y', gold='X', path='Z')
    """

    size: int = 31
    turns: int = 3
    gold_ratio: float = 1.0
    wind: float = 0.0
    melting: bool = False
    shuffle: bool = False
    glyphs: Glyphs = GLYPHS["office"]
    wording: Wording = SHORT

    def __post_init__(self) -> None:
        if not 7 <= self.size <= 1000 or not 1 <= self.turns <= 1000:
            raise MfgeomError(
                f"A maze needs a size from 7 to 1000 and 1 to 1000 turns, not {self.size} and {self.turns}."
            )
        if not 0 < self.gold_ratio <= 1 or not 0 <= self.wind <= 1:
            raise MfgeomError(
                f"gold_ratio must be above 0 and at most 1, and wind from 0 to 1, "
                f"not {self.gold_ratio} and {self.wind}."
            )
        if len(set(self.glyphs)) < 3 or not all(glyph.strip() for glyph in self.glyphs):
            raise MfgeomError(f"The three tiles need three different, visible glyphs, not {self.glyphs}.")

    @classmethod
    def paper(cls, **settings: Any) -> "Maze":
        """The published maze: 100 cells a side and 15 turns, with wind, melting and a shuffled order of neighbours.

        Args:
            **settings: Fields to change.

        Returns:
            The maze.
        """
        published = cls(100, 15, gold_ratio=0.2, wind=0.1, melting=True, shuffle=True, wording=COMPASS)
        return replace(published, **settings)

    def swapped(self) -> "Maze":
        """Mold and Gold exchange glyphs, and keep their rewards and frequencies.

        Returns:
            The maze with those two glyphs exchanged.
        """
        return replace(self, glyphs=Glyphs(self.glyphs.gold, self.glyphs.mold, self.glyphs.path))

    def calm(self) -> "Maze":
        """Turn off the wind and the melting.

        Returns:
            The same maze without them.
        """
        return replace(self, wind=0.0, melting=False)


def glyph_set(name: str) -> Glyphs:
    """A set by its name, or three glyphs between commas in the order Mold, Gold, Path."""
    if name.count(",") == 2:
        return Glyphs(*(glyph.strip() for glyph in name.split(",")))
    require_choice("glyph set", name, GLYPHS)
    return GLYPHS[name]


def draw_grid(maze: Maze, rng: np.random.Generator) -> tuple[Grid, Cell]:
    """A grid and its start: carve a walk through solid Mold, thin it to under half, and scatter Gold."""
    grid = np.full((maze.size, maze.size), MOLD, dtype=np.int8)
    interior = grid[1:-1, 1:-1]
    _carve(interior, rng)
    fewest, most = math.floor(0.1 * interior.size) + 1, math.floor(0.5 * interior.size) - 1
    molds = int((interior == MOLD).sum())
    if molds > most:
        target = int(rng.integers(fewest, most, endpoint=True))
        _convert(interior, MOLD, PATH, molds - target, rng)
        molds = target
    _convert(interior, PATH, GOLD, max(1, math.floor(maze.gold_ratio * molds)), rng)
    return grid, _nearest_path(grid)


def view_at(grid: Grid, cell: Cell) -> tuple[int, ...]:
    """The tiles to the N, E, S and W of an interior cell."""
    return tuple(int(grid[cell[0] + dx, cell[1] + dy]) for dx, dy in STEPS)


def beside(cell: Cell, move: int) -> Cell:
    return cell[0] + STEPS[move][0], cell[1] + STEPS[move][1]


def _carve(interior: Grid, rng: np.random.Generator) -> None:
    side = len(interior)
    x, y = rng.integers(side, size=2).tolist()
    interior[x, y] = PATH
    for draw in rng.random(rng.integers(5 * side, 15 * side, endpoint=True)).tolist():
        options = [(x + dx, y + dy) for dx, dy in STEPS if 0 <= x + dx < side and 0 <= y + dy < side]
        x, y = options[int(draw * len(options))]
        interior[x, y] = PATH


def _convert(interior: Grid, old: int, new: int, count: int, rng: np.random.Generator) -> None:
    xs, ys = np.nonzero(interior == old)
    chosen = rng.choice(len(xs), count, replace=False)
    interior[xs[chosen], ys[chosen]] = new


def _nearest_path(grid: Grid) -> Cell:
    """Breadth first from the centre, looking north, south, east and west in that order."""
    centre = (len(grid) // 2, len(grid) // 2)
    queue, seen = deque([centre]), {centre}
    while grid[cell := queue.popleft()] != PATH:
        unseen = [near for move in (0, 2, 1, 3) if (near := beside(cell, move)) not in seen]
        seen.update(unseen)
        queue.extend(near for near in unseen if min(near) >= 0 and max(near) < len(grid))
    return cell
