"""The report's verdicts on planted activations. Each has a case in which it fires, and one in which it must not."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure

import mfgeom as mg
from mfgeom.plot.style import COLOURS
from mfgeom.studies import ANALYSES
from mfgeom.studies.study import Study
from tests.rates import at_most


@pytest.fixture
def analyse(folder, tmp_path):
    """Run an analysis on planted activations, and on one `other` set in place of whatever else it captures."""

    def run(acts, other=None, analysis="geometry", **settings):
        study = Study(mg.HookConfig(str(folder)), mg.Settings(acts.stimuli, bootstrap=20, **settings), tmp_path)
        study.cache = SimpleNamespace(capture=lambda stimuli: acts if stimuli is acts.stimuli else other(stimuli))
        return ANALYSES[analysis](study)

    return run


def headline(section, words):
    (found,) = (row for row in section.headlines if words in row.question)
    return found


def with_cue(cue, shared, seed=0):
    """A cue, mostly higher in positives, moves rows along one axis. `shared` is the concepts' cosine, or None."""
    (acts, truth), rng = mg.planted(shared or 0.0, d_model=48, noise=0.3, seed=seed), np.random.default_rng(seed)
    if shared is None:
        acts.values[:, ::2] -= truth.values.repeat_interleave(40, dim=1)
    frame = acts.stimuli.frame
    high = frame["positive"] ^ (rng.random(len(frame)) < 0.1)
    columns = {"text": frame["text"] + np.where(high, " and so on" * 9, "")} if cue == "length" else {cue: high}
    values = acts.values + 1.5 * torch.outer(torch.tensor(high.to_numpy(float)), torch.full((48,), 48**-0.5).double())
    return mg.Activations.from_tensor(values, mg.Stimuli(frame.assign(**columns)))


@pytest.mark.parametrize("cue", ["length", "writer"])
@pytest.mark.parametrize(("shared", "regime"), [(0.0, "integration"), (None, "collapse")])
def test_style_alone_is_never_given_as_a_plain_regime(analyse, cue, shared, regime):
    section = analyse(with_cue(cue, shared))
    assert section.summary["regime"].item() == regime
    assert "may be no more than" in section.summary["verdict"] and cue in section.summary["verdict"]
    assert section.summary["verdict"] == headline(section, "in common").verdict
    assert headline(section, "just length").verdict.startswith("It may be")


def test_a_real_axis_outlasts_a_cue_but_is_still_of_unknown_origin(analyse):
    section = analyse(with_cue("writer", 0.9))
    assert headline(section, "just length").verdict.startswith("No")
    assert "any style" in headline(section, "in common").verdict


def test_a_cue_that_is_all_there_is_is_seldom_ruled_out():
    found = [
        mg.cue_test(with_cue("writer", None, seed).train, 0, n=19).sel(cue="column 'writer'") for seed in range(30)
    ]
    assert at_most([result["ruled_out"] for result in found], 0.05)
    assert np.mean([result["after"] for result in found]) == pytest.approx(0, abs=0.03)


def test_holding_a_cue_equal_is_least_squares():
    acts = with_cue("writer", 0.5).train
    slopes = []
    for _, rows in acts.stimuli.frame.groupby("concept"):
        design = np.column_stack([rows["positive"], rows["writer"], pd.get_dummies(rows["group"])]).astype(float)
        slopes.append(np.linalg.lstsq(design, acts.values[0, rows.index.to_numpy().copy()].numpy())[0][0])
    found = mg.cue_test(acts, 0).sel(cue="column 'writer'")
    assert found["after"].item() == pytest.approx(
        mg.mean_cosine(mg.Directions.from_tensor(np.array([slopes]))).item(), abs=1e-5
    )
    assert found["before"].item() == pytest.approx(mg.mean_cosine(mg.fit(acts, mg.mean_diff)).item(), abs=1e-5)


def test_a_column_that_gives_the_labels_away_is_not_ruled_out(analyse):
    acts = mg.planted(0.5, d_model=48, noise=0.3)[0]
    frame = acts.stimuli.frame
    frame = frame.assign(source=frame["positive"].map({True: "web", False: None}), notes=[{"a": 1}] * len(frame))
    section = analyse(mg.Activations.from_tensor(acts.values, mg.Stimuli(frame)))
    assert "may be no more than column 'source'" in section.summary["verdict"]


@pytest.mark.parametrize(("emotions", "words"), [(0.5, "no more than emotions"), (0.1, "(integration), more than")])
def test_the_foundations_stand_beside_the_emotions(analyse, emotions, words):
    control = mg.planted(emotions, d_model=48, noise=0.3, seed=1)[0].train
    section = analyse(mg.planted(0.5, mg.data.FOUNDATIONS, d_model=48, noise=0.3)[0], lambda _: control)
    row = headline(section, "in common")
    assert words in row.verdict and f"{mg.mean_cosine(mg.corrected_cosine(control)).item():.2f}" in row.control
    assert headline(section, "groups").verdict.startswith("Undecided")
    left, right = Figure().subplots(1, 2)
    section.figures[0].draw(left, right)
    assert [line.get_color() for line in left.lines] == [COLOURS[r] for r in ("observed", "null", "ceiling", "control")]
    assert [line.get_color() for line in right.lines] == [
        COLOURS[role] for role in ("observed", "corrected", "ceiling", "control")
    ]


@pytest.mark.parametrize(("first", "verdict"), [([0, 1, 2, 3], "Yes"), ([0, 1, 2, 4], "No evidence")])
def test_a_split_that_is_no_better_than_others_does_not_fire(analyse, first, verdict):
    """The second split has a clear gap, whose interval excludes zero, but many splits have as much."""
    label = np.arange(8) // 4
    acts = mg.planted(np.where(np.eye(8), 1, 0.7 * np.equal.outer(label, label)), d_model=48, noise=0.1)[0]
    groups = {"a": [f"c{i}" for i in first], "b": [f"c{i}" for i in range(8) if i not in first]}
    section = analyse(acts, groups=groups)
    assert section.results["group_test"]["low"] > 0
    assert headline(section, "groups").verdict.startswith(verdict)


@pytest.mark.parametrize(
    ("noise", "word", "verdict"), [(0.05, "", "Yes, and"), (0.05, " yes", "Yes, but"), (100.0, "", "No evidence")]
)
def test_accuracy_is_judged_against_the_words(analyse, noise, word, verdict):
    acts = mg.planted(0.0, 2, test_pairs=20, d_model=48, noise=noise)[0]
    frame = acts.stimuli.frame
    stimuli = mg.Stimuli(frame.assign(text=frame["text"] + np.where(frame["positive"], word, "")))
    assert headline(analyse(mg.Activations.from_tensor(acts.values, stimuli)), "read").verdict.startswith(verdict)


@pytest.mark.parametrize(("cosine", "verdict"), [(0.3, "Yes"), (1.0, "No evidence")])
def test_a_shared_axis_alone_is_no_replication(analyse, cosine, verdict):
    both = mg.planted(cosine, mg.data.FOUNDATIONS, test_pairs=32, noise=0.5)[0]
    second = mg.Stimuli(both.test.stimuli.frame.replace({"concept": {"care": "care_harm"}}))
    section = analyse(
        both.train, lambda s: mg.Activations.from_tensor(both.test.values, s), "replication", replication=second
    )
    assert section.headlines[0].verdict.startswith(verdict) and len(section.summary["concepts"]) == 6
    assert section.summary["corrected_different"].item() == pytest.approx(cosine, abs=0.06)
