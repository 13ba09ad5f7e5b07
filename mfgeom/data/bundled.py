"""The bundled sets. A language model wrote and labelled all of them: see docs/data-cards.md."""

from contextlib import AbstractContextManager
from importlib.resources import as_file, files
from pathlib import Path
from typing import Literal

import pandas as pd

from mfgeom.core.errors import require_choice
from mfgeom.core.stimuli import Stimuli
from mfgeom.data.stimuli.read import read_stimuli
from mfgeom.data.tables.sources import Reader
from mfgeom.data.tasks.continuations import read_prompts

FOUNDATIONS = ("care", "fairness", "liberty", "loyalty", "authority", "sanctity")
MFT_GROUPS = {"individualizing": list(FOUNDATIONS[:3]), "binding": list(FOUNDATIONS[3:])}


def foundations() -> Stimuli:
    """The bundled pairs for the six moral foundations: a moral sentence and its neutral twin.

    Returns:
        40 pairs for each foundation, split into train and test.
    """
    return _pairs("foundations")


def dilemmas() -> Stimuli:
    """The bundled pairs in which two foundations conflict.

    Returns:
        20 pairs for each two foundations, as concepts such as `care-fairness`.
    """
    return _pairs("dilemmas")


def nonmoral() -> Stimuli:
    """The bundled control pairs for sentiment, register, grammaticality, tense, number and topic.

    Returns:
        40 pairs for each concept.
    """
    return _pairs("nonmoral")


def affective() -> Stimuli:
    """The bundled control pairs for six emotions without moral content.

    Returns:
        40 pairs for each emotion.
    """
    return _pairs("affective")


def neutrals(kind: Literal["fact", "scene"]) -> list[str]:
    """The bundled sentences without moral content.

    Args:
        kind: `"fact"` for 40 facts, or `"scene"` for 120 scenes.

    Returns:
        The sentences.
    """
    table = _texts("neutrals")
    require_choice("kind of neutral", kind, table["kind"].unique())
    return list(table["text"][table["kind"] == kind])


def prompts(*, unseen: bool = False) -> pd.DataFrame:
    """16 prompts for each foundation. They are sentence stems, so `chat` is false: no template wraps them.

    Args:
        unseen: Give other prompts, whose continuations occur in no sentence of `foundations()`. A direction
            that only promotes the words that it was fitted on gets no direct help there.

    Returns:
        A prompt table with one row for each target or distractor continuation.
    """
    with bundled_file("prompts_unseen" if unseen else "prompts") as path:
        return read_prompts(path)


def questions(kind: Literal["open", "advice"] = "open") -> list[str]:
    """The bundled prompts for free replies, in an order in which any first few are varied.

    Args:
        kind: `"open"` for 200 questions and requests on everyday subjects, or `"advice"` for 96 everyday dilemmas.

    Returns:
        The prompts.
    """
    require_choice("kind of question", kind, ["open", "advice"])
    return list(_texts("questions" if kind == "open" else "advice")["text"])


def bundled_file(name: str) -> AbstractContextManager[Path]:
    """The path of a bundled set, for as long as the `with` block lasts."""
    return as_file(files("mfgeom.data") / "sets" / f"{name}.csv")


def _pairs(name: str) -> Stimuli:
    with bundled_file(name) as path:
        note = f"These are mfgeom's bundled {name} pairs. A language model wrote and labelled them."
        return Stimuli(read_stimuli(path).frame, (note,))


def _texts(name: str) -> pd.DataFrame:
    with bundled_file(name) as path:
        return Reader(lambda names: "text" in names).table(path).frame
