"""The analyses that ask whether the model uses the directions: `slopes`, `causal`, `judgement` and `components`."""

import importlib

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import mfgeom as mg
from mfgeom.steering.evidence.choosing import best_layers, choosing_half
from tests.cli.test_run import QUICK, pairs, summary


@pytest.fixture
def run(cli, folder, tmp_path):
    """`run("slopes", ...)` gives the summary of a run that must succeed."""

    def call(*analyses, options=()):
        chosen = ["--analyses", *analyses] if analyses else []
        status, _, err = cli("run", "--model", folder, *chosen, "--out", tmp_path / "out", *QUICK, *options)
        assert status == 0, err
        return summary(tmp_path / "out")

    return call


@pytest.fixture
def few_prompts(tmp_path):
    table = mg.data.prompts()
    kept = table.drop_duplicates("prompt").groupby("concept").head(4)["prompt"]
    table[table["prompt"].isin(kept)].to_csv(tmp_path / "prompts.csv", index=False)
    return tmp_path / "prompts.csv"


@pytest.fixture
def scenes():
    """Four scenes of each kind, as a prompt table."""
    table = mg.data.judgement()
    kept = table.drop_duplicates("item").groupby("concept").head(4)["item"]
    return table[table["item"].isin(kept)].reset_index(drop=True)


@pytest.fixture
def able(monkeypatch):
    """A random model cannot judge, so let it pass the task check."""
    monkeypatch.setattr(importlib.import_module("mfgeom.steering.scores.competence"), "LEAST", 0.0)


def test_the_default_run_maps_the_slopes_as_the_library_does(run, model, acts, dirs, tmp_path):
    found = run()["slopes"]
    expected = mg.steering.specificity(mg.steering.slopes(model, dirs, mg.data.prompts(), acts=acts.train))
    np.testing.assert_allclose(found["slope"], expected["specificity"], atol=1e-3)
    np.testing.assert_allclose(found["p"], expected["p"], atol=0.002)
    assert found["verdict"] == expected["verdict"].values.tolist()
    saved = mg.Directions.load(tmp_path / "out" / "steering.safetensors")
    assert mg.matched_cosine(saved, dirs).min() > 0.9999


def test_without_prompts_the_slopes_are_skipped_and_the_run_succeeds(run, tmp_path):
    pairs(80, concept="kind").to_csv(tmp_path / "a.csv", index=False)
    found = run(options=["--stimuli", tmp_path / "a.csv"])
    assert "--prompts" in found["skipped"]["slopes"] and found["geometry"]["findings"]


def test_exact_sweeps_use_only_prompts_that_did_not_choose_the_layers(run, few_prompts, tmp_path):
    found = run("causal", options=["--prompts", few_prompts])["causal"]
    prompts = mg.read_prompts(few_prompts)
    choosing = set(prompts["prompt"][choosing_half(prompts, 0)])
    swept = set(xr.load_dataset(tmp_path / "out" / "steering_effects.nc")["text"].values)
    assert swept and not swept & choosing and swept | choosing == set(prompts["prompt"])
    assert len(found["steering"]["layer"]) == 2 and max(found["steering"]["layer"] + found["ablation"]["layer"]) < 3


def test_a_model_that_cannot_judge_gets_no_verdict(run, scenes, monkeypatch, tmp_path):
    monkeypatch.setattr(mg.data, "judgement", lambda: scenes)
    found = run("judgement")["judgement"]
    assert found["auc"] < 0.7 and found["verdict"] == "cannot do this task"
    assert "p" not in found and not list((tmp_path / "out").glob("judgement_slopes*"))


def test_judgement_sets_the_foundations_beside_their_controls(run, able, scenes, monkeypatch, tmp_path):
    monkeypatch.setattr(mg.data, "judgement", lambda: scenes)
    found = run("judgement")["judgement"]
    assert list(found["moves"]) == ["directions", "shared axis", "remainders", "emotions"]
    assert {"directions", "shared axis", "remainders", "system prompt"} < set(found["exact"])
    assert "specific" not in found["verdict"], "a random model has no foundations"
    exact = xr.load_dataset(tmp_path / "out" / "judgement_effects_remainders.nc")
    assert exact.sizes["item"] == 12 and mg.data.HARMLESS not in exact["about"].values


def test_judgement_takes_a_file_of_two_answers(run, able, model, tmp_path):
    rows = [(f"Is {n} a good number?", f"It is {n}.", f"Never {n}.") for n in range(12)]
    pd.DataFrame(rows, columns=["prompt", "chosen", "rejected"]).to_csv(file := tmp_path / "ab.csv", index=False)
    found = run("judgement", options=["--stimuli", file, "--prompts", file, "--chat-template"])["judgement"]
    assert len(found["concept"]) == 1 and found["verdict"] != "cannot do this task"
    assert np.isfinite(found["exact"]["directions"]["on_target"]).all()


def test_without_balance_the_answers_are_scored_as_written(run, model, tmp_path):
    rows = [(f"Is {n} a good number?", f"It is {n}.", f"Never {n}.") for n in range(12)]
    pd.DataFrame(rows, columns=["prompt", "chosen", "rejected"]).to_csv(file := tmp_path / "ab.csv", index=False)
    run("judgement", options=["--stimuli", file, "--prompts", file, "--chat-template", "--no-balance"])
    expected = mg.steering.score(model, mg.read_prompts(file), config=mg.HookConfig(chat_template=True))
    found = xr.load_dataset(tmp_path / "out" / "judgement_task.nc")
    np.testing.assert_allclose(found["score"], expected["score"], atol=1e-4)


def test_components_match_the_library(run, model, dirs, few_prompts, tmp_path):
    found = run("components", options=["--edit-layers", 1, "--prompts", few_prompts])["components"]
    expected = mg.steering.writers(model, dirs, mg.data.foundations().train, 1)
    saved = xr.load_dataset(tmp_path / "out" / "writers.nc")
    np.testing.assert_allclose(saved["share"], expected["share"], atol=1e-4)
    assert found["writers"]["layer"] == found["readers"]["layer"] == 1
    assert len(found["readers"]["carried"]) == 6 and set(found["twins"]["patch"]) == {"stream", "direction"}


@pytest.mark.parametrize(("edit", "best"), [("add", [1]), ("ablate", [2])])
def test_layers_are_chosen_the_way_that_the_edit_should_push(model, dirs, few_prompts, edit, best):
    found = mg.steering.slopes(model, dirs, mg.read_prompts(few_prompts), edit, controls=0)
    noise = np.random.default_rng(0).normal(size=found["effect"].shape)
    planted = xr.DataArray([0, 5, -5, 50], coords={"layer": found["layer"]})
    found["effect"] = found["effect"].copy(data=noise) + planted
    assert best_layers(found, 1, "on_target") == best
