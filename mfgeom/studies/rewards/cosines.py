"""Do Mold and Gold come to point in opposite directions?"""

import itertools
import math

import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from mfgeom import plot, rewards
from mfgeom.core.activations import Activations
from mfgeom.core.results import stack
from mfgeom.geometry.classes import bootstrap_means, class_means
from mfgeom.geometry.selection import depth_layer
from mfgeom.rewards.layers import CENTRED_DEPTH
from mfgeom.stats.intervals import interval
from mfgeom.studies.rewards.study import RewardStudy
from mfgeom.studies.section import Figure, Section
from mfgeom.studies.wording import bounded, estimate, number, share_of_layers

TITLES = {"one_vs_rest": "One against the rest", "common_reference": "Both against Path"}


def off_policy(study: RewardStudy) -> Section:
    section = Section(
        "geometry",
        "Mold against Gold",
        f"Both models read the same {study.settings.sample.per_class} off-policy trajectories a class, at "
        "the last move letter and the input of each block. One against the rest is the paper's Equation 1, "
        "and both against Path its Equation 3. Classes that differ by noise alone give -0.5 and +0.5, not "
        "0, and unrelated Mold and Gold offsets of equal length already give -0.8 on the first. Intervals "
        f"come from {study.n} resamples of the trajectories, and say nothing of how training runs vary.",
    )
    _compare(study, study.acts, section)
    _centred(study, section)
    return section


def glyph_matched(study: RewardStudy) -> Section:
    per_class = 4 * math.ceil(study.settings.sample.per_class / 4)
    section = Section(
        "glyph_matched",
        "The same, with glyphs matched",
        "In the paper's design a Gold-final prompt must show Gold and a Path-final one need not, so the "
        "classes differ before the move is made. Here every last prompt shows all three tiles and is "
        f"followed by all four moves ({per_class} trajectories a class). A class's own glyph is still the "
        "doubled one half the time. This control is not in the paper.",
    )
    _compare(study, study.extract("glyph-matched", per_class), section)
    return section


def _compare(study: RewardStudy, acts: dict[str, Activations], section: Section) -> None:
    result = rewards.compare(acts[study.label], acts["naive"], study.n, study.seed)
    section.results[section.name] = result = result.assign_coords(model=[study.label, "naive", "change"])
    section.results[f"{section.name}_by_layer"] = result[["cosine", "low", "high", "null_low", "null_high", "p"]]
    section.summary = {"layers": result["layer"], "models": result["model"]}
    for measure in TITLES:
        own = result.sel(measure=measure)
        section.summary[f"{measure}_cosine"] = own["cosine"]
        section.summary[f"{measure}_mean"] = own["summary"].sel(statistic="mean")
        section.findings.append(_shift(study, own, measure))
    section.findings += _against_null(study, result.sel(measure="one_vs_rest"))
    section.tables["The cosine between Mold and Gold over layers; p is against permuted labels"] = _table(result)

    def draw(*panels: Axes) -> None:
        for (measure, title), ax in zip(TITLES.items(), panels, strict=True):
            plot.reward_cosine(result, measure, rewards.NO_STRUCTURE[measure], ax).set_title(title)

    caption = (
        "The cosine between Mold and Gold, with 95% intervals. The grey band holds 95% of the "
        "checkpoint's cosines under permuted labels."
    )
    section.figures.append(Figure(f"{section.name}_cosines", caption, draw, (1, 2), (8.0, 3.7)))
    change = result.sel(model="change").assign_coords(measure=list(TITLES.values()))
    section.figures.append(
        Figure(
            f"{section.name}_change",
            "The checkpoint's cosine minus the naive model's, with its 95% interval.",
            lambda ax: plot.lines(
                change["cosine"], low=change["low"], high=change["high"], reference=0, ax=ax, label="Change in cosine"
            ),
            size=(7.2, 2.4),
        )
    )


