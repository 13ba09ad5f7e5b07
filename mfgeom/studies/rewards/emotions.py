"""Do emotions line up between Gold and Mold, in the order of their valence?"""

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from mfgeom import plot, rewards
from mfgeom.core.directions import Directions
from mfgeom.core.errors import Unsupported
from mfgeom.core.results import stack
from mfgeom.geometry.bank import bank_draws, bank_scatter, ordering_test
from mfgeom.geometry.classes import bootstrap_means
from mfgeom.stats.intervals import interval
from mfgeom.studies.rewards.study import RewardStudy
from mfgeom.studies.section import Figure, Section
from mfgeom.studies.wording import bounded, number


def analyse(study: RewardStudy) -> Section:
    layer, bank = int(study.layers["emotion_layer"]), study.emotions.directions()
    ratings = rewards.valences(study.stories)
    source = "model-written proxy texts" if study.settings.stories is None else "stories"
    section = Section(
        "emotions",
        "Emotions against the reward vectors",
        f"{len(bank.concepts)} emotion vectors come from the naive model reading {len(study.stories)} "
        f"{source}, centred and with the leading components of neutral texts projected out. Each is placed "
        f"by its cosines with Mold and Gold at layer {layer}. Random concepts already fall along the slope "
        "that is the cosine between those two, so the evidence is in whether valence orders the points. "
        "Intervals resample the trajectories, not the texts.",
    )
    axes = {model: vectors.directions() for model, vectors in study.vectors.items()}
    draws = {model: _draws(study, model, bank, layer, ratings) for model in axes}
    scatters = {model: bank_scatter(bank, own, layer, n=study.n, seed=study.seed) for model, own in axes.items()}
    with section.part("The order of valence"):
        _valence(study, section, bank, ratings, draws)
    _lines(study, section, scatters, draws)

    def draw(*panels: Axes) -> None:
        for (model, scatter), ax in zip(scatters.items(), panels, strict=True):
            plot.bank_scatter(scatter, ratings, "Valence", ax).set_title(model.capitalize())

    caption = f"Each emotion's cosine with Mold and with Gold at layer {layer}. The panels have their own scales."
    section.figures.insert(0, Figure("emotion_scatter", caption, draw, (1, 2), (8.2, 4.6)))
    return section


def _draws(study: RewardStudy, model: str, bank: Directions, layer: int, ratings: dict[str, float]) -> xr.Dataset:
    means = bootstrap_means(study.acts[model].at(layer), study.n, study.seed)
    return bank_draws(bank, rewards.reward_vectors(means).directions(), layer, ratings)


def _bounded(result: xr.Dataset, draws: xr.Dataset, name: str) -> str:
    bounds = interval(result[name], draws[name])
    bounds = bounds if name == "slope" else bounds.clip(-1, 1)
    return bounded(result[name], bounds["low"], bounds["high"], "+.2f")


def _lines(study: RewardStudy, section: Section, scatters: dict[str, xr.Dataset], draws: dict[str, xr.Dataset]) -> None:
    result = stack("model", scatters)
    section.results["emotion_scatter"] = result.merge(
        stack("model", draws).rename({name: f"bootstrap_{name}" for name in ("slope", "r", "rho")})
    )
    section.summary |= {"layer": result["layer"], "models": result["model"]}
    section.summary |= {name: result[name] for name in ("slope", "intercept", "r", "r_squared", "axis_cosine")}
    rows = {
        model: {
            "model": model,
            "slope": _bounded(own, draws[model], "slope"),
            "intercept": number(own["intercept"], "+.3f"),
            "r": _bounded(own, draws[model], "r"),
            "R\u00b2": number(own["r_squared"]),
            "r if random": bounded(
                own["null_r"].median(), own["null_r"].quantile(0.025), own["null_r"].quantile(0.975), "+.2f"
            ),
            "SD of x, y": ", ".join(number(spread, ".3f") for spread in own["spread"]),
        }
        for model, own in scatters.items()
    }
    ours, naive = rows.values()
    section.findings.append(
        f"In {study.subject} the emotions have a slope of {ours['slope']} and r = {ours['r']}, where random "
        f"concepts give r = {ours['r if random']}. In the naive model r = {naive['r']}, against "
        f"{naive['r if random']}."
    )
    section.tables["The least-squares line of Gold on Mold"] = pd.DataFrame(rows.values())
    for model, scatter in scatters.items():
        section.tables[f"The most and least aligned emotions: {model}"] = _extremes(scatter)


