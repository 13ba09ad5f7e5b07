"""Links from the terms in a page to their definitions at its end."""

import re
import tomllib
from importlib.resources import files
from typing import Any

from markupsafe import Markup, escape

TERMS: dict[str, dict[str, Any]] = tomllib.loads((files("mfgeom.report") / "glossary.toml").read_text(encoding="utf-8"))
_NAMES = {word.lower(): name for name, entry in TERMS.items() for word in (name, *entry.get("also", []))}
_PATTERN = re.compile(rf"(?<![\w/-])({'|'.join(sorted(_NAMES, key=len, reverse=True))})s?(?![\w/-])", re.IGNORECASE)


class Glossary:
    """For one page. It remembers which terms the page has used."""

    def __init__(self) -> None:
        self.used: set[str] = set()

    def link(self, text: object) -> Markup:
        """The text as HTML, in which the first use of each term is a link."""
        seen: set[str] = set()

        def linked(match: re.Match[str]) -> str:
            name = _NAMES[match[1].casefold()]
            if name in seen:
                return match[0]
            seen.add(name)
            return f'<a class="term" href="#{anchor(name)}" title="{escape(TERMS[name]["means"])}">{match[0]}</a>'

        html = _PATTERN.sub(linked, str(escape(text)))
        self.used |= seen
        return Markup(html)

    def entries(self) -> list[tuple[str, str, str]]:
        """The anchor, name and definition of each term that has been used."""
        return [(anchor(name), name, entry["means"]) for name, entry in TERMS.items() if name in self.used]


def anchor(name: str) -> str:
    return f"term-{name.lower().replace(' ', '-')}"
