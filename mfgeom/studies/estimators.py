"""Do different estimators find the same direction?"""

from functools import partial

import pandas as pd

from mfgeom.core.storage.results import stack
from mfgeom.geometry.alignment import agreement
from mfgeom.geometry.cosines import mean_cosine
from mfgeom.plot.panels import probes as panels
from mfgeom.probes.baselines import baselines
from mfgeom.probes.estimators import mean_diff, paired_pca
from mfgeom.probes.fitting import fit
from mfgeom.probes.metrics import separation
from mfgeom.studies.section import Figure, Section
from mfgeom.studies.study import Study
from mfgeom.studies.wording import joined, number

METRICS = {"accuracy": "accuracy", "pair_accuracy": "pair accuracy", "auc": "AUC"}


def analyse(study: Study) -> Section:
    section = Section(
        "estimators",
        "Agreement between estimators",
        "The probe is set beside the difference of class means and the first principal axis of the pairs' differences. "
        "The paper centres those differences, which subtracts the concept before looking for it.",
    )
    fits = {"probe": study.dirs, "mean difference": fit(study.train, mean_diff, controls=0)}
    with section.part("Paired PCA"):
        fits["paired PCA"] = fit(study.train, paired_pca, controls=0)
        fits["centred PCA"] = fit(study.train, partial(paired_pca, centre=True), controls=0)
    section.results["agreement"] = cosines = agreement(fits, absolute=study.rules.absolute_cosines)
    against = cosines.sel(pair=[f"mean difference / {name}" for name in list(fits)[2:]] + ["probe / mean difference"])
    against = against.assign_coords(pair=[*list(fits)[2:], "probe"]).mean("concept")
    section.summary = {"pairs": cosines["pair"], "agreement": cosines.mean(["layer", "concept"])}
    means = (f"{number(against.sel(pair=name).mean())} for {name}" for name in against["pair"].to_numpy())
    section.findings.append(f"Averaged over layers, the cosine with the mean difference is {joined(means)}.")
    table = pd.DataFrame({"estimator": list(fits)})
    if len(study.concepts) > 1:
        table["mean cosine"] = [float(mean_cosine(dirs).mean()) for dirs in fits.values()]
    with section.part("Held-out scores"):
        scores = stack("estimator", {name: separation(dirs, study.test) for name, dirs in fits.items()})
        section.results["estimator_scores"] = scores
        table = table.assign(**{label: scores[name].mean(["layer", "concept"]) for name, label in METRICS.items()})
        words, length, _ = baselines(study.stimuli.train, study.stimuli.test).mean("concept")
        listed = (f"{number(value, '.0%')} for {name}" for name, value in zip(fits, table["accuracy"], strict=True))
        section.findings.append(
            f"Held-out accuracy is {joined(listed)}; a bag of words gets {number(words, '.0%')} and length "
            f"{number(length, '.0%')}."
        )
    section.tables["Each estimator, averaged over layers and concepts"] = table
    draw = partial(panels.curves, against, "Cosine with the mean difference", 0)
    section.figures.append(Figure("agreement", "Agreement between estimators, averaged over concepts.", draw))
    return section