def _extremes(scatter: xr.Dataset) -> pd.DataFrame:
    names, cosines = (scatter[name].to_series() for name in ("extreme", "extreme_cosine"))
    table = (names + " " + cosines.map("{:+.3f}".format)).unstack(["axis", "end"])
    return table.set_axis([f"{axis.capitalize()}, {end}" for axis, end in table.columns], axis=1).reset_index()


def _valence(
    study: RewardStudy, section: Section, bank: Directions, ratings: dict[str, float], draws: dict[str, xr.Dataset]
) -> None:
    if len(ratings) < 3 or len(set(ratings.values())) < 2:
        raise Unsupported("Fewer than three emotions have a valence, or all have the same. Add a `valence` column.")
    rated, layer = bank.select(list(ratings)), int(study.layers["emotion_layer"])
    tests = {model: _by_layer(study, rated, vectors.directions(), ratings) for model, vectors in study.vectors.items()}
    section.results["valence"] = result = stack("model", tests)
    here = result.sel(layer=layer)
    section.summary |= {"valence_rho": here["rho"], "valence_p": here["p"]}
    ours, naive = (here.sel(model=model) for model in tests)
    verdict = "Valence does not clearly order the emotions"
    if ours["p"] <= 0.05:
        verdict = f"Valence orders the emotions {'as in' if ours['rho'] > 0 else 'against'} the paper"
    chance = float(abs(ours["null_rho"].sel(null="random direction")).quantile(0.95))
    shuffled, random = (number(p, ".2g") for p in ours["null_p"])
    section.findings.append(
        f"{verdict}. In {study.subject}, its rank correlation with Gold minus Mold is "
        f"{_bounded(ours, draws[study.label], 'rho')} over {len(ratings)} emotions at layer {layer}. One "
        f"random direction in 20 reaches \u00b1{chance:.2f} (p = {random}; against shuffled valences, p = "
        f"{shuffled}). The naive model has {_bounded(naive, draws['naive'], 'rho')} (p = "
        f"{number(naive['p'], '.2g')})."
    )
    null = result["null_rho"].sel(model=study.label, null="random direction", drop=True)
    rho = plot.side_by_side(
        {**{model: result["rho"].sel(model=model) for model in tests}, "random direction": null.median("draw")}
    )
    low, high = (
        null.quantile(q, "draw", skipna=False).where(rho["series"] == "random direction") for q in (0.025, 0.975)
    )
    section.figures.append(
        Figure(
            "valence",
            "Valence's rank correlation with Gold minus Mold at every layer, and 95% of random directions. "
            f"Only the test at layer {layer} was fixed in advance.",
            lambda ax: plot.lines(rho, low=low, high=high, label="Spearman's rho", ax=ax),
            size=(7.2, 2.6),
        )
    )


def _by_layer(study: RewardStudy, bank: Directions, axes: Directions, ratings: dict[str, float]) -> xr.Dataset:
    defined = (axes.values.isfinite().all(-1).all(-1) & bank.values.isfinite().all(-1).all(-1)).numpy()
    layers = np.array(axes.layers)[defined].tolist()
    tests = [ordering_test(bank, axes, layer, ratings, n=study.n, seed=study.seed) for layer in layers]
    return xr.concat(tests, "layer", data_vars="all").reindex(layer=list(axes.layers))
