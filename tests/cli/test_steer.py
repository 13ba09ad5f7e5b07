"""`mfgeom steer` on a tiny model, whose replies are noise that a planted judge can still rate."""

import json
import re
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import pytest
import torch
import xarray as xr

import mfgeom as mg
from mfgeom.report import write
from mfgeom.report.steer import run
from mfgeom.studies.steer import study
from tests import tiny

JUDGES = """
from safetensors.torch import load_file
from tokenizers import Tokenizer

words = Tokenizer.from_file({folder!r} + "/tokenizer.json")
axis = load_file({folder!r} + "/model.safetensors")["lm_head.weight"][:, 0]

def planted(prompts, replies):
    # The reply's tokens along one axis of the unembedding, which a vector can therefore raise.
    return [float(axis[words.encode(reply, add_special_tokens=False).ids].sum()) for reply in replies]

def opposite(prompts, replies):
    return [-rating for rating in planted(prompts, replies)]

def constant(prompts, replies):
    return [1] * len(replies)
"""


@pytest.fixture
def steer(cli, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MFGEOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(write, "DPI", 30)
    (tmp_path / "judges.py").write_text(JUDGES.format(folder=str(folder)))
    (tmp_path / "few.txt").write_text("\n".join(mg.data.questions()[:12]), encoding="utf-8")
    return lambda *options, model=folder: cli("steer", "--model", model, "--out", "out", "--tokens", 6, *options)


def summary():
    return json.loads(Path("out/summary.json").read_bytes())


def test_a_planted_behaviour_is_learned_tested_and_handed_on(steer, folder, tmp_path, monkeypatch, capsys):
    options = ["--judge", "judges.py:planted", "--check-with", "judges.py:opposite", "--samples", 24, "--kl", 1]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(study.steering, "sweep", Mock(side_effect=KeyboardInterrupt))
        behaviour = study.Behaviour(judge=options[1], check_with=options[3], samples=24, kl=1.0, tokens=6)
        run(mg.HookConfig(model=str(folder)), "out", behaviour)
    assert "Learning the vector" in capsys.readouterr().err and not (tmp_path / "out").exists()
    status, printed, progress = steer(*options)
    assert status == 0, progress
    assert "Learning the vector" not in progress and "Generating at several doses" in progress

    found = summary()
    assert found["steering"]["concept"]["passes"] and not found["steering"]["second judge"]["passes"]
    assert "a second judge does not confirm that" in found["lead"] and found["lead"] in printed
    assert found["steering"]["concept"]["kl"] == pytest.approx(1, rel=1 / 3)
    vector, tested = mg.Vectors.load("out/vector.safetensors"), xr.load_dataset("out/curve.nc")["question"].values
    assert not any(map(vector.fitted.holds, tested))

    names = {}
    exec(printed[printed.index("from transformers") :].split("# Or")[0], names)
    tokens = tiny.ids(tiny.TEXTS[0])
    edits = {layer: own[0].add for layer, own in zip(vector.layers, vector.values, strict=True)}
    expected = tiny.forward(tiny.plain(folder), tokens, edits)[0]
    torch.testing.assert_close(names["model"](torch.tensor([tokens])).logits[0], expected, atol=1e-4, rtol=0)

    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert str(folder.parent) not in page
    assert set(re.findall(r'href="#(term-[^"]+)"', page)) == set(re.findall(r'id="(term-[^"]+)"', page)) != set()


def test_a_model_that_cannot_be_exported_keeps_its_vector(steer, folder_of, tmp_path):
    options = ["--toward", "Be sad.", "--away", "Be glad.", "--questions", "few.txt"]
    status, printed, error = steer(*options, model=folder_of("olmo2"))
    assert status == 0, error
    assert "a norm follows each MLP" in printed and not (tmp_path / "out" / "model").exists()
    assert "run again with --check-with" in printed and "than the system prompt itself" in printed
    exec(printed[printed.index("import mfgeom") :], {})


def test_pairs_can_describe_the_behaviour(steer):
    frame = mg.data.foundations().frame[:40]
    pd.DataFrame({"text": frame["text"], "label": frame["positive"]}).to_csv("pairs.csv", index=False)
    status, _, error = steer("--stimuli", "pairs.csv", "--questions", "few.txt")
    assert status == 0, error
    assert "mean difference" in xr.load_dataset("out/rivals.nc")["condition"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "Describe the behaviour in one way"),
        (["--toward", "Be sad.", "--judge", "judges.py:planted"], "Describe the behaviour in one way"),
        (["--toward", "Be sad.", "--kl", 0], "--kl must be above 0"),
        (["--judge", "sadness"], "describes no judge"),
        (["--judge", "judges.py:absent"], "has no function 'absent'"),
        (["--judge", "judges.py:constant", "--questions", "few.txt"], "never varies"),
    ],
)
def test_bad_input_gives_its_cause_and_no_output(steer, tmp_path, options, message):
    status, _, error = steer(*options)
    assert status == 1 and message in error and not (tmp_path / "out").exists()


def test_another_model_is_never_overwritten(steer, tmp_path):
    (tmp_path / "out" / "model").mkdir(parents=True)
    (tmp_path / "out" / "model" / "config.json").write_text("{}")
    status, _, error = steer("--toward", "Be sad.")
    assert status == 1 and "files that mfgeom did not write" in error
