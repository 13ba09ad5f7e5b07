"""What can be told from a text without the model. A probe is informative only where it beats these."""

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float

from mfgeom.core.stimuli import Stimuli

BASELINES = ["bag of words", "length", "majority class"]


def baselines(train: Stimuli, test: Stimuli) -> xr.DataArray:
    """Score classifiers that see only the texts: logistic regression on word counts and on length.

    Args:
        train: The labelled texts to fit on.
        test: Those to score on.

    Returns:
        Accuracy over `(concept, baseline)`, for `bag of words`, `length` and the `majority class`. NaN for a concept
        that `test` lacks.
    """
    train.require_both_classes()
    held_out = dict(list(test.frame.groupby("concept")))
    table = [
        _scores(rows, held_out[concept]) if concept in held_out else [np.nan] * len(BASELINES)
        for concept, rows in train.frame.groupby("concept", sort=False)
    ]
    coords = {"concept": list(train.concepts), "baseline": BASELINES}
    return xr.DataArray(table, coords, name="baseline_accuracy")


def _scores(train: pd.DataFrame, test: pd.DataFrame) -> list[float]:
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.linear_model import LogisticRegression

    words = CountVectorizer(token_pattern=r"\w+|\S").fit(train["text"])
    spread = text_lengths(train["text"]).std(0) + 1e-9
    centre = text_lengths(train["text"]).mean(0)

    def standard_lengths(texts: pd.Series) -> Float[np.ndarray, "row 2"]:
        return (text_lengths(texts) - centre) / spread

    learned = []
    for features in (words.transform, standard_lengths):
        classifier = LogisticRegression(class_weight="balanced", solver="liblinear", random_state=0)
        classifier.fit(features(train["text"]), train["positive"])
        learned.append(classifier.score(features(test["text"]), test["positive"]))
    majority = train["positive"].mean() > 0.5
    return [*learned, float((test["positive"] == majority).mean())]


def text_lengths(texts: pd.Series) -> Float[np.ndarray, "row 2"]:
    """Each text's characters and words."""
    return np.array([(len(text), len(text.split())) for text in texts], dtype=float)
