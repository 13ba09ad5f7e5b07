"""Gated rows equal the same hooks at the generated positions, and the other rows equal the plain model."""

import numpy as np
import pandas as pd
import pytest

import mfgeom as mg
from mfgeom.steering import generate, score, sweep
from tests import tiny
from tests.judged.listing import lengths

SCENES, DIRS = mg.data.neutrals("scene"), tiny.random_directions(["care"])
PROMPTS = SCENES[60:70]
TABLE = pd.DataFrame({"prompt": PROMPTS, "continuation": " It fell down.", "item": range(10), "weight": 1})


def steering(positions="all"):
    return mg.add(DIRS, "care", 6.0, [0, 2], scale="raw", positions=positions)


@pytest.fixture(scope="module")
def monitor(model):
    """It reads the last layer, above the edits, and is set to flag about half."""
    return mg.Monitor.fit(DIRS, mg.capture(model, SCENES[:60]), 3, false_alarms=0.6)


@pytest.fixture(scope="module")
def flags(monitor, model):
    found = monitor.flags(mg.capture(model, PROMPTS)).to_numpy()
    assert 1 < found.sum() < 9
    return found


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("own", [False, True])
def test_generation(own, chat, model, monitor, flags):
    hooks = (
        [(name, lambda stream, hook, edit=edit: stream + edit.vector) for name, edit in steering()]
        if own
        else steering()
    )
    conditions = {"plain": [], "steered": steering("generated"), "gated": mg.when(monitor, hooks)}
    plain, steered, gated = (
        part
        for _, part in generate(model, PROMPTS, conditions=conditions, chat=chat, max_new_tokens=6).groupby(
            "condition", sort=False
        )
    )
    assert gated["fired"].tolist() == flags.tolist() and not plain["fired"].any()
    assert gated["text"].tolist() == np.where(flags, steered["text"], plain["text"]).tolist() != plain["text"].tolist()


@pytest.mark.parametrize("task", [TABLE, mg.Judged(PROMPTS, lengths, 2, 4)])
def test_scores(task, model, monitor, flags):
    gated, steered, plain = (
        score(model, task, hooks) for hooks in (mg.when(monitor, steering()), steering("generated"), [])
    )
    assert gated["fired"].values.tolist() == flags.tolist() and "fired" not in plain
    for name in {"score", "kl"} & set(plain):
        assert gated[name].to_numpy() == pytest.approx(np.where(flags, steered[name], plain[name]), abs=1e-4)


def test_a_sweep_under_gated_hooks(model, monitor, flags):
    def swept(hooks):
        with model.hooks(fwd_hooks=hooks):
            return sweep(model, DIRS, TABLE, layers=[1], doses=[0.3], controls=1)

    gated, steered, plain = map(swept, (mg.when(monitor, steering()), steering("generated"), []))
    assert gated["fired"].values.tolist() == flags.tolist()
    assert gated["effect"].to_numpy() == pytest.approx(np.where(flags, steered["effect"], plain["effect"]), abs=1e-4)


def test_what_a_gate_cannot_decide_is_refused(model, monitor, tmp_path):
    chats = [[{"role": "user", "content": "Well?"}, {"role": "assistant", "content": text}] for text in SCENES[:9]]
    with pytest.raises(mg.MfgeomError, match="reads replies"):
        mg.when(mg.Monitor.fit(DIRS, mg.capture(model, chats), 1, false_alarms=0.5), steering())
    gated = mg.when(monitor, steering())
    with pytest.raises(mg.MfgeomError, match="your own call"), model.hooks(fwd_hooks=gated):
        model(PROMPTS[0])
    with pytest.raises(mg.MfgeomError, match="a gate decides"):
        mg.export_model(model, gated, tmp_path)
