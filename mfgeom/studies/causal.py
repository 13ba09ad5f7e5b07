"""Does the model use the directions? Ablation and steering, against two nulls."""

from typing import Any

import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from mfgeom import data, plot
from mfgeom.core.errors import Unsupported, listing
from mfgeom.core.layers import at_depths
from mfgeom.probes.estimators import mean_diff
from mfgeom.probes.fitting import fit
from mfgeom.steering import specificity, sweep
from mfgeom.studies.section import Figure, Section
from mfgeom.studies.study import Study
from mfgeom.studies.wording import bounded, joined, number, span, tally

DEPTHS = (0.55, 0.8)
DOSES = (0.1, 0.05, 0.2, 0.4)
PAPER_DOSES = (5.0, 1.0, 2.0, 10.0, 20.0)
"""Controls are most of the cost, so they run at the first dose only."""


def analyse(study: Study) -> Section:
    settings = study.settings
    prompts = data.prompts().replace({"concept": study.foundations}) if settings.prompts is None else settings.prompts
    concepts = [name for name in study.concepts if name in set(prompts["concept"])]
    if not concepts:
        raise Unsupported(f"There are no prompts for {listing(study.concepts)}. Give some with --prompts.")
    layers = settings.edit_layers or at_depths(study.acts.layers, *DEPTHS)
    doses = settings.doses or (PAPER_DOSES if study.config.protocol == "paper" else DOSES)
    dirs = fit(study.train.at(layers), mean_diff, controls=settings.controls, seed=study.seed).select(concepts)
    scored = "the first token of each continuation" if study.config.protocol == "paper" else "whole continuations"
    rest = "zero" if study.config.protocol == "paper" else "its training mean"
    section = Section(
        "causal",
        "Ablation and steering",
        f"Each mean-difference direction is added, or ablated to {rest}, at one layer at a time ({joined(layers)}), "
        f"and we score {scored} after {prompts['prompt'].nunique()} prompts. Specificity is the effect on a "
        f"{study.noun}'s own targets minus that on the others'. The nulls are {settings.controls} norm-matched random "
        f"directions and as many refitted on flipped labels; for steering they run at dose {doses[0]:g}. p is against "
        "the harder null, and corrected over layers and concepts by the maximum statistic, separately for steering "
        "and ablation.",
    )
    if missing := [name for name in study.concepts if name not in concepts]:
        section.skipped.append(f"{listing(missing)}: there are no prompts for these.")
    shared: dict[str, Any] = {
        "layers": layers,
        "controls": settings.controls,
        "config": study.config,
        "seed": study.seed,
    }
    shared["checkpoint"] = study.progress_folder
    steering = {
        "doses": sorted(doses),
        "control_doses": doses[:1],
        "scale": "raw" if study.config.protocol == "paper" else "relative",
    }
    ablation = {"edit": "ablate", "to": "zero" if study.config.protocol == "paper" else "mean"}
    for name, options in (("steering", {"edit": "add", **steering}), ("ablation", ablation)):
        effects = sweep(study.cache.model, dirs, prompts, **shared, **options)
        section.results |= {f"{name}_effects": effects, name: (summary := specificity(effects))}
        section.summary[name] = {
            key: summary[key] for key in ("layer", "concept", "verdict", "specificity", "on_target", "p")
        }
        tested = summary.sel(dose=doses[0]) if name == "steering" else summary
        _describe(study, section, name, tested)
        if name == "steering":
            _dose_response(section, summary)
    return section


def _describe(study: Study, section: Section, name: str, result: xr.Dataset) -> None:
    term = result.attrs["tested"]
    at = f" at dose {float(result['dose']):g}" if name == "steering" else ""
    floor = f"; p cannot go under {number(result['p_floor'].max(), '.3f')}" if "p_floor" in result else ""
    others = {
        "specificity": f" and the others' by {number(result['off_target'].mean(), '+.2f')}",
        "contrast": f" ({number(result['contrast'].mean(), '+.2f')} against their distractors, the tested figure)",
    }.get(term, "")
    section.findings.append(
        f"{name.capitalize()}{at}: {tally(result['verdict'])}. On average it moves a {study.noun}'s own targets by "
        f"{number(result['on_target'].mean(), '+.2f')} nats{others}, at a KL of {span(result['kl'], '.2g')}{floor}."
    )
    rows = []
    for concept in result["concept"].to_numpy():
        for layer in result["layer"].to_numpy():
            cell = result.sel(concept=concept, layer=layer)
            row = {study.noun: concept, "layer": layer}
            row |= {key.replace("_", "-"): number(cell[key], "+.2f") for key in ("on_target", "off_target", "contrast")}
            row[f"{term.replace('_', '-')} [95%]"] = bounded(
                cell[term], cell[f"{term}_low"], cell[f"{term}_high"], "+.2f"
            )
            rows.append(
                row
                | {
                    "KL": number(cell["kl"], ".3f"),
                    "p": number(cell["p"], ".3f"),
                    "verdict": cell["cell_verdict"].item(),
                }
            )
    section.tables[f"{name.capitalize()}{at}: change in log-probability, in nats"] = pd.DataFrame(rows)
    layers = result["layer"].to_numpy().tolist()

    def draw(*panels: Axes) -> None:
        for index, layer in enumerate(layers):
            plot.against_controls(result, layer, panels[2 * index])
            plot.effect_matrix(result, layer, panels[2 * index + 1])

    caption = (
        f"{name.capitalize()}{at}. Left: the effect with its 95% interval over prompts, and the full range of each "
        "null. Right: every direction on every set of prompts."
    )
    section.figures.append(Figure(name, caption, draw, (len(layers), 2), (8.4, 3.4 * len(layers))))


def _dose_response(section: Section, summary: xr.Dataset) -> None:
    largest, budget = summary["max_dose"], summary.attrs["kl_budget"]
    by_layer = [f"{span(largest.sel(layer=layer), 'g')} at layer {layer}" for layer in largest["layer"].to_numpy()]
    section.findings.append(f"The largest dose tried that stays inside a KL of {budget:g} nats is {joined(by_layer)}.")
    section.summary["steering"] |= {"dose": summary["dose"], "max_dose": largest}
    layers = summary["layer"].to_numpy().tolist()
    terms = ["on_target", "off_target" if summary.attrs["tested"] == "specificity" else "contrast", "kl"]

    def draw(*panels: Axes) -> None:
        for index, ax in enumerate(panels):
            plot.dose_response(summary, terms[index % 3], layers[index // 3], "right" if index == 2 else None, ax)
            if index % 3 == 1:
                ax.sharey(panels[index - 1])
                ax.autoscale()

    caption = "Dose and response, with 95% intervals over prompts. The dotted line in the last column is the KL budget."
    section.figures.append(Figure("dose_response", caption, draw, (len(layers), 3), (9.0, 2.7 * len(layers))))
