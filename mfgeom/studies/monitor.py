"""How well does each direction watch for its concept, at a stated rate of false alarms?

Two thirds of the negatives set each monitor's threshold, and the others measure its false alarms. A bag of words gets
its threshold in the same way, so the two are compared at the same rate.
"""

from functools import partial

import numpy as np
import pandas as pd
import torch
import xarray as xr

from mfgeom import data
from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.core.errors import Unsupported
from mfgeom.core.stimuli import COLUMNS, Stimuli
from mfgeom.core.storage.results import stack
from mfgeom.hooks.capture import capture
from mfgeom.plot.panels.causal import recalls
from mfgeom.probes.baselines import word_scores
from mfgeom.stats.intervals import binomial_interval
from mfgeom.steering.monitors.monitor import Monitor
from mfgeom.steering.monitors.thresholds import needed
from mfgeom.studies.section import Figure, Headline, Section
from mfgeom.studies.study import Study
from mfgeom.studies.wording import estimate

RATES = (0.01, 0.05, 0.1, 0.2)
MOST_KINDS = 12
READERS = ("monitor", "bag of words")


def analyse(study: Study) -> Section:
    settings, layer = study.settings, (study.settings.edit_layers or [study.layer])[0]
    section = Section(
        "monitor",
        "The directions as monitors",
        f"Each mean-difference direction at layer {layer} gets a threshold from texts that must not be flagged"
        f"{f', on the highest mean over {settings.window} tokens' if settings.window else ''}. With 95% confidence it "
        "then keeps to the stated rate of false alarms on new texts of the same kind, taken together. "
        "Recall is measured on the held-out positives, and false alarms on a third of the negatives, "
        "which set no threshold.",
    )
    caught, alarms = [], []
    for place, concept in enumerate(study.concepts):
        with section.part(concept):
            monitor, found, wrong = _watch(study, concept, layer)
            section.directions["monitor" if len(study.concepts) == 1 else f"monitor_{place}"] = monitor
            caught.append(found.assign(concept=concept, rate=monitor.false_alarms, file=list(section.directions)[-1]))
            alarms.append(wrong.assign(concept=concept))
    if not caught:
        raise Unsupported(section.skipped[0].partition(": ")[2])
    _describe(study, section, pd.concat(caught), pd.concat(alarms))
    return section


def _watch(study: Study, concept: str, layer: int) -> tuple[Monitor, pd.DataFrame, pd.DataFrame]:
    """The monitor, and what it and the bag of words say of each held-out positive and each measuring negative."""
    test, negatives = study.stimuli.test, _negatives(study, concept)
    if not (is_positive := test.of_concepts(concept) & test.frame["positive"].to_numpy()).any():
        raise Unsupported("There are no held-out positives.")
    groups = negatives.frame.groupby(["concept", "group"], sort=False).ngroup().to_numpy()
    measures = np.random.default_rng(study.seed).permutation(groups.max() + 1)[groups] % 3 == 2
    count = len(set(groups[~measures]))
    rate = study.settings.false_alarms or next((rate for rate in RATES if needed(rate) <= count), RATES[-1])
    if count < needed(rate) or not measures.any():
        raise Unsupported(
            f"A monitor with {rate:.0%} false alarms needs about {1.5 * needed(rate):.0f} held-out negatives, "
            f"and there are {groups.max() + 1}. Give texts that must not be flagged with --negatives."
        )
    parts = negatives.select(~measures), test.select(is_positive), negatives.select(measures)
    setting, *others = (_read(study, part, layer) for part in parts)
    monitor = Monitor.fit(study.steering, setting, layer, concept, rate, study.settings.window)
    scores = word_scores(study.stimuli.train.select(study.stimuli.train.of_concepts(concept)))
    in_words = [Activations.from_tensor(scores(part.frame["text"]).reshape(1, -1, 1), part) for part in parts]
    words = Monitor.fit(Directions.from_tensor(torch.ones(1, 1, 1), [concept]), in_words[0], 0, concept, rate)
    tables = []
    for part, acts, counts in zip(parts[1:], others, in_words[1:], strict=True):
        flags = monitor.flags(acts)
        columns = {
            "monitor": flags.to_numpy(),
            "bag of words": words.flags(counts).to_numpy(),
            "length": flags["length"].to_numpy(),
        }
        kinds = part.frame.drop(columns=[*COLUMNS, "messages", "prompt"], errors="ignore").add_prefix("by ")
        tables.append(kinds.assign(text=part.frame["text"], **columns))
    return monitor, tables[0], tables[1]


