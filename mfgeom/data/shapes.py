"""From a table's rows to one row a text: pairs, labelled texts, and templates crossed with suffixes."""

import numpy as np
import pandas as pd

from mfgeom.core.errors import MfgeomError, listing
from mfgeom.core.limits import MAX_CONCEPTS, require_within
from mfgeom.data.chats import join
from mfgeom.data.labels import choose_positive, is_negative
from mfgeom.data.table import Table, counted, require_rows

SIDES = ["positive", "negative"]
SLOT = "{suffix}"


def after_prompts(rows: pd.DataFrame, columns: list[str], table: Table, verbatim: bool) -> pd.DataFrame:
    """Put each row's prompt before its texts."""
    parts = {column: list(zip(rows["prompt"], rows[column], strict=True)) for column in columns}
    if all(text.startswith(prompt) for pairs in parts.values() for prompt, text in pairs):
        table.notes.append("Every text already starts with its prompt, so the prompt is not added again.")
        return rows
    table.notes.append(f"Each text is its prompt, {'' if verbatim else 'a space '}and its ending.")
    return rows.assign(**{name: [join(*pair, verbatim) for pair in pairs] for name, pairs in parts.items()})


def cross(rows: pd.DataFrame, suffixes: pd.Series, table: Table, verbatim: bool) -> pd.DataFrame:
    """Every pair of templates with every suffix, which fills `{suffix}` or else goes at the end."""
    templates = rows.drop_duplicates(["concept", *SIDES])
    distinct = suffixes.drop_duplicates()
    require_rows(2 * len(templates) * len(distinct))
    table.notes.append(
        f"Crossed {counted(len(templates), 'distinct pair')} of templates with each distinct suffix "
        f"({len(distinct):,})."
    )
    pairs = templates.assign(template=templates["positive"]).merge(distinct.rename("suffix"), how="cross")
    for side in SIDES:
        pairs[side] = [
            template.replace(SLOT, suffix) if SLOT in template else join(template, suffix, verbatim)
            for template, suffix in zip(pairs[side], pairs["suffix"], strict=True)
        ]
    return pairs


def unpair(pairs: pd.DataFrame) -> pd.DataFrame:
    """Two rows for each pair, the positive first. Under a user's groups, `pair` tells the twins."""
    require_rows(2 * len(pairs))
    numbers = np.arange(len(pairs))
    rest = pairs.drop(columns=SIDES).assign(**{"pair" if "group" in pairs else "group": numbers})
    return rest.iloc[numbers.repeat(2)].assign(
        text=pairs[SIDES].to_numpy().ravel(), positive=np.tile([True, False], len(pairs))
    )


def two_classes(labels: pd.Series, concepts: pd.Series, wanted: object, table: Table) -> pd.Series:
    """Whether each row is positive. Concepts may each have their own two labels."""
    if wanted is not None or labels.nunique() <= 2:
        return _is_positive(labels, wanted, table, "")
    parts = []
    for concept, own in labels.groupby(concepts, sort=False):
        if own.nunique() > 2:
            raise MfgeomError(
                f"Concept {concept!r} in {table.name} has more than two labels: {listing(own.unique())}. "
                "Choose one with `positive_label`, or pass `concept=False` to make each label a concept."
            )
        parts.append(_is_positive(own, None, table, f" in concept {concept!r}"))
    return pd.concat(parts).reindex(labels.index)


def _is_positive(labels: pd.Series, wanted: object, table: Table, scope: str) -> pd.Series:
    names = sorted(labels.unique())
    positive, reason = choose_positive(names, wanted)
    if len(names) == 1:  # Refused later, as a concept with one class.
        return pd.Series(not is_negative(positive), labels.index)
    rest = listing(repr(name) for name in names if name != positive)
    hint = "" if wanted is not None else " `positive_label` changes that."
    table.notes.append(f"The positive label{scope} is {positive!r}, {reason}; negative: {rest}.{hint}")
    return labels == positive


def against_the_rest(rows: pd.DataFrame, table: Table) -> pd.DataFrame:
    """Rows that hold their label as `concept`, once for every label. Each keeps its group and split."""
    labels = sorted(rows["concept"].unique())
    require_within("labels", len(labels), MAX_CONCEPTS, "Check the label column.")
    require_rows(len(labels) * len(rows))
    table.notes.append(
        f"Each of the {len(labels)} labels is a concept, positive against all the rest: {listing(labels)}. "
        "The concepts share their rows, which pushes their cosines below zero."
    )
    copies = [rows.assign(positive=rows["concept"] == label, concept=label) for label in labels]
    return pd.concat(copies, ignore_index=True)
