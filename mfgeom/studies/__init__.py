"""The analyses of `mfgeom run`, one module each. Each takes a `Study` and returns a `Section`."""

from collections.abc import Callable, Iterable

from mfgeom.core.errors import require_choice
from mfgeom.studies import (
    affect,
    causal,
    components,
    controls,
    corrected,
    dilemmas,
    estimators,
    fragility,
    geometry,
    judgement,
    lens,
    power,
    replication,
    slopes,
    taxonomy,
    transfer,
)
from mfgeom.studies.section import Section
from mfgeom.studies.study import Study

ANALYSES: dict[str, Callable[[Study], Section]] = {
    module.__name__.rpartition(".")[2]: module.analyse
    for module in (
        geometry, slopes, corrected, power, controls, affect, estimators, transfer, taxonomy, dilemmas, replication,
        lens, fragility, causal, judgement, components,
    )
}  # fmt: skip
DEFAULT_ANALYSES = ("geometry", "slopes")


def choose(names: Iterable[str]) -> list[str]:
    """The named analyses in the report's order. `all` is every one."""
    wanted = {part.strip().lower() for name in names for part in name.split(",")}
    for name in wanted:
        require_choice("analysis", name, [*ANALYSES, "all"])
    return [name for name in ANALYSES if name in wanted or "all" in wanted]