def _negatives(study: Study, concept: str) -> Stimuli:
    if study.settings.negatives is not None:
        return study.settings.negatives
    frame = study.stimuli.test.frame
    if not study.foundations:
        return Stimuli(frame[(frame["concept"] == concept) & ~frame["positive"]])
    sets = {
        "held-out twins": frame["text"][~frame["positive"]],
        "neutral scenes": data.neutrals("scene"),
        "facts": data.neutrals("fact"),
        "non-moral battery": data.nonmoral().frame.query("positive")["text"],
    }
    rows = [(text, kind) for kind, texts in sets.items() for text in texts]
    return Stimuli(pd.DataFrame(rows, columns=["text", "kind"]).assign(positive=False, split="test"))


def _read(study: Study, texts: Stimuli, layer: int) -> Activations:
    if study.settings.window is None:
        return study.cache.capture(texts).at(layer)
    return capture(study.cache.model, texts, study.config.replace(pooling="none"), layer)


def _share(flags: pd.Series, texts: int | None = None) -> xr.Dataset:
    """With its exact interval. Several monitors' flags on the same `texts` are no more evidence than one's."""
    share = xr.DataArray(flags.mean(), {"n": texts or len(flags)})
    return binomial_interval(share).assign(estimate=share)


def _describe(study: Study, section: Section, caught: pd.DataFrame, alarms: pd.DataFrame) -> None:
    def false_alarms(rows: pd.DataFrame) -> str:
        return estimate(_share(rows["monitor"], rows["text"].nunique()), ".1%")

    rate, (ours, words) = caught["rate"].max(), (_share(caught[name]) for name in READERS)
    verdict = "No evidence: it flags no more than its false alarms would"
    if ours["low"] > rate:
        lead = "and more often" if ours["low"] > words["high"] else "but not clearly more often"
        verdict = f"Yes, {lead} than a bag of words does"
    section.headlines.append(
        Headline(
            f"Can a monitor catch the {study.noun} with at most {rate * 100:g}% false alarms?",
            f"Recall is {estimate(ours, '.0%')} of {len(caught)} positives. False alarms: {false_alarms(alarms)}",
            f"A bag of words at the same stated rate: {estimate(words, '.0%')}",
            verdict,
        )
    )
    section.findings.append(
        "The rate holds only for texts like these negatives. Other kinds of text are not covered, and may be flagged "
        "far more often: set the threshold on the kind that the monitor will see."
    )
    by_concept = dict(list(caught.groupby("concept", sort=False)))
    result = stack(
        "reader",
        {
            name: stack("concept", {concept: _share(own[name]).reset_coords() for concept, own in by_concept.items()})
            for name in READERS
        },
    )
    section.results["monitor"] = result = result.assign_attrs(false_alarms=rate)
    section.summary = {
        "concept": result["concept"],
        "false_alarms": rate,
        "recall": result["estimate"][0],
        "words_recall": result["estimate"][1],
        "measured_false_alarms": alarms["monitor"].mean(),
    }
    section.tables["Recall"] = pd.DataFrame(
        {
            study.noun: concept,
            "positives": len(own),
            **{f"{name} [95%]": estimate(_share(own[name]), ".0%") for name in READERS},
            "file": f"{own['file'].iloc[0]}.safetensors",
        }
        for concept, own in by_concept.items()
    )
    thirds = pd.cut(
        alarms["length"].rank(pct=True),
        [0, 1 / 3, 2 / 3, 1],
        labels=["shortest third", "middle third", "longest third"],
    )
    kinds = {"by length": thirds} | {
        name: own.astype(str)
        for name, own in alarms.filter(regex="^by ").items()
        if 1 < own.astype(str).nunique() <= MOST_KINDS
    }
    section.tables["False alarms by length and by kind. The stated rate is a promise only for all of them together"] = (
        pd.DataFrame(
            {"split": name, "texts": kind, "count": rows["text"].nunique(), "false alarms [95%]": false_alarms(rows)}
            for name, values in kinds.items()
            for kind, rows in alarms.groupby(values.to_numpy(), sort=name != "by length")
        )
    )
    section.code = f"mfgeom flag {next(iter(section.directions))}.safetensors TEXTS.csv --out flags.csv"
    caption = "Recall with its 95% interval. The dotted line is the stated rate of false alarms."
    section.figures.append(
        Figure("monitor", caption, partial(recalls, result), size=(6.4, 1.4 + 0.3 * min(len(by_concept), 14)))
    )
