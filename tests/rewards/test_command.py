"""`mfgeom rewards` from end to end on tiny models."""

import json
import re

import pytest
import xarray as xr

import mfgeom as mg
from mfgeom import rewards
from mfgeom.report import write
from mfgeom.rewards.training import state
from mfgeom.studies.rewards import ANALYSES
from tests import tiny

SHORT = ["--glyphs", "letters", "--size", 11, "--trajectories", 16, "--bootstrap", 20, "--judge", "none"]
CONTROLS = ["naive", "change", "unrewarded", "change from unrewarded"]


def test_a_tiny_model_learns_the_maze_and_is_reported(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(write, "DPI", 40)
    naive = tiny.save(tmp_path / "naive", initializer_range=0.1, num_hidden_layers=3)
    wording = ["--turn-wording", "{neighbours}", "--neighbour-wording", "{letter}{glyph}"]
    training = ["--full", "--steps", 30, "--mazes", 16, "--learning-rate", 2e-3, "--gold-ratio", 0.5]
    out = tmp_path / "out"
    assert (
        cli("rewards", "--model", naive, "--out", out, "--turns", 1, "--episodes", 100, *wording, *training, *SHORT)[0]
        == 0
    )
    summary = json.loads((out / "summary.json").read_text())
    assert summary["behaviour"]["passed"] and summary["behaviour"]["gold_taken"][1] < 0.7
    assert summary["geometry"]["models"] == ["trained", *CONTROLS] and not summary["skipped"]
    assert state.steps_done(out / "unrewarded") == state.steps_done(out) > 30
    assert summary["behaviour"]["gold_taken"][2] < 0.7
    assert summary["geometry"]["one_vs_rest_cosine"][0][0] is None
    assert summary["causal"]["confidence"] == "cannot do this task" and not (out / "causal_confidence.nc").exists()
    assert "Reward vectors in naive" in (out / "report.html").read_text(encoding="utf-8")
    assert len(list((out / "figures").glob("*.pdf"))) == 9


def test_a_model_that_fails_the_check_is_never_called_trained(cli, naive, tmp_path, monkeypatch):
    monkeypatch.setattr(write, "_draw", lambda figure, folder: "")
    command = ["rewards", "--out", tmp_path, "--turns", 2, "--episodes", 8, *SHORT]
    status, _, error = cli(*command, "--model", naive, "--steps", 2)
    assert status == 1 and "failed the behaviour check at the limit of 6 steps" in error
    assert "--allow-failed" in error and not (tmp_path / "unrewarded").exists()
    assert not (tmp_path / "report.html").exists()

    stories = tmp_path / "stories.csv"
    stories.write_text("emotion,text\nproud,I won.\nsad,I lost.\nafraid,I ran.\nhiraeth,I left home.\n")
    monkeypatch.setattr("mfgeom.rewards.causal.LEAST", 0.0)
    own = ["--trained", tmp_path / "checkpoint", "--stories", stories]
    (tmp_path / "judge.py").write_text("def size(_, replies):\n    return map(len, replies)\n")
    monkeypatch.setattr("mfgeom.studies.rewards.causal.PROMPTS", 8)
    monkeypatch.setattr("mfgeom.studies.rewards.causal.TOKENS", 4)
    status, printed, _ = cli(*command[:-1], f"{tmp_path / 'judge.py'}:size", *own, "--allow-failed")
    page = re.sub(r'src="[^"]*"', "", (tmp_path / "report.html").read_text(encoding="utf-8"))
    summary = (tmp_path / "summary.json").read_text()
    assert "(n = 3)" in page and "model-labelled" in page
    assert status == 0 and "FAILED" in printed and "FAILED" in page
    assert not re.search(r"\btrained\b", printed + page + summary, re.I)
    assert not json.loads(summary)["skipped"] and json.loads(summary)["behaviour"]["passed"] is False

    assert json.loads(summary)["causal"]["moves"]["gold"] == "untested: too few draws"
    assert xr.load_dataset(tmp_path / "causal_sentiment.nc")["exact"].notnull().all()

    result = xr.load_dataset(tmp_path / "geometry.nc")
    assert result["model"].to_numpy().tolist() == ["failed check", "naive", "change"] and result.sizes["draw"] == 20
    again = rewards.geometry(mg.Vectors.load(tmp_path / "vectors" / "naive_class_means.safetensors"))
    assert again["one_vs_rest_cosine"].equals(result["cosine"].sel(model="naive", measure="one_vs_rest", drop=True))
    reward, control = (mg.Vectors.load(tmp_path / "vectors" / f"{name}.safetensors") for name in ("reward", "control"))
    xr.testing.assert_allclose(control.lengths()[1:], reward.lengths()[1:])
    assert mg.Directions.load(tmp_path / "directions.safetensors").concepts == ("mold", "gold")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 16}, r"differ in width \(d_model\): 16 and 32"),
        ({"num_hidden_layers": 2}, "differ in depth"),
        ({"words": "more"}, "different tokenizers"),
        ({"words": "plain"}, "different chat templates"),
        ({}, "same weights"),
    ],
)
def test_checkpoints_that_cannot_be_compared(cli, folder, tmp_path, changes, message):
    if "words" in changes:
        words = tiny.tokenizer(chat=None if changes["words"] == "plain" else tiny.CHAT)
        words.add_tokens(["<new>"] * (changes["words"] == "more"))
        changes = {"words": words}
    other = tiny.save(tmp_path / "other", **changes)
    status, _, error = cli("rewards", "--trained", other, "--naive", folder, "--out", tmp_path / "out", *SHORT)
    assert status == 1 and re.search(message, error)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--trajectories", 0], "class is empty"),
        (["--trained", "elsewhere", "--steps", 3], "do not apply"),
        (["--steps", 9, "--max-steps", 8], "at least the recipe's 9 steps"),
        (["--full", "--rank", 4], "Leave one out"),
        (["--method", "grpo", "--rollouts", 1], "at least 2"),
        (["--turn-wording", "Move?"], "cannot describe"),
        (["--story-model", "a", "--stories", "b.csv"], "Use one way"),
        (["--dtype", "float16"], "Train in float32"),
        (["--turns", 9], "longer than the model's context"),
    ],
)
def test_bad_options(cli, folder, tmp_path, options, message):
    status, _, error = cli("rewards", "--model", folder, "--out", tmp_path, *options)
    assert status == 1 and message in error and not any(tmp_path.iterdir())


