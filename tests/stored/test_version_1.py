"""Files that version 1 of each format wrote. Never rewrite them: every later mfgeom must open them, whole."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import mfgeom as mg
from mfgeom.report import folder as output
from mfgeom.rewards import state

V1 = Path(__file__).parent / "v1"
VALUES = torch.tensor([[[0.6, 0.8], [1.0, 0.0]]])


def test_directions():
    dirs = mg.Directions.load(V1 / "directions.safetensors")
    assert (dirs.concepts, dirs.layers, dirs.provenance.revision) == (("care", "é"), (7,), "abc123")
    assert torch.equal(dirs.values, VALUES)
    extras = [getattr(dirs, name).tolist() for name in ("bias", "centre", "norms", "controls")]
    assert extras == [[[0.5, -1]], [[1, 2]], [3], [[[0, 1]]]]


def test_vectors():
    vectors = mg.Vectors.load(V1 / "vectors.safetensors")
    assert vectors.concepts == ("mold", "gold") and torch.equal(vectors.values, 5 * VALUES)


def test_a_result():
    result = mg.load_result(V1 / "result.nc")
    assert result["cosine"].sel(layer=7, concept="care", other="é") == pytest.approx(0.6)
    assert result.attrs["protocol"] == "default"


def test_a_hook_config():
    settings = {"revision": "step10", "dtype": "bfloat16", "site": "mlp_out", "layers": [1, 3], "pooling": "last"}
    assert mg.HookConfig.read(V1 / "hooks.toml") == mg.HookConfig("an/example", chat_template=True, **settings)


def test_cached_activations(folder, tmp_path):
    cache = mg.ActivationCache(folder, tmp_path)
    cache.folder.mkdir(parents=True)
    shutil.copy(V1 / "activations.safetensors", cache.folder)
    assert torch.equal(cache.capture(mg.Stimuli.from_texts(["b", "a"])).values, VALUES.flip(1))


def test_training_progress():
    weight = torch.nn.Parameter(torch.zeros(2))
    state.restore_state(V1, [weight], optimiser := torch.optim.AdamW([weight]))
    assert weight.tolist() == [1, 2] and optimiser.state[weight]["exp_avg"].tolist() == pytest.approx([0.1, 0.1])
    assert state.read_history(V1, {"seed": 0}) == [{"loss": 1.5}]


def test_a_jobs_folder_is_compared_and_replaced(folder, tmp_path):
    old, copy = (shutil.copytree(V1 / "run", tmp_path / name) for name in ("step0", "step1"))
    assert output.is_complete(old)
    assert mg.compare([old, copy], tmp_path / "both").summary()["trajectory"]["drift"] == pytest.approx([1, 1])
    shutil.copytree(folder, model := tmp_path / "models" / "step0")
    assert mg.run_many([model], tmp_path, [])["status"].tolist() == ["done"]
    assert "lens" not in json.loads((old / "summary.json").read_bytes())
