"""At which layers does the model use each direction? One backward pass, against three nulls."""

from functools import partial

import pandas as pd
import xarray as xr

from mfgeom import data
from mfgeom.core.storage.files import digest
from mfgeom.core.storage.results import remembered
from mfgeom.plot.panels.causal import read_and_used
from mfgeom.probes.metrics import accuracy
from mfgeom.stats.pvalues import ALPHA
from mfgeom.steering import slopes, specificity
from mfgeom.steering.effects.experiment import DRAWS
from mfgeom.steering.evidence.verdicts import PASSED
from mfgeom.studies.section import Figure, Headline, Section
from mfgeom.studies.study import Study
from mfgeom.studies.wording import bounded, explained, for_concepts, joined, layer_runs, number, span

MEANINGS = {
    "specificity": "its own targets more than the others'",
    "contrast": "its targets against their distractors",
    "on_target": "its items' scores",
}
SLOPES = {"on_target": "slope", "specificity": "slope less the others'", "contrast": "slope less the distractors'"}
NULLS = f"{DRAWS} draws each of flipped labels, reassigned items and random directions"


def analyse(study: Study) -> Section:
    task = study.task
    with study.on_own_prompts():
        summary = _summary(study, task.prompts)
    term = summary.attrs["tested"]
    section = Section(
        "slopes",
        "Where the model uses each direction",
        f"One backward pass over {task.description} gives the slope of adding each mean-difference direction at every "
        f"layer. A cell is specific if the direction raises {MEANINGS[term]}, against {DRAWS} draws each of flipped "
        "labels, reassigned items and random directions, corrected over all cells. Slopes overstate finite doses.",
        results={"slopes": summary},
        directions={"steering": study.steering},
    )
    section.skipped += task.skipped
    section.summary = {key: summary[key] for key in ("layer", "concept", "verdict", "p", "wrong_way")}
    section.summary |= {key: summary[key] for key in ("units", "why_untested", "detectable")}
    section.summary |= {"tested": term, "slope": summary[term]}
    best = best_cells(summary)
    if (used := summary["cell_verdict"].isin(PASSED)).any():
        listed = (
            f"{name if len(study.concepts) > 1 else 'the concept'} at {layer_runs(used.sel(concept=name))}"
            for name in _specific(summary)
        )
        section.findings.append(f"It passes for {'; '.join(listed)}.")
    section.findings.append(
        f"At each {study.noun}'s clearest layer, {span(best['wrong_way'], '.0%')} of its own items move the wrong way."
    )
    on_unseen = _unseen(study, section) if task.is_bundled else ""
    section.headlines.append(
        Headline(
            f"Does adding a direction steer the model toward its {study.noun}?",
            at_best_layer(best),
            NULLS,
            f"{explained(summary)}. {beyond_words(summary)}{on_unseen}",
        )
    )
    section.tables[f"Each {study.noun} at its clearest layer, which the result chose"] = table_of(best, study.noun)
    _figure(study, section, summary)
    return section


def _summary(study: Study, prompts: pd.DataFrame) -> xr.Dataset:
    """It is kept in the cache, so that a second run need not load the model."""

    def compute() -> xr.Dataset:
        return specificity(slopes(study.cache.model, study.steering, prompts, acts=study.train, **study.edit_options))

    options = study.edit_options | {"config": study.cache.folder.name, "float32": study.config.float32_scores}
    key = digest(
        options, study.steering.provenance.attrs(), prompts.to_dict("list"), study.train.stimuli.frame.to_dict("list")
    )
    return remembered(study.progress_folder / f"{key}.nc", compute)


def _specific(summary: xr.Dataset) -> list[str]:
    return summary["concept"].to_numpy()[summary["verdict"].isin(PASSED)].tolist()


def beyond_words(summary: xr.Dataset) -> str:
    """Whether the specific directions do better than their training words alone would."""
    if not _specific(summary):
        return ""
    if "words" not in summary or summary["words"].isnull().all():
        return "The classes hold the same words, so there is no word-only direction to compare with."
    beyond = (summary["cell_verdict"].isin(PASSED) & (summary["p_words"] <= ALPHA)).any("layer")
    if beyond.any():
        return f"It does more than boost the training words{for_concepts(beyond)}."
    subject = "None does" if summary.sizes["concept"] > 1 else "It does not do"
    return f"{subject} clearly better than simply boosting the words of its training texts."


