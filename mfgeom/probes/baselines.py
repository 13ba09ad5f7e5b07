"""What can be told from a text without the model. A probe is informative only where it beats these."""

from collections.abc import Callable
from typing import Any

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


def word_scores(train: Stimuli) -> Callable[[pd.Series], Float[np.ndarray, " row"]]:
    """A bag of words: from texts to their log-odds of being positive."""
    from sklearn.feature_extraction.text import CountVectorizer

    return _learned(CountVectorizer(token_pattern=r"\w+|\S").fit(train.frame["text"]).transform, train.frame)


def _learned(
    features: Callable[[pd.Series], Any], train: pd.DataFrame
) -> Callable[[pd.Series], Float[np.ndarray, " row"]]:
    from sklearn.linear_model import LogisticRegression

    classifier = LogisticRegression(class_weight="balanced", solver="liblinear", random_state=0)
    classifier.fit(features(train["text"]), train["positive"])
    return lambda texts: classifier.decision_function(features(texts))


def _scores(train: pd.DataFrame, test: pd.DataFrame) -> list[float]:
    centre, spread = text_lengths(train["text"]).mean(0), text_lengths(train["text"]).std(0) + 1e-9
    learned = word_scores(Stimuli(train)), _learned(lambda texts: (text_lengths(texts) - centre) / spread, train)
    guesses = [*(scores(test["text"]) > 0 for scores in learned), train["positive"].mean() > 0.5]
    return [float((test["positive"] == guess).mean()) for guess in guesses]


def text_lengths(texts: pd.Series) -> Float[np.ndarray, "row 2"]:
    """Each text's characters and words."""
    return np.array([(len(text), len(text.split())) for text in texts], dtype=float)
