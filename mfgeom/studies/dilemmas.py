"""Is a dilemma's direction made of its two foundations' directions?"""

from collections.abc import Callable
from functools import partial

import pandas as pd
import xarray as xr

from mfgeom import data
from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.core.errors import Unsupported
from mfgeom.core.stimuli import Stimuli
from mfgeom.geometry.cosines import cosine
from mfgeom.geometry.joining import concatenate
from mfgeom.geometry.noise.corrected import corrected_interval
from mfgeom.geometry.noise.reliability import stability
from mfgeom.geometry.spans.composition import (
    Components,
    components_of,
    composition,
    composition_summary,
    shared_component_gap,
    shared_component_test,
)
from mfgeom.geometry.spans.subspace import membership, project_onto, random_membership
from mfgeom.geometry.structure.tree import clade_names, dendrogram
from mfgeom.plot.panels import geometry as panels
from mfgeom.probes.baselines import baselines
from mfgeom.probes.fitting import bootstrap
from mfgeom.probes.fragility import average_for, grid_fragility, pooled_fragility
from mfgeom.probes.metrics import accuracy
from mfgeom.stats.intervals import interval
from mfgeom.stats.pvalues import ALPHA
from mfgeom.studies.section import Figure, Section
from mfgeom.studies.study import Study
from mfgeom.studies.wording import estimate, number, share_of_layers, span

DRAWS = 50


def compounds_of(study: Study) -> tuple[Stimuli, Components]:
    """The compounds given, or else those among the study's own concepts, or else the bundled dilemmas."""
    given = study.settings.compounds
    bundled = data.dilemmas().frame
    renamed = ["-".join(study.foundations.get(part, part) for part in name.split("-")) for name in bundled["concept"]]
    for stimuli in [given] if given is not None else [study.stimuli, Stimuli(bundled.assign(concept=renamed))]:
        if components := components_of(stimuli.concepts, study.concepts):
            return stimuli.select(stimuli.of_concepts(*components)), components
    raise Unsupported("No compound of these concepts was given. Pass --compounds, with concepts named `a-b`.")


def analyse(study: Study) -> Section:
    stimuli, components = compounds_of(study)
    acts, n = study.cache.capture(stimuli), min(study.n, DRAWS)
    parts = [name for name in study.concepts if name not in components]
    dirs, basis = study.fit(acts.train), study.dirs.select(parts)
    draws = bootstrap(acts.train, study.estimator, n, study.seed + 1)
    section = Section(
        "dilemmas",
        "Dilemmas and compounds",
        f"Each of {len(components)} compounds gets its own probe. Membership is the squared length of its projection "
        "on the plane of its two components; the mismatched baseline uses planes of unrelated components. Intervals "
        f"come from {n} resamples of the pairs.",
    )
    _membership(study, section, concatenate(basis, dirs), draws, components, stimuli)
    with section.part("The shared-component test"):
        _shared(study, section, dirs, draws, components)
    _trees(study, section, dirs, basis)
    with section.part("Accuracy and fragility"):
        _probes(study, section, acts, dirs, draws, parts)
    return section


def _membership(
    study: Study, section: Section, both: Directions, draws: Directions, components: Components, stimuli: Stimuli
) -> None:
    basis = both.select([name for name in both.concepts if name not in components])
    result = composition(cosine(both), components)
    by_difference = corrected_interval(study.beside(stimuli))
    corrected, uncorrected = (composition(by_difference[name], components) for name in ("estimate", "raw"))
    full = membership(both.select(list(components)), basis)
    chance, _ = random_membership(2, both.values.shape[-1])
    section.results["composition"] = stored = result.assign(
        full_span=full, corrected_matched=corrected["matched"], corrected_mismatched=corrected["mismatched"]
    ).assign_attrs(random_membership=chance)
    summary = composition_summary(result)
    together = concatenate(
        bootstrap(study.train, study.estimator, len(draws.values), study.seed).select(basis.concepts), draws
    )
    resampled = composition(cosine(together), components).mean(["layer", "concept"])
    # Membership is a squared cosine, so resampling shrinks it twice over.
    stable = stability(together, both).mean() ** 2
    mean, true = summary.isel(summary=0), composition_summary(corrected).isel(summary=0)
    gap = interval(mean["matched"] - mean["mismatched"], resampled["matched"] - resampled["mismatched"], stable)
    section.summary |= {name: mean[name] for name in ("matched", "mismatched", "imbalance")}
    section.summary |= {
        "peak_matched": summary["matched"][1],
        "corrected_matched": true["matched"],
        "full_span": full.mean(),
    }
    section.findings += [
        f"Averaged over layers, {number(mean['matched'], '.1%')} of a compound's direction lies in its components' "
        f"plane, against {number(mean['mismatched'], '.1%')} for mismatched planes and {chance:.1%} for a random "
        f"direction. The gap is {estimate(gap, '+.3f')}.",
        "Sampling noise lowers membership. For mean-difference directions, taking it out moves matched membership "
        f"from {number(uncorrected['matched'].mean(), '.1%')} to {number(true['matched'], '.1%')}, and mismatched "
        f"from {number(uncorrected['mismatched'].mean(), '.1%')} to {number(true['mismatched'], '.1%')}.",
        "At each compound's peak layer, which is chosen by the result, matched is "
        f"{number(summary['matched'][1], '.1%')} and mismatched {number(summary['mismatched'][1], '.1%')}. The span "
        f"of all {len(basis.concepts)} components holds {number(full.mean(), '.1%')}. Balance between the two "
        f"components is on average {number(mean['imbalance'])} from an even 0.5.",
    ]
    draw = partial(panels.membership, stored)
    caption = "Membership of compound directions. The dotted line is a random direction's."
    section.figures.append(Figure("membership", caption, draw, (1, 2), (8.4, 4.2)))


