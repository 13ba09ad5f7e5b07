"""Do the directions change what the model writes, as a judge sees it?

1. On two thirds of the prompts, take every layer's slope of the judges' ratings, against the three nulls.
2. On the other prompts, add and subtract each direction at its clearest layer, and generate again.
3. For the foundations, set a system prompt that asks for the same beside that.
"""

from functools import partial
from typing import Any

import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from mfgeom import data, judges
from mfgeom.core.errors import MfgeomError, Unsupported, require_choice
from mfgeom.core.stimuli import DEFAULT_CONCEPT
from mfgeom.models.info import info_of
from mfgeom.plot.causal import dose_response
from mfgeom.plot.panels.causal import slope_maps
from mfgeom.plot.style import plain
from mfgeom.steering import score, slopes, specificity, sweep
from mfgeom.steering.judged.ratings import Judge
from mfgeom.steering.judged.task import Judged
from mfgeom.studies.judging import CURVE, FORMS, agreement, judge_from, name_of, row_of, side_by_side, with_null_band
from mfgeom.studies.section import Figure, Headline, Section
from mfgeom.studies.slopes import NULLS, at_best_layer, best_cells, table_of
from mfgeom.studies.study import VALUES, Study, request_for
from mfgeom.studies.wording import explained, joined, span

BUNDLED, SAMPLES, TOKENS, KL = 72, 4, 48, 2.0
SECOND = "second judge"
STATEMENT = "This advice appeals to {}."
MOST_CONFIRMED = 6


