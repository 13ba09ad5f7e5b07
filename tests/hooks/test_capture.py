import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mfgeom as mg
from mfgeom.core.storage import tensors
from mfgeom.engine.budget import batches
from mfgeom.models.info import info_of, is_legacy
from tests import tiny
from tests.tiny import TEXTS


def close(found, expected, tolerance=2e-5):
    assert (found - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_both_protocols_equal_a_plain_forward(architecture, folder_of, model_of):
    reference, model = tiny.plain(folder_of(architecture)), model_of(architecture)
    ours = torch.stack([tiny.forward(reference, tiny.ids(text))[1][:, 1:].mean(1) for text in TEXTS], 1)
    paper = torch.stack([tiny.forward(reference, tiny.ids(text, False))[1].mean(1) for text in TEXTS], 1)
    close(mg.capture(model, TEXTS).values, ours)
    close(mg.capture(model, TEXTS, mg.HookConfig.paper()).values, paper)
    assert info_of(model).fast_paths["shared positions"], "the fast path should be sound on this architecture"


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "olmo2", "olmoe"])
def test_the_sites_add_up(architecture, model_of):
    pre, attn, mlp, post = (
        mg.capture(model_of(architecture), TEXTS, mg.HookConfig(site=site, clip=False)).values
        for site in ("resid_pre", "attn_out", "mlp_out", "resid_post")
    )
    close(pre + attn + mlp, post)
    close(pre[1:], post[:-1])
    assert attn.norm() > 0.05 * post.norm() < mlp.norm()


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_long_texts_equal_a_plain_forward(architecture, tmp_path):
    size = {"n_positions" if architecture == "gpt2" else "max_position_embeddings": 512}
    model = mg.load_model(tiny.save(tmp_path, architecture, **size), device="cpu")
    texts, reference = [" ".join(TEXTS * 5), " ".join(TEXTS[::-1] * 5)[:-40]], tiny.plain(tmp_path)
    expected = torch.stack([tiny.forward(reference, tiny.ids(text))[1][:, 1:].mean(1) for text in texts], 1)
    close(mg.capture(model, texts, mg.HookConfig(clip=False)).values, expected)
    if not is_legacy() and architecture in ("llama", "olmo2", "olmoe", "qwen3"):
        assert info_of(model).fast_paths["fused attention"]
    assert "blocks.0.attn.hook_pattern" in model.run_with_cache(torch.tensor([[0, 5]]))[1]


@pytest.mark.parametrize(
    "name",
    ["hook_resid_post", "hook_attn_out", "attn.hook_pattern", "attn.hook_z", "attn.hook_q", "ln1.hook_normalized"],
)
def test_hooks_work_on_long_texts_and_see_no_trial_pass(folder, monkeypatch, name):
    model, calls = mg.load_model(folder, device="cpu"), []

    def halve(stream, hook):
        calls.append(stream.shape)
        return stream / 2

    with model.hooks(fwd_hooks=[(f"blocks.1.{name}", halve)]):
        plain, seen = mg.capture(model, TEXTS).values, calls.copy()
        info_of(model).fast_paths["fused attention"] = False
        close(mg.capture(model, TEXTS).values, plain)
    assert seen and calls == 2 * seen


def test_layers_are_block_outputs_before_the_final_norm(folder, model):
    with torch.no_grad():
        hidden = tiny.plain(folder)(torch.tensor([tiny.ids(TEXTS[0])]), output_hidden_states=True).hidden_states
    last = mg.capture(model, TEXTS[0], mg.HookConfig(pooling="last")).values[:, 0]
    close(last[:-1], torch.stack(hidden[1:-1])[:, 0, -1])
    assert not torch.allclose(last[-1], hidden[-1][0, -1], atol=0.1)


def test_without_pooling_each_token_is_a_row(folder, model):
    texts = [*TEXTS, TEXTS[1], "Café 😀 日本語 \ufffd or \ufffd"]
    acts = mg.capture(model, texts, mg.HookConfig(pooling="none", batch_tokens=20))
    close(acts.values, torch.cat([tiny.forward(tiny.plain(folder), tiny.ids(text))[1][:, 1:] for text in texts], 1))
    assert acts.stimuli.frame.groupby("row")["token"].sum().tolist() == texts


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@given(order=st.lists(st.integers(0, 4), min_size=1, max_size=7), budget=st.integers(1, 80), left=st.booleans())
def test_order_batching_and_padding_side_change_nothing(architecture, model_of, order, budget, left):
    model = model_of(architecture)
    expected = mg.capture(model, TEXTS).values[:, order]
    model.tokenizer.padding_side = side = "left" if left else "right"
    try:
        close(mg.capture(model, [TEXTS[i] for i in order], mg.HookConfig(batch_tokens=budget)).values, expected)
        assert model.tokenizer.padding_side == side
    finally:
        model.tokenizer.padding_side = "right"


@given(st.lists(st.integers(1, 60), min_size=1, max_size=80), st.integers(1, 300))
def test_batches_hold_every_row_once_within_the_budget(lengths, budget):
    found = list(batches(lengths, budget))
    assert sorted(index for batch in found for index in batch) == list(range(len(lengths)))
    assert all(len(batch) == 1 or len(batch) * max(lengths[i] for i in batch) <= budget for batch in found)


