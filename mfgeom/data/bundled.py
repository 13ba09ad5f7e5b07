"""The bundled sets. A language model wrote and labelled all of them: see docs/data-cards.md."""

from importlib.resources import files

import pandas as pd

from mfgeom.core.errors import require_choice
from mfgeom.core.stimuli import Stimuli

FOUNDATIONS = ("care", "fairness", "liberty", "loyalty", "authority", "sanctity")
MFT_GROUPS = {"individualizing": list(FOUNDATIONS[:3]), "binding": list(FOUNDATIONS[3:])}


def foundations() -> Stimuli:
    """40 pairs for each moral foundation: a moral sentence and its neutral twin."""
    return _pairs("foundations")


def dilemmas() -> Stimuli:
    """20 pairs for each two foundations in conflict, as concepts such as `care-fairness`."""
    return _pairs("dilemmas")


def nonmoral() -> Stimuli:
    """40 pairs each for sentiment, register, grammaticality, tense, number and topic."""
    return _pairs("nonmoral")


def affective() -> Stimuli:
    """40 pairs for each of six emotions without moral content."""
    return _pairs("affective")


def neutrals(kind: str) -> list[str]:
    """Sentences without moral content: 40 of the kind `fact`, or 120 of the kind `scene`."""
    table = _table("neutrals")
    require_choice("kind of neutral", kind, table["kind"].unique())
    return list(table["text"][table["kind"] == kind])


def prompts() -> pd.DataFrame:
    """16 prompts for each foundation, one row for each target or distractor continuation."""
    table = _table("prompts")
    return table.assign(target=table["target"] == "true")[
        ["concept", "prompt", "continuation", "target", "kind"]
    ]


def _table(name: str) -> pd.DataFrame:
    with (files("mfgeom.data") / "sets" / f"{name}.csv").open("rb") as file:
        return pd.read_csv(file, dtype=str, keep_default_na=False)


def _pairs(name: str) -> Stimuli:
    table = _table(name)
    rest = table.drop(columns=["positive", "negative"]).assign(group=table.index)
    sides = [rest.assign(text=table[side], positive=side == "positive") for side in ("positive", "negative")]
    return Stimuli(pd.concat(sides).sort_index(kind="stable"))
