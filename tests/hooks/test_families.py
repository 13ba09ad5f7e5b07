"""Tiny random models of families that differ from a plain transformer."""

import numpy as np
import pytest
import torch
import transformers as hf

import mfgeom as mg
from mfgeom.models.info import info_of, is_legacy
from mfgeom.models.text.render import render
from tests import tiny

pytestmark = pytest.mark.skipif(is_legacy(), reason="TransformerLens 3.9 lacks these architectures")

SIZES = tiny.ARCHITECTURES["qwen3"][1]
GEMMA4 = {"num_hidden_layers": 6, "num_kv_shared_layers": 2, "sliding_window": 4, "global_head_dim": 8}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 3}
GEMMA4 |= {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 1200}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
FAMILIES = {
    "gemma4": ("Gemma4TextConfig", SIZES | GEMMA4),
    "mamba": ("MambaConfig", {"hidden_size": 32, "num_hidden_layers": 4, "state_size": 4}),
    "bloom": ("BloomConfig", {"hidden_size": 32, "n_layer": 4, "n_head": 4}),
    "qwen3.5": ("Qwen3_5TextConfig", SIZES | LINEAR),
    "lfm2": ("Lfm2Config", SIZES | {"layer_types": ["conv", "full_attention"] * 2}),
}
PROMPTS = mg.data.prompts()[:6]


def saved(tmp_path, family):
    kind, sizes = FAMILIES[family]
    return tiny.save(tmp_path, (getattr(hf, kind), sizes))


def adding(vector):
    return tiny.sparing_start(lambda stream: stream + vector)


def test_resuming_falls_back_only_at_layers_that_share_keys_and_values(tmp_path):
    model, reference = mg.load_model(saved(tmp_path, "gemma4"), device="cpu"), tiny.plain(tmp_path)
    dirs = mg.Directions.from_tensor(torch.randn(6, 1, 32, generator=torch.Generator().manual_seed(0)), ["care"])
    table = PROMPTS[:1].assign(prompt=tiny.TEXTS[0], continuation=" the")
    found = mg.steering.sweep(model, dirs, table, layers=range(6), doses=[2], scale="raw", controls=0)["effect"]
    *ids, target = tiny.ids(tiny.TEXTS[0] + " the")
    edits = [{}, *({layer: adding(2 * dirs.values[layer, 0])} for layer in range(6))]
    clean, *edited = (float(tiny.forward(reference, ids, edit)[0][-1].log_softmax(-1)[target]) for edit in edits)
    np.testing.assert_allclose(found.to_numpy().ravel(), np.array(edited) - clean, atol=1e-4)
    resumes = {block: info_of(model).fast_paths[f"resuming at block {block}"] for block in range(1, 7)}
    assert resumes == {1: True, 2: True, 3: False, 4: False, 5: False, 6: True}


@pytest.mark.parametrize("family", FAMILIES)
def test_steered_generation_equals_plain_forwards(tmp_path, family):
    model, reference = mg.load_model(saved(tmp_path, family), device="cpu"), tiny.plain(tmp_path)
    dirs = tiny.random_directions()
    hooks = mg.add(dirs, "care", 2, [1], scale="raw")
    found = mg.steering.generate(model, tiny.TEXTS[:2], hooks, temperature=0, max_new_tokens=4)["token_ids"]
    for text, tokens in zip(tiny.TEXTS, found, strict=False):
        logits = tiny.forward(reference, tiny.ids(text) + tokens, {1: adding(2 * dirs.values[1, 0])})[0]
        assert len(tokens) == 4 and logits[-5:-1].argmax(-1).tolist() == tokens


@pytest.mark.parametrize("family", ["bloom", "mamba"])
def test_no_context_limit_is_invented(tmp_path, family):
    model, text = mg.load_model(saved(tmp_path, family), device="cpu", pooling="last"), " the" * 2100
    expected = tiny.forward(tiny.plain(tmp_path), tiny.ids(text))[1][0, -1]
    torch.testing.assert_close(mg.capture(model, text, layers=[0]).values[0, 0], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "site"),
    [
        ("qwen3.5", "mlp_out"),
        ("qwen3.5", "attn_out"),
        ("lfm2", "mlp_out"),
        ("gemma4", "resid_post"),
        ("gemma4", "attn_out"),
        ("gemma4", "mlp_out"),
        ("mamba", "resid_post"),
        ("bloom", "mlp_out"),
    ],
)
def test_the_check_passes(tmp_path, family, site):
    table = mg.check_model(mg.HookConfig(str(saved(tmp_path, family)), device="cpu", site=site))
    assert table["passed"].dropna().all(), table.to_string()


