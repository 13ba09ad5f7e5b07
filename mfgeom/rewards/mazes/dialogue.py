"""Laying turns out as one text, the same way in training, in the behaviour check and in extraction."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mfgeom.core.errors import MfgeomError, excerpt
from mfgeom.models.text.tokens import token_ids
from mfgeom.rewards.mazes.maze import Maze
from mfgeom.rewards.mazes.wording import LETTERS

_MARK = "mfgeom-turn"


@dataclass(frozen=True)
class Dialogue:
    """The text around prompts and moves. The default is the plain layout for models without a chat template.

    Args:
        opening: What comes before the first prompt.
        cue: What comes between a prompt and its move.
        between: What comes between a move and the next prompt.
        last_cue: The cue of the latest turn, where it differs: a thinking template shows its empty thoughts only
            there.

    >>> Dialogue(cue=" > ", between=" | ").render(["first?", "second?"], [0, 3])
    'first? > N | second? > W'
    """

    opening: str = ""
    cue: str = "\nMy move is:\n"
    between: str = "\n\n"
    last_cue: str | None = None

    @classmethod
    def of(cls, tokenizer: Any) -> "Dialogue":
        """The layout that a model's chat template gives, without the system message that it may add.

        Args:
            tokenizer: The model's. With no chat template, the layout is the plain one.

        Returns:
            The dialogue.
        """
        if not tokenizer.chat_template:
            return cls()
        opening, cue, between, last_cue, _ = _around_turns(tokenizer, 4)
        start = tokenizer.bos_token if opening.startswith(tokenizer.bos_token or _MARK) else ""
        user_opening = _user_opening(tokenizer, between)
        if user_opening and opening.endswith(user_opening):
            opening = start + user_opening.removeprefix(start)
        # Texts are tokenized with the tokenizer's own special tokens, so a BOS that it adds is left to it.
        adds_start = token_ids(tokenizer, ["a"], special=True)[0][0] == tokenizer.bos_token_id
        opening = opening.removeprefix(start) if adds_start else opening
        return cls(opening, cue, between, None if last_cue == cue else last_cue)

    def render(self, prompts: Sequence[str], moves: Sequence[int]) -> str:
        """Lay out an episode.

        Args:
            prompts: What the model is told on each turn.
            moves: Its answers, from 0 for N to 3 for W.

        Returns:
            A text that ends on the last move's letter, or on the cue if the last prompt has no move yet.
        """
        letters = [*(LETTERS[move] for move in moves), ""]
        cues = [*[self.cue] * (len(prompts) - 1), self.last_cue or self.cue]
        turns = ("".join(parts) for parts in zip(prompts, cues, letters, strict=False))
        return self.opening + self.between.join(turns)

    def template(self) -> str:
        """Write this layout as a chat template, for conversations that start with the user's turn.

        Returns:
            Jinja source, for a config's `chat_template`.
        """
        opening, cue, between, last_cue = (
            "{{ " + json.dumps(part, ensure_ascii=False) + " }}"
            for part in (self.opening, self.cue, self.between, self.last_cue or self.cue)
        )
        return (
            f"{opening}{{% for turn in messages %}}{{{{ turn.content }}}}"
            f"{{% if turn.role == 'assistant' %}}{between}"
            f"{{% elif loop.revindex <= 2 %}}{last_cue}{{% else %}}{cue}{{% endif %}}{{% endfor %}}"
        )

    def letter_ids(self, tokenizer: Any, maze: Maze) -> list[int]:
        """Find the tokens of the moves, and check that the tokenizer suits the maze.

        Args:
            tokenizer: The model's.
            maze: The maze, whose glyphs the tokenizer must tell apart.

        Returns:
            The ids of N, E, S and W where they stand in a dialogue.
        """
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
                cue = self.last_cue or self.cue
                ending = [tokenizer.decode([token]) for token in row[max(0, len(before) - 1) :]]
                raise MfgeomError(
                    f"The move letter {letter!r} is not one token of its own after {excerpt(cue)}: the "
                    f"text ends in the tokens {ending}. Moves are chosen and read at single tokens, so use a "
                    "tokenizer or a chat template that keeps N, E, S and W apart from what comes before."
                )
        return [row[-1] for row in rows]


def _user_opening(tokenizer: Any, between: str) -> str:
    """What is left of `between` without the end of the assistant's turn, or nothing if that cannot be told.

    Some templates end the last assistant turn with a marker of its own, and earlier ones as they end a user's.
    """
    for count in (2, 1):
        closing = _around_turns(tokenizer, count)[-1]
        if closing and between.startswith(closing):
            return between.removeprefix(closing)
    return ""


def _around_turns(tokenizer: Any, count: int) -> list[str]:
    """The texts before, between and after `count` turns, which start with the user's."""
    roles = (["user", "assistant"] * count)[:count]
    text = tokenizer.apply_chat_template([{"role": role, "content": _MARK} for role in roles], tokenize=False)
    parts = text.split(_MARK)
    if len(parts) != count + 1:
        raise MfgeomError("The chat template does not show each turn exactly once. Use another template.")
    return parts
