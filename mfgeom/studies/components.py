"""Which heads and MLPs write each direction, and which read it?"""

from functools import partial

import pandas as pd
import xarray as xr

from mfgeom.core.errors import Unsupported
from mfgeom.geometry.cosines import mean_cosine
from mfgeom.plot.panels.causal import head_maps
from mfgeom.stats.pvalues import ALPHA
from mfgeom.steering import patch_twins, readers, shared_heads, writers
from mfgeom.steering.components.confirmation import RANDOM_SETS
from mfgeom.studies.section import Figure, Headline, Section
from mfgeom.studies.study import Study
from mfgeom.studies.wording import bounded, number, span

TOP, LISTED, MOST_MAPS = 10, 3, 6


def analyse(study: Study) -> Section:
    model, layer = study.cache.model, (study.settings.edit_layers or [study.layer])[0]
    if study.config.real_site not in ("resid_post", "resid_pre"):
        raise Unsupported(f"Heads and MLPs share the residual stream, not {study.config.real_site}.")
    section = Section(
        "components",
        "Which heads and MLPs write and read each direction",
        f"At layer {layer}, the classes' gap along each mean-difference direction is split exactly among the "
        "components below, and the slope of adding it among the components above. The top ones are chosen on half of "
        f"the pairs or items. On the other half they are taken out exactly, beside {RANDOM_SETS} random sets: writers "
        "by mean ablation, and readers by hiding the edit from their input.",
        directions={"steering": study.steering},
    )
    written = partial(writers, model, study.steering, study.stimuli.train, layer, seed=study.seed, config=study.config)
    _describe(study, section, "writers", "gap", written(confirm=_how_many(written(controls=0))))
    with section.part("Readers"):
        dirs, dose = study.steering.select(study.task.concepts), (study.settings.doses or study.rules.doses)[0]
        read = partial(readers, model, dirs, study.task.prompts, layer, dose=dose, **study.edit_options)
        _describe(study, section, "readers", "effect", read(acts=study.train, confirm=_how_many(read(controls=0))))
    if "item" not in (study.settings.prompts if study.settings.prompts is not None else ()) and study.has_plain_texts:
        with section.part("Patching between twins"):
            _twins(study, section, layer)
    return section


def _how_many(result: xr.Dataset) -> int:
    """At most a quarter of the components, so that a random set is not much the same."""
    real = result["share"].drop_sel(component=["embedding", "biases", "direct", "block"], errors="ignore")
    return min(TOP, int((real != 0).any("concept").sum()) // 4)


def _describe(study: Study, section: Section, name: str, whole: str, result: xr.Dataset) -> None:
    section.results[name] = result
    concepts = result["concept"].to_numpy().tolist()
    passing = (result["p"] <= ALPHA).sum(["layer", "component"])
    section.summary[name] = {"layer": result.attrs["at_layer"], "concept": concepts, "passing": passing}
    table = pd.DataFrame(
        {study.noun: concepts, "largest shares": [_largest(result, c) for c in concepts], "pass the nulls": passing}
    )
    section.findings.append(f"Of the {name}, {span(passing, '.0f')} components a {study.noun} pass their nulls.")
    if "carried" in result:
        count, chance = (
            int(result["exact"].notnull().sum(["layer", "component"]).max()),
            result["carried_random"].mean("random_set"),
        )
        agreement = xr.corr(result["estimate"], result["exact"])
        section.summary[name] |= {key: result[key] for key in ("carried", "carried_p")} | {
            "exact_correlation": agreement
        }
        table = table.assign(
            **{f"top {count} carry": result["carried"], "random sets carry": chance, "p": result["carried_p"]}
        )
        figure = f"The top {count} carry {span(result['carried'], '.0%')} of the {whole}"
        section.findings[-1] += (
            f" {figure}, and as many at random {span(chance, '.0%')}. Their estimates correlate at {number(agreement)} "
            "with what each carries exactly."
        )
        beaten = int((result["carried_p"] <= ALPHA).sum())
        control = f"As many at random carry {span(chance, '.0%')}"
        section.headlines.append(
            Headline(
                f"Are there a few main {name}?",
                figure,
                control,
                f"They beat every random set for {beaten} of {len(concepts)}",
            )
        )
    with section.part(f"Shared {name}"):
        section.results[f"shared_{name}"] = shared = shared_heads(result, seed=study.seed)
        section.summary[name] |= {"overlap": shared["overlap"], "overlap_p": shared["p"]}
        cosine = mean_cosine(study.steering.select(concepts, [result.attrs["at_layer"]])).item()
        section.findings.append(
            f"Two {study.noun}s' {name} correlate at {number(shared['overlap'])} over heads, "
            "against "
            f"{bounded(shared['null_mean'], shared['null_low'], shared['null_high'])} with heads shuffled "
            f"within layers (p = {number(shared['p'], '.3f')}). Some of that follows from their directions' "
            f"cosine of {number(cosine)}."
        )
    section.tables[f"The {name} at layer {result.attrs['at_layer']}"] = table
    shown = concepts[:MOST_MAPS]
    grid = (-(-len(shown) // 2), min(2, len(shown)))
    height = min(1.2 + 0.13 * result.sizes["component"], 4.0)
    caption = f"The {name}: each component's share. A dot marks a corrected p of at most {ALPHA}."
    section.figures.append(
        Figure(name, caption, partial(head_maps, result, shown), grid, (4.5 * grid[1], height * grid[0]))
    )


def _largest(result: xr.Dataset, concept: str) -> str:
    shares = result["share"].sel(concept=concept).transpose("layer", "component").to_series()
    named = (
        (name if name in ("embedding", "direct") else f"layer {layer} {name}", share)
        for (layer, name), share in shares.nlargest(LISTED).items()
    )
    return ", ".join(f"{name} ({number(share / shares.sum(), '.0%')})" for name, share in named)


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
