"""The analyses of `mfgeom run`, one module each. Each takes a `Study` and returns a `Section`."""

from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from typing import Literal, TypeAlias, get_args

from mfgeom.core.errors import require_choice
from mfgeom.studies.section import Section
from mfgeom.studies.study import Study

Analysis = Literal[
    "geometry", "slopes", "corrected", "power", "controls", "affect", "estimators", "transfer", "taxonomy", "dilemmas",
    "replication", "lens", "fragility", "causal", "judgement", "behaviour", "components", "monitor",
]  # fmt: skip
"""Each is the name of a module here, in the report's order."""
Analyses: TypeAlias = Iterable[Analysis | Literal["all"] | str]
"""A string may also hold several names, with commas between them."""
DEFAULT_ANALYSES = ("geometry", "slopes")
WITH_A_TASK = frozenset(["slopes", "causal", "judgement", "components"])


def _analyse(name: str, study: Study) -> Section:
    """An analysis is imported only when it runs."""
    return import_module(f"{__name__}.{name}").analyse(study)


ANALYSES: dict[str, Callable[[Study], Section]] = {name: partial(_analyse, name) for name in get_args(Analysis)}


def choose(names: Analyses) -> list[str]:
    """The named analyses in the report's order. `all` is every one."""
    names = [names] if isinstance(names, str) else names
    wanted = {part.strip().lower() for name in names for part in name.split(",")}
    for name in wanted:
        require_choice("analysis", name, [*ANALYSES, "all"])
    return [name for name in ANALYSES if name in wanted or "all" in wanted]
