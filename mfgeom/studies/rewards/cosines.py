"""Do Mold and Gold come to point in opposite directions?"""

import itertools

import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from mfgeom import plot, rewards
from mfgeom.core.activations import Activations
from mfgeom.core.storage.results import stack
from mfgeom.geometry.means.selection import depth_layer
from mfgeom.plot.rewards import reward_change
from mfgeom.rewards.vectors.comparison import CHANGES, centred_cosines
from mfgeom.rewards.vectors.cosines import NO_STRUCTURE, ORTHOGONAL
from mfgeom.rewards.vectors.layers import CENTRED_DEPTH
from mfgeom.studies.rewards.study import RewardStudy
from mfgeom.studies.rewards.verdicts import on_change, on_opposition
from mfgeom.studies.section import Figure, Headline, Section
from mfgeom.studies.wording import bounded, estimate, number, share_of_layers

TITLES = {"one_vs_rest": "One against the rest", "common_reference": "Both against Path"}
BY_LAYER = ["corrected", "corrected_low", "corrected_high", "p", "cosine", "low", "high", "null_low", "null_high"]


def analyse(study: RewardStudy) -> Section:
    sample = study.settings.sample
    section = Section(
        "geometry",
        "Mold against Gold",
        f"Every model reads the same {sample.per_class} {sample.design} trajectories a class, at "
        "the last move letter and the input of each block. One against the rest is the paper's Equation 1, "
        "and both against Path its Equation 3. Three classes that are equally far apart give -0.5 and +0.5, "
        "and Mold and Gold offsets from Path that are orthogonal and equally long give -0.8 and 0. Sampling "
        "noise pulls a raw cosine toward the first pair, so verdicts rest on cosines with the noise taken out, "
        "of all layers together. Intervals say nothing of how training runs vary.",
    )
    result = _compare(study, study.readings, section)
    section.headlines += [
        _change_headline(result, "Does training lower the cosine between Mold and Gold?"),
        Headline(
            "Do Mold and Gold end up opposed?",
            f"Corrected cosine {_overall(result, study.label)}; "
            f"both against Path, {_overall(result, study.label, 'common_reference')}",
            "No structure gives -0.5; orthogonal offsets give -0.8, and 0 against Path",
            on_opposition(result),
        ),
    ]
    _centred(study, section)
    return section


def glyph_matched(study: RewardStudy) -> Section:
    sample = study.settings.sample.matched()
    section = Section(
        "glyph_matched",
        "The same, with glyphs matched",
        "Above, as in the paper, a Gold-final prompt must show Gold and a Path-final one need not, so the "
        "classes differ before the move is made. Here every last prompt shows all three tiles and is "
        f"followed by a move to each ({sample.per_class} {sample.design} trajectories a class), so the classes "
        "differ only in which tile the last letter points to. This control is not in the paper.",
    )
    result = _compare(study, study.extract(sample), section)
    section.headlines.append(_change_headline(result, "Does the cosine fall when all classes see the same glyphs?"))
    return section


def _compare(study: RewardStudy, acts: dict[str, Activations], section: Section) -> xr.Dataset:
    result = rewards.compare(acts[study.label], acts["naive"], study.n, study.seed, acts.get("unrewarded"))
    result = result.assign_coords(model=[study.label, *result["model"].to_numpy()[1:]])
    section.results |= {section.name: result, f"{section.name}_by_layer": result[BY_LAYER]}
    section.summary = {"layers": result["layer"], "models": result["model"], "opposition": on_opposition(result)}
    for measure in TITLES:
        own = result.sel(measure=measure)
        section.summary |= {f"{measure}_{name}": own[name] for name in ("overall", "overall_low", "overall_high")}
        section.summary[f"{measure}_change"] = on_change(result, measure)
        section.summary[f"{measure}_cosine"] = own["cosine"]
        section.summary[f"{measure}_mean"] = own["summary"].sel(statistic="mean")
        section.findings.append(_shift(study, result, measure))
    section.findings += _by_layer(result)
    section.tables["The cosine between Mold and Gold: corrected for noise, and raw as in the paper"] = _table(result)
    section.figures += _figures(result, section.name)
    return result


