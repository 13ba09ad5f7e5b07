"""Models that the user loaded, multimodal ones, and models that do not fit in memory."""

import shutil
import subprocess

import pytest
import torch
import transformers as hf

import mfgeom as mg
from mfgeom.models.identity.source import resolve_device
from mfgeom.models.info import info_of, is_legacy
from mfgeom.models.loading import pretrained
from tests import tiny
from tests.hooks.test_load import own_instance
from tests.tiny import TEXTS

bridge_only = pytest.mark.skipif(is_legacy(), reason="needs TransformerLens 4")
TOKENS = torch.tensor([tiny.ids(TEXTS[0])])


def taken(module):
    return mg.load_model(module, tokenizer=tiny.tokenizer())


@pytest.mark.parametrize("name", ["llama", "gpt2", "neox"])
def test_a_transformers_model_is_taken_and_left_as_it_was(folder_of, model_of, tmp_path, name):
    module = hf.AutoModelForCausalLM.from_pretrained(folder_of(name)).train()

    def state():
        return repr(module), list(module.state_dict()), module.config.to_dict(), module.config._attn_implementation

    before = state()
    model = taken(module)
    found, expected = (mg.capture(one, TEXTS) for one in (model, model_of(name)))
    torch.testing.assert_close(found.values, expected.values, atol=1e-5, rtol=0)
    assert found.provenance == expected.provenance
    model.requires_grad_(False)
    assert state() == before
    assert module.training and all(weight.requires_grad for weight in module.parameters())
    assert is_legacy() or model.W_E.data_ptr() == module.get_input_embeddings().weight.data_ptr()
    with model.hooks(fwd_hooks=mg.noise(1.0, [1])):
        module.save_pretrained(tmp_path)
        torch.testing.assert_close(module.eval()(TOKENS).logits, tiny.plain(tmp_path)(TOKENS).logits, atol=1e-4, rtol=0)


def test_mistakes_with_a_loaded_model_are_named(folder):
    words = {"tokenizer": tiny.tokenizer()}
    for source, options, message in [
        (tiny.plain(folder), {}, "needs its tokenizer"),
        (tiny.plain(folder).model, words, "no next-token logits"),
        (tiny.plain(folder), {**words, "dtype": "bfloat16"}, "dtype cannot apply"),
        (torch.nn.Linear(1, 1), words, r"\[module\] table"),
        (folder, words, "only with a loaded"),
    ]:
        with pytest.raises(mg.MfgeomError, match=message):
            mg.load_model(source, **options)


@pytest.mark.parametrize("load", [lambda f: mg.load_model(own_instance(f, False)), lambda f: taken(tiny.plain(f))])
def test_a_folder_of_the_same_name_is_another_model(folder_of, tmp_path, load):
    first, second = (shutil.copytree(folder_of("gpt2", seed), tmp_path / str(seed) / "final") for seed in (0, 1))
    dirs = mg.fit(mg.capture(mg.load_model(first, device="cpu"), mg.data.foundations().test), mg.mean_diff)
    hooks = mg.add(dirs, "care", 1, [1])
    assert load(first).run_with_hooks(TOKENS, fwd_hooks=hooks).isfinite().all()
    with pytest.raises(mg.MfgeomError, match="made for another model"):
        load(second).run_with_hooks(TOKENS, fwd_hooks=hooks)


def test_changed_weights_do_not_pass_for_their_source(folder, model):
    tuned = tiny.plain(folder)
    tuned.model.layers[2].mlp.up_proj.weight.data[0, 0] += 1e-3
    untrained = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(folder))
    revisions = [info_of(taken(module)).revision for module in (tuned, untrained, tiny.build("llama", 1))]
    assert len({info_of(model).revision, *revisions}) == 4
    assert info_of(taken(tiny.build("llama", 1))).revision == revisions[-1]
    assert info_of(taken(tiny.plain(folder, dtype=torch.bfloat16))).revision == info_of(model).revision