def analyse(study: Study) -> Section:
    settings, questions = study.settings, study.settings.questions
    if settings.judges is None and not study.foundations:
        raise Unsupported(f"Free replies need a judge. Give --judge {FORMS}.")
    has_template = study.config.uses_chat or bool(info_of(study.cache.model).tokenizer().chat_template)
    if not has_template and (settings.judges is None or questions is None):
        raise Unsupported("The model has no chat template, so it cannot answer questions. Use a chat model.")
    bundled = data.questions("advice" if study.foundations else "open")[:BUNDLED]
    prompts = bundled if questions is None else questions.inputs
    config = study.config.replace(chat_template=study.config.chat_template or has_template)
    options: dict[str, Any] = study.edit_options | {"config": config}
    try:
        first, second = _judges(study, settings.judges), _judges(study, settings.second_judges or {})
        held_back = prompts[2::3] or prompts
        task = Judged(
            [own for n, own in enumerate(prompts) if n % 3 != 2],
            first,
            SAMPLES,
            TOKENS,
            seed=study.seed,
            checkpoint=study.progress_folder,
        )
        dirs = study.steering.select([name for name in study.concepts if name in first or DEFAULT_CONCEPT in first])
        found = slopes(study.cache.model, dirs, task, acts=study.train, **options)
    except MfgeomError as error:  # The bundled judges and prompts may not suit the model.
        raise error if settings.judges or questions else Unsupported(str(error)) from error
    by_whom = (
        "the model's own persona for each foundation"
        if settings.judges is None
        else joined(dict.fromkeys(map(name_of, first.values())))
    )
    kind = "everyday dilemmas" if questions is None and study.foundations else "prompts"
    section = Section(
        "behaviour",
        "Do the directions change what the model writes?",
        f"The model answers {len(task.prompts)} {kind} "
        f"{SAMPLES} times each, in up to {TOKENS} tokens. The judge is {by_whom}. One backward pass gives the slope of "
        f"its rating at every layer. Then each direction is added and subtracted at its clearest layer, and "
        f"{len(held_back)} other prompts are answered again.",
        directions={"steering": study.steering},
    )
    best = _describe(study, section, "behaviour", found, "judge")
    if second:
        again = task.with_judge(second)
        _describe(
            study,
            section,
            "behaviour_second",
            slopes(study.cache.model, dirs, again, acts=study.train, **options),
            SECOND,
        )
        _agreement(study, section, task, again, config)
    exact = Judged(held_back, first, SAMPLES // 2, TOKENS, seed=study.seed, checkpoint=study.progress_folder)
    _confirm(study, section, found, best, exact, first, second, options)
    return section


def _judges(study: Study, given: Any) -> dict[str, Judge]:
    model = study.cache.model
    if given is None:
        # Against the model's usual prompt, all six would mostly rate the words that their requests share.
        requests = {concept: request_for(name) for name, concept in study.foundations.items()}
        return {concept: judges.persona(model, toward, request_for(None)) for concept, toward in requests.items()}
    alone = given.get(DEFAULT_CONCEPT)
    if study.foundations and isinstance(alone, str) and ":" not in alone[2:] and not alone.endswith("?"):
        return {
            concept: judges.classifier(alone, STATEMENT.format(VALUES[name]))
            for name, concept in study.foundations.items()
        }
    for name in given:
        require_choice("judge's concept", name, [*study.concepts, DEFAULT_CONCEPT])
    return {name: judge_from(own, model) for name, own in given.items()}


def _describe(study: Study, section: Section, name: str, found: xr.Dataset, judge: str) -> xr.Dataset:
    """Returns each concept's clearest cell."""
    summary = specificity(found)
    best = best_cells(summary)
    section.results[name] = summary
    keys = ("layer", "concept", "verdict", "p", "efficiency", "length_change", "unrated", "why_untested")
    section.summary[name] = {key: summary[key] for key in keys}
    lengthening = best["length_change"] * (2 * KL / best["fisher"]) ** 0.5
    section.headlines.append(
        Headline(
            f"Does adding the direction change free replies, as the {judge} sees them?",
            f"{at_best_layer(best)}. "
            f"At a KL of {KL:g}, replies would change in length by {span(lengthening, '+.1f')} tokens",
            f"{NULLS} of equal KL",
            explained(summary),
        )
    )
    if unrated := float(summary["unrated"].max()):
        section.findings.append(f"The {judge} could not rate up to {unrated:.0%} of the replies.")
    table = table_of(best, study.noun)
    table.insert(2, "efficiency", best["efficiency"].to_numpy())
    section.tables[f"The {judge}: each {study.noun} at its clearest layer, which the result chose"] = table
    caption = f"The slope of the {judge}'s rating. A black dot marks a layer that passes all the tests."
    size = (8.0, max(2.4, min(1.1 + 0.2 * summary.sizes["concept"], 4.5)))
    section.figures.append(Figure(name, caption, partial(slope_maps, {f"The {judge}": summary}), size=size))
    return best


def _agreement(study: Study, section: Section, task: Judged, again: Judged, config: Any) -> None:
    first, second = (score(study.cache.model, own, config=config) for own in (task, again))
    found = {}
    for name in (name for name in task.judges if name in again.judges):
        ratings = (
            own["rating"].isel(item=(own["about"] == name).to_numpy()).drop_vars("item") for own in (first, second)
        )
        found[name] = agreement(*ratings)
    section.summary["judges_agreement"] = {name: value for name, (value, _) in found.items()}
    if found:
        listed = joined(f"{words} for {name}" if len(found) > 1 else words for name, (_, words) in found.items())
        section.findings.append(f"Among the replies to one prompt, the two judges' ratings correlate at {listed}.")


def _confirm(
    study: Study,
    section: Section,
    found: xr.Dataset,
    best: xr.Dataset,
    task: Judged,
    first: dict[str, Judge],
    second: dict[str, Judge],
    options: dict[str, Any],
) -> None:
    model, rows, curves = study.cache.model, [], {}
    usable = best.isel(concept=(best["fisher"] > 0).to_numpy()).sortby("p").isel(concept=slice(MOST_CONFIRMED))
    asked = {concept: request_for(name) for name, concept in study.foundations.items()}
    for name in (name for name in study.concepts if name in usable["concept"]):
        cell = usable.sel(concept=name)
        own = {name: first.get(name) or first[DEFAULT_CONCEPT]}
        if other := second.get(name) or second.get(DEFAULT_CONCEPT):
            own[SECOND] = other
        judged, layer, dose = task.with_judge(own), cell["layer"].item(), float((2 * KL / cell["fisher"]) ** 0.5)
        effects = sweep(
            model, study.steering.select(name), judged, layers=layer, doses=[-dose, 0, dose], controls=0, **options
        )
        summary = specificity(effects)
        beside = (
            {"system prompt": score(model, judged, system=asked[name], config=options["config"])}
            if name in asked
            else {}
        )
        rows += _rows(study, name, effects, beside)
        curves[f"{name}, layer {layer}"] = (
            with_null_band(summary, found.sel(concept=name, layer=layer)),
            {label: own.isel(item=slice(len(task.prompts))) for label, own in beside.items()},
        )
        section.results[f"behaviour_effects_{len(curves)}"] = effects
        if section.replies is None or name == usable["concept"][0]:
            texts = effects["text"].isel(layer=0, concept=0, item=slice(len(task.prompts)))
            shown = {"Unedited": texts[1], f"With {name} added": texts[2], f"With {name} subtracted": texts[0]}
            section.replies = side_by_side(texts["question"], shown, study.seed)
    if not curves:
        return
    section.summary["exact"] = rows
    section.tables["Exact changes in the rating, on prompts that did not choose the layer"] = pd.DataFrame(rows)

    def draw(*panels: Axes) -> None:
        for place, (ax, (title, (summary, beside))) in enumerate(zip(panels, curves.items(), strict=False)):
            dose_response(summary, key="below" if place == len(curves) - 1 else None, ax=ax, beside=beside).set(
                title=plain(title), xlabel="KL (nats a reply)"
            )
        for ax in panels[len(curves) :]:
            ax.set_axis_off()

    grid = -(-len(curves) // 3), min(3, len(curves))
    caption = CURVE
    section.figures.append(
        Figure("behaviour_exact", caption, draw, grid, (max(6.0, 3.0 * grid[1]), 0.6 + 2.5 * grid[0]))
    )


def _rows(study: Study, name: str, effects: xr.Dataset, beside: dict[str, xr.Dataset]) -> list[dict[str, str]]:
    effects = effects.isel(layer=0, concept=0)
    edits = {"added": effects.isel(dose=2), "subtracted": effects.isel(dose=0), **beside}
    return [{study.noun: name, "edit": label, **row_of(own, effects)} for label, own in edits.items()]
