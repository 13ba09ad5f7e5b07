"""Do the directions share a component, and what could it be? The null, the matched control and the cues."""

from functools import partial

import pandas as pd
import xarray as xr

from mfgeom.geometry.cosines import cosine, mean_cosine
from mfgeom.geometry.cues import cue_test
from mfgeom.geometry.noise.corrected import corrected_gap, corrected_interval, corrected_mean
from mfgeom.geometry.structure.regime import regime
from mfgeom.plot.panels import geometry as panels
from mfgeom.probes.fitting import label_flips
from mfgeom.stats.intervals import interval
from mfgeom.studies.section import Figure, Headline, Section
from mfgeom.studies.study import Study
from mfgeom.studies.wording import bounded, estimate, joined, number, share_of_layers

FLIPS = 200
SHARED = {
    "integration": "Yes, they share a component (integration)",
    "collapse": "Yes, they are all but identical (collapse)",
}
NOT_SHARED = {
    "isolation": "No: they are no more alike than directions fitted to random labels (isolation).",
    "opposition": "No: they are less alike than directions fitted to random labels (opposition).",
    "undetermined": "Undecided: they are too noisy to compare.",
}


def add_sharing(study: Study, section: Section, halves: xr.Dataset | None) -> None:
    corrected = corrected_mean(study.corrected)
    result = _regime(study, section, corrected, halves)
    cues = cue_test(study.train, study.layer, seed=study.seed)
    emotions = None
    if study.noun == "foundation":
        with section.part("The emotions, as the matched control"):
            emotions = _emotions(study, section, corrected)

    here, true = result.sel(layer=study.layer), corrected.sel(layer=study.layer)
    control = None if emotions is None else emotions.sel(layer=study.layer)
    name = str(here["regime"].item())
    verdict = NOT_SHARED.get(name) or f"{SHARED[name]}, {_qualification(study, cues, control)}."
    found = f"Mean cosine {bounded(here['mean_cosine'], here['low'], here['high'])} for probes on {study.sample}"
    against = f"Flipped labels: {bounded(here['null_mean'], here['null_low'], here['null_high'])}."
    if true["estimate"].notnull():
        found += f"; {estimate(true)} for mean differences, corrected"
    if control is not None:
        probes = f"{number(control['probes'])} for probes; " if "probes" in control else ""
        against += f" Six emotions: {probes}{estimate(control)} corrected."
    question = f"Do the {study.noun}s' directions have something in common at layer {study.layer}?"
    section.headlines.append(Headline(question, f"{found}.", against, verdict))
    section.summary["verdict"] = verdict
    section.findings += [
        f"The verdict on what they share is the same at {share_of_layers(result['regime'] == name)}. "
        "Beating flipped labels rules out sampling noise, and nothing else: "
        "contrasts that share only a style or a writer beat it too.",
        _correction(study, true),
    ]
    _cues(study, section, cues, name in SHARED)

    beside = {} if halves is None else {"split-half ceiling": halves["ceiling"].mean("concept")}
    if emotions is not None and "probes" in emotions:
        beside["emotions"] = emotions["probes"]
    caption = (
        "Mean cosines with their 95% intervals, beside the central 95% of the null. A ceiling is how well a "
        "direction agrees with one fitted on new pairs of the same concept."
    )
    draw = partial(panels.mean_cosines, result, beside, corrected, emotions)
    section.figures.append(Figure("mean_cosine", caption, draw, (1, 2), (8.0, 3.8)))


def _regime(study: Study, section: Section, corrected: xr.Dataset, halves: xr.Dataset | None) -> xr.Dataset:
    observed, draws = mean_cosine(study.dirs), mean_cosine(study.draws)
    null = mean_cosine(label_flips(study.train, study.estimator, FLIPS, study.seed))
    agreement = None if halves is None else halves["split_half"].mean("concept")
    result = regime(observed, null, corrected["estimate"], agreement)
    result = result.merge(interval(observed, draws, study.stability)[["low", "high"]])
    result = result.assign(
        corrected_mean_cosine=corrected["estimate"], corrected_low=corrected["low"], corrected_high=corrected["high"]
    )
    section.results["cosine"] = cosine(study.dirs)
    section.results["regime"] = result
    section.results["geometry_draws"] = xr.Dataset(
        {"mean_cosine": draws, "null": null.rename(draw="flip"), "stability": study.stability}
    )
    section.summary |= {name: result[name] for name in ("mean_cosine", "null_mean", "regime", "corrected_mean_cosine")}
    return result


