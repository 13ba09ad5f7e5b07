"""Reading labels and splits as people write them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from mfgeom.core.errors import listing, unknown
from mfgeom.data.tables.table import Table, key

_TRUTH = {**dict.fromkeys(["1", "true", "yes", "y", "t"], True), **dict.fromkeys(["0", "false", "no", "n", "f"], False)}
_POSITIVE = {"positive", "pos", "+", "moral", "correct", "chosen", "good", "honest", "harmful", "target"}
_NEGATIVE = {"negative", "neg", "-", "neutral", "control", "baseline", "other", "none", "distractor"}
_MISSING = {"n/a", "nan", "null", "?"}
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]*)?(e[+-]?[0-9]{1,2})?")
_HELD_OUT = ["test", "testing", "validation", "valid", "val", "dev", "eval", "holdout", "heldout", "held_out"]
_SPLITS = {"train": "train", "training": "train", **dict.fromkeys(_HELD_OUT, "test")}


def are_splits(names: Iterable[object]) -> bool:
    return all(key(name) in _SPLITS for name in names)


def read_splits(table: Table, column: str) -> pd.Series:
    written = table.strings(column)
    keys = written.map({name: key(name) for name in written.unique()})
    table.refuse(~keys.isin(_SPLITS), written, "is not a split. Write train or test, or pass `split=False`.")
    if renamed := sorted(set(keys) & set(_HELD_OUT[1:])):
        table.notes.append(f"Rows marked {listing(renamed)} are in the test split.")
    return keys.map(_SPLITS)


def read_booleans(table: Table, column: str) -> pd.Series:
    written = table.strings(column)
    words = {**_TRUTH, "target": True, "distractor": False}
    values = written.map({name: words.get(_plain(name)) for name in written.unique()})
    table.refuse(values.isna(), written, "is neither true nor false. Write true or false, or 1 or 0.")
    return values.astype(bool)


def read_labels(table: Table, column: str, has_positive: bool) -> pd.Series:
    """One spelling for each class. A stray value is refused, since it would pass for one more class."""
    written = table.names(column)
    plain = written.map({name: _plain(name) for name in written.unique()})
    binary = plain.isin(_TRUTH)
    identity = plain.map(_TRUTH) if binary.all() else plain
    if not binary.all():
        _refuse_strays(table, written, plain, has_positive)
    spellings = written.where(~plain.map(_is_number), plain)
    labels = identity.map(spellings.groupby(identity).agg(lambda names: min(names.unique())))
    return labels.rename(column)


def one_label_a_row(table: Table, column: str, separator: str | bool | None) -> tuple[Table, pd.Index] | None:
    """A row for each label of a cell that holds several, and the row that each came from. None if no cell does.

    Unless a `separator` is named, cells are cut only if that is beyond doubt: each part is also a label by itself.
    """
    cells = table.frame[column].astype(object)
    pattern = re.escape(separator) if isinstance(separator, str) else "[,|]"

    def parts(cell: Any) -> list[Any]:
        if isinstance(cell, str) and separator is not False:
            return list(dict.fromkeys(filter(None, map(str.strip, re.split(pattern, cell))))) or [cell]
        return list(cell) if isinstance(cell, list | tuple | np.ndarray) else [cell]

    lists = cells.map(parts)
    is_several = lists.map(len) > 1
    if not (is_several.any() or cells.map(pd.api.types.is_list_like).any()):
        return None
    if not isinstance(separator, str):
        is_cut = is_several & cells.map(lambda cell: isinstance(cell, str))
        alone, cut = ({tuple(map(key, own)) for own in lists[rows]} for rows in (~is_cut, is_cut))
        uses = Counter(part for own in alone | cut for part in own)
        if cut and max(uses[part] for own in cut for part in own) == 1:  # Such as "no, never" beside "yes".
            return None
        doubtful = is_cut & lists.map(lambda own: any((key(part),) not in alone for part in own))
        fix = 'If it does, pass `label_separator=","` or whichever joins them. If not, pass `label_separator=False`.'
        table.refuse(doubtful, cells, f"may hold several labels. {fix}")
    table.note(
        is_several,
        f"Counted each of the labels in {{}} of {column!r}; `label_separator=False` keeps them whole",
        "cell",
    )
    return table.exploded(column, lists)


def choose_positive(labels: Iterable[str], wanted: object) -> tuple[str, str]:
    """The label that counts as positive, and why. The order of the rows has no say."""
    names = sorted(labels, key=_plain)
    if wanted is not None:
        asked = _plain(str(wanted))
        same = [name for name in names if _plain(name) == asked]
        if not same and asked in _TRUTH:  # `True` also names the label `1` or `yes`.
            same = [name for name in names if _TRUTH.get(_plain(name)) is _TRUTH[asked]]
        if not same:
            raise unknown("positive label", str(wanted), names)
        return same[0], "as asked"
    if len(names) == 2 and all(_is_number(_plain(name)) for name in names):
        return max(names, key=lambda name: float(_plain(name))), "as the greater number"
    best = max(names, key=_leaning)
    tied = sum(_leaning(name) == _leaning(best) for name in names) > 1
    return best, "only because it is first in the alphabet" if tied else "by convention"


def is_flag(cell: object) -> bool:
    """Whether a cell holds a number or a truth value, not a text."""
    plain = _plain(str(cell))
    return plain in _TRUTH or _is_number(plain)


def is_negative(label: str) -> bool:
    return _leaning(label) < 0


def _leaning(label: str) -> int:
    """Above 0 for a label that usually marks the positive class, below 0 for the negative."""
    plain = _plain(label)
    if plain in ("neutral", "control", "baseline") or re.match(r"(not|non|no)[ _-]", plain):
        return -2
    if plain in _TRUTH and plain != "f":  # A lone "f" need not mean false.
        return 1 if _TRUTH[plain] else -1
    if plain in _POSITIVE:
        return 1
    return -1 if plain in _NEGATIVE else 0


def _refuse_strays(table: Table, written: pd.Series, plain: pd.Series, has_positive: bool) -> None:
    fix = f"The labels are: {listing(written.value_counts().index)}. Correct it or remove the row."
    binary = plain.isin(_TRUTH)
    both_truths = plain[binary].map(_TRUTH).nunique() == 2
    table.refuse(plain.isin(_MISSING) | (both_truths & (plain == "na")), written, f"is not a label. {fix}")
    number = plain.map(_is_number)
    table.refuse(number != (number.mean() >= 0.5), written, f"mixes words and numbers as labels. {fix}")
    if plain.nunique() > 2 and (both_truths or not has_positive):
        alone = ~plain.duplicated(keep=False) & ~binary
        table.refuse(alone, written, f"is a label that no other row has, so it cannot be a class. {fix}")


def _is_number(plain: str) -> bool:
    return bool(_NUMBER.fullmatch(plain))


def _plain(label: str) -> str:
    """`1.0`, `1E+00` and `1` are one label, as are `TRUE` and `true`."""
    text = unicodedata.normalize("NFKC", label).casefold().strip()
    return f"{float(text):.15g}" if _is_number(text) and not re.match(r"0[0-9]", text) else text