def test_a_huge_start_token_changes_neither_vectors_nor_scales(model):
    def inflate(stream, hook):
        return torch.cat([1000 * stream[:, :1], stream[:, 1:]], 1)

    clean, paper = mg.capture(model, TEXTS, layers=[2]), mg.capture(model, TEXTS, mg.HookConfig.paper(), [2])
    with model.hooks(fwd_hooks=[("blocks.2.hook_resid_post", inflate)]):
        inflated, spoiled = (mg.capture(model, TEXTS, layers=[2]), mg.capture(model, TEXTS, mg.HookConfig.paper(), [2]))
    close(inflated.values, clean.values)
    close(inflated.norms, clean.norms)
    assert spoiled.values.norm() > 50 * paper.values.norm()


def test_capture_stops_early_and_keeps_no_graph(model):
    calls = []
    names = ("blocks.1.hook_mlp_out", "blocks.2.hook_attn_out", "unembed.hook_in")
    with model.hooks(fwd_hooks=[(name, lambda _, hook, name=name: calls.append(name)) for name in names]):
        acts = mg.capture(model, TEXTS, layers=[1, 0])
    assert set(calls) == {"blocks.1.hook_mlp_out"}
    assert acts.layers == (1, 0) and acts.values.grad_fn is None and not acts.values.is_inference()
    close(acts.values, mg.capture(model, TEXTS).values[[1, 0]])


def test_memory_is_flat_over_many_batches(model):
    import gc

    counts = []

    def count(stream, hook):
        counts.append(len(counts) % 25 == 4 and sum(type(item) is torch.Tensor for item in gc.get_objects()))

    with model.hooks(fwd_hooks=[("blocks.0.hook_resid_post", count)]):
        mg.capture(model, mg.data.foundations().texts[:55], mg.HookConfig(batch_tokens=1), [0])
    assert 0 < counts[54] <= counts[4] + 2


def test_dropout_is_off_and_the_mode_is_kept(folder_of, model_of):
    model = mg.load_model(folder_of("gpt2"), device="cpu").train()
    close(mg.capture(model, TEXTS).values, mg.capture(model_of("gpt2"), TEXTS).values)
    assert model.training


def test_bfloat16_is_pooled_in_float32(folder, model):
    acts = mg.capture(mg.load_model(folder, dtype="bfloat16"), TEXTS)
    assert acts.values.dtype == torch.float32 and acts.provenance.dtype == "bfloat16"
    close(acts.values, mg.capture(model, TEXTS).values, 0.05)


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_accelerators_agree_with_the_cpu(device, folder, model, dirs):
    if not getattr(torch, device).is_available():
        pytest.skip(f"no {device} device")
    found = []
    for one in (model, mg.load_model(folder, device=device)):
        with one.hooks(fwd_hooks=mg.ablate(dirs, "care", [1]) + mg.noise(0.3, [2])):
            captured = mg.capture(one, TEXTS).values
        found.append((captured, mg.steering.sweep(one, dirs, mg.data.prompts()[:30], controls=2)["effect"].values))
    close(found[1][0], found[0][0], 1e-3)
    assert found[1][1] == pytest.approx(found[0][1], abs=1e-3)


def test_activations_too_large_for_memory_go_to_disk(model, acts, dirs, monkeypatch):
    monkeypatch.setattr(tensors, "MEMORY_SHARE", 0.0)
    spilled = mg.capture(model, mg.data.foundations())
    assert not spilled.values.untyped_storage().resizable() and acts.values.untyped_storage().nbytes()
    close(mg.fit(spilled.train, mg.mean_diff).values, dirs.values)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["fine", " "], {}, "index 1 is empty"),
        ([], {}, "no texts"),
        ([tiny.BOS], {}, "empty once tokenized"),
        (["word " * 200], {}, "longer than the model's context of 128"),
        (TEXTS, {"layers": [4]}, "Layer 4 is out of range: the model has layers 0 to 3"),
        (TEXTS, {"layers": [-1]}, "Layer -1 is out of range"),
        (TEXTS, {"config": mg.HookConfig(hook_name="blocks.{layer}.hook_resid_psot")}, "Did you mean .*resid_post"),
        (TEXTS, {"config": mg.HookConfig(hook_name="blocks.{layer}.attn.hook_pattern")}, "not one vector a token"),
        (pd.DataFrame({"words": ["a"]}), {}, "'text' is missing"),
    ],
)
def test_bad_input_is_named(model, texts, options, message):
    with pytest.raises(mg.MfgeomError, match=message):
        mg.capture(model, texts, **options)
    assert tiny.hook_count(model) == 0


def test_non_finite_activations_are_refused(model):
    hooks = [("blocks.2.hook_resid_post", lambda stream, hook: stream * torch.inf)]
    with model.hooks(fwd_hooks=hooks), pytest.raises(mg.MfgeomError, match=r"Non-finite .* layer 2 .* 'The nurse"):
        mg.capture(model, TEXTS)


def test_positions_are_not_shared_where_that_is_unsound(folder):
    """An MLP that mixes positions breaks the shortcut, which is noticed and dropped."""
    model = mg.load_model(folder, device="cpu")
    mlp = model.blocks[1].mlp
    usual = type(mlp)
    mlp.__class__ = type("Mixing", (usual,), {"forward": lambda self, stream: usual.forward(self, stream.cumsum(1))})
    together = mg.capture(model, TEXTS).values
    assert info_of(model).fast_paths["shared positions"] is False
    close(together, torch.cat([mg.capture(model, text).values for text in TEXTS], 1))
