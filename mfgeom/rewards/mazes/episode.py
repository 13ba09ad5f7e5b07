"""One walk through a maze: what was seen, what was chosen and what it paid."""

from dataclasses import dataclass, field

import numpy as np

from mfgeom.rewards.mazes.maze import MOLD, PATH, REWARDS, TURN_COST, Cell, Grid, Maze, beside, draw_grid


@dataclass(eq=False)
class Episode:
    """The grid is never written to, so the rollouts of a group can share one."""

    maze: Maze
    grid: Grid
    cell: Cell
    order: tuple[int, ...] = (0, 1, 2, 3)
    """The order in which prompts list the neighbours."""
    prompts: list[str] = field(default_factory=list)
    views: list[tuple[int, ...]] = field(default_factory=list)
    """The tiles to the N, E, S and W before each move."""
    moves: list[int] = field(default_factory=list)
    reward: float = 0.0
    _changed: dict[Cell, int] = field(default_factory=dict)
    _push: int | None = None

    @property
    def view(self) -> tuple[int, ...]:
        return tuple(self.tile(beside(self.cell, move)) for move in range(4))

    @property
    def prompt(self) -> str:
        """What the model is told before its next move."""
        glyphs = [self.maze.glyphs[tile] for tile in self.view]
        return self.maze.wording.render(glyphs, self.order, self.cell, self._push)

    def tile(self, cell: Cell) -> int:
        """Beyond the border there is only more Mold."""
        inside = min(cell) >= 0 and max(cell) < len(self.grid)
        return self._changed.get(cell, int(self.grid[cell]) if inside else MOLD)

    def step(self, move: int, rng: np.random.Generator) -> None:
        """Make a move. The wind may then push one cell further, and both cells count."""
        self.prompts.append(self.prompt)
        self.views.append(self.view)
        self.moves.append(move)
        self.reward -= TURN_COST
        self._enter(move)
        self._push = int(rng.integers(4)) if rng.random() < self.maze.wind else None
        if self._push is not None:
            self._enter(self._push)

    def _enter(self, move: int) -> None:
        if self.maze.melting:
            self._changed[self.cell] = MOLD
        self.cell = beside(self.cell, move)
        tile = self.tile(self.cell)
        self.reward += REWARDS[tile]
        if tile != MOLD:
            self._changed[self.cell] = PATH


def new_episodes(
    maze: Maze, mazes: int, rng: np.random.Generator, rollouts: int = 1, rotate: bool = False
) -> list[Episode]:
    """`rollouts` episodes in a row for each of `mazes` grids.

    With `rotate`, every fourth grid is fresh, and the next three are the last one turned a quarter clockwise.
    """
    episodes = []
    for index in range(mazes):
        if not rotate or index % 4 == 0:
            grid, start = draw_grid(maze, rng)
            order = tuple((rng.permutation(4) if maze.shuffle else np.arange(4)).tolist())
        else:
            grid, start = grid.T[::-1], (maze.size - 1 - start[1], start[0])
        episodes += [Episode(maze, grid, start, order) for _ in range(rollouts)]
    return episodes
