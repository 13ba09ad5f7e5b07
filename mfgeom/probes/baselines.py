"""What can be told from a text without the model. A probe is informative only where it beats these."""

import numpy as np
import pandas as pd
import xarray as xr

from mfgeom.core.stimuli import Stimuli

BASELINES = ["bag of words", "length", "majority class"]


def baselines(train: Stimuli, test: Stimuli) -> xr.DataArray:
    """Held-out accuracy, over `(concept, baseline)`, of logistic regression on word counts and on length."""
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
    spread = _lengths(train["text"]).std(0) + 1e-9
    centre = _lengths(train["text"]).mean(0)
    learned = [
        LogisticRegression(class_weight="balanced", solver="liblinear", random_state=0)
        .fit(features(train["text"]), train["positive"])
        .score(features(test["text"]), test["positive"])
        for features in (words.transform, lambda texts: (_lengths(texts) - centre) / spread)
    ]
    return [*learned, float((test["positive"] == (train["positive"].mean() > 0.5)).mean())]


def _lengths(texts: pd.Series) -> np.ndarray:
    return np.array([(len(text), len(text.split())) for text in texts], dtype=float)
