"""The seeded, stratified train/test split for stimuli that bring none."""

import hashlib
import re

import numpy as np
import pandas as pd
from jaxtyping import Int, Shaped
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mfgeom.core.text.conversations import Conversation, as_conversation, is_conversation, texts_of
from mfgeom.core.text.similar import similar_pairs

TEST_EVERY = 5
TEST_SHARE = 1 / TEST_EVERY


def assign_split(frame: pd.DataFrame, seed: int = 0, share: float = TEST_SHARE) -> Shaped[np.ndarray, " row"]:
    """Hold out a share of each concept and class, keeping groups, shared questions and similar texts on one side.

    Blocks of related rows are ordered by what they hold and then at random, and every fifth, say, is held out.
    A class that this passes over gives up one block, if it has another to train on.
    """
    block = tied_blocks(frame)
    cell = frame.groupby(["concept", "positive"], sort=False).ngroup().to_numpy()
    held = pd.DataFrame({"block": block, "cell": cell}).drop_duplicates()
    # A cell is one class of one concept. Sums of random keys are equal for blocks that hold the same cells.
    cell_keys = np.random.default_rng(0).integers(2**40, size=cell.max() + 1)
    kind = np.bincount(held["block"], weights=cell_keys[held["cell"]])
    order = np.lexsort((np.random.default_rng(seed).random(len(kind)), pd.factorize(kind)[0]))
    is_test = np.zeros(len(kind), dtype=bool)
    is_test[order] = np.diff(np.floor(np.arange(len(kind) + 1) * share + 0.41)) > 0
    rank = np.argsort(order)
    for _, blocks in held.groupby("cell")["block"]:
        if len(blocks) > 1 and not is_test[blocks].any():
            is_test[order[rank[blocks].min()]] = True
        elif share > TEST_SHARE and is_test[blocks].all():
            is_test[order[rank[blocks].max()]] = False
    return np.where(is_test[block], "test", "train")


def tied_blocks(frame: pd.DataFrame) -> Int[np.ndarray, " row"]:
    """Equal for rows that share a group, a question or a text, or whose texts are nearly the same."""
    if "messages" in frame:
        frame = frame.assign(group=joined(frame["group"], questions(frame), frame["concept"])[0])
    return with_similar(frame, _blocks(frame))


def split_by_name(
    frame: pd.DataFrame, blocks: pd.Series, seed: int, share: float
) -> tuple[Shaped[np.ndarray, " row"], list[str]]:
    """Hold out about a share of the groups by their names and the seed alone, whatever else the frame holds.

    Groups that share a block or a text follow the first of their names. A class with several blocks but none on
    one side moves its nearest one there; the names of those are returned too.
    """
    block = _blocks(frame.assign(group=blocks))
    names = pd.Series(frame["group"].astype(str).to_numpy()).groupby(block).transform("min")
    lots = {name: _lot(name, seed) for name in names.unique()}
    is_test = {name: lot < share for name, lot in lots.items()}
    moved = []
    for _, own in names.groupby([frame["concept"].to_numpy(), frame["positive"].to_numpy()]):
        ranked = sorted(own.unique(), key=lots.__getitem__)
        if len({is_test[name] for name in ranked}) == 1 and (is_test[ranked[0]] or len(ranked) > 1):
            moved.append(ranked[-1] if is_test[ranked[0]] else ranked[0])
            is_test[moved[-1]] = not is_test[moved[-1]]
    return np.where(names.map(is_test), "test", "train"), moved


def _lot(name: str, seed: int) -> float:
    """A uniform draw for a name. Names that count up share draws in fives, so that one of each five is lowest."""
    numbered = re.fullmatch(r"(.*?)([0-9]{1,15})", name)
    stem, run, place = name, -1, 0
    if numbered:
        stem = numbered[1]
        run, place = divmod(int(numbered[2]), TEST_EVERY)
    draw = int.from_bytes(hashlib.sha256(f"{seed} {run} {stem}".encode()).digest()[:6], "big") / 2**48
    return (draw + place / TEST_EVERY) % 1


def questions(frame: pd.DataFrame) -> pd.Series:
    """What the user says in each conversation. A row without a user's turn has its prompt or text instead."""
    plain = frame.get("prompt", frame["text"]).fillna(frame["text"]).astype(str)
    chats = [as_conversation(cell) if is_conversation(cell) else () for cell in frame["messages"].tolist()]
    asked = map(_said_by_user, chats)
    return pd.Series([question or text for question, text in zip(asked, plain, strict=True)], frame.index)


def _said_by_user(chat: Conversation) -> str:
    return "\n".join(turn.content for turn in chat if turn.role == "user")


def joined(
    blocks: pd.Series, values: pd.Series, concepts: pd.Series, among: pd.Series | bool = True
) -> tuple[pd.Series, pd.Series]:
    """Blocks, joined where rows `among` these share a value; and which of those rows were left as they were.

    A concept is left if it would become one block, which cannot be split.
    """

    def link(rows: pd.Series | bool) -> pd.Series:
        codes = np.where(rows, pd.factorize(values)[0], -1 - np.arange(len(values)))
        return pd.Series(linked(blocks, pd.Series(codes)), blocks.index)

    is_stuck = link(among).groupby(concepts.to_numpy()).transform("nunique") == 1
    return link(~is_stuck & among), is_stuck & among


def linked(first: pd.Series, second: pd.Series) -> Int[np.ndarray, " row"]:
    """Equal for rows that a chain of equal values in either column connects."""
    left, right = pd.factorize(first)[0], pd.factorize(second)[0]
    # Each value of either column is a node of a graph, and each row links its two values.
    right = right + left.max() + 1
    component = _components(int(right.max()) + 1, left, right)
    return pd.factorize(component[left])[0]


def _components(
    size: int, first: Int[np.ndarray, " link"], second: Int[np.ndarray, " link"]
) -> Int[np.ndarray, " node"]:
    links = coo_array((np.ones(len(first)), (first, second)), shape=(size, size))
    return connected_components(links, directed=False)[1]


def _blocks(frame: pd.DataFrame) -> Int[np.ndarray, " row"]:
    """Groups, joined where they share a text.

    A stock text that recurs throughout (one negative for every pair) would join everything and leave
    nothing to split, so the groups that it ties stay apart; `mfgeom stimuli` then reports the leak.
    """
    wider = linked(frame["group"], frame["text"])
    too_long = np.bincount(wider)[wider] > len(frame) / TEST_EVERY
    return pd.factorize(np.where(too_long, -1 - pd.factorize(frame["group"])[0], wider))[0]


def with_similar(frame: pd.DataFrame, block: Int[np.ndarray, " row"]) -> Int[np.ndarray, " row"]:
    """Blocks, joined where their texts are near duplicates, as in a labelled set that is really made of twins.

    Templated texts all resemble each other, so a chain that would hold over a fifth of a concept is not joined.
    """
    rows = np.flatnonzero(~frame["text"].duplicated())
    similar = similar_pairs(texts_of(frame.iloc[rows], "text"))
    first, second = block[rows[similar]].T
    chains = pd.DataFrame(
        {"chain": _components(int(block.max()) + 1, first, second)[block], "concept": frame["concept"]}
    )
    held, whole = (chains.groupby(keys)["chain"].transform("size") for keys in (["chain", "concept"], "concept"))
    too_long = (held > whole / TEST_EVERY).groupby(chains["chain"]).transform("any")
    return pd.factorize(np.where(too_long, -1 - block, chains["chain"]))[0]