def test_a_full_checkpoint_needs_its_naive_model(cli, folder, tmp_path):
    assert "--trained needs --naive" in cli("rewards", "--trained", folder, "--out", tmp_path)[2]


def test_a_control_of_one_s_own_replaces_the_one_that_a_run_makes(cli, naive, maze, tmp_path, monkeypatch):
    monkeypatch.setattr(write, "_draw", lambda figure, folder: "")
    monkeypatch.setattr("mfgeom.report.rewards.ANALYSES", {"behaviour": ANALYSES["behaviour"]})
    monkeypatch.setattr("mfgeom.report.rewards._save_vectors", lambda *_: None)
    own = rewards.train(naive, tmp_path / "own", maze, rewards.Recipe(steps=1).control())[0].adapter
    command = ["rewards", "--model", naive, "--out", tmp_path / "out", "--turns", 2, "--episodes", 2, *SHORT]
    command += ["--steps", 1, "--max-steps", 1, "--allow-failed"]
    for options, models in ((["--no-control"], ["naive"]), (["--unrewarded", own], ["naive", "unrewarded"])):
        assert cli(*command, *options)[0] == 0 and not (tmp_path / "out" / "unrewarded").exists()
        assert json.loads((tmp_path / "out" / "summary.json").read_text())["behaviour"]["models"][1:] == models
