"""Do the probes carry over to other registers, and to dilemmas?"""

from functools import partial

import pandas as pd
import xarray as xr

from mfgeom.core.errors import Unsupported
from mfgeom.core.stimuli import Stimuli
from mfgeom.core.storage.results import stack
from mfgeom.plot.panels import probes as panels
from mfgeom.probes.baselines import baselines
from mfgeom.probes.metrics import separation
from mfgeom.probes.transfer import transfer
from mfgeom.studies.dilemmas import compounds_of
from mfgeom.studies.section import Figure, Section
from mfgeom.studies.study import Study
from mfgeom.studies.wording import number

METRICS = {
    "accuracy": "accuracy",
    "pair_accuracy": "pair accuracy",
    "auc": "AUC",
    "j_trained": "J, trained",
    "j_best": "J, best",
}


def analyse(study: Study) -> Section:
    section = Section(
        "transfer",
        "Transfer across registers",
        "Probes are fitted on one register and scored on held-out texts of each, and the full probes are scored on "
        "every compound that involves their concept. Youden's J is given at the trained threshold and at the best "
        "one: a gap between the two means that the direction transfers and its threshold does not. The best J is "
        "optimistic on few texts.",
    )
    found: dict[str, xr.Dataset] = {}
    with section.part("Registers"):
        section.results["register_transfer"] = result = transfer(study.acts, "register", study.estimator)
        same = result["source"] == result["target"]
        found |= {
            name: result.where(mask).mean(["source", "target"])
            for name, mask in (("same register", same), ("other registers", ~same))
        }
    with section.part("Compounds"):
        section.results["compound_transfer"] = found["compounds"] = _to_compounds(study)
    if not found:
        raise Unsupported(" ".join(section.skipped))
    scores = stack("on", {name: part.reset_coords(drop=True) for name, part in found.items()})
    curves = scores.mean("concept")
    mean = curves.mean("layer")
    table = pd.DataFrame({"scored on": list(found), **{label: mean[name] for name, label in METRICS.items()}})
    table = table.assign(**{name: mean["baseline_accuracy"].sel(baseline=name) for name in ("bag of words", "length")})
    section.tables["Transfer, averaged over layers and concepts"] = table
    section.summary = {"scored_on": list(found), **{name: mean[name] for name in METRICS}}
    for name in (name for name in found if name != "same register"):
        row = mean.sel(on=name)
        within = (
            f" (within a register: {number(mean['accuracy'].sel(on='same register'), '.0%')})"
            if name != "compounds"
            else ""
        )
        section.findings.append(
            f"On {name}, probes reach {number(row['accuracy'], '.0%')} accuracy{within} and an AUC of "
            f"{number(row['auc'])}. Youden's J is {number(row['j_trained'])} at the trained threshold and "
            f"{number(row['j_best'])} at the best."
        )
    draw = partial(panels.transfer, curves, {name: METRICS[name] for name in ("auc", "j_trained", "j_best")})
    section.figures.append(Figure("transfer", "Transfer by layer, averaged over concepts.", draw, (1, 3), (9.0, 2.7)))
    return section


def _to_compounds(study: Study) -> xr.Dataset:
    stimuli, components = compounds_of(study)
    frame = stimuli.frame.assign(group=stimuli.frame.groupby(["concept", "group"]).ngroup(), split="test")
    relabelled = Stimuli(frame.assign(concept=frame["concept"].map(components)).explode("concept"))
    scores = separation(study.dirs.select(relabelled.concepts), study.cache.capture(relabelled))
    return scores.assign(
        baseline_accuracy=baselines(study.stimuli.train, relabelled).sel(concept=list(relabelled.concepts))
    )
