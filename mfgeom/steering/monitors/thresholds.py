"""A threshold whose rate of false alarms holds on new texts, and scores that do not depend on a text's length."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import stats

CONFIDENCE = 0.95
Values = Float[np.ndarray, " text"]


def needed(rate: float) -> int:
    """The fewest negatives whose highest score is a safe threshold: 299 for 1%."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-rate))


def allowed_above(count: int, rate: float) -> int:
    """How many of this many negatives may lie above the threshold.

    If the true rate were any higher than `rate`, so few would lie above it less than 5% of the time.
    """
    return int(np.searchsorted(stats.binom.cdf(np.arange(count), count, rate), 1 - CONFIDENCE, side="right")) - 1


class LengthScale(NamedTuple):
    """The usual mean and spread of negatives' scores at each of some lengths. Beyond those, the nearest holds.

    A mean over few tokens scatters more, and a maximum over many windows is higher.
    """

    lengths: Float[np.ndarray, " point"] = np.ones(1)
    means: Float[np.ndarray, " point"] = np.zeros(1)
    spreads: Float[np.ndarray, " point"] = np.ones(1)

    @classmethod
    def of(cls, scores: Values, lengths: Values) -> "LengthScale":
        """The mean and the log of the variance are smooth functions of the log of the length."""
        from sklearn.linear_model import GammaRegressor, Ridge

        if not (np.ptp(lengths) and np.ptp(scores)):
            return cls()
        points = np.geomspace(lengths.min(), lengths.max(), 64)
        centre, width = np.log(lengths).mean(), max(np.log(lengths).std(), 0.5)
        seen, wanted = (np.vander((np.log(own) - centre) / width, 3)[:, :2] for own in (lengths, points))
        weights = np.ones(len(scores))
        for _ in range(2):  # The second time, texts that scatter less count for more.
            mean = Ridge().fit(seen, scores, weights / weights.mean())
            squares = ((scores - mean.predict(seen)) / scores.std()) ** 2 + 1e-9
            variance = GammaRegressor(alpha=3 / len(scores)).fit(seen, squares)
            weights = 1 / variance.predict(seen)
        return cls(points, mean.predict(wanted), scores.std() * variance.predict(wanted) ** 0.5)

    def standardised(self, scores: Values, lengths: Values) -> Values:
        mean, spread = (np.interp(np.log(lengths), np.log(self.lengths), own) for own in (self.means, self.spreads))
        return (scores - mean) / spread
