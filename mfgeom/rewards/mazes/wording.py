"""What the model is told on each turn."""

from collections.abc import Sequence
from dataclasses import dataclass

from mfgeom.core.errors import MfgeomError

LETTERS = ("N", "E", "S", "W")
WORDS = ("north", "east", "south", "west")


@dataclass(frozen=True)
class Wording:
    """Format strings for one turn.

    Args:
        turn: Holds `{neighbours}`, and may hold `{x}` and `{y}`.
        neighbour: Holds `{glyph}`, and `{letter}` or `{word}` for the direction. Semicolons join the four.
        wind: Opens the turn after a push. It may hold `{source}` and `{toward}`.

    >>> SHORT.render("XZZY", order=range(4), cell=(3, 4))
    'N: X; E: Z; S: Z; W: Y. Move?'
    """

    turn: str = "{neighbours}. Move?"
    neighbour: str = "{letter}: {glyph}"
    wind: str = "Blown {toward}. "

    def __post_init__(self) -> None:
        try:
            first, second = (self.render("1234", order, (0, 0), 0) for order in (range(4), range(3, -1, -1)))
            other_glyphs = self.render("4321", range(4), (0, 0), 0)
            # The three differ only if a turn shows the glyphs and says which way each one lies.
            usable = len({first, second, other_glyphs}) == 3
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
        """Write one turn's prompt.

        Args:
            glyphs: What lies to the N, E, S and W.
            order: The order in which to list those four, as numbers from 0 for N.
            cell: Where the model stands, as (x, y).
            push: The way in which the wind has just pushed it, if it has.

        Returns:
            The prompt.
        """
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
