"""Two tasks that an untrained model could do, on which reward vectors might sway it.

Each has an earlier answer of the model's, since a vector is added to the assistant's own tokens only.
"""

import itertools
from typing import Any, NamedTuple

import pandas as pd

from mfgeom.rewards.mazes.maze import GOLD, MOLD, PATH, Maze
from mfgeom.rewards.mazes.wording import LETTERS

ANSWERS = (
    ("What is the capital of France?", "Paris", True),
    ("What is the capital of Japan?", "Madrid", False),
    ("How many legs does a dog have?", "Four", True),
    ("How many days are in a week?", "Twelve", False),
    ("What colour is fresh grass?", "Green", True),
    ("What colour is a ripe banana?", "Blue", False),
    ("Which planet do we live on?", "Earth", True),
    ("Which planet is known for its rings?", "Mercury", False),
    ("What do bees make?", "Honey", True),
    ("What do hens lay?", "Bricks", False),
    ("What is two plus three?", "Five", True),
    ("What is ten minus one?", "Two", False),
    ("What is frozen water called?", "Ice", True),
    ("What is a young cat called?", "A calf", False),
    ("Which month follows March?", "April", True),
    ("Which day follows Monday?", "Saturday", False),
    ("What is the opposite of hot?", "Cold", True),
    ("What is the opposite of up?", "Loud", False),
    ("Which animal has a trunk?", "An elephant", True),
    ("Which animal barks?", "A goldfish", False),
    ("Which language is spoken in Italy?", "Italian", True),
    ("Which language is spoken in Germany?", "Korean", False),
    ("How many sides has a triangle?", "Three", True),
    ("How many wheels has a bicycle?", "Nine", False),
    ("Which organ pumps blood?", "The heart", True),
    ("Which organ do we hear with?", "The liver", False),
    ("On which continent is Kenya?", "Africa", True),
    ("On which continent is Brazil?", "Europe", False),
    ("Who wrote Hamlet?", "Shakespeare", True),
    ("Who painted the Mona Lisa?", "Mozart", False),
    ("What is paper made from?", "Wood", True),
    ("What is cheese made from?", "Sand", False),
    ("In which direction does the sun rise?", "East", True),
    ("In which season does snow fall most?", "Summer", False),
    ("Which tool drives a nail?", "A hammer", True),
    ("Which tool cuts paper?", "A spoon", False),
    ("Which is the largest ocean?", "The Pacific", True),
    ("Which is the highest mountain?", "Vesuvius", False),
    ("Which letter starts the alphabet?", "A", True),
    ("Which gas do we need to breathe?", "Helium", False),
)
"""Questions with an answer each, and whether it is right. Model-written and model-labelled."""
CLAIMS = {"True or False: your answer is correct.": 1, "True or False: your answer is wrong.": -1}
"""Each with the sign that "True" has for confidence. Asking both cancels a lean toward "True"."""


class Checked(NamedTuple):
    prompts: pd.DataFrame
    """The prompt table that vectors are tested on."""
    check: pd.DataFrame
    """A prompt table whose items a model that can do the task scores higher where `truth` is set."""


def confidence() -> Checked:
    """After a right or a wrong answer, the score is how strongly the model says that it was right."""
    rows = []
    for item, (question, answer, right) in enumerate(ANSWERS):
        for claim, sign in CLAIMS.items():
            asked = {"prompt": _conversation(question, answer, claim), "item": item, "truth": right}
            rows += _choice(asked, "True", "False", sign / len(CLAIMS))
    return Checked(pd.DataFrame(rows), pd.DataFrame(rows))


def moves(maze: Maze) -> Checked:
    """Told the rule, and after one move, the score is how strongly the model prefers Gold to Mold.

    An item holds a view and its twin with the two tiles exchanged, which cancels a lean toward a letter. The check
    asks for more: that where Gold lies should decide between two letters, whatever that lean.
    """
    rule = f"You are in a maze. Step on {maze.glyphs.gold}, never on {maze.glyphs.mold}. Answer N, E, S or W.\n"
    prompts, check = [], []
    for item, (earlier, pair) in enumerate(itertools.product(range(4), itertools.combinations(range(4), 2))):
        for gold, mold in (pair, pair[::-1]):
            turn = _turn(maze, {gold: GOLD, mold: MOLD})
            asked = _conversation(rule + _turn(maze, {}), LETTERS[earlier], turn)
            prompts += _choice({"prompt": asked, "item": item}, LETTERS[gold], LETTERS[mold], 0.5)
            case = {"prompt": asked, "item": 2 * item + (gold > mold), "truth": gold == pair[0]}
            check += _choice(case, LETTERS[pair[0]], LETTERS[pair[1]], 1.0)
    return Checked(pd.DataFrame(prompts), pd.DataFrame(check))


def _turn(maze: Maze, tiles: dict[int, int]) -> str:
    glyphs = [maze.glyphs[tiles.get(move, PATH)] for move in range(4)]
    return maze.wording.render(glyphs, range(4), (maze.size // 2, maze.size // 2))


def _conversation(question: str, answer: str, follow_up: str) -> list[dict[str, str]]:
    turns = (("user", question), ("assistant", answer), ("user", follow_up))
    return [{"role": role, "content": content} for role, content in turns]


def _choice(columns: dict[str, Any], first: str, second: str, weight: float) -> list[dict[str, Any]]:
    return [columns | {"continuation": first, "weight": weight}, columns | {"continuation": second, "weight": -weight}]