@bridge_only
def test_a_text_and_vision_model_loads_and_installs_nothing(tmp_path, monkeypatch):
    from transformer_lens.model_bridge.sources.transformers import helpers

    started = []

    def forbidden(*args, **kwargs):
        started.append(args)
        raise AssertionError("A process was started.")

    monkeypatch.setattr(subprocess.Popen, "__init__", forbidden)
    monkeypatch.setattr(helpers, "_ensure_torchvision", lambda: started.append("the installer"))
    monkeypatch.setattr(hf.AutoProcessor, "from_pretrained", lambda *args, **kwargs: 1 / 0)
    sizes = tiny.ARCHITECTURES["qwen3"][1]
    vision = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = hf.Mistral3Config(
        text_config={"model_type": "mistral", "vocab_size": 1200, "initializer_range": 0.15, **sizes},
        vision_config={**vision, "num_attention_heads": 2, "head_dim": 8, "image_size": 28, "patch_size": 14},
    )
    (plain := hf.Mistral3ForConditionalGeneration(config).eval()).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    model = mg.load_model(tmp_path, device="cpu")
    assert not started
    expected = torch.cat(plain(TOKENS, output_hidden_states=True).hidden_states[1:-1])[:, 1:].mean(1)
    torch.testing.assert_close(mg.capture(model, TEXTS).values[:-1, 0], expected, atol=1e-4, rtol=0)
    assert not mg.check_model(tmp_path)["passed"].eq(False).any()
    assert len(mg.steering.generate(model, TEXTS, max_new_tokens=2)) == len(TEXTS)


def offloading(layer="disk"):
    layers = {f"model.layers.{index}": layer if index == 2 else "cpu" for index in range(tiny.LAYERS)}
    return {"model.embed_tokens": "cpu", "model.rotary_emb": "cpu", **layers, "model.norm": "disk", "lm_head": "disk"}


@bridge_only
@pytest.mark.parametrize("name", ["llama", "olmoe"])
def test_offloaded_weights_give_the_same_numbers(folder_of, model_of, name):
    model, dirs = mg.load_model(folder_of(name), device_map=offloading()), tiny.random_directions()
    assert any(weight.is_meta for weight in model.parameters())
    for measure in (
        lambda one: mg.capture(one, TEXTS).values.numpy(),
        lambda one: mg.logit_lens(one, dirs, 1)["score"].values,
        lambda one: mg.logit_lens(one, dirs, 1, scaled=True)["score"].values,
    ):
        assert measure(model) == pytest.approx(measure(model_of(name)), abs=1e-4)


@bridge_only
def test_a_map_that_spills_from_a_gpu_loads(folder, model):
    """The weights stay on the CPU. Only the record of the map, which is what TransformerLens reads, names a GPU."""
    module = tiny.plain(folder, device_map=offloading())
    module.hf_device_map["model.layers.0"] = 0
    torch.testing.assert_close(mg.capture(taken(module), TEXTS).values, mg.capture(model, TEXTS).values)


@bridge_only
def test_a_quantised_model_must_survive_the_bridge(folder, model, monkeypatch):
    from transformer_lens.model_bridge import TransformerBridge

    module, boot = tiny.plain(folder), TransformerBridge.boot_transformers
    module.is_quantized = True
    assert info_of(taken(module)).revision != info_of(model).revision

    def dropping_a_scale(name, hf_model, tokenizer):
        hf_model.lm_head.weight = torch.nn.Parameter(2 * hf_model.lm_head.weight)
        return boot(name, hf_model=hf_model, tokenizer=tokenizer)

    monkeypatch.setattr(TransformerBridge, "boot_transformers", dropping_a_scale)
    with pytest.raises(mg.MfgeomError, match="does not match Hugging Face"):
        taken(module)


def test_blocks_that_pytorch_has_cached_count_as_free(folder, monkeypatch):
    monkeypatch.setattr(pretrained, "resolve_device", lambda config: torch.device("cuda"))
    monkeypatch.setattr(pretrained, "_placement", lambda *args: {}, raising=False)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1000, 10**9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 10**8)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 0)
    assert pretrained.load_pretrained(mg.HookConfig(model=str(folder)))[0].num_parameters() > 1000
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 10**8)
    with pytest.raises(mg.MfgeomError, match="too large for memory"):
        pretrained.load_pretrained(mg.HookConfig(model=str(folder)))


def test_mps_is_used_only_if_asked_for(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert [resolve_device(mg.HookConfig(device=name)).type for name in ("auto", "mps")] == ["cpu", "mps"]
    assert list(pretrained._placement(mg.HookConfig(device_map="auto"), tmp_path)["max_memory"]) == ["cpu"]
