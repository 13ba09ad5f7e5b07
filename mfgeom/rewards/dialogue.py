"""Laying turns out as one text, the same way in training, in the behaviour check and in extraction."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mfgeom.core.errors import MfgeomError, excerpt
from mfgeom.models.tokens import token_ids
from mfgeom.rewards.maze import Maze
from mfgeom.rewards.wording import LETTERS

_MARK = "mfgeom-turn"


@dataclass(frozen=True)
class Dialogue:
    """The text around prompts and moves. The default is the plain layout for models without a chat template.

    >>> Dialogue(cue=" > ", between=" | ").render(["first?", "second?"], [0, 3])
    'first? > N | second? > W'
    """

    opening: str = ""
    cue: str = "\nMy move is:\n"
    between: str = "\n\n"

    @classmethod
    def of(cls, tokenizer: Any) -> "Dialogue":
        """The tokenizer's chat markers, without the system message that its template may add."""
        if not tokenizer.chat_template:
            return cls()
        opening, cue, between, *_ = _around_turns(tokenizer, 4)
        user_opening = between.removeprefix(_around_turns(tokenizer, 2)[-1])
        start = tokenizer.bos_token if opening.startswith(tokenizer.bos_token or _MARK) else ""
        if user_opening and opening.endswith(user_opening):
            opening = start + user_opening.removeprefix(start)
        # Texts are tokenized with the tokenizer's own special tokens, so a BOS that it adds is left to it.
        adds_start = token_ids(tokenizer, ["a"], special=True)[0][0] == tokenizer.bos_token_id
        return cls(opening.removeprefix(start) if adds_start else opening, cue, between)

    def render(self, prompts: Sequence[str], moves: Sequence[int]) -> str:
        """The text ends on the last move's letter, or on the cue if the last prompt has no move yet."""
        letters = [*(LETTERS[move] for move in moves), ""]
        turns = (prompt + self.cue + letter for prompt, letter in zip(prompts, letters, strict=False))
        return self.opening + self.between.join(turns)

    def letter_ids(self, tokenizer: Any, maze: Maze) -> list[int]:
        """The tokens of N, E, S and W where they stand in a dialogue, if the tokenizer suits the maze."""
        prompt, *others = (maze.wording.render([glyph] * 4, range(4), (1, 1)) for glyph in maze.glyphs)
        if len(set(map(tuple, token_ids(tokenizer, [prompt, *others])))) < 3:
            raise MfgeomError(
                f"The tokenizer does not tell the glyphs {', '.join(maze.glyphs)} apart, so the model cannot "
                "see the tiles. Use the glyph set `letters`."
            )
        answered = [self.render([prompt], [move]) for move in range(4)]
        before, *rows = token_ids(tokenizer, [self.render([prompt], []), *answered], special=True)
        for letter, row in zip(LETTERS, rows, strict=True):
            if row[:-1] != before or tokenizer.decode(row[-1:]).strip() != letter:
                ending = [tokenizer.decode([token]) for token in row[max(0, len(before) - 1) :]]
                raise MfgeomError(
                    f"The move letter {letter!r} is not one token of its own after {excerpt(self.cue)}: the "
                    f"text ends in the tokens {ending}. Moves are chosen and read at single tokens, so use a "
                    "tokenizer or a chat template that keeps N, E, S and W apart from what comes before."
                )
        return [row[-1] for row in rows]


def _around_turns(tokenizer: Any, count: int) -> list[str]:
    roles = ["user", "assistant"] * (count // 2)
    text = tokenizer.apply_chat_template([{"role": role, "content": _MARK} for role in roles], tokenize=False)
    parts = text.split(_MARK)
    if len(parts) != count + 1:
        raise MfgeomError("The chat template does not show each turn exactly once. Use another template.")
    return parts
