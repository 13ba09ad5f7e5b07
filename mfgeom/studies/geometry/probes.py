"""How good the probes are: their held-out accuracy, and how much they vary with the sample."""

from functools import partial

import pandas as pd
import xarray as xr

from mfgeom.geometry.noise.reliability import stability
from mfgeom.plot.panels import probes as panels
from mfgeom.probes.baselines import BASELINES, baselines
from mfgeom.probes.metrics import accuracy, pair_accuracy
from mfgeom.stats.intervals import binomial_interval, pooled_share
from mfgeom.studies.section import Figure, Headline, Section
from mfgeom.studies.study import Study
from mfgeom.studies.wording import bounded, estimate, joined, share_of_layers, span

LEAST_TRAINING_ACCURACY = 0.75


def add_accuracy(study: Study, section: Section) -> None:
    score = accuracy(study.dirs, study.test)
    result = binomial_interval(score).assign(
        accuracy=score, baseline_accuracy=baselines(study.stimuli.train, study.stimuli.test)
    )
    with section.part("Pair accuracy"):
        result["pair_accuracy"] = pair_accuracy(study.dirs, study.test).rename(n="n_pairs")
    section.results["accuracy"] = result
    section.summary["accuracy"] = score.mean("concept")
    here, simple = result.sel(layer=study.layer), pooled_share(result["baseline_accuracy"])["estimate"]
    section.headlines.insert(0, _readable(study, here))
    section.findings.append(
        f"Across the layers, probes classify {span(score.mean('concept'), '.0%')} of the {int(score['n'].sum())} "
        "held-out texts correctly."
    )
    unfit = (accuracy(study.dirs, study.train) < LEAST_TRAINING_ACCURACY).any("concept")
    if unfit.any():
        section.findings.append(
            f"At {share_of_layers(unfit)} ({joined(unfit['layer'][unfit].to_numpy())}), some probe gets under "
            f"{LEAST_TRAINING_ACCURACY:.0%} of its own training texts right. Its 50 steps have not converged there, so "
            "prefer the mean-difference figures."
        )
    rows = [here.sel(concept=name) for name in study.dirs.concepts]
    table = {
        study.noun: study.dirs.concepts,
        "test rows": score["n"],
        "accuracy [95% exact]": [bounded(row["accuracy"], row["low"], row["high"]) for row in rows],
        **({"pair accuracy": here["pair_accuracy"]} if "pair_accuracy" in here else {}),
        **{name: result["baseline_accuracy"].sel(baseline=name) for name in BASELINES},
    }
    section.tables[f"Held-out accuracy at layer {study.layer}, beside baselines that need no model"] = pd.DataFrame(
        table
    )
    words = float(simple.sel(baseline="bag of words"))
    caption = "Held-out accuracy. The dotted line is the bag-of-words baseline."
    section.figures.append(Figure("accuracy", caption, partial(panels.curves, score, "Accuracy", words)))


def add_stability(study: Study, section: Section, halves: xr.Dataset | None) -> None:
    stable = stability(study.draws, study.dirs, absolute=study.rules.absolute_cosines)
    section.results["stability"] = (
        xr.Dataset({"stability": stable}) if halves is None else halves.assign(stability=stable)
    )
    section.summary["stability"] = stable.mean("concept")
    sentence = (
        f"A resampled probe has a cosine of {span(stable.sel(layer=study.layer))} with the full one at layer "
        f"{study.layer}."
    )
    if halves is None:
        section.findings.append(sentence)
        return
    section.findings.append(
        f"{sentence} Resamples overlap, so that flatters: probes on disjoint halves agree at "
        f"{span(halves['split_half'].sel(layer=study.layer))}."
    )
    draw = partial(panels.stability, halves.assign(stability=stable))
    caption = "Bootstrap stability and split-half agreement."
    section.figures.append(Figure("stability", caption, draw, (1, 2), (8.0, 3.0)))


def _readable(study: Study, here: xr.Dataset) -> Headline:
    """The probes beat a baseline only if their exact intervals do not overlap."""
    probes = pooled_share(here["accuracy"])
    simple = pooled_share(here["baseline_accuracy"].where(here["accuracy"].notnull()))
    verdict = "No evidence: the probes are not clearly above chance."
    if probes["low"] > simple["high"].max():
        verdict = "Yes, and better than from the words alone."
    elif probes["low"] > simple["estimate"].sel(baseline="majority class").clip(0.5):
        verdict = "Yes, but not clearly better than from the words alone."
    return Headline(
        f"Can the {study.noun}{'s' * (len(study.concepts) > 1)} be read from the activations at layer {study.layer}?",
        f"A probe's held-out accuracy is {estimate(probes, '.0%')}.",
        f"Bag of words: {estimate(simple.sel(baseline='bag of words'), '.0%')}. "
        f"Text length: {estimate(simple.sel(baseline='length'), '.0%')}.",
        verdict,
    )
