"""What does a mean cosine of this size mean? The same pipeline on concepts that are not moral."""

import pandas as pd
from matplotlib.axes import Axes

from mfgeom import data, plot
from mfgeom.core.results import stack
from mfgeom.core.stimuli import Stimuli
from mfgeom.geometry.cosines import cosine, mean_cosine
from mfgeom.geometry.reliability import stability
from mfgeom.geometry.spectrum import spectrum
from mfgeom.probes.baselines import baselines
from mfgeom.probes.metrics import accuracy
from mfgeom.stats.intervals import interval
from mfgeom.studies.section import Figure, Section
from mfgeom.studies.study import Study
from mfgeom.studies.wording import estimate, number

POLES = {
    "favourable": ("sentiment", True),
    "unfavourable": ("sentiment", False),
    "formal": ("register", True),
    "informal": ("register", False),
    "past tense": ("tense", True),
    "sports": ("topic", True),
}


def shared_pool() -> Stimuli:
    """Six unrelated kinds of sentence, each against the same forty facts: a design that fakes a shared axis."""
    battery, facts = data.nonmoral().frame, data.neutrals("fact")
    parts = []
    for name, (concept, side) in POLES.items():
        pole = battery[(battery["concept"] == concept) & (battery["positive"] == side)].sort_values(
            "split", kind="stable"
        )
        pairs = pole[["text", "split"]].assign(concept=name, group=range(len(pole)), positive=True)
        parts += [pairs, pairs.assign(text=facts, positive=False)]
    return Stimuli(pd.concat(parts))


def analyse(study: Study) -> Section:
    study.require_several()
    own = f"{study.noun}s"
    sets = {
        own: study.stimuli,
        "non-moral battery": data.nonmoral(),
        "emotions": data.affective(),
        "shared neutral pool": shared_pool(),
    }
    section = Section(
        "controls",
        "Calibration against controls",
        "The battery contrasts the two poles of six unrelated concepts, so near zero is expected by construction. "
        "The emotions are the matched control: six kinds of one category, each against its own neutral twins. The "
        "shared pool sets six unrelated poles against the same neutral sentences. Intervals are recentred bootstrap "
        "intervals.",
    )
    by_layer, bounds, draws, rows = {}, {}, {}, []
    for offset, (name, stimuli) in enumerate(sets.items()):
        acts = study.acts if name == own else study.cache.capture(stimuli)
        dirs = study.dirs if name == own else study.fit(acts.train)
        by_layer[name] = spectrum(cosine(dirs)).assign(mean_cosine=mean_cosine(dirs))
        here = by_layer[name].sel(layer=study.layer, drop=True)
        resampled = study.bootstrap(acts.train.at(study.layer), offset)
        # Widened here, so that differences between sets carry each set's own widening.
        draws[name] = mean_cosine(resampled).isel(layer=0, drop=True) / float(stability(resampled, dirs).mean())
        bounds[name] = interval(here["mean_cosine"], draws[name])
        row = {"set": name, "mean cosine [95%]": estimate(bounds[name]), "PC1 share": float(here["pc1_share"])}
        row |= {
            "implied by cosine": float(here["pc1_bound"]),
            "participation ratio": float(here["participation_ratio"]),
        }
        with section.part(f"Accuracy of {name}"):
            row["accuracy"] = float(accuracy(dirs, acts.test).sel(layer=study.layer).mean())
            row |= baselines(stimuli.train, stimuli.test).mean("concept").to_series().iloc[:2].to_dict()
        rows.append(row)
    curves, here = stack("set", by_layer), stack("set", bounds)
    gaps = {
        name: interval(
            here["estimate"].sel(set=own, drop=True) - here["estimate"].sel(set=name, drop=True),
            draws[own] - draws[name],
        )
        for name in list(sets)[1:]
    }
    section.results |= {
        "calibration": curves.merge(here),
        "calibration_gaps": stack("set", gaps),
    }
    section.summary = {"sets": list(sets), "mean_cosine": here["estimate"], "low": here["low"], "high": here["high"]}
    section.tables[f"Calibration at layer {study.layer}"] = pd.DataFrame(rows)
    value = {name: number(here["estimate"].sel(set=name)) for name in sets}
    section.findings += [
        f"At layer {study.layer} the {own} have a mean cosine of {value[own]}. Six emotions against twins have "
        f"{value['emotions']}, six unrelated concepts {value['non-moral battery']}, and unrelated poles against one "
        f"shared pool {value['shared neutral pool']}.",
        f"The {own} minus the emotions come to {estimate(gaps['emotions'], '+.2f')}, and minus the battery to "
        f"{estimate(gaps['non-moral battery'], '+.2f')}.",
        f"The first component's share is within {number((curves['pc1_share'] - curves['pc1_bound']).max(), '.3f')} of "
        "what the mean cosine implies in every set and layer. That is algebra, and no evidence about any of them.",
    ]

    def draw(ax: Axes) -> None:
        plot.lines(curves["mean_cosine"], reference=0, ax=ax)

    section.figures.append(Figure("calibration", "Mean cosine of each set, under one pipeline.", draw))
    return section
