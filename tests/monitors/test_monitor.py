"""Monitors on planted activations, whose true rate of false alarms is known."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import mfgeom as mg
from mfgeom.steering.monitors.thresholds import allowed_above, needed
from tests import rates

AXIS = mg.Directions.from_tensor(torch.eye(2)[:1].unsqueeze(0), ["risk"])


def planted(scores, lengths=None, **columns):
    lengths = np.full(len(scores), 8) if lengths is None else lengths
    texts = [str(number).ljust(length, "x") for number, length in enumerate(lengths)]
    stimuli = mg.Stimuli(pd.DataFrame({"text": texts, "positive": False, "split": "train", **columns}))
    return mg.Activations.from_tensor(np.stack([scores, 0 * scores], -1)[np.newaxis], stimuli)


@given(st.integers(0, 3000), st.sampled_from([0.001, 0.01, 0.05, 0.2]))
def test_the_threshold_is_the_lowest_order_statistic_that_is_safe(more, rate):
    count = needed(rate) + more
    above = allowed_above(count, rate)
    # The share of the distribution above the k-th highest of n draws follows Beta(k, n + 1 - k).
    assert stats.beta.sf(rate, above + 1, count - above) <= 0.05 < stats.beta.sf(rate, above + 2, count - above - 1)
    assert allowed_above(needed(rate) - 1, rate) == -1


def test_the_true_rate_is_seldom_above_the_stated_one():
    monitors = [
        mg.Monitor.fit(AXIS, planted(np.random.default_rng(n).normal(size=150)), 0, false_alarms=0.05)
        for n in range(100)
    ]
    true_rates = stats.norm.sf([monitor.threshold for monitor in monitors])
    assert rates.at_most(true_rates > 0.05, 0.05) and np.median(true_rates) > 0.01


def test_too_few_negatives_are_refused_and_a_group_counts_once():
    scores = np.random.default_rng(0).normal(size=598)
    assert len(mg.Monitor.fit(AXIS, planted(scores[:299]), 0).negatives) == 299
    for acts in (planted(scores[:298]), planted(scores[:596], group=np.arange(596) // 2)):
        with pytest.raises(mg.MfgeomError, match="needs 299 negatives, and there are 298"):
            mg.Monitor.fit(AXIS, acts, 0)


def test_texts_that_fitted_the_direction_and_its_positives_do_not_count(acts, dirs):
    with pytest.raises(mg.MfgeomError, match="there are 48 that count"):
        mg.Monitor.fit(dirs, acts, 2, "care", 0.05)
    care = acts.test.select(acts.test.stimuli.of_concepts("care"))
    expected = mg.project(dirs.select("care", 2), care).squeeze()[~care.stimuli.frame["positive"].to_numpy()]
    assert mg.Monitor.fit(dirs, care, 2, "care", 0.5).negatives == pytest.approx(np.sort(expected))


def test_short_texts_are_flagged_no_more_often():
    def texts(count, seed):
        rng = np.random.default_rng(seed)
        lengths = np.exp(rng.uniform(np.log(6), np.log(600), count)).astype(int)
        return planted(1 + 0.3 * np.log(lengths) + rng.normal(size=count) * 5 / lengths**0.5, lengths)

    flags = mg.Monitor.fit(AXIS, texts(1500, 0), 0, false_alarms=0.05).flags(texts(6000, 1))
    by_tenth = flags.to_series().groupby(pd.qcut(flags["length"], 10, labels=False)).mean()
    assert 0.02 < flags.mean() < 0.05 and by_tenth.max() < 0.09


def test_a_window_finds_what_the_mean_misses_and_shows_where():
    def tokens(values):
        frame = pd.DataFrame(np.ndindex(values.shape), columns=["row", "position"])
        frame = frame.assign(
            text=frame["row"].astype(str), group=frame["row"], token=frame["position"].map(" {}".format)
        )
        acts = np.stack([values.ravel(), 0 * values.ravel()], -1)[np.newaxis]
        return mg.Activations.from_tensor(acts, mg.Stimuli(frame.assign(positive=False, split="train")))

    noise = np.random.default_rng(0).normal(size=(61, 1000))
    noise[0] -= noise[0].mean()
    noise[0, 500:504] += 5
    flags = [
        mg.Monitor.fit(AXIS, tokens(noise[1:]), 0, None, 0.05, size).flags(tokens(noise[:1])) for size in (None, 4)
    ]
    assert [own.item() for own in flags] == [False, True]
    assert [flags[1][name].item() for name in ("start", "stop", "tokens")] == [500, 504, " 500 501 502 503"]
    with pytest.raises(mg.MfgeomError, match="A window needs every token"):
        mg.Monitor.fit(AXIS, planted(noise[0]), 0, window=4)


def test_p_is_the_share_of_negatives_that_score_as_high():
    monitor = mg.Monitor.fit(AXIS, planted(np.arange(59.0)), 0, false_alarms=0.05)
    new = planted(np.array([-1, 57, 58, 58.5]))
    assert monitor.p(new).values.tolist() == [1, 3 / 60, 2 / 60, 1 / 60]
    assert monitor.flags(new).values.tolist() == [False, False, False, True]


def test_texts_that_were_read_otherwise_are_refused(model, dirs):
    monitor = mg.Monitor.fit(dirs, mg.capture(model, mg.data.neutrals("scene")), 2, "care", 0.05)
    for config in (mg.HookConfig(clip=False), mg.HookConfig(chat_template=True), mg.HookConfig(positions="-1")):
        with pytest.raises(mg.MfgeomError, match="Capture both alike"):
            monitor.flags(mg.capture(model, "Rain fell.", config))
    other = replace(monitor.dirs.provenance, revision="other")
    with pytest.raises(mg.MfgeomError, match="another model"):
        monitor.flags(replace(mg.capture(model, "Rain fell."), provenance=other))


def test_a_stored_monitor_of_version_1_opens():
    monitor = mg.Monitor.load(Path(__file__).parents[1] / "stored" / "v1" / "monitor.safetensors")
    assert (monitor.dirs.concepts, monitor.false_alarms, monitor.window, monitor.threshold) == (("risk",), 0.5, None, 4)
    assert monitor.flags(planted(np.array([8.0, 10.0]))).values.tolist() == [False, True]


@pytest.mark.parametrize("window", [None, 3])
def test_the_command_flags_a_file_in_batches_as_python_does(window, cli, model, folder, dirs, tmp_path, monkeypatch):
    chats = [
        [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": text}]
        for text in mg.data.neutrals("scene")
    ]
    acts = mg.capture(model, chats, mg.HookConfig(pooling="none" if window else "mean"))
    monitor = mg.Monitor.fit(dirs, acts, 2, "care", 0.3, window)
    monitor.save(tmp_path / "monitor.safetensors")
    pd.DataFrame({"id": range(120), "messages": chats}).to_json(tmp_path / "chats.jsonl", orient="records", lines=True)
    monkeypatch.setattr("mfgeom.steering.monitors.gates.AT_ONCE", 2000)
    files = tmp_path / "monitor.safetensors", tmp_path / "chats.jsonl"
    assert cli("flag", *files, "--model", folder, "--out", tmp_path / "flags.csv")[0] == 0
    table = pd.read_csv(tmp_path / "flags.csv")
    assert table["id"].tolist() == list(range(120)) and ("tokens" in table) == bool(window)
    assert table["score"].to_numpy() == pytest.approx(monitor.flags(acts)["score"].to_numpy(), abs=1e-3)
    assert 5 < table["flagged"].sum() < 36 and "overwritten" in cli("flag", *files, "--out", files[1])[2]
