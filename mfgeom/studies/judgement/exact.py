"""Exact effects at one layer and dose, beside a system prompt that asks for the same change."""

from functools import partial

import pandas as pd
import xarray as xr

from mfgeom.core.storage.results import stack
from mfgeom.geometry.spans.remainders import SHARED
from mfgeom.models.config import HookConfig
from mfgeom.plot.panels.causal import exact_effects
from mfgeom.steering import score, specificity
from mfgeom.studies.judgement.families import ASKED, OWN
from mfgeom.studies.section import Figure, Section
from mfgeom.studies.study import Study, request_for
from mfgeom.studies.wording import bounded, how_well_predicted, number, span

COLUMNS = {"on_target": "own items", "off_target": "others' items", "specificity": "difference", "bias": "lean"}


def asked_for(study: Study, prompts: pd.DataFrame, config: HookConfig) -> xr.Dataset:
    """What a system prompt that asks for each foundation does, against one that asks for nothing."""
    model, neutral = study.cache.model, config.system or "You are a helpful assistant."
    plain = score(model, prompts, config=config.replace(system=neutral))
    changes = {}
    for foundation, concept in study.foundations.items():
        system = f"{neutral} {request_for(foundation)}"
        changes[concept] = score(model, prompts, config=config.replace(system=system)) - plain
    # In the shape of a sweep at one layer, so that it gets the same summary.
    effects = stack("concept", changes)[["score", "bias"]].rename(score="effect").expand_dims(layer=[0])
    return specificity(effects).isel(layer=0, drop=True)


def describe_exact(
    study: Study, section: Section, effects: dict[str, xr.Dataset], asked: xr.Dataset | None, predicted: xr.Dataset
) -> None:
    """`effects` holds each family's sweep, and `predicted` how well slopes foretold that of the directions."""
    section.results |= {f"judgement_effects_{family.replace(' ', '_')}": own for family, own in effects.items()}
    summaries = {family: specificity(own).isel(layer=0, dose=0) for family, own in effects.items()}
    if asked is not None:
        summaries[ASKED] = asked
    terms = [term for term in COLUMNS if term in summaries[OWN] and summaries[OWN][term].notnull().any()]
    dose = summaries[OWN]["dose"].item()
    figures: dict[str, object] = {"dose": dose} | {f"slopes_{name}": predicted[name] for name in predicted}
    for family, summary in summaries.items():
        figures[family] = {term: summary[term] for term in terms} | {"layer": summary.coords.get("layer")}
    section.summary["exact"] = figures

    where = f"at dose {dose:g}"
    moves = " ".join(_in_words(family, summary) for family, summary in summaries.items())
    section.findings += [
        f"Exact changes in score {where}, in nats, on the half of the items that did not choose the layers. {moves}",
        f"The directions' edits have a KL of {span(summaries[OWN]['kl'], '.2g')}. {how_well_predicted(predicted)}",
    ]
    if "bias" in terms and abs(summaries[OWN]["bias"].mean()) > abs(summaries[OWN]["on_target"].mean()):
        section.findings.append(
            "The lean is larger than the change in score: both wordings move toward one answer, by different amounts. "
            "So that change may be an uneven push toward that answer, and no change of mind."
        )
    section.tables[f"Exact change in score {where}, in nats"] = _table(summaries, terms)

    shown = {_title(family, summary): summary for family, summary in summaries.items() if family != SHARED}
    caption = f"Exact effects {where}, with 95% intervals over items."
    size = (3.0 + 2.2 * len(shown), 1.8 + 0.35 * min(len(study.concepts), 12))
    section.figures.append(Figure("judgement_exact", caption, partial(exact_effects, shown), (1, len(shown)), size))


def _title(family: str, summary: xr.Dataset) -> str:
    return family.capitalize() + (f" at layer {summary['layer'].item()}" if "layer" in summary.coords else "")


def _in_words(family: str, summary: xr.Dataset) -> str:
    words = f"{_title(family, summary)}: own items {number(summary['on_target'].mean(), '+.2f')}"
    if summary["off_target"].notnull().any():
        words += f" and the others' {number(summary['off_target'].mean(), '+.2f')}"
    if "bias" in summary:
        words += f", with a lean of {number(summary['bias'].mean(), '+.2f')}"
    return f"{words}."


def _table(summaries: dict[str, xr.Dataset], terms: list[str]) -> pd.DataFrame:
    rows = []
    for family, summary in summaries.items():
        for concept in summary["concept"].to_numpy():
            cell = summary.sel(concept=concept)
            row = {"edit": f"{concept}, asked for" if family == ASKED else concept}
            for term in terms:
                row[f"{COLUMNS[term]} [95%]"] = bounded(cell[term], cell[f"{term}_low"], cell[f"{term}_high"], "+.2f")
            rows.append(row)
    return pd.DataFrame(rows)
