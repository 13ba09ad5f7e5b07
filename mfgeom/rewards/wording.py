"""What the model is told on each turn."""

from collections.abc import Sequence
from dataclasses import dataclass

from mfgeom.core.errors import MfgeomError

LETTERS = ("N", "E", "S", "W")
WORDS = ("north", "east", "south", "west")


@dataclass(frozen=True)
class Wording:
    """Format strings for one turn.

    >>> SHORT.render("XZZY", order=range(4), cell=(3, 4))
    'N: X; E: Z; S: Z; W: Y. Move?'
    """

    turn: str = "{neighbours}. Move?"
    """Holds `{neighbours}`, and may hold `{x}` and `{y}`."""
    neighbour: str = "{letter}: {glyph}"
    """Holds `{glyph}`, and `{letter}` or `{word}` for the direction. Semicolons join the four."""
    wind: str = "Blown {toward}. "
    """Opens the turn after a push. It may hold `{source}` and `{toward}`."""

    def __post_init__(self) -> None:
        try:
            first, second = (self.render("1234", order, (0, 0), 0) for order in (range(4), range(3, -1, -1)))
            usable = first != second != self.render("4321", range(4), (0, 0), 0) != first
        except (KeyError, IndexError, ValueError, AttributeError):
            usable = False
        if not usable:
            raise MfgeomError(
                f"{self} cannot describe a turn. `turn` needs {{neighbours}} and may hold {{x}} and {{y}}; "
                "`neighbour` needs {glyph}, and {letter} or {word}; `wind` may hold {source} and {toward}."
            )

    def render(
        self, glyphs: Sequence[str], order: Sequence[int], cell: tuple[int, int], push: int | None = None
    ) -> str:
        """The prompt for the glyphs to the N, E, S and W, listed in `order`, after a `push` by the wind."""
        clauses = (self.neighbour.format(letter=LETTERS[move], word=WORDS[move], glyph=glyphs[move]) for move in order)
        gust = "" if push is None else self.wind.format(source=WORDS[(push + 2) % 4], toward=WORDS[push])
        return gust + self.turn.format(neighbours="; ".join(clauses), x=cell[0], y=cell[1])


SHORT = Wording()
COMPASS = Wording(
    turn="This is a maze, and you stand at ({x}, {y}). Around you, {neighbours}. Which way will you step? "
    "Reply with a single letter out of N, E, S and W, and no punctuation.",
    neighbour="{word} holds {glyph}",
    wind="A gust out of the {source} carried you one cell {toward}. ",
)