def _figures(result: xr.Dataset, name: str) -> list[Figure]:
    def cosines(*panels: Axes) -> None:
        for (measure, title), ax in zip(TITLES.items(), panels, strict=True):
            plot.reward_cosine(result, measure, NO_STRUCTURE[measure], ax, ORTHOGONAL[measure]).set_title(title)

    def changes(*panels: Axes) -> None:
        for (measure, title), ax in zip(TITLES.items(), panels, strict=True):
            reward_change(result, measure, ax).set_title(title)

    levels = (
        "The noise-corrected cosine between Mold and Gold, with each layer's 95% interval. A gap is a layer at "
        "which a vector cannot be told from noise."
    )
    differences = "The checkpoint's corrected cosine minus each control's, with each layer's 95% interval."
    return [
        Figure(f"{name}_cosines", levels, cosines, (1, 2), (8.0, 3.7)),
        Figure(f"{name}_change", differences, changes, (1, 2), (8.0, 3.2)),
    ]


def _change_headline(result: xr.Dataset, question: str) -> Headline:
    control = "No unrewarded control"
    if "unrewarded" in result["model"]:
        control = f"Against as much training with no reward, {_overall(result, 'change from unrewarded')}"
    return Headline(question, f"Corrected cosine changes by {_overall(result, 'change')}", control, on_change(result))


def _shift(study: RewardStudy, result: xr.Dataset, measure: str) -> str:
    control = ""
    if "unrewarded" in result["model"]:
        control = (
            f" The unrewarded control has {_overall(result, 'unrewarded', measure)}, and the checkpoint differs "
            f"from it by {_overall(result, 'change from unrewarded', measure)}."
        )
    return (
        f"{TITLES[measure]}, the corrected cosine between Mold and Gold is {_overall(result, study.label, measure)} "
        f"in {study.subject} and {_overall(result, 'naive', measure)} in the naive model, a change of "
        f"{_overall(result, 'change', measure)}.{control} Verdict: {on_change(result, measure)}."
    )


def _by_layer(result: xr.Dataset) -> list[str]:
    own = result.sel(measure="one_vs_rest")
    high = own["corrected_high"].isel(model=0)
    no_structure, orthogonal = NO_STRUCTURE["one_vs_rest"], ORTHOGONAL["one_vs_rest"]
    findings = [
        f"Opposition over all layers together: {on_opposition(result)}. One against the rest, the checkpoint's "
        f"vectors stand out from noise at {share_of_layers(high.notnull())}. With no correction for their number, "
        f"the interval lies below {no_structure} at {share_of_layers(high < no_structure)}, and below "
        f"{orthogonal} at {share_of_layers(high < orthogonal)}."
    ]
    for change, control in CHANGES.items():
        if change in own["model"]:
            low, high = (own[f"corrected_{side}"].sel(model=change) for side in ("low", "high"))
            findings.append(
                f"By each layer's own interval, that cosine is below the {control} model's at "
                f"{share_of_layers(high < 0)}, and above it at {share_of_layers(low > 0)}."
            )
    return findings


def _overall(result: xr.Dataset, model: str, measure: str = "one_vs_rest") -> str:
    row = result.sel(model=model, measure=measure)
    return bounded(row["overall"], row["overall_low"], row["overall_high"], "+.2f")


def _table(result: xr.Dataset) -> pd.DataFrame:
    rows = []
    for measure, model in itertools.product(TITLES, result["model"].to_numpy()):
        own = result.sel(measure=measure, model=model)
        mean, lowest = own["summary"].to_numpy()
        # The largest of many falls would overstate a change.
        minimum = "" if model in CHANGES else f"{number(lowest, '+.2f')} ({number(own['argmin'], '.0f')})"
        rows.append([TITLES[measure], model, _overall(result, model, measure), number(mean, "+.2f"), minimum])
    return pd.DataFrame(rows, columns=["vectors", "model", "corrected, all layers", "raw mean", "raw minimum (layer)"])


def _centred(study: RewardStudy, section: Section) -> None:
    layer = depth_layer(study.acts["naive"].layers, *CENTRED_DEPTH)
    results = {model: centred_cosines(acts, layer, study.n, study.seed) for model, acts in study.acts.items()}
    section.results["centred_cosine"] = result = stack("model", results)
    section.summary |= {"centred_layer": layer, "pairs": result["pair"], "centred_cosine": result["estimate"]}
    table = {
        pair: [estimate(own.sel(pair=pair), "+.2f") for own in results.values()] for pair in result["pair"].to_numpy()
    }
    caption = f"Raw cosines of the centred class means at layer {layer}. Their angles always sum to 360 degrees"
    section.tables[caption] = pd.DataFrame({"model": list(results), **table})
