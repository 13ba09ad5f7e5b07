"""Exported models, as plain Transformers loads them."""

import pytest
import torch
import transformers as hf

import mfgeom as mg
from tests import tiny

DIRS, IDS = tiny.random_directions(["care"]), tiny.ids(tiny.TEXTS[0])
HOOKS = mg.add(DIRS, "care", 2.0, [1, 3], scale="raw")
SIZES = {**tiny.ARCHITECTURES["llama"][1], "head_dim": 8}
OTHERS = {"mistral": (hf.MistralConfig, SIZES), "qwen2": (hf.Qwen2Config, SIZES)}


def require_steered(exported, plain):
    edits = {layer: (2 * DIRS.values[layer, 0]).add for layer in (1, 3)}
    found, expected = tiny.forward(tiny.plain(exported), IDS)[0], tiny.forward(plain, IDS, edits)[0]
    assert (found - expected).abs().max() < 1e-4 and (found - tiny.forward(plain, IDS)[0]).abs().max() > 0.1


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "neox", "qwen3", *OTHERS])
def test_an_export_equals_the_hooks(architecture, tied, tmp_path):
    base = tiny.save(tmp_path / "base", OTHERS.get(architecture, architecture), tie_word_embeddings=tied)
    found, plain = mg.export_model(mg.load_model(base), HOOKS, tmp_path / "out"), tiny.plain(base)
    base.rename(tmp_path / "gone"), (tmp_path / "out").rename(tmp_path / "moved")
    require_steered(tmp_path / "moved", plain)
    assert found["error"] < 1e-4 and found["start_kl"] > 0
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "moved").chat_template == tiny.CHAT
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in (tmp_path / "moved").iterdir())


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_mfgeom_loads_it_too(architecture, model_of, tmp_path):
    mg.export_model(model_of(architecture), HOOKS, tmp_path)
    found = mg.steering.score(mg.load_model(tmp_path), tiny.TEXTS)["loss"]
    everywhere = mg.add(DIRS, "care", 2.0, [1, 3], scale="raw", spare_start=False)
    assert found.values == pytest.approx(
        mg.steering.score(model_of(architecture), tiny.TEXTS, everywhere)["loss"].values, abs=1e-4
    )


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_weights_that_are_in_no_folder_are_copied(architecture, tmp_path):
    plain = tiny.build(architecture, seed=5)
    model = mg.load_model(plain, tokenizer=tiny.tokenizer())
    if not hasattr(model, "original_model"):
        pytest.skip("TransformerLens 3.9 keeps no Transformers model")
    mg.export_model(model, HOOKS, tmp_path)
    require_steered(tmp_path, plain)


@pytest.mark.parametrize(
    ("architecture", "hooks", "reason"),
    [
        ("llama", mg.ablate(DIRS, "care", [1]), "differs from token to token"),
        ("llama", mg.noise(0.1, [1]), "differs from token to token"),
        ("llama", mg.add(DIRS, "care", 0.1, [1]), "differs from token to token"),
        ("llama", mg.add(DIRS, "care", 1, [1], scale="raw", positions="generated"), "all positions"),
        ("llama", mg.add(DIRS, "care", 1, [1], scale="raw", site="attn_out"), "no MLP writes"),
        ("llama", [("blocks.1.hook_resid_post", lambda stream, hook: stream)], "hook of your own"),
        ("gemma2", HOOKS, "a norm follows"),
        ("olmo2", HOOKS, "a norm follows"),
        ("olmoe", HOOKS, "experts"),
    ],
)
def test_what_cannot_be_baked_in_is_refused_and_leaves_nothing(architecture, hooks, reason, model_of, tmp_path):
    with pytest.raises(mg.MfgeomError, match=reason):
        mg.export_model(model_of(architecture), hooks, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_factor_after_the_mlp_is_caught_by_the_comparison(tmp_path):
    base = tiny.save(tmp_path / "base", (hf.GraniteConfig, tiny.ARCHITECTURES["llama"][1]), residual_multiplier=0.5)
    try:
        model = mg.load_model(base)
    except mg.MfgeomError:
        pytest.skip("TransformerLens 3.9 does not know Granite")
    with pytest.raises(mg.MfgeomError, match="differs from the hooks"):
        mg.export_model(model, HOOKS, tmp_path / "out")


def test_another_model_is_never_overwritten(model, folder, tmp_path):
    mg.export_model(model, HOOKS, tmp_path), mg.export_model(model, HOOKS, tmp_path)
    for target in (tmp_path, folder):
        before = {file: file.read_bytes() for file in target.iterdir()}
        with pytest.raises(mg.MfgeomError, match="never overwritten"):
            mg.export_model(model, HOOKS[:1], target)
        assert before == {file: file.read_bytes() for file in target.iterdir()}


def test_the_command_exports_vectors(cli, folder, tmp_path):
    mg.Vectors(2 * DIRS.values[[1, 3]], ("care",), (1, 3)).save(file := tmp_path / "vector.safetensors")
    assert "--model" in cli("export", file, tmp_path / "out")[2]
    assert (
        cli("export", file, tmp_path / "out", "--model", folder)[0] == cli("export", file, tmp_path / "v.gguf")[0] == 0
    )
    require_steered(tmp_path / "out", tiny.plain(folder))
    torch.testing.assert_close(mg.import_gguf(tmp_path / "v.gguf").norms, torch.tensor([2.0, 2.0]))
