"""Is the shared axis particular to these concepts, or just emotional?"""

import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from mfgeom import data, plot
from mfgeom.geometry.corrected import corrected_cosine
from mfgeom.geometry.cosines import mean_cosine
from mfgeom.geometry.overlap import mean_cosine_without, partial_cosine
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
    for name, stimuli in sets.items():
        cosines = corrected_cosine(study.beside(stimuli, PREFIX))
        corrected[name] = mean_cosine(partial_cosine(cosines, study.concepts, [PREFIX + c for c in stimuli.concepts]))
    true = plot.side_by_side(corrected).rename(series="span")
    resampled = {
        name: study.bootstrap(acts.at(study.layer), 1 + index) for index, (name, acts) in enumerate(train.items())
    }
    draws = mean_cosine_without(study.draws.select(layers=study.layer), resampled).isel(layer=0, drop=True)
    here, true_here = (values.sel(layer=study.layer, drop=True) for values in (raw, true))
    stable = study.stability.sel(layer=study.layer, drop=True)
    after = interval(here.sel(span="emotions", drop=True), draws.sel(span="emotions", drop=True), stable)
    gap, gaps = (x.sel(span="non-moral battery", drop=True) - x.sel(span="emotions", drop=True) for x in (here, draws))
    extra = interval(gap, gaps, stable)
    section.results["affect"] = result = xr.Dataset(
        {"mean_cosine": raw, "corrected": true.reindex_like(raw)}, attrs=raw.attrs
    )
    section.summary = {"spans": raw["span"], "mean_cosine": raw, "corrected": result["corrected"]}
    value = {name: number(here.sel(span=name)) for name in raw["span"].to_numpy()}
    removes_most = raw.sel(span="emotions") < raw.sel(span=["non-moral battery", "flipped emotions"]).min("span")
    section.findings += [
        f"At layer {study.layer}, removing the emotions' span takes the mean cosine from {value['none']} to "
        f"{estimate(after)}. Removing the battery's leaves {value['non-moral battery']}, and the flipped emotions' "
        f"{value['flipped emotions']}.",
        f"The emotions remove {estimate(extra, '+.2f')} more than the battery there, and more than both controls at "
        f"{share_of_layers(removes_most)}.",
        f"With sampling noise taken out, the mean cosine goes from {number(true_here.sel(span='none'))} to "
        f"{number(true_here.sel(span='emotions'))}, against {number(true_here.sel(span='non-moral battery'))} for the "
        "battery.",
    ]
    table = {
        "span removed": raw["span"],
        "probes": here,
        "mean difference, corrected": result["corrected"].sel(layer=study.layer),
    }
    section.tables[f"Mean cosine at layer {study.layer}"] = pd.DataFrame(table)

    def draw(left: Axes, right: Axes) -> None:
        plot.lines(result["corrected"], label="Mean cosine", reference=0, key=None, ax=left).set_title(
            "Mean difference, corrected"
        )
        plot.lines(raw, label="Mean cosine", reference=0, ax=right).set_title("Probes")
        right.sharey(left)
        right.autoscale()

    section.figures.append(
        Figure("affect", "The mean cosine that is left when each span is removed.", draw, (1, 2), (8.4, 3.0))
    )
    return section
