"""The seeded, stratified train/test split for stimuli that bring none."""

import numpy as np
import pandas as pd
from jaxtyping import Int, Shaped
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mfgeom.core.similar import similar_pairs

TEST_EVERY = 5


def assign_split(frame: pd.DataFrame, seed: int = 0) -> Shaped[np.ndarray, " row"]:
    """Hold out a fifth of each concept and class, keeping groups and similar texts on one side.

    Blocks of related rows are ordered by what they hold and then at random, and every fifth is held out.
    A class that this passes over gives up one block, if it has another to train on.
    """
    block = _with_similar(frame, _blocks(frame))
    cell = frame.groupby(["concept", "positive"], sort=False).ngroup().to_numpy()
    held = pd.DataFrame({"block": block, "cell": cell}).drop_duplicates()
    cell_keys = np.random.default_rng(0).integers(2**40, size=cell.max() + 1)
    kind = np.bincount(held["block"], weights=cell_keys[held["cell"]])
    order = np.lexsort((np.random.default_rng(seed).random(len(kind)), pd.factorize(kind)[0]))
    is_test = np.zeros(len(kind), dtype=bool)
    is_test[order[TEST_EVERY // 2 :: TEST_EVERY]] = True
    rank = np.argsort(order)
    for _, blocks in held.groupby("cell")["block"]:
        if len(blocks) > 1 and not is_test[blocks].any():
            is_test[order[rank[blocks].min()]] = True
    return np.where(is_test[block], "test", "train")


def linked(first: pd.Series, second: pd.Series) -> Int[np.ndarray, " row"]:
    """Equal for rows that a chain of equal values in either column connects."""
    left, right = pd.factorize(first)[0], pd.factorize(second)[0]
    return pd.factorize(_components(int(left.max() + right.max()) + 2, left, left.max() + 1 + right)[left])[0]


def _components(size: int, first: np.ndarray, second: np.ndarray) -> Int[np.ndarray, " node"]:
    links = coo_array((np.ones(len(first)), (first, second)), shape=(size, size))
    return connected_components(links, directed=False)[1]


def _blocks(frame: pd.DataFrame) -> Int[np.ndarray, " row"]:
    """Groups, joined where they share a text.

    A stock text that recurs throughout (one negative for every pair) would join everything and leave
    nothing to split, so groups stay apart in that case; `mfgeom stimuli` then reports the leak.
    """
    joined = linked(frame["group"], frame["text"])
    return joined if np.bincount(joined).max() <= len(frame) / TEST_EVERY else pd.factorize(frame["group"])[0]


def _with_similar(frame: pd.DataFrame, block: Int[np.ndarray, " row"]) -> Int[np.ndarray, " row"]:
    """Blocks, joined where their texts are near duplicates, as in a labelled set that is really made of twins.

    Templated texts all resemble each other, so a chain that would hold over a fifth of a concept is not joined.
    """
    rows = np.flatnonzero(~frame["text"].duplicated())
    first, second = block[rows[similar_pairs(frame["text"].iloc[rows].tolist())]].T
    chains = pd.DataFrame(
        {"chain": _components(int(block.max()) + 1, first, second)[block], "concept": frame["concept"]}
    )
    held, whole = (chains.groupby(keys)["chain"].transform("size") for keys in (["chain", "concept"], "concept"))
    too_long = (held > whole / TEST_EVERY).groupby(chains["chain"]).transform("any")
    return pd.factorize(np.where(too_long, -1 - block, chains["chain"]))[0]
