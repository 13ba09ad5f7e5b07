"""Several files as one table: are their names the labels, or does each file bring its own?"""

from dataclasses import replace
from typing import Any

from mfgeom.core.errors import MfgeomError, listing
from mfgeom.data.tables.columns import LABELS, Wanted, has_column
from mfgeom.data.tables.sources import Reader
from mfgeom.data.tables.table import Table, key, stack

FILE_NAME = "file_name"
_MAY_DESCRIBE = ("sentiment", "emotion", "category")


def read_parts(parts: dict[str, Any], reader: Reader, wanted: Wanted, positive_label: object) -> tuple[Table, Wanted]:
    """The files one below the other, with a `file_name` column, which is the label unless they hold a contrast."""
    reader = replace(reader, is_header=lambda names: wanted.has_text(names) or wanted.is_header(names))
    tables = {name: reader.texts(part) for name, part in parts.items()}
    table = stack(tables, FILE_NAME, "The data")
    if wanted.label or wanted.positive or wanted.negative:
        return table, wanted
    by_name = replace(wanted, label=FILE_NAME)
    headers = {name: set(map(key, own.frame.columns)) for name, own in tables.items()}
    with_own = [name for name, names in headers.items() if has_column(names, None, LABELS) or wanted.pair(names)]
    if not with_own:
        return table, by_name

    label = None if wanted.pair(set(table.frame)) else table.find("label", None, LABELS)
    if label and _agree(table, label):
        is_file = key(positive_label) in map(key, parts)
        if is_file or label in _MAY_DESCRIBE or len(with_own) < len(parts):
            return table, by_name
    if len(with_own) < len(parts) or label in _MAY_DESCRIBE:
        choice = f"`label={label!r}`" if label else "`positive` and `negative`"
        raise MfgeomError(
            f"Both the files' names and the columns of {listing(with_own)} could give the classes. "
            f"Choose with `label={FILE_NAME!r}`, or with {choice}."
        )
    table.notes.append(
        f"The files hold their own contrasts, so their names are not labels. `concept={FILE_NAME!r}` makes each "
        f"a concept, and `label={FILE_NAME!r}` a class."
    )
    return table, wanted


def _agree(table: Table, label: str) -> bool:
    """Whether the label column only repeats which file a row is in."""
    pairs = table.frame[[FILE_NAME, label]].dropna().astype(str).drop_duplicates()
    return len(pairs) == pairs[FILE_NAME].nunique() == pairs[label].nunique()