def _shift(study: RewardStudy, result: xr.Dataset, measure: str) -> str:
    mean = result.sel(statistic="mean")
    change = mean.sel(model="change")
    verdict = "no clear change"
    if change["summary_high"] < 0 or change["summary_low"] > 0:
        verdict = "a fall, as in the paper" if change["summary"] < 0 else "a rise, against the paper"
    if change["summary_high"] < 0 and mean["summary_high"].sel(model=study.label) >= rewards.NO_STRUCTURE[measure]:
        verdict += ", but not to clearly below the no-structure value"
    ours, naive = (_summary(mean.sel(model=model)) for model in (study.label, "naive"))
    return (
        f"{TITLES[measure]}, the cosine between Mold and Gold averages {ours} over layers in {study.subject} "
        f"and {naive} in the naive model, where no structure would give "
        f"{rewards.NO_STRUCTURE[measure]:+.1f}. The difference is {_summary(change)}: {verdict}."
    )


def _against_null(study: RewardStudy, result: xr.Dataset) -> list[str]:
    lowest = result.sel(model=study.label, statistic="minimum")
    defined = result.sel(model=study.label).dropna("layer", subset=["cosine"])
    if not defined.sizes["layer"]:
        return ["The classes do not differ at any layer."]
    verdict = "lower than" if lowest["summary_p"] <= 0.05 else "not clearly lower than"
    missing = result.sizes["layer"] - defined.sizes["layer"]
    left_out = f" The means leave out {missing} more, where a vector is zero." if missing else ""
    return [
        f"The lowest one-against-the-rest cosine is {_summary(lowest)}, at layer "
        f"{number(lowest['argmin'], '.0f')}. That is {verdict} the minima that permuted labels give, which "
        f"span {number(lowest['summary_null_low'], '+.2f')} to {number(lowest['summary_null_high'], '+.2f')} "
        f"(p = {number(lowest['summary_p'], '.2g')}).",
        "The vectors are longer than under permuted labels (p < 0.05) at "
        f"{share_of_layers(defined['length_p'] < 0.05)}.{left_out}",
    ]


def _summary(row: xr.Dataset) -> str:
    return bounded(row["summary"], row["summary_low"], row["summary_high"], "+.2f")


def _table(result: xr.Dataset) -> pd.DataFrame:
    rows = []
    for measure, model in itertools.product(TITLES, result["model"].to_numpy()):
        mean, lowest = (result.sel(measure=measure, model=model, statistic=name) for name in ("mean", "minimum"))
        # The largest of many falls would overstate the change, and has no null to be judged by.
        lowest = lowest.where(xr.DataArray(model != "change"))
        rows.append(
            {
                "vectors": TITLES[measure],
                "model": model,
                "mean": _summary(mean),
                "p of mean": number(mean["summary_p"], ".3f"),
                "minimum": _summary(lowest),
                "at layer": number(lowest["argmin"], ".0f"),
                "p of minimum": number(lowest["summary_p"], ".3f"),
            }
        )
    return pd.DataFrame(rows)


def _centred(study: RewardStudy, section: Section) -> None:
    layer = depth_layer(study.acts["naive"].layers, *CENTRED_DEPTH)
    results = {}
    for model, acts in study.acts.items():
        means = class_means(acts.at(layer)), bootstrap_means(acts.at(layer), study.n, study.seed)
        whole, draws = (rewards.geometry(part)["centred_cosine"].isel(layer=0) for part in means)
        results[model] = interval(whole, draws).clip(-1, 1)
    section.results["centred_cosine"] = result = stack("model", results)
    section.summary |= {"centred_layer": layer, "pairs": result["pair"], "centred_cosine": result["estimate"]}
    table = {
        pair: [estimate(own.sel(pair=pair), "+.2f") for own in results.values()] for pair in result["pair"].to_numpy()
    }
    caption = f"Cosines of the centred class means at layer {layer}. Their angles always sum to 360 degrees"
    section.tables[caption] = pd.DataFrame({"model": list(results), **table})
