"""Holding an error rate to its stated value, within sampling error."""

import numpy as np
from scipy import stats


def at_most(errors, rate):
    """Whether these independent errors are few enough for that rate: an exact binomial test at 1%."""
    errors = np.asarray(errors)
    return stats.binomtest(int(errors.sum()), errors.size, rate, alternative="greater").pvalue > 0.01
