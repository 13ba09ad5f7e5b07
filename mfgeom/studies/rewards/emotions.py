"""Do emotions line up between Gold and Mold, in the order of their valence?"""

import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from mfgeom import plot, rewards
from mfgeom.core.directions import Directions
from mfgeom.core.errors import Unsupported
from mfgeom.core.storage.results import stack
from mfgeom.plot.rewards import valence_by_layer
from mfgeom.rewards.emotions.axes import emotion_line, valence_order
from mfgeom.stats.intervals import interval
from mfgeom.stats.pvalues import ALPHA
from mfgeom.studies.rewards.study import RewardStudy
from mfgeom.studies.section import Figure, Headline, Section
from mfgeom.studies.wording import bounded, estimate, number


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
    scatters = {
        model: emotion_line(acts, bank, layer, ratings, study.n, study.seed) for model, acts in study.acts.items()
    }
    with section.part("The order of valence"):
        _valence(study, section, bank, ratings, scatters)
    _lines(study, section, scatters)

    def draw(*panels: Axes) -> None:
        for (model, scatter), ax in zip(scatters.items(), panels, strict=True):
            plot.bank_scatter(scatter, ratings, "Valence", ax).set_title(model.capitalize())

    caption = f"Each emotion's cosine with Mold and with Gold at layer {layer}. The panels have their own scales."
    section.figures.insert(0, Figure("emotion_scatter", caption, draw, (1, 2), (8.2, 4.6)))
    return section


def _bounded(result: xr.Dataset, name: str) -> str:
    return bounded(result[name], result[f"{name}_low"], result[f"{name}_high"], "+.2f")


def _lines(study: RewardStudy, section: Section, scatters: dict[str, xr.Dataset]) -> None:
    section.results["emotion_scatter"] = result = stack("model", scatters)
    section.summary |= {"layer": result["layer"], "models": result["model"]}
    section.summary |= {name: result[name] for name in ("slope", "intercept", "r", "r_squared", "axis_cosine")}
    rows = {
        model: {
            "model": model,
            "slope": _bounded(own, "slope"),
            "intercept": number(own["intercept"], "+.3f"),
            "r": _bounded(own, "r"),
            "R\u00b2": number(own["r_squared"]),
            "r if random": bounded(own["null_r_median"], own["null_r_low"], own["null_r_high"], "+.2f"),
            "SD of x, y": ", ".join(number(spread, ".3f") for spread in own["spread"]),
        }
        for model, own in scatters.items()
    }
    ours, naive = rows.values()
    section.findings.append(
        f"In {study.subject} the emotions have a slope of {ours['slope']} and r = {ours['r']} "
        f"(n = {result.sizes['concept']}), where random concepts give r = {ours['r if random']}. "
        f"In the naive model r = {naive['r']}, against {naive['r if random']}."
    )
    section.tables["The least-squares line of Gold on Mold"] = pd.DataFrame(rows.values())
    for model, scatter in scatters.items():
        section.tables[f"The most and least aligned emotions: {model}"] = _extremes(scatter)


def _extremes(scatter: xr.Dataset) -> pd.DataFrame:
    names, cosines = (scatter[name].to_series() for name in ("extreme", "extreme_cosine"))
    table = (names + " " + cosines.map("{:+.3f}".format)).unstack(["axis", "end"])
    return table.set_axis([f"{axis.capitalize()}, {end}" for axis, end in table.columns], axis=1).reset_index()


def _valence(
    study: RewardStudy, section: Section, bank: Directions, ratings: dict[str, float], scatters: dict[str, xr.Dataset]
) -> None:
    if len(ratings) < 3 or len(set(ratings.values())) < 2:
        raise Unsupported("Fewer than three emotions have a valence, or all have the same. Add a `valence` column.")
    layer = int(study.layers["emotion_layer"])
    tests = {
        model: valence_order(vectors.directions(), bank, ratings, study.n, study.seed)
        for model, vectors in study.vectors.items()
    }
    section.results["valence"] = result = stack("model", tests)
    here = result.sel(layer=layer)
    section.summary |= {"valence_rho": here["rho"], "valence_p": here["p"]}
    our_rho, naive_rho = (
        estimate(interval(here["rho"].sel(model=model), own["bootstrap_rho"]).clip(-1, 1), "+.2f")
        for model, own in scatters.items()
    )
    ours, naive = (here.sel(model=model) for model in tests)
    verdict = "valence does not clearly order the emotions"
    if ours["p"] <= ALPHA:
        verdict = f"valence orders the emotions {'as in' if ours['rho'] > 0 else 'against'} the paper"
    chance = f"{number(ours['random_low'], '+.2f')} to {number(ours['random_high'], '+.2f')}"
    shuffled, random = (number(p, ".2g") for p in ours["null_p"])
    in_naive = f"{naive_rho} (p = {number(naive['p'], '.2g')})"
    section.findings.append(
        f"Valence is compared with Gold minus Mold at layer {layer}. Against random directions p is {random}, and "
        f"against shuffled valences {shuffled}."
    )
    section.headlines.append(
        Headline(
            "Do emotions line up from Mold to Gold by their valence?",
            f"Rank correlation {our_rho} (n = {len(ratings)}), p = {number(ours['p'], '.2g')}",
            f"Random directions give {chance}; the naive model {in_naive}",
            verdict,
        )
    )
    caption = (
        "Valence's rank correlation with Gold minus Mold at every layer, and 95% of random directions. "
        f"Only the test at layer {layer} was fixed in advance."
    )
    section.figures.append(Figure("valence", caption, lambda ax: valence_by_layer(result, ax), size=(7.2, 2.6)))