def at_best_layer(best: xr.Dataset) -> str:
    """From `best_cells`."""
    term, cell = best.attrs["tested"], best.isel(concept=0)
    if best.sizes["concept"] > 1:
        passed = f"{len(_specific(best))} of {best.sizes['concept']} pass at some layer"
        figures = f"the {SLOPES[term]} is {span(best[term], '+.2f')} and p is {span(best['p'], '.3f')}"
        return f"{passed}. At each one's clearest layer, {figures}"
    slope = bounded(cell[term], cell[f"{term}_low"], cell[f"{term}_high"], "+.2f")
    where = f"At layer {cell['layer'].item()}, the clearest"
    return f"{where}, the {SLOPES[term]} is {slope}, with p = {number(cell['p'], '.3f')}"


def best_cells(summary: xr.Dataset) -> xr.Dataset:
    """Among the cells that earned each concept its verdict: the least p, and then the highest lower bound."""
    earned = (summary["cell_verdict"] == summary["verdict"]) & summary["verdict"].isin([*PASSED, "generic"])
    p = summary["p"].fillna(2) - earned
    least = p == p.min("layer")
    bound = summary[f"{summary.attrs['tested']}_low"].fillna(-1e30).where(least, -float("inf"))
    return summary.isel(layer=bound.argmax("layer"))


def table_of(best: xr.Dataset, noun: str) -> pd.DataFrame:
    term = best.attrs["tested"]
    cells = [best.sel(concept=name) for name in best["concept"].to_numpy()]
    table = {
        noun: best["concept"],
        "layer": best["layer"],
        **{
            f"{SLOPES[name]} [95%]": [bounded(c[name], c[f"{name}_low"], c[f"{name}_high"], "+.2f") for c in cells]
            for name in ("on_target", term)
        },
        **({"words alone": best["words"]} if "words" in best else {}),
        **({"lean": best["bias"]} if "bias" in best else {}),
        "wrong way": [number(cell["wrong_way"], ".0%") for cell in cells],
    }
    for null in sorted(best["null"].to_numpy()):
        table[f"p, {null.replace('flipped', 'labels')}"] = [number(p, ".3f") for p in best["p_by_null"].sel(null=null)]
    if "adjusted" in best:
        table["with confounds at zero"] = best["adjusted"]
        table["its p"] = [number(p, ".3f") for p in best["p_adjusted"]]
    return pd.DataFrame(table | {"verdict": best["verdict"]})


def _unseen(study: Study, section: Section) -> str:
    """A harder test. Returns a sentence for the verdict, which would flatter the directions without it."""
    with section.part("Unseen targets"), study.on_own_prompts():
        summary = _summary(study, study.renamed(data.prompts(unseen=True)))
        section.results["slopes_unseen"] = summary
        section.summary["unseen"] = {key: summary[key] for key in ("verdict", "p")}
        found = f"{explained(summary)}. {beyond_words(summary)}"
        section.findings.append(f"On prompts whose targets occur in no training sentence: {found}")
        if passing := _specific(summary):
            return f" In a harder test, on words that no training sentence holds, it passes for {joined(passing)}."
        return " A harder test, on words that no training sentence holds, is not passed."
    return ""


def _figure(study: Study, section: Section, summary: xr.Dataset) -> None:
    read = None
    with section.part("Held-out accuracy"):
        read = accuracy(study.dirs, study.test).sel(concept=summary["concept"])
    caption = "Probe accuracy, and the slope of adding each direction. A black dot marks a specific cell."
    rows, height = 1 + (read is not None), min(1.1 + 0.2 * summary.sizes["concept"], 4.5)
    section.figures.append(
        Figure("slopes", caption, partial(read_and_used, read, summary), (rows, 1), (8.0, rows * height))
    )
