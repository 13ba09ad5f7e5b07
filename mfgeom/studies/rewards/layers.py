"""Where do the reward vectors tell the tiles apart best?"""

import pandas as pd
from matplotlib.axes import Axes

from mfgeom import plot
from mfgeom.core.storage.results import stack
from mfgeom.studies.rewards.study import RewardStudy
from mfgeom.studies.section import Figure, Section
from mfgeom.studies.wording import number

LABELS = {"auroc": "AUROC", "cohens_d": "Cohen's d", "overlap": "Histogram overlap"}
RULES = {
    "emotion_layer": ("Emotions and batteries", "the highest mean AUROC"),
    "lens_layer": ("Logit lens", "five sixths of the depth"),
    "centred_layer": ("Centred means", "two thirds of the depth"),
}


def analyse(study: RewardStudy) -> Section:
    result = study.layers
    section = Section(
        "layers",
        "The choice of layers",
        f"Vectors from three quarters of the trajectories score {result.attrs['held_out']} others, each "
        "class against the other two. A tie between layers goes to the larger Cohen's d. The best of many "
        "layers flatters, and on few trajectories so does the histogram overlap.",
    )
    section.results["layers"] = result
    section.results["vector_lengths"] = stack(
        "model", {model: own.lengths().to_dataset() for model, own in study.vectors.items()}
    )
    section.summary = {name: result[name] for name in ("concept", "steering_layer", *RULES)}
    best = result.sel(layer=int(result["emotion_layer"]))
    mold, gold = (number(value) for value in best["auroc"])
    section.findings.append(
        f"In {study.subject}, the vectors tell the tiles apart best at layer {int(best['layer'])}, with an "
        f"AUROC of {mold} for Mold and {gold} for Gold."
    )
    steering = [
        (f"Steering with {name.capitalize()}", "mean of three best layers", int(layer))
        for name, layer in result["steering_layer"].to_series().items()
    ]
    rows = [*steering, *((*words, int(result[name])) for name, words in RULES.items())]
    section.tables["The paper's layer rules"] = pd.DataFrame(rows, columns=["use", "rule", "layer"])

    def draw(*panels: Axes) -> None:
        for (name, label), ax in zip(LABELS.items(), panels, strict=True):
            plot.lines(result[name], label=label, key="right" if ax is panels[-1] else None, ax=ax)

    section.figures.append(Figure("layers", "How well each vector picks out its class.", draw, (1, 3), (8.2, 2.4)))
    return section
