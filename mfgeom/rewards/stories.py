"""Texts for emotion vectors: a user's own, or the bundled proxy bank, which a model wrote and rated."""

from importlib.resources import as_file, files
from typing import Any

import numpy as np
import pandas as pd

from mfgeom.core.stimuli import Stimuli
from mfgeom.data.tables.sources import Reader

_TEXTS = ("text", "story", "dialogue")


def read_stories(source: Any) -> Stimuli:
    """A file or table with the columns `emotion` and `text`, and optionally a numeric `valence`."""
    table = Reader(lambda names: not names.isdisjoint(_TEXTS)).table(source)
    text, emotion = (table.find("text", None, _TEXTS), table.find("emotion", None, ("emotion", "concept", "label")))
    if text is None or emotion is None:
        raise table.missing("an `emotion` or a `text` column", "Stories need both.")
    frame = pd.DataFrame({"text": table.texts(text), "concept": table.names(emotion)})
    if valence := table.find("valence", None, ["valence"]):
        frame["valence"] = pd.to_numeric(table.strings(valence), errors="coerce")
        table.refuse(~np.isfinite(frame["valence"]), table.frame[valence], "is not a number. Correct it.")
    return Stimuli(frame.assign(positive=True, split="train"), tuple(table.notes))


def read_neutrals(source: Any) -> Stimuli:
    """Emotionless texts: a .txt file with one a line, a list, or a table with the column `text`."""
    table = Reader(lambda names: not names.isdisjoint(_TEXTS)).texts(source)
    if (text := table.find("text", None, _TEXTS)) is None:
        raise table.missing("a `text` column", "Rename one.")
    return Stimuli.from_texts(list(table.texts(text)))


def proxy_stories() -> Stimuli:
    """Three one-sentence texts for each of 171 emotions, with model-labelled valence from -1 to 1."""
    with as_file(files("mfgeom.data") / "sets" / "emotions.csv") as path:
        return read_stories(path)


def proxy_neutrals() -> Stimuli:
    """80 emotionless sentences in the style of `proxy_stories`."""
    with as_file(files("mfgeom.data") / "sets" / "emotion_neutrals.csv") as path:
        return read_neutrals(path)


def valences(stories: Stimuli) -> dict[str, float]:
    """Each emotion's mean `valence`. Without that column, the proxy bank's for the emotions that it has."""
    if "valence" in stories.frame:
        return stories.frame.groupby("concept", sort=False)["valence"].mean().to_dict()
    known = valences(proxy_stories())
    return {name: known[name.casefold()] for name in stories.concepts if name.casefold() in known}
