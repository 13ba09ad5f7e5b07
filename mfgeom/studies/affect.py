"""Is the shared axis particular to these concepts, or just emotional?"""

from functools import partial

import pandas as pd
import xarray as xr

from mfgeom import data
from mfgeom.core.storage.results import stack
from mfgeom.geometry.cosines import mean_cosine
from mfgeom.geometry.noise.corrected import corrected_cosine
from mfgeom.geometry.spans.overlap import axis_cosine, mean_cosine_without, partial_cosine
from mfgeom.plot.panels import geometry as panels
from mfgeom.probes.fitting import label_flips
from mfgeom.stats.intervals import interval
from mfgeom.studies.section import Figure, Section
from mfgeom.studies.study import Study
from mfgeom.studies.wording import estimate, number, share_of_layers

FLIPS = 20
PREFIX = "control: "


def analyse(study: Study) -> Section:
    study.require_several()
    sets = {"emotions": data.affective(), "non-moral battery": data.nonmoral()}
    train = {name: study.cache.capture(stimuli.train) for name, stimuli in sets.items()}
    spans = {name: study.fit(acts) for name, acts in train.items()}
    spans["flipped emotions"] = label_flips(train["emotions"], study.estimator, FLIPS, study.seed)
    section = Section(
        "affect",
        "Is the shared axis just emotion?",
        "The span of six non-moral emotion directions is projected out of the probes. The controls remove a span of "
        "the same rank: the non-moral battery's, and the emotions' refitted on flipped labels. A noisy span removes "
        "too little, so the same is also done on noise-corrected mean-difference cosines.",
    )
    raw = mean_cosine_without(study.dirs, spans)
    corrected = {"none": mean_cosine(study.corrected["estimate"])}
    axes = {}
    for name, stimuli in sets.items():
        cosines = corrected_cosine(study.beside(stimuli, PREFIX))
        others = [PREFIX + concept for concept in stimuli.concepts]
        corrected[name] = mean_cosine(partial_cosine(cosines, study.concepts, others))
        axes[name] = axis_cosine(cosines, study.concepts, others)
    true = stack("span", corrected)
    resampled = {
        name: study.bootstrap(acts.at(study.layer), 1 + index) for index, (name, acts) in enumerate(train.items())
    }
    draws = mean_cosine_without(study.draws.select(layers=study.layer), resampled).isel(layer=0, drop=True)
    here, true_here = (values.sel(layer=study.layer, drop=True) for values in (raw, true))
    stable = study.stability.sel(layer=study.layer, drop=True)
    after = interval(here.sel(span="emotions", drop=True), draws.sel(span="emotions", drop=True), stable)
    extra = interval(_beyond_battery(here), _beyond_battery(draws), stable)
    section.results["affect"] = result = xr.Dataset(
        {"mean_cosine": raw, "corrected": true.reindex_like(raw), "axis_cosine": axes["emotions"]}, attrs=raw.attrs
    )
    section.summary = {"spans": raw["span"], "mean_cosine": raw, "corrected": result["corrected"]}
    section.summary["axis_cosine"] = result["axis_cosine"]
    value = {name: number(here.sel(span=name)) for name in raw["span"].to_numpy()}
    removes_most = raw.sel(span="emotions") < raw.sel(span=["non-moral battery", "flipped emotions"]).min("span")
    section.findings += [
        f"At layer {study.layer}, removing the emotions' span takes the probes' mean cosine from {value['none']} to "
        f"{estimate(after)}. Removing the battery's leaves {value['non-moral battery']}, and the flipped emotions' "
        f"{value['flipped emotions']}.",
        f"The emotions remove {estimate(extra, '+.2f')} more than the battery there, and more than both controls at "
        f"{share_of_layers(removes_most)}.",
        f"With sampling noise taken out, the mean cosine goes from {number(true_here.sel(span='none'))} to "
        f"{number(true_here.sel(span='emotions'))}, against {number(true_here.sel(span='non-moral battery'))} for the "
        "battery.",
        f"The axis that the {study.noun}s share has a corrected cosine of "
        f"{number(axes['emotions'].sel(layer=study.layer))} with the emotions'. That says how much feeling these "
        "sentences carry, as much as it says anything about the model.",
    ]
    table = {
        "span removed": raw["span"],
        "probes": here,
        "mean difference, corrected": result["corrected"].sel(layer=study.layer),
    }
    section.tables[f"Mean cosine at layer {study.layer}"] = pd.DataFrame(table)
    draw = partial(panels.against_controls, raw, result["corrected"])
    section.figures.append(
        Figure("affect", "The mean cosine that is left when each span is removed.", draw, (1, 2), (8.4, 3.6))
    )
    return section


def _beyond_battery(left: xr.DataArray) -> xr.DataArray:
    """How much more of the mean cosine goes with the emotions' span than with the battery's."""
    return left.sel(span="non-moral battery", drop=True) - left.sel(span="emotions", drop=True)
