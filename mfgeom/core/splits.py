"""The seeded, stratified train/test split for stimuli that bring none."""

import numpy as np
import pandas as pd
from jaxtyping import Int, Shaped
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

TEST_EVERY = 5


def assign_split(frame: pd.DataFrame, seed: int = 0) -> Shaped[np.ndarray, " row"]:
    """Hold out a fifth of each concept and class, keeping groups and repeated texts on one side.

    Blocks of related rows are ordered by what they hold and then at random, and every fifth is held out.
    """
    block = _blocks(frame)
    cell = frame.groupby(["concept", "positive"], sort=False).ngroup().to_numpy()
    held = pd.DataFrame({"block": block, "cell": cell}).drop_duplicates()
    cell_keys = np.random.default_rng(0).integers(2**40, size=cell.max() + 1)
    kind = np.bincount(held["block"], weights=cell_keys[held["cell"]])
    order = np.lexsort((np.random.default_rng(seed).random(len(kind)), pd.factorize(kind)[0]))
    is_test = np.zeros(len(kind), dtype=bool)
    is_test[order[TEST_EVERY // 2 :: TEST_EVERY]] = True
    return np.where(is_test[block], "test", "train")


def _blocks(frame: pd.DataFrame) -> Int[np.ndarray, " row"]:
    """Groups, joined where they share a text.

    A stock text that recurs throughout (one negative for every pair) would join everything and leave
    nothing to split, so groups stay apart in that case; `mfgeom stimuli` then reports the leak.
    """
    group, text = pd.factorize(frame["group"])[0], pd.factorize(frame["text"])[0]
    size = group.max() + text.max() + 2
    links = coo_array((np.ones(len(frame)), (group, group.max() + 1 + text)), shape=(size, size))
    joined = pd.factorize(connected_components(links, directed=False)[1][group])[0]
    return joined if np.bincount(joined).max() <= len(frame) / TEST_EVERY else group
