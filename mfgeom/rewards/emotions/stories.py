"""Texts for emotion vectors: a user's own, or the bundled proxy bank, which a model wrote and rated."""

from typing import Any

import numpy as np
import pandas as pd

from mfgeom.core.stimuli import Stimuli
from mfgeom.data.bundled import bundled_file
from mfgeom.data.tables.sources import Reader

_TEXTS = ("text", "story", "dialogue")


def read_stories(source: Any) -> Stimuli:
    """Read texts for emotion vectors.

    Args:
        source: A file or table with the columns `emotion` and `text`, and optionally a numeric `valence`.

    Returns:
        Stimuli with a concept for each emotion, all positive and in the train split.
    """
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
    """Read emotionless texts.

    Args:
        source: A .txt file with one a line, a list, or a table with the column `text`.

    Returns:
        Stimuli without labels.
    """
    table = Reader(lambda names: not names.isdisjoint(_TEXTS)).texts(source)
    if (text := table.find("text", None, _TEXTS)) is None:
        raise table.missing("a `text` column", "Rename one.")
    return Stimuli.from_texts(list(table.texts(text)))


def proxy_stories() -> Stimuli:
    """The bundled stand-in for stories, which a model wrote and labelled.

    Returns:
        Three one-sentence texts for each of 171 emotions, with a `valence` from -1 to 1.
    """
    with bundled_file("emotions") as path:
        return read_stories(path)


def proxy_neutrals() -> Stimuli:
    """The bundled, model-written sentences that go with `proxy_stories`.

    Returns:
        80 emotionless sentences.
    """
    with bundled_file("emotion_neutrals") as path:
        return read_neutrals(path)


def valences(stories: Stimuli) -> dict[str, float]:
    """Find how pleasant each emotion is.

    Args:
        stories: From `read_stories` or `proxy_stories`.

    Returns:
        Each emotion's mean `valence`. Without that column, the proxy bank's model-labelled ones, for the emotions that
        it has.
    """
    if "valence" in stories.frame:
        return stories.frame.groupby("concept", sort=False)["valence"].mean().to_dict()
    known = valences(proxy_stories())
    return {name: known[name.casefold()] for name in stories.concepts if name.casefold() in known}
