"""From a table's rows to one row a text: pairs, labelled texts, and templates crossed with suffixes."""

import numpy as np
import pandas as pd

from mfgeom.core.errors import MfgeomError, listing
from mfgeom.core.limits import MAX_CONCEPTS, require_within
from mfgeom.data.tables.chats import Content, each_row, join, reply_to, under_system
from mfgeom.data.tables.labels import choose_positive, is_negative
from mfgeom.data.tables.table import Table, counted, is_blank, require_rows

SIDES = ["positive", "negative"]
RECORD = "mfgeom record"
"""A passing column: the source's row, where one of those has become several."""
SLOT = "{suffix}"


def after_prompts(rows: pd.DataFrame, columns: list[str], table: Table, verbatim: bool) -> pd.DataFrame:
    """Put each row's prompt before its texts. Where either is a conversation, so is the result."""
    prompts = rows["prompt"]
    parts = [pair for column in columns for pair in zip(rows[column], prompts, strict=True)]
    plain = [(text, prompt) for text, prompt in parts if isinstance(text, str) and isinstance(prompt, str)]
    is_there = all(text.startswith(prompt) for text, prompt in plain)
    if plain and is_there:
        table.notes.append("Every text already starts with its prompt, so the prompt is not added again.")
    elif plain:
        joined = "its prompt and its ending" if verbatim else "its prompt, a space and its ending"
        table.notes.append(f"Each text is {joined}. Under a chat template they are two turns.")

    def after(text: Content, prompt: Content) -> Content:
        if isinstance(text, str) and isinstance(prompt, str):
            return text if is_there else join(prompt, text, verbatim)
        return reply_to(text, prompt)

    return rows.assign(**{name: each_row(table, after, rows[name], prompts) for name in columns})


def under_systems(
    rows: pd.DataFrame, columns: list[str], table: Table, roles: dict[str, str], verbatim: bool
) -> pd.DataFrame:
    """Make a conversation of each text whose row has a system prompt."""
    has_system = ~table.frame[roles["system"]].map(is_blank).astype(bool)
    for name in columns:
        texts = rows[name]
        if "prompt" in roles:
            texts = each_row(table, _as_turns, texts, rows["prompt"]).where(has_system, texts)
        rows = rows.assign(**{name: under_system(table, roles["system"], texts, verbatim)})
    return rows


def _as_turns(text: Content, prompt: Content) -> Content:
    """A text that starts with its prompt, as the user's turn and the assistant's."""
    if not (isinstance(text, str) and isinstance(prompt, str) and text.removeprefix(prompt).strip()):
        return text
    return reply_to(text.removeprefix(prompt).lstrip(" "), prompt)


def cross(rows: pd.DataFrame, suffixes: pd.Series, table: Table, verbatim: bool) -> pd.DataFrame:
    """Every pair of templates with every suffix, which fills `{suffix}` or else goes at the end."""
    if not all(isinstance(text, str) for side in SIDES for text in rows[side]):
        raise MfgeomError("Suffixes are crossed with plain templates, not conversations. Pass `suffixes=False`.")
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
    rest = pairs.drop(columns=SIDES).assign(**{"pair" if "group" in pairs else "group": pairs.get(RECORD, numbers)})
    rows = rest.iloc[numbers.repeat(2)].reset_index(drop=True)
    return rows.assign(text=pairs[SIDES].to_numpy().ravel(), positive=np.tile([True, False], len(pairs)))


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
