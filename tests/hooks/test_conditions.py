import copy

import numpy as np
import pytest
import torch
from scipy import stats

import mfgeom as mg
from tests import tiny
from tests.tiny import TEXTS

TOKENS = mg.HookConfig(pooling="none")


def under(model, hooks, texts=TEXTS, config=TOKENS):
    with model.hooks(fwd_hooks=hooks):
        return mg.capture(model, texts, config).values


def same(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_edits_equal_plain_torch_hooks(architecture, folder_of, model_of):
    dirs, model = tiny.random_directions(), model_of(architecture)
    a, b = dirs.values[1, 0], dirs.values[2, 1]
    edits = {1: tiny.sparing_start(lambda x: x - (x @ a)[..., None] * a), 2: tiny.sparing_start(lambda x: x + 3 * b)}
    logits, streams = tiny.forward(tiny.plain(folder_of(architecture)), tiny.ids(TEXTS[0]), edits)
    hooks = mg.ablate(dirs, "care", layers=[1]) + mg.add(dirs, "fairness", 3, layers=[2], scale="raw")
    same(under(model, hooks, TEXTS[:1]), streams[:, 1:])
    same(model.run_with_hooks(torch.tensor([tiny.ids(TEXTS[0])]), fwd_hooks=hooks)[0], logits)


def test_ablation_of_a_subspace_at_every_layer_to_zero_or_the_mean(model, dirs):
    names = ["care", "loyalty", "sanctity"]
    basis = dirs.select(names).values
    assert (under(model, []) @ basis.mT).abs().mean() > 0.1
    assert (under(model, mg.ablate(dirs, names, to="zero")) @ basis.mT).abs().max() < 1e-4
    moved = under(model, mg.ablate(dirs, names)) - dirs.centre[:, None]
    assert (moved @ basis.mT).abs().max() < 1e-4
    assert (under(model, mg.ablate(dirs, "care", to="zero", from_layer=2)) @ dirs.values[2, 0]).abs().max() < 1e-4


def test_a_repeated_direction_removes_one_dimension(model, dirs):
    twice = mg.Directions.from_tensor(dirs.values[:, [0, 0]], ["a", "b"])
    same(under(model, mg.ablate(twice, ["a", "b"], [1])), under(model, mg.ablate(dirs, "care", [1], to="zero")))


def test_relative_doses_follow_the_layers_norm(model, acts, dirs):
    clean = under(model, [])
    tokens = mg.capture(model, acts.train.stimuli, TOKENS).values.norm(dim=-1).median(1).values
    for layer in (0, 3):
        shift = (under(model, mg.add(dirs, "care", 0.5, [layer])) - clean)[layer]
        same(shift, (0.5 * dirs.norms[layer] * dirs.values[layer, 0]).expand_as(shift))
        assert float(dirs.norms[layer]) == pytest.approx(float(tokens[layer]), rel=0.05)
    bare = mg.Directions.from_tensor(dirs.values, dirs.concepts)
    same((under(model, mg.add(bare, "care", 0.5, [1])) - clean)[1].norm(dim=-1), 0.5 * clean[1].norm(dim=-1))


def test_leace_leaves_no_linear_trace(model, acts):
    pytest.importorskip("concept_erasure")
    care = acts.train.select(acts.train.stimuli.of_concepts("care"))
    sign = torch.tensor(care.stimuli.frame["positive"].to_numpy() * 2.0 - 1).float()
    erased = under(model, mg.leace(acts.train, "care", [2]), care.stimuli, mg.HookConfig())
    assert (sign @ erased[2]).norm() < 1e-3 * (sign @ care.values[2]).norm()
    assert torch.linalg.matrix_rank(erased[2] - care.values[2], atol=1e-2) == 1


def test_noise_is_gaussian_and_independent_across_tokens_layers_and_seeds(model):
    texts = [f"{index} {text}" for index, text in enumerate(mg.data.foundations().texts[:9])]
    clean = under(model, [], texts)
    first, other_seed = ((under(model, mg.noise(0.3, [1], seed), texts) - clean)[1] for seed in (0, 1))
    other_layer = (under(model, mg.noise(0.3, [2], 0), texts) - clean)[2]
    assert stats.kstest(first.flatten() / 0.3, "norm").pvalue > 0.01
    for other in (other_seed, other_layer, first.roll(1, 0), first.roll(1, 1)):
        assert abs(np.corrcoef(first.flatten(), other.flatten())[0, 1]) < 0.04
    scaled = (under(model, mg.noise(0.3, [1], scale="rms"), texts) - clean)[1]
    same(scaled, first * clean[1].square().mean(-1, keepdim=True).sqrt())


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_a_text_gets_the_same_noise_in_any_batch_and_on_every_entry(architecture, model_of):
    model, hooks = model_of(architecture), mg.noise(1.0, [0, 2], seed=3)
    together = under(model, hooks, config=mg.HookConfig())
    assert torch.equal(together, under(model, hooks, config=mg.HookConfig()))
    same(under(model, hooks, TEXTS[::-1], mg.HookConfig(batch_tokens=1)).flip(1), together)
    assert not torch.allclose(together, under(model, [], config=mg.HookConfig()), atol=0.05)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_edits_follow_left_padding_in_the_users_own_calls(architecture, model_of):
    model, dirs = model_of(architecture), tiny.random_directions()
    hooks = mg.noise(1.0, [1]) + mg.add(dirs, "care", 2, [0])
    short, long = tiny.ids(TEXTS[1]), tiny.ids(TEXTS[2])
    pad = len(long) - len(short)
    mask = torch.tensor([[0] * pad + [1] * len(short), [1] * len(long)])
    with model.hooks(fwd_hooks=hooks), torch.no_grad():
        same(
            model(torch.tensor([[0] * pad + short, long]), attention_mask=mask)[0, pad:],
            model(torch.tensor([short]))[0],
        )


@pytest.mark.parametrize("positions", ["all", "prompt", "generated", -2, [1, 6]])
def test_the_models_own_generate_agrees_with_and_without_its_cache(model, dirs, positions):
    hooks = mg.add(dirs, "care", 2.0, [1], positions=positions) + mg.noise(0.5, [2], positions=positions)
    prompt, options = (torch.tensor([tiny.ids(TEXTS[1])]), {"do_sample": False, "verbose": False, "max_new_tokens": 6})
    with model.hooks(fwd_hooks=hooks):
        cached, uncached = (model.generate(prompt, use_past_kv_cache=use, **options) for use in (True, False))
    assert torch.equal(cached, uncached)
    ours = mg.steering.generate(model, TEXTS[1], hooks, temperature=0, max_new_tokens=6)
    assert cached[0, prompt.shape[1] :].tolist() == ours["token_ids"][0]


def test_the_start_token_is_spared_unless_asked(model, dirs):
    tokens = torch.tensor([tiny.ids(TEXTS[0])])
    clean = model(tokens)[0, 0]
    for make in (
        lambda **k: mg.add(dirs, "care", 1, **k),
        lambda **k: mg.ablate(dirs, "care", **k),
        lambda **k: mg.noise(1, [1], **k),
    ):
        assert torch.equal(model.run_with_hooks(tokens, fwd_hooks=make())[0, 0], clean)
        assert not torch.allclose(
            model.run_with_hooks(tokens, fwd_hooks=make(spare_start=False))[0, 0], clean, atol=1e-3
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_float64_directions_follow_the_streams_dtype_and_leave_it_untouched(dtype):
    dirs = mg.Directions.from_tensor(np.random.default_rng(0).normal(size=(1, 1, 8)), ["x"])
    stream = torch.randn(2, 3, 8).to(dtype)
    before = stream.clone()
    for _, function in mg.add(dirs, "x", 1.0) + mg.ablate(dirs, "x") + mg.noise(1.0, [0]):
        edited = function(stream, hook=None)
        assert edited.dtype == dtype and not torch.equal(edited, before) and torch.equal(stream, before)


def test_gradients_flow_through_edits_that_a_capture_has_used(model, dirs):
    hooks = mg.ablate(dirs, "care", [1])
    under(model, hooks)
    model.run_with_hooks(torch.tensor([tiny.ids(TEXTS[1])]), fwd_hooks=hooks).sum().backward()
    assert any(weight.grad is not None and weight.grad.abs().sum() > 0 for weight in model.parameters())
    model.zero_grad()


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_nothing_leaks_after_an_exception(model, dirs, failure, monkeypatch):
    def explode(*args, **kwargs):
        raise failure

    tokens = torch.tensor([tiny.ids(TEXTS[0])])
    before = model(tokens)
    torch_hooks = sum(len(part._forward_hooks) + len(part._forward_pre_hooks) for part in model.modules())
    with pytest.raises(failure), model.hooks(fwd_hooks=[*mg.noise(1, [0]), ("blocks.2.hook_resid_post", explode)]):
        mg.capture(model, TEXTS)
    monkeypatch.setattr("mfgeom.steering.effects.kinds.added", explode)
    with pytest.raises(failure):
        mg.steering.sweep(model, dirs, mg.data.prompts()[:6], layers=[2], controls=0)
    assert tiny.hook_count(model) == 0 and torch.equal(model(tokens), before)
    assert sum(len(part._forward_hooks) + len(part._forward_pre_hooks) for part in model.modules()) == torch_hooks


def test_the_users_own_hooks_survive_every_call(folder, dirs, acts):
    model, calls = mg.load_model(folder, device="cpu"), []
    model.add_hook("blocks.0.hook_resid_post", lambda stream, hook: calls.append(1))
    mg.capture(model, TEXTS)
    mg.steering.sweep(model, dirs, mg.data.prompts()[:6], controls=0)
    mg.steering.generate(model, TEXTS[1], mg.noise(1, [1]), max_new_tokens=2)
    mg.steering.in_pass_fragility(model, dirs, acts.test.stimuli, [1], [1.0])
    calls.clear()
    model(torch.tensor([[0, 5]]))
    assert calls == [1] and tiny.hook_count(model) == 1


def test_directions_of_another_model_width_or_site_are_refused(folder_of, model, dirs):
    other, tokens = mg.load_model(folder_of("llama", 1), device="cpu"), torch.tensor([[0, 5, 6]])
    with pytest.raises(mg.MfgeomError, match="made for another model"):
        other.run_with_hooks(tokens, fwd_hooks=mg.add(dirs, "care", 1, [1]))
    with pytest.raises(mg.MfgeomError, match="made for another model"):
        mg.steering.sweep(other, dirs, mg.data.prompts())
    assert not torch.equal(
        other.run_with_hooks(tokens, fwd_hooks=mg.add(dirs.transferable(), "care", 1, [1])), other(tokens)
    )
    with pytest.raises(mg.MfgeomError, match="width"):
        under(model, mg.ablate(mg.Directions.from_tensor(torch.ones(1, 1, 8), ["x"]), "x"))
    with pytest.raises(mg.MfgeomError, match="site resid_post, not mlp_out"):
        mg.ablate(dirs, "care", site="mlp_out")
    with pytest.raises(mg.MfgeomError, match="site resid_post, not mlp_out"):
        mg.steering.sweep(model, dirs, mg.data.prompts(), config=mg.HookConfig(site="mlp_out"))


def test_edits_go_to_the_site_of_the_fit(model):
    config = mg.HookConfig(site="mlp_out")
    dirs = mg.fit(mg.capture(model, mg.data.foundations().test, config), mg.mean_diff)
    assert [name for name, _ in mg.ablate(dirs, "care", [1])] == ["blocks.1.hook_mlp_out"]
    assert (
        under(model, mg.ablate(dirs, "care", [1], to="zero"), config=config)[1] @ dirs.values[1, 0]
    ).abs().max() < 1e-5


def test_a_copied_model_keeps_working(model, dirs):
    hooks = mg.noise(1, [1]) + mg.add(dirs, "care", 1, [2])
    same(under(copy.deepcopy(model), hooks), under(model, hooks))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda d: mg.ablate(d, "caer"), "Did you mean 'care'"),
        (lambda d: mg.ablate(d, "care", [9]), "Layer 9 is out of range"),
        (lambda d: mg.add(d, "care", float("nan")), "finite"),
        (lambda d: mg.add(d, "care", 1, positions="reply"), "Unknown positions"),
        (lambda d: mg.noise(-1, [0]), "cannot be negative"),
        (lambda d: mg.noise(1, [0], site=mg.HookConfig(hook_name="blocks.{layer}.hook_resid_mid")), "skip connection"),
        (lambda d: mg.Directions.from_tensor(0 * d.values, d.concepts), "'care' at layer 0 is zero or non-finite"),
        (lambda d: mg.add(mg.Directions(d.values * torch.nan, d.concepts, d.layers), "care", 1), "non-finite"),
    ],
)
def test_bad_conditions_are_named(dirs, make, message):
    with pytest.raises(mg.MfgeomError, match=message):
        make(dirs)
