"""The worked example of a module that TransformerLens does not know."""

import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import mfgeom as mg


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    source = Path(__file__).parents[2] / "examples" / "custom_model"
    folder = shutil.copytree(source, tmp_path_factory.mktemp("custom") / "model")
    names = runpy.run_path(str(folder / "gated_conv.py"))
    names["train"](folder / "weights", steps=3)
    return mg.HookConfig.read(folder / "gated_conv.toml").replace(device="cpu"), *names["build"](folder / "weights")


@pytest.mark.parametrize("site", ["resid_post", "attn_out"])
def test_it_passes_the_check(example, site):
    table = mg.check_model(example[0].replace(site=site))
    assert table["passed"].eq(True).sum() == 7 and "blocks 1 to 4. Dropped" in table["detail"].str.cat()


def test_capture_noise_sweeps_and_generation_work(example):
    config, plain, tokenizer = example
    model, text = mg.load_model(config), "The nurse"
    dirs = mg.fit(mg.capture(model, mg.data.foundations().test), mg.mean_diff)
    with model.hooks(fwd_hooks=mg.noise(1.0, [1])):
        noisy, alone = (mg.capture(model, ["Another text", text]).values[:, 1], mg.capture(model, text).values[:, 0])
    torch.testing.assert_close(noisy, alone, atol=1e-5, rtol=0)
    assert (noisy - mg.capture(model, text).values[:, 0]).norm(dim=-1).gt(1e-3).tolist() == [False, True, True, True]

    ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer.encode(text + " sat", add_special_tokens=False)]])
    shift = 2 * dirs.values[1, 0] * (torch.arange(ids.shape[1]) > 0)[:, None]
    with torch.no_grad():
        clean = plain(ids)[0].log_softmax(-1)
        with plain.stages[1].register_forward_hook(lambda _, __, stream: stream + shift):
            edited = plain(ids)[0].log_softmax(-1)
    prompts = mg.data.prompts()[:1].assign(prompt=text, continuation=" sat")
    effect = mg.steering.sweep(model, dirs, prompts, layers=[1], doses=[2], scale="raw", controls=0)["effect"]
    assert effect.sel(concept="care").item() == pytest.approx(
        float((edited - clean)[range(9, 13), ids[0, 10:]].sum()), abs=1e-4
    )
    hooks = mg.add(dirs, "care", 2, [1], scale="raw")
    found = mg.steering.generate(model, [text + " sat", "A"], hooks, temperature=0, max_new_tokens=2)
    assert found["token_ids"][0][0] == edited[-1].argmax()


def test_a_wrong_path_gets_a_suggestion(example):
    config = example[0]
    with pytest.raises(mg.MfgeomError, match=r"Unknown module path 'stage'\. Did you mean 'stages'"):
        mg.load_model(config.replace(module=replace(config.module, blocks="stage")))
