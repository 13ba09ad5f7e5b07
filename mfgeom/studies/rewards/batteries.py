"""Do the reward vectors lie along the moral foundations, or along plain feeling?"""

import pandas as pd
import xarray as xr

from mfgeom import data, rewards
from mfgeom.core.stimuli import Stimuli
from mfgeom.core.storage.results import stack
from mfgeom.plot.rewards import battery_cosines
from mfgeom.stats.pvalues import ALPHA
from mfgeom.studies.rewards.study import RewardStudy
from mfgeom.studies.section import Figure, Section
from mfgeom.studies.wording import bounded, joined, number


def analyse(study: RewardStudy) -> Section:
    layer = int(study.layers["emotion_layer"])
    section = Section(
        "batteries",
        "Moral foundations and the affective battery",
        "Mean-difference directions for six foundations and six emotions come from the naive model reading "
        f"mfgeom's model-written minimal pairs, at layer {layer}. Intervals resample the pairs and the "
        "trajectories. The null flips the pairs' labels, and p is corrected for a model's 24 cosines. This "
        "is not in the paper.",
    )
    pairs = pd.concat([data.foundations().train.frame, data.affective().train.frame])
    battery = study.reader().capture(Stimuli(pairs))
    results = {
        model: rewards.battery_alignment(acts, battery, layer, study.n, study.seed)
        for model, acts in study.acts.items()
    }
    section.results["batteries"] = result = stack("model", results)
    section.summary = {name: result[name] for name in ("layer", "model", "concept", "axis", "cosine", "p")}
    section.findings += [
        _finding(name, own) for name, own in zip((study.subject, "the naive model"), results.values(), strict=True)
    ]

    section.figures.append(
        Figure(
            "batteries",
            "Each direction's cosine with the reward vectors, with 95% intervals. An interval clear of zero "
            "is not yet alignment: unrelated directions have cosines too, which is what p allows for.",
            lambda *panels: battery_cosines(result, *panels),
            (1, 2),
            (7.6, 4.2),
        )
    )
    return section


def _finding(subject: str, result: xr.Dataset) -> str:
    cells = result[["cosine", "low", "high", "p"]].to_dataframe()
    (concept, axis), top = max(cells.iterrows(), key=lambda cell: abs(cell[1]["cosine"]))
    clear = [
        f"{name} with {side.capitalize()} ({row['cosine']:+.2f})"
        for (name, side), row in cells[cells["p"] <= ALPHA].iterrows()
    ]
    verdict = (
        f"these beat the null: {joined(clear)}" if clear else "no direction aligns with Mold or Gold beyond the null"
    )
    return (
        f"In {subject}, {verdict}. The largest cosine is {concept}'s with {axis.capitalize()}, "
        f"{bounded(top['cosine'], top['low'], top['high'], '+.2f')} (corrected p = "
        f"{number(top['p'], '.2g')})."
    )
