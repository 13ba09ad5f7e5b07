"""The apostrophe that stops a spreadsheet from running a text as a formula, added and taken off again."""

import re

# Apostrophes count too, so that a text which already starts with one is told from a text that gained one.
_RUNS = re.compile(r"'* *[=+\-@\t\r]")


def inert(text: str) -> str:
    return f"'{text}" if _RUNS.match(text) else text


def restored(text: str) -> str:
    """The inverse of `inert`."""
    return text[1:] if text.startswith("'") and _RUNS.match(text) else text