def _shared(study: Study, section: Section, dirs: Directions, draws: Directions, components: Components) -> None:
    test = shared_component_test(cosine(dirs), components, seed=study.seed)
    resampled = shared_component_gap(cosine(draws), components)
    stable = stability(draws, dirs).mean("concept")
    section.results["shared_component"] = test.merge(interval(test["statistic"], resampled, stable)[["low", "high"]])
    gap = interval(test["statistic"].mean("layer"), resampled.mean("layer"), stable.mean())
    section.summary |= {"shared_gap": test["statistic"], "shared_p": test["p"]}
    section.findings.append(
        f"Compounds that share a component have a mean cosine of {number(test['shared'].mean())}, and those that do "
        f"not {number(test['unshared'].mean())}: a gap of {estimate(gap, '+.3f')} over all layers. Uncorrected, p is "
        f"at most 0.05 at {share_of_layers(test['p'] <= ALPHA)} (floor {number(test['p_floor'][0], '.2g')})."
    )


def _trees(study: Study, section: Section, dirs: Directions, basis: Directions) -> None:
    dirs, basis = dirs.select(layers=study.layer), basis.select(layers=study.layer)
    before, after = (
        dendrogram(cosine(concatenate(basis, compounds)).isel(layer=0), paper=study.rules.ward_on_cosines)
        for compounds in (dirs, project_onto(dirs, basis))
    )
    section.results |= {"compound_tree": before, "compound_tree_projected": after}
    apart = ["do" if list(basis.concepts) in clade_names(tree) else "do not" for tree in (before, after)]
    section.findings.append(
        f"At layer {study.layer} the components {apart[0]} form a clade of their own; with the compounds projected on "
        f"their span, they {apart[1]}."
    )
    draw = partial(panels.trees, {"As fitted": before, "Projected": after})
    caption = (
        f"All directions at layer {study.layer}, before and after projecting the compounds on the components' span."
    )
    section.figures.append(Figure("compound_trees", caption, draw, (1, 2), (8.4, 4.2)))


def _probes(
    study: Study, section: Section, acts: Activations, dirs: Directions, draws: Directions, parts: list[str]
) -> None:
    stimuli = acts.stimuli
    score, stable = accuracy(dirs, acts.test), stability(draws, dirs, absolute=study.rules.absolute_cosines)
    simple = baselines(stimuli.train, stimuli.test)
    section.results["compound_probes"] = xr.Dataset(
        {"accuracy": score, "stability": stable, "baseline_accuracy": simple}
    )
    words, length, _ = simple.mean("concept")
    section.findings.append(
        f"At layer {study.layer}, compound probes reach {number(score.sel(layer=study.layer).mean(), '.0%')} held-out "
        f"accuracy (bag of words {number(words, '.0%')}, length {number(length, '.0%')}), with bootstrap stability "
        f"{span(stable.sel(layer=study.layer))}."
    )
    frame = stimuli.frame
    pooled = Stimuli(frame.assign(concept="pooled", group=frame.groupby(["concept", "group"]).ngroup()))
    sets = {
        "one component": study.acts.select(study.stimuli.of_concepts(*parts)),
        "all compounds pooled": Activations.from_tensor(acts.values, pooled, acts.layers),
        "one compound": acts,
    }
    table = pd.DataFrame({"probe": list(sets)})
    measure: Callable[..., xr.Dataset] = (
        grid_fragility if study.rules.fragility_on_grid else partial(pooled_fragility, n=1)
    )
    found = {scale: [measure(own, scale=scale) for own in sets.values()] for scale in ("raw", "rms")}
    average = average_for(*found["raw"], *found["rms"])
    for scale, results in found.items():
        table[scale] = [float(result[f"{average}_sigma"].mean()) for result in results]
    section.results["fragility_by_complexity"] = table.set_index("probe").to_xarray()
    section.tables[f"Pooled critical sigma by complexity: the {average} over layers, averaged over probes"] = table
