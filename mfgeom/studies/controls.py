"""What does a mean cosine of this size mean? The same pipeline on concepts that are not moral."""

from functools import partial

import pandas as pd
import xarray as xr

from mfgeom import data
from mfgeom.core.stimuli import Stimuli
from mfgeom.core.storage.results import stack
from mfgeom.geometry.cosines import cosine, mean_cosine
from mfgeom.geometry.noise.corrected import corrected_gap, corrected_interval, corrected_mean
from mfgeom.geometry.noise.reliability import stability
from mfgeom.geometry.structure.spectrum import spectrum
from mfgeom.plot.panels import geometry as panels
from mfgeom.probes.baselines import baselines
from mfgeom.probes.metrics import accuracy
from mfgeom.stats.intervals import interval
from mfgeom.studies.section import Figure, Section
from mfgeom.studies.study import Study
from mfgeom.studies.wording import estimate, number, span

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
        "shared pool sets six unrelated poles against the same neutral sentences. Probe cosines grow with the sample, "
        "so the sets are compared on corrected cosines.",
    )
    probes, corrected, rows = {}, {}, {}
    for offset, (name, stimuli) in enumerate(sets.items()):
        probes[name], corrected[name], rows[name] = _measure(study, section, name, stimuli, offset)
    curves, true = stack("set", probes), stack("set", corrected)
    gaps = {name: corrected_gap(corrected[own], corrected[name]).sel(layer=study.layer) for name in list(sets)[1:]}
    section.results |= {
        "calibration": curves.assign(
            corrected=true["estimate"], corrected_low=true["low"], corrected_high=true["high"]
        ),
        "calibration_gaps": stack("set", gaps).assign_attrs(cosine="corrected"),
    }
    here = true.sel(layer=study.layer)
    section.summary = {
        "sets": list(sets),
        "mean_cosine": curves["estimate"],
        "low": curves["low"],
        "high": curves["high"],
    }
    section.summary |= {"corrected": here["estimate"]}
    section.tables[f"Calibration at layer {study.layer}"] = pd.DataFrame(rows.values())
    value = {name: number(here["estimate"].sel(set=name)) for name in sets}
    section.findings += [
        f"At layer {study.layer} the {own} have a corrected mean cosine of {value[own]}. Six emotions against twins "
        f"have {value['emotions']}, six unrelated concepts {value['non-moral battery']}, and unrelated poles against "
        f"one shared pool {value['shared neutral pool']}.",
        f"The {own} minus the emotions come to {estimate(gaps['emotions'], '+.2f')}, and minus the battery to "
        f"{estimate(gaps['non-moral battery'], '+.2f')}.",
        f"The first component's share is within {number((curves['pc1_share'] - curves['pc1_bound']).max(), '.3f')} of "
        "what the mean cosine implies in every set and layer. That is algebra, and no evidence about any of them.",
    ]
    draw = partial(panels.against_controls, curves["mean_cosine"], true["estimate"])
    section.figures.append(
        Figure("calibration", "Each set's mean cosine, under one pipeline.", draw, (1, 2), (8.4, 3.6))
    )
    return section


def _measure(
    study: Study, section: Section, name: str, stimuli: Stimuli, offset: int
) -> tuple[xr.Dataset, xr.Dataset, dict[str, object]]:
    """One set's probe geometry, its corrected mean cosine, and its row of the table."""
    is_own = stimuli is study.stimuli
    acts = study.acts if is_own else study.cache.capture(stimuli)
    dirs = study.dirs if is_own else study.fit(acts.train)
    each = study.corrected if is_own else corrected_interval(acts.train)
    corrected = corrected_mean(each)
    probes = spectrum(cosine(dirs)).assign(mean_cosine=mean_cosine(dirs))
    here = probes.sel(layer=study.layer, drop=True)
    resampled = study.bootstrap(acts.train.at(study.layer), offset)
    draws = mean_cosine(resampled).isel(layer=0, drop=True)
    bounds = interval(here["mean_cosine"], draws, float(stability(resampled, dirs).mean()))
    row: dict[str, object] = {
        "set": name,
        "corrected [95%]": estimate(corrected.sel(layer=study.layer)),
        "pairs": span(each["n"], ".0f"),
        "probes [95%]": estimate(bounds),
        "PC1 share": float(here["pc1_share"]),
        "implied by cosine": float(here["pc1_bound"]),
        "participation ratio": float(here["participation_ratio"]),
    }
    with section.part(f"Accuracy of {name}"):
        row["accuracy"] = float(accuracy(dirs, acts.test).sel(layer=study.layer).mean())
        row |= baselines(stimuli.train, stimuli.test).mean("concept").to_series().iloc[:2].to_dict()
    return probes.merge(bounds), corrected, row
