"""Files that version 1 of each format wrote. Never rewrite them: every later mfgeom must open them, whole."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import mfgeom as mg
from mfgeom.models.info import info_of
from mfgeom.report import folder as output
from mfgeom.rewards.training import state
from tests import tiny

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


def test_directions_still_add_ablate_and_sweep(tmp_path):
    """They are two wide at layer 7, and carry no lengths and one set of controls for all concepts."""
    sizes = {"hidden_size": 2, "num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 8}
    model = mg.load_model(tiny.save(tmp_path, **sizes), device="cpu")
    info_of(model).weights.name = "abc123"
    dirs, tokens = mg.Directions.load(V1 / "directions.safetensors"), mg.HookConfig(pooling="none", layers=[7])
    clean = mg.capture(model, tiny.TEXTS[0], tokens).values
    with model.hooks(fwd_hooks=mg.add(dirs, "care", 0.5)):
        torch.testing.assert_close(mg.capture(model, tiny.TEXTS[0], tokens).values, clean + 1.5 * VALUES[0, 0])
    with model.hooks(fwd_hooks=mg.ablate(dirs, "é")):
        assert mg.capture(model, tiny.TEXTS[0], tokens).values[..., 0].numpy() == pytest.approx(1, abs=1e-5)
    prompts = mg.data.prompts()[:6]
    swept = mg.steering.sweep(model, dirs, prompts, doses=[-1e-3, 1e-3], controls=1)
    slopes = mg.steering.slopes(model, dirs, prompts, controls=3)["effect"].to_numpy()
    assert swept["null_effect"].notnull().all() and abs(slopes).max() > 0.1
    assert swept["effect"].diff("dose").squeeze("dose").to_numpy() / 2e-3 == pytest.approx(slopes, abs=0.01, rel=0.01)
    assert mg.steering.sweep(model, dirs, prompts, "ablate", controls=1)["effect"].notnull().all()


def test_cached_activations_are_computed_again(folder, model, tmp_path):
    """Hooks or edited weights may have poisoned them."""
    cache = mg.ActivationCache(folder, tmp_path)
    cache.folder.mkdir(parents=True)
    shutil.copy(V1 / "activations.safetensors", cache.folder)
    torch.testing.assert_close(cache.capture(["b", "a"]).values, mg.capture(model, ["b", "a"]).values)


def test_a_sweeps_progress_is_computed_again(model, dirs, tmp_path):
    """Version 1 had the same tensors, with no checksum and whatever the weights were."""
    options = {"layers": [1], "controls": 0, "checkpoint": tmp_path}
    expected = mg.steering.sweep(model, dirs, mg.data.prompts()[:6], **options)["effect"]
    (file,) = tmp_path.iterdir()
    poisoned = {name: values + 1 for name, values in load_file(file).items()}
    save_file(poisoned, file, {"format": "mfgeom.progress", "format_version": "1", "header": "{}"})
    assert mg.steering.sweep(model, dirs, mg.data.prompts()[:6], **options)["effect"].equals(expected)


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
