"""Do the slopes hold up? Exact steering and ablation, at layers that slopes chose on other prompts."""

from functools import partial
from itertools import product
from typing import Any, Final

import pandas as pd
import xarray as xr

from mfgeom.core.directions import Directions
from mfgeom.plot.panels.causal import doses_by_layer, sweep_by_layer
from mfgeom.steering import slopes, specificity, sweep
from mfgeom.steering.evidence.choosing import best_layers, choosing_half, prediction
from mfgeom.studies.section import Figure, Headline, Section
from mfgeom.studies.study import Study
from mfgeom.studies.wording import bounded, explained, how_well_predicted, joined, number, span

LAYERS = 2
EDITS: Final = ("add", "ablate")


def analyse(study: Study) -> Section:
    settings, rules, model = study.settings, study.rules, study.cache.model
    prompts, dirs = study.task.prompts, study.steering.select(study.task.concepts)
    layers, prompts, chosen = _layers(study, dirs, prompts)
    doses = settings.doses or rules.doses
    rest = "its training mean" if rules.ablate_to == "mean" else "zero"
    section = Section(
        "causal",
        "Exact steering and ablation",
        f"Each mean-difference direction is added, or ablated to {rest}, "
        f"at one layer at a time ({joined(layers['add'])} for adding, {joined(layers['ablate'])} for ablating). "
        f"Of {study.task.description}, we score "
        f"{'the first token of each continuation' if rules.first_token_only else 'whole continuations'} {chosen}. "
        f"The nulls are {settings.controls} norm-matched random directions, as many refitted on flipped labels, and "
        f"reassigned items; for steering they run at dose {doses[0]:g}. p is the largest of the three, each corrected "
        "over layers and concepts, separately for steering and ablation.",
        directions={"steering": study.steering},
    )
    section.skipped += study.task.skipped
    steering = {"doses": sorted(doses), "control_doses": doses[:1]}
    for name, edit, more in (("steering", "add", steering), ("ablation", "ablate", {})):
        options: dict[str, Any] = {"edit": edit, "layers": layers[edit], **study.edit_options}
        exact_only: dict[str, Any] = {"controls": settings.controls, "checkpoint": study.progress_folder, **more}
        effects = sweep(model, dirs, prompts, **options, **exact_only)
        summary = specificity(effects)
        predicted = prediction(slopes(model, dirs, prompts, controls=0, **options), effects)
        section.results |= {f"{name}_effects": effects, name: summary, f"{name}_prediction": predicted}
        keys = ("layer", "concept", "verdict", "specificity", "on_target", "p")
        section.summary[name] = {key: summary[key] for key in keys}
        section.summary[name] |= {f"slopes_{key}": predicted[key] for key in predicted}
        at_dose = {"dose": doses[0]} if edit == "add" else {}
        _describe(study, section, name, summary.sel(at_dose), predicted.sel(at_dose))
        if edit == "add":
            _dose_response(section, summary)
    return section


def _layers(study: Study, dirs: Directions, prompts: pd.DataFrame) -> tuple[dict[str, list[int]], pd.DataFrame, str]:
    """Each edit's layers, the prompts that are left to test them on, and that in words."""
    if study.settings.edit_layers:
        return {edit: list(study.settings.edit_layers) for edit in EDITS}, prompts, "on all of them"
    half = choosing_half(prompts, study.seed)
    choosing = prompts[half] if half.any() else prompts
    layers = {}
    for edit in EDITS:
        found = slopes(study.cache.model, dirs, choosing, edit, controls=0, **study.edit_options)
        layers[edit] = best_layers(found, LAYERS)
    return layers, prompts[~half], "on the half whose slopes did not choose those layers"


def _describe(study: Study, section: Section, name: str, result: xr.Dataset, predicted: xr.Dataset) -> None:
    term = result.attrs["tested"]
    title = name.capitalize() + (f" at dose {float(result['dose']):g}" if "dose" in result.coords else "")
    floor = f"; p cannot go under {number(result['p_floor'].max(), '.3f')}" if "p_floor" in result else ""
    others = {
        "specificity": f" and the others' by {number(result['off_target'].mean(), '+.2f')}",
        "contrast": f" ({number(result['contrast'].mean(), '+.2f')} against their distractors, the tested figure)",
    }.get(term, "")
    size = f"moves a {study.noun}'s own targets by {number(result['on_target'].mean(), '+.2f')} nats{others}"
    section.findings.append(f"{title} has a KL of {span(result['kl'], '.2g')}{floor}. {how_well_predicted(predicted)}")
    controls = f"{study.settings.controls} random and as many label-flipped directions, and reassigned items"
    section.headlines.append(
        Headline(
            f"{title}: does the effect hold when the edit is really made?", f"It {size}", controls, explained(result)
        )
    )
    section.tables[f"{title}: change in log-probability, in nats"] = _table(study, result)
    has_matrix, layers = result["matrix"].isel(layer=0).size > 1, result.sizes["layer"]
    caption = f"{title}: the effect with its 95% interval over prompts, and the full range of each null."
    caption += " On the right, every direction on every set of prompts." * has_matrix
    inches = (8.4, 3.4 * layers) if has_matrix else (4.2 * layers, 2.3)
    section.figures.append(
        Figure(name, caption, partial(sweep_by_layer, result), (layers, 2) if has_matrix else (1, layers), inches)
    )


def _table(study: Study, result: xr.Dataset) -> pd.DataFrame:
    tested = result.attrs["tested"]
    others = [term for term in ("on_target", "off_target", "contrast", "bias") if term in result and term != tested]
    others = [term for term in others if result[term].notnull().any()]
    rows = []
    for concept, layer in product(result["concept"].to_numpy(), result["layer"].to_numpy()):
        cell = result.sel(concept=concept, layer=layer)
        row = {study.noun: concept, "layer": layer}
        row |= {term: number(cell[term], "+.2f") for term in others}
        row[f"{tested} [95%]"] = bounded(cell[tested], cell[f"{tested}_low"], cell[f"{tested}_high"], "+.2f")
        row |= {"KL": number(cell["kl"], ".3f"), "p": number(cell["p"], ".3f"), "verdict": cell["cell_verdict"].item()}
        rows.append(row)
    return pd.DataFrame(rows).rename(columns=lambda name: name.replace("_", "-"))


def _dose_response(section: Section, summary: xr.Dataset) -> None:
    largest, budget = summary["max_dose"], summary.attrs["kl_budget"]
    by_layer = [f"{span(largest.sel(layer=layer), 'g')} at layer {layer}" for layer in largest["layer"].to_numpy()]
    section.findings.append(f"The largest dose tried that stays inside a KL of {budget:g} nats is {joined(by_layer)}.")
    section.summary["steering"] |= {"dose": summary["dose"], "max_dose": largest}
    layers, columns = summary.sizes["layer"], 2 if summary.attrs["tested"] == "on_target" else 3
    caption = "Dose and response, with 95% intervals over prompts. Grey spans the random directions. "
    caption += "The dotted line in the last column is the KL budget."
    draw = partial(doses_by_layer, summary)
    section.figures.append(Figure("dose_response", caption, draw, (layers, columns), (9.0, 2.7 * layers)))