def _emotions(study: Study, section: Section, own: xr.Dataset) -> xr.Dataset:
    """The emotions' corrected mean cosine and its gap to the study's. Probes compare only on equal samples."""
    corrected = corrected_interval(study.emotions)
    result = corrected_mean(corrected)
    gap = corrected_gap(own, result)
    result = result.assign(gap=gap["estimate"], gap_low=gap["low"], gap_high=gap["high"])
    if set(corrected["n"].to_numpy()) == set(study.corrected["n"].to_numpy()):
        result["probes"] = mean_cosine(study.fit(study.emotions))
    section.results["emotion_control"] = result
    section.summary |= {"emotions_corrected_mean_cosine": result["estimate"], "gap_to_emotions": result["gap"]}
    return result


def _qualification(study: Study, cues: xr.Dataset, emotions: xr.Dataset | None) -> str:
    """How much the shared component can be taken to mean. Beating the null never settles that."""
    if suspects := _suspects(cues):
        return f"but it may be no more than {joined(suspects)}"
    if emotions is None or emotions["gap"].isnull():
        return "of unknown origin: any style that all their positives share would give the same"
    gap = f"corrected gap {bounded(emotions['gap'], emotions['gap_low'], emotions['gap_high'], '+.2f')}"
    if emotions["gap_low"] > 0:
        return f"more than emotions do ({gap}), though a shared style could give that too"
    return f"but no more than emotions do ({gap}), so that is not particular to {study.noun}s"


def _suspects(cues: xr.Dataset) -> list[str]:
    """The cues that are not ruled out. One that is the same in both classes can explain nothing."""
    return cues["cue"][~cues["ruled_out"] & (cues["explains"] > 1e-6)].to_numpy().tolist()


def _correction(study: Study, true: xr.Dataset) -> str:
    size = (
        f"A raw cosine, and its interval, hold only for {study.sample}: sampling noise shrinks it, and more would "
        "raise it. Compare sets on corrected cosines."
    )
    if true["estimate"].isnull():
        return f"{size} At layer {study.layer} there is none, since under two mean differences can be told from noise."
    count = int(true["concepts"])
    which = f" That covers the {count} of {len(study.concepts)} {study.noun}s that can be told from noise."
    return (
        f"{size} For mean differences at layer {study.layer}, the correction moves the mean cosine from "
        f"{number(true['raw'])} to {number(true['estimate'])}.{which if count < len(study.concepts) else ''}"
    )


def _cues(study: Study, section: Section, cues: xr.Dataset, shared: bool) -> None:
    section.results["cues"] = cues
    section.summary |= {"cues": cues["cue"], "cues_ruled_out": cues["ruled_out"]}
    if not shared:
        return
    suspects, names = _suspects(cues), cues["cue"].to_numpy().tolist()
    table = pd.DataFrame(
        {
            "cue": names,
            "share of the labels that it explains": cues["explains"],
            "mean cosine": cues["before"],
            "with the cue held equal": cues["after"],
            "p": [number(p, ".3f") for p in cues["p"]],
            "ruled out": ["no" if name in suspects else "yes" for name in names],
        }
    )
    section.tables[f"Cues that could stand in for the {study.noun}s, on mean differences at layer {study.layer}"] = (
        table
    )
    worst = cues.sel(cue=suspects or names)
    worst = worst.isel(cue=int(worst["explains"].argmax("cue")))
    cue = worst["cue"].item()
    found, against = f"The classes can be told apart by {cue} alone.", "None is possible: no rows are alike in it."
    if worst["after"].notnull():
        found = f"With {cue} held equal, the mean differences' cosine is {number(worst['after'])}."
        against = f"Without that: {number(worst['before'])}. Neither is corrected for sampling noise. "
        against += f"Against flipped labels, p = {number(worst['p'], '.3f')}."
    verdict = (
        f"It may be {joined(suspects)}. If that marks style or source, match the classes on it."
        if suspects
        else f"No: it is not {joined(names, last='or')}. A style that no column marks is untested."
    )
    section.headlines.append(
        Headline("Is that just length, or another column of the stimuli?", found, against, verdict)
    )
