"""Which heads and MLPs write each direction, and which read it?"""

import math
from functools import partial
from typing import Any

import pandas as pd
import xarray as xr

from mfgeom.geometry.cosines import mean_cosine
from mfgeom.models.info import info_of
from mfgeom.plot.panels.causal import head_maps
from mfgeom.stats.pvalues import ALPHA
from mfgeom.steering import patch_twins, readers, shared_heads, writers
from mfgeom.steering.components.anatomy import Block, removable, split_at
from mfgeom.steering.components.confirmation import MOST_TESTED, RANDOM_SETS
from mfgeom.studies.section import Figure, Headline, Section
from mfgeom.studies.study import Study
from mfgeom.studies.wording import bounded, for_concepts, number, span

TOP, LISTED, MOST_MAPS = 10, 3, 6
CELL = ["layer", "component"]


def analyse(study: Study) -> Section:
    model, layer = study.cache.model, (study.settings.edit_layers or [study.layer])[0]
    below, above = split_at(info_of(model), study.config, layer)
    section = Section(
        "components",
        "Which heads and MLPs write and read each direction",
        f"At layer {layer}, the classes' gap along each mean-difference direction is split exactly among the "
        "components below, and the slope of adding it among the components above. Half of the pairs or items, and "
        f"at most {MOST_TESTED}, are held back. The top components are chosen on the rest, and then taken out exactly, "
        f"beside {RANDOM_SETS} random sets and as many directions fitted on flipped labels: writers by mean ablation, "
        "and readers by hiding the edit from their input.",
        directions={"steering": study.steering},
    )
    options: dict[str, Any] = {"confirm": _how_many(below), "seed": study.seed, "config": study.config}
    _describe(study, section, "writers", "gap", writers(model, study.steering, study.stimuli.train, layer, **options))
    with section.part("Readers"):
        dirs, dose = study.steering.select(study.task.concepts), (study.settings.doses or study.rules.doses)[0]
        options = {"acts": study.train, "confirm": _how_many(above), "dose": dose, **study.edit_options}
        _describe(study, section, "readers", "effect", readers(model, dirs, study.task.prompts, layer, **options))
    asks_questions = study.settings.prompts is not None and "item" in study.settings.prompts
    if study.has_plain_texts and not asks_questions:
        with section.part("Patching between twins"):
            _twins(study, section, layer)
    return section