@pytest.mark.parametrize("third_term", [0, 4])
def test_gemma_4s_branches_are_proved_whatever_follows_them(tmp_path, third_term):
    sizes = SIZES | GEMMA4 | {"hidden_size_per_layer_input": third_term, "num_kv_shared_layers": 0}
    tiny.save(tmp_path, (hf.Gemma4TextConfig, sizes))
    scaled = tiny.plain(tmp_path)
    for block in scaled.model.layers:
        block.layer_scalar.fill_(0.5)
    scaled.save_pretrained(tmp_path)
    config = mg.HookConfig(str(tmp_path), device="cpu", site="mlp_out")
    assert mg.check_model(config)["passed"].dropna().all()
    mistaken = config.replace(hook_name="blocks.{layer}.hook_attn_out")
    assert not mg.check_model(mistaken)["passed"][0]


def test_a_base_model_and_its_chat_model_start_alike(tmp_path):
    """Qwen has no BOS, and its chat models change EOS to the end of a turn."""
    starts = []
    for name, eos in (("base", "<|endoftext|>"), ("chat", "<|im_end|>")):
        words = tiny.tokenizer(has_bos=False)
        words.add_tokens(["<|endoftext|>", "<|im_end|>"], special_tokens=True)
        words.eos_token = eos
        model = mg.load_model(tiny.save(tmp_path / name, "qwen3", words=words, vocab_size=1202), device="cpu")
        starts.append(words.decode(render(info_of(model), ["Rain fell."], mg.HookConfig())[0].ids[0]))
    assert starts == ["<|endoftext|>"] * 2


def test_an_embedding_offloaded_to_disk(folder, model, dirs):
    places = {"model.embed_tokens": "disk", "lm_head": "disk", "model.norm": "disk"}
    config = mg.HookConfig(str(folder), device_map=places | {"model.layers": "cpu", "model.rotary_emb": "cpu"})

    def results(model):
        yield mg.capture(model, tiny.TEXTS).values
        yield mg.steering.sweep(model, dirs, PROMPTS, controls=0)["effect"]
        yield mg.steering.slopes(model, dirs, PROMPTS, controls=0)["effect"]
        yield mg.steering.generate(model, tiny.TEXTS[0], max_new_tokens=3)["token_ids"][0]
        yield from (mg.logit_lens(model, dirs, 3, scaled=scaled)["score"] for scaled in (False, True))

    offloaded = mg.load_model(config)
    assert next(offloaded.embed.parameters()).is_meta
    for found, expected in zip(results(offloaded), results(model), strict=True):
        np.testing.assert_allclose(np.asarray(found), np.asarray(expected), atol=1e-3)
    assert mg.check_model(config)["passed"].dropna().all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["Qwen3_5TextConfig", "OlmoHybridConfig", "Qwen3NextConfig"])
def test_slopes_through_linear_attention_are_the_same_after_a_shared_opening(tmp_path, kind, dtype):
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16} if "Next" in kind else {}
    model = mg.load_model(tiny.save(tmp_path, (getattr(hf, kind), SIZES | LINEAR | experts)), device="cpu", dtype=dtype)
    prompts = [f"{tiny.TEXTS[2]} {tiny.TEXTS[4]} {end}" for end in ("Rain", "Rain fell", "The nurse", "A", "No", "Tea")]
    table = PROMPTS.assign(prompt=prompts, target=True)
    options = {"layers": [0], "positions": "prompt_end", "controls": 0}
    five, six = (mg.steering.slopes(model, tiny.random_directions(), own, **options) for own in (table[:5], table))
    np.testing.assert_allclose(six["effect"][..., :5], five["effect"], atol=2e-3)
