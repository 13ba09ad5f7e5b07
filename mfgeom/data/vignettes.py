"""The Moral Foundations Vignettes (Clifford et al. 2015), from a user's copy."""

import re

import pandas as pd

from mfgeom.core.errors import MfgeomError, listing
from mfgeom.core.stimuli import Stimuli
from mfgeom.core.storage.files import PathLike
from mfgeom.data.bundled import FOUNDATIONS, neutrals
from mfgeom.data.tables.sources import Reader
from mfgeom.data.tables.table import Table, key

HARMLESS = "harmless"
"""The concept of scenes that are odd but wrong no one, which the vignettes call social norms."""

_HEADER = ("scenario", "foundation", *FOUNDATIONS)
_RATE = re.compile(r"\s*([0-9]+(?:[.,][0-9]+)?)\s*(%?)\s*")


def is_vignettes(path: PathLike) -> bool:
    """Whether a file has the vignettes' columns.

    Args:
        path: The file to look at.

    Returns:
        False also for a file that cannot be read.

    >>> is_vignettes("absent.csv")
    False
    """
    try:
        return has_vignette_columns(Reader(_is_header).table(path))
    except MfgeomError:
        return False


def read_vignettes(path: PathLike, top: int = 5, *, encoding: str | None = None) -> Stimuli:
    """Each foundation's `top` vignettes by classification rate, against 20 neutral scenes of its own.

    The care labels are pooled, social norms are left out, and ties go to the earlier row.

    Args:
        path: Your CSV or xlsx copy, with the columns Scenario, Foundation and one rate for each foundation.
        top: How many vignettes to take for each foundation.
        encoding: The file's encoding, if it is not UTF-8.

    Returns:
        Unpaired stimuli, all in the train split.

    >>> read_vignettes("vignettes.xlsx", top=5).concepts  # doctest: +SKIP
    ('care', 'fairness', 'liberty', 'loyalty', 'authority', 'sanctity')
    """
    if top < 1:
        raise MfgeomError(f"`top` must be at least 1, not {top}.")
    table = Reader(_is_header, encoding).table(path)
    columns = {name: str(table.find(name, name, ())) for name in _HEADER}
    foundation = vignette_concepts(table, columns["foundation"])
    scenes = neutrals("scene")
    parts = []
    for number, name in enumerate(FOUNDATIONS):
        own = table.rows(foundation == name)
        if len(own.frame) < top:
            raise MfgeomError(f"{table.name} has {len(own.frame)} {name} vignettes, not {top}. Lower `top`.")
        best = _rates(own, columns[name]).sort_values(ascending=False, kind="stable").index[:top]
        texts = list(own.texts(columns["scenario"])[best])
        parts.append(pd.DataFrame({"text": texts, "concept": name, "positive": True}))
        parts.append(pd.DataFrame({"text": scenes[number :: len(FOUNDATIONS)], "concept": name, "positive": False}))
    notes = (
        f"Positive rows are the {top} vignettes of each foundation most often classed as it. "
        "Care's labels are pooled, and social norms are left out.",
        f"Negative rows are bundled, model-written scenes: {len(parts[-1])} a foundation, none shared.",
    )
    return Stimuli(pd.concat(parts).assign(split="train"), (*table.notes, *notes))


def has_vignette_columns(table: Table) -> bool:
    return _is_header(set(map(key, table.frame.columns)))


def vignette_concepts(table: Table, column: str) -> pd.Series:
    """Each row's concept, in a table that may hold only the vignettes' labels."""
    written = table.strings(column)
    concepts = written.map(concept_of)
    table.refuse(concepts.isna(), written, f"is not a foundation. Write one of: {listing(FOUNDATIONS)}, social norms.")
    return concepts


def concept_of(label: str) -> str | None:
    """What a label of the vignettes stands for, or None for any other label.

    >>> [concept_of(label) for label in ("Care (p, a)", "Social Norms", "Honesty")]
    ['care', 'harmless', None]
    """
    name = key(label.partition("(")[0])
    if name in ("social_norms", HARMLESS):
        return HARMLESS
    return name if name in FOUNDATIONS else None


def _is_header(names: set[str]) -> bool:
    return names.issuperset(_HEADER)


def _rates(table: Table, column: str) -> pd.Series:
    """Percentages. A spreadsheet stores a cell that shows 83% as 0.83."""
    written = table.strings(column)
    matches = written.map(_RATE.fullmatch)
    table.refuse(matches.isna(), written, "is not a rate. Write a percentage, such as 83 %.")
    rates = matches.map(lambda match: float(match[1].replace(",", ".")))
    bare = matches.map(lambda match: not match[2])
    if (rates[bare] <= 1).all():
        rates = rates.where(~bare, (100 * rates).round(9))
    table.refuse(rates > 100, written, "is over 100 %. Correct it.")
    return rates