def _how_many(blocks: list[Block]) -> int:
    """At most a quarter of the components, so that a random set is not much the same."""
    return min(TOP, len(removable(blocks)) // 4)


def _describe(study: Study, section: Section, name: str, whole: str, result: xr.Dataset) -> None:
    """`name` is writers or readers, and `whole` what their shares add up to."""
    concepts, layer = result["concept"].to_numpy().tolist(), result.attrs["at_layer"]
    passing = (result["p"] <= ALPHA).sum(CELL)
    each = f" a {study.noun}" if len(concepts) > 1 else ""
    section.results[name] = result
    section.summary[name] = {"layer": layer, "concept": concepts, "passing": passing}
    section.findings.append(f"Of the {name}, {span(passing, '.0f')} components{each} pass their nulls.")

    largest = [_largest(result, concept) for concept in concepts]
    columns = {study.noun: concepts, "largest shares": largest, "pass the nulls": passing}
    if "carried" in result:
        columns |= _confirmation(section, name, whole, result)
    section.tables[f"The {name} at layer {layer}"] = pd.DataFrame(columns)
    with section.part(f"Shared {name}"):
        _overlap(study, section, name, result)

    shown = concepts[:MOST_MAPS]
    rows, across = math.ceil(len(shown) / 2), min(2, len(shown))
    size = (4.5 * across, min(1.2 + 0.13 * result.sizes["component"], 4.0) * rows)
    caption = f"The {name}: each component's share. A dot marks a corrected p of at most {ALPHA}."
    section.figures.append(Figure(name, caption, partial(head_maps, result, shown), (rows, across), size))


def _confirmation(section: Section, name: str, whole: str, result: xr.Dataset) -> dict[str, xr.DataArray]:
    """Word what the top components carry exactly, and return the table's columns for it."""
    count = int(result["exact"].notnull().sum(CELL).max())
    carried, p, chance = result["carried"], result["carried_p"], result["carried_random"].mean("random_set")
    agreement = xr.corr(result["estimate"], result["exact"])
    section.summary[name] |= {"carried": carried, "carried_p": p, "exact_correlation": agreement}
    shares = result["share"].where(result["exact"].notnull()).sum(CELL) / result["share"].sum(CELL)
    figure = (
        f"The top {count} have {span(shares, '.0%')} of the shares, and taking them out removes "
        f"{span(carried, '.0%')} of the {whole}"
    )
    control = f"As many at random remove {span(chance, '.0%')}"
    beats = p <= ALPHA
    verdict = f"Yes{for_concepts(beats)}" if beats.any() else "No evidence"
    section.findings[-1] += (
        f" The top ones' estimates correlate at {number(agreement)} (n = {int(result['exact'].count())}) "
        "with what each carries exactly."
    )
    # Taking a component out also undoes what later ones make of it. A first MLP often acts as the embedding.
    alone = (result["exact"] / result["exact_effect"]).mean("concept").transpose(*CELL).to_series()
    if name == "writers" and alone.max() > 0.5:
        layer, component = alone.idxmax()
        removes = f"layer {layer} {component} alone removes {number(alone.max(), '.0%')}"
        verdict = f"Undecided: {removes}, so this says little about the others"
    section.headlines.append(Headline(f"Are there a few main {name}?", figure, control, verdict))
    return {f"top {count} carry": carried, "random sets carry": chance, "p": p}


def _overlap(study: Study, section: Section, name: str, result: xr.Dataset) -> None:
    shared = shared_heads(result, seed=study.seed)
    section.results[f"shared_{name}"] = shared
    section.summary[name] |= {"overlap": shared["overlap"], "overlap_p": shared["p"]}
    dirs = study.steering.select(result["concept"].to_numpy().tolist(), [result.attrs["at_layer"]])
    heads = int((result["share"].sel(component=result["component"].str.startswith("head ")) != 0).any("concept").sum())
    null = bounded(shared["null_mean"], shared["null_low"], shared["null_high"])
    section.findings.append(
        f"Two {study.noun}s' {name} correlate at {number(shared['overlap'])} over {heads} heads, against {null} for "
        f"directions fitted on flipped labels (p = {number(shared['p'], '.3f')}). Some of that follows from their "
        f"directions' cosine of {number(mean_cosine(dirs).item())}."
    )


def _largest(result: xr.Dataset, concept: str) -> str:
    shares = result["share"].sel(concept=concept).transpose("layer", "component").to_series()
    listed = []
    for (layer, name), share in (shares / shares.sum()).nlargest(LISTED).items():
        label = name if name in ("embedding", "direct") else f"layer {layer} {name}"
        listed.append(f"{label} ({number(share, '.0%')})")
    return ", ".join(listed)


def _twins(study: Study, section: Section, layer: int) -> None:
    dirs = study.steering.select(study.task.concepts)
    result = patch_twins(study.cache.model, dirs, study.stimuli.test, study.task.prompts, [layer], config=study.config)
    section.results["twins"] = result
    restored = (result["effect"].sum("pair") / result["pair_effect"].sum()).isel(layer=0).sel(span="all")
    section.summary["twins"] = {"patch": restored["patch"], "restored": restored}
    section.findings.append(
        f"Put before a prompt, a held-out positive moves its targets by {number(result['pair_effect'].mean(), '+.2f')} "
        f"nats over its twin. Copying its stream at layer {layer} into the twin restores "
        f"{number(restored.sel(patch='stream'), '.0%')} of that, and copying only the direction "
        f"{number(restored.sel(patch='direction'), '.0%')}."
    )
