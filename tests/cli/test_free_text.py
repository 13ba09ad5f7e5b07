"""The analyses `behaviour` and `monitor` report what the library computes."""

import json
from unittest.mock import Mock

import pandas as pd
import pytest
import xarray as xr

import mfgeom as mg
from mfgeom.report import write
from mfgeom.studies import behaviour
from mfgeom.studies.study import VALUES, Study


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(write, "DPI", 30)


def test_behaviour_matches_the_library_and_confirms_on_other_prompts(cli, folder, model, tmp_path, monkeypatch):
    monkeypatch.setattr(behaviour, "TOKENS", 5)
    source = "def size(_, replies):\n    return map(len, replies)\n\ndef twice(_, replies):\n"
    (tmp_path / "judges.py").write_text(source + "    return [2 * len(reply) for reply in replies]\n")
    asked = mg.data.questions()[:12]
    (tmp_path / "asked.txt").write_text("\n".join(asked), encoding="utf-8")
    mg.data.foundations().frame[:80][["text", "positive"]].to_csv("pairs.csv", index=False)
    options = ["--judge", "judges.py:size", "--check-with", "judges.py:twice", "--questions", "asked.txt"]
    status, _, error = cli("run", "--model", folder, "--stimuli", "pairs.csv", "--analyses", "behaviour", *options)
    assert status == 0, error

    dirs = mg.Directions.load("mfgeom-report/steering.safetensors")
    task = mg.Judged([own for own in asked if own not in asked[2::3]], lambda _, replies: map(len, replies), 4, 5)
    expected = mg.steering.slopes(model, dirs, task, controls=0, config=mg.HookConfig(chat_template=True))
    first, second = (xr.load_dataset(f"mfgeom-report/{name}.nc") for name in ("behaviour", "behaviour_second"))
    assert first["on_target"].values == pytest.approx(expected["effect"].mean("item").values, rel=1e-3)
    assert second["on_target"].values == pytest.approx(2 * first["on_target"].values, rel=1e-3)
    assert set(xr.load_dataset("mfgeom-report/behaviour_effects_1.nc")["question"].values) == set(asked[2::3])
    summary = json.loads((tmp_path / "mfgeom-report" / "summary.json").read_bytes())
    assert summary["behaviour"]["judges_agreement"]["concept"] == pytest.approx(1)


def test_the_foundations_personas_differ_from_their_opposite_only_in_the_value(model, monkeypatch):
    """Otherwise they rate the words that they share: on SmolLM2-1.7B-Instruct they then correlate at 0.99."""
    monkeypatch.setattr(behaviour.judges, "persona", lambda model, toward, away=None: Mock(prompts=(toward, away)))
    study = Mock(Study, cache=Mock(model=model), foundations={name: name for name in VALUES})
    prompts = {name: judge.prompts for name, judge in behaviour._judges(study, None).items()}
    assert len({away for _, away in prompts.values()}) == 1
    assert all(toward.replace(VALUES[name], "what is right") == away for name, (toward, away) in prompts.items())


@pytest.mark.parametrize("window", [None, 4])
def test_the_saved_monitor_has_the_recall_that_is_reported(cli, folder, tmp_path, window):
    frame = mg.data.foundations().frame.drop(columns="concept")[["text", "positive", "split"]]
    frame.to_csv("pairs.csv", index=False)
    negatives = [(text, kind) for kind in ("scene", "fact") for text in mg.data.neutrals(kind)]
    pd.DataFrame(negatives, columns=["text", "kind"]).to_csv("negatives.csv", index=False)
    options = ["--stimuli", "pairs.csv", "--negatives", "negatives.csv", *["--window", window] * bool(window)]
    status, _, error = cli("run", "--model", folder, "--analyses", "monitor", *options)
    assert status == 0, error

    frame.query("positive and split == 'test'")[["text"]].to_csv("positives.csv", index=False)
    assert cli("flag", "mfgeom-report/monitor.safetensors", "positives.csv", "--model", folder)[0] == 0
    found = json.loads((tmp_path / "mfgeom-report" / "summary.json").read_bytes())["monitor"]
    assert found["false_alarms"] == 0.05 and found["recall"] == [
        pytest.approx(pd.read_csv("flags.csv")["flagged"].mean())
    ]
    page = (tmp_path / "mfgeom-report" / "report.html").read_text(encoding="utf-8")
    assert all(words in page for words in ("Other kinds of text are not covered", "by kind", "shortest third"))
