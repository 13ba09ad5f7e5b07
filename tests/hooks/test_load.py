import json
import shutil
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import mfgeom as mg
from mfgeom.models.identity.checkpoints import dropping_download, expand
from mfgeom.models.info import is_legacy
from tests import tiny
from tests.tiny import TEXTS


def own_instance(folder, processed):
    """A model that the user loaded through TransformerLens, which mfgeom has never seen."""
    if not is_legacy():
        from transformer_lens.model_bridge import TransformerBridge

        model = TransformerBridge.boot_transformers(str(folder), device="cpu")
        if processed:
            model.enable_compatibility_mode(disable_warnings=True)
        return model
    from transformer_lens import HookedTransformer
    from transformer_lens import loading_from_pretrained as loading

    cfg = loading.get_pretrained_model_config(str(folder), fold_ln=processed, device="cpu", n_ctx=tiny.CONTEXT)
    model = HookedTransformer(cfg, hf.AutoTokenizer.from_pretrained(folder))
    steps = dict.fromkeys(["fold_ln", "center_writing_weights", "center_unembed", "fold_value_biases"], processed)
    model.load_and_process_state_dict(loading.get_pretrained_state_dict(str(folder), cfg, tiny.plain(folder)), **steps)
    return model


def test_the_model_is_the_installed_versions_own_class(model):
    expected = "HookedTransformer" if version("transformer-lens").startswith("3.") else "TransformerBridge"
    assert type(model).__name__ == expected
    assert model.to_tokens("Rain fell.")[0].tolist() == tiny.ids("Rain fell.")


def test_the_users_own_instance_is_accepted(folder_of, model_of):
    own, ours = own_instance(folder_of("gpt2"), processed=False), model_of("gpt2")
    for config in (mg.HookConfig(), mg.HookConfig.paper()):
        torch.testing.assert_close(
            mg.capture(own, TEXTS, config).values, mg.capture(ours, TEXTS, config).values, atol=1e-4, rtol=0
        )
    dirs = mg.fit(mg.capture(ours, mg.data.foundations().test), mg.mean_diff)
    first, second = (
        mg.steering.sweep(one, dirs, mg.data.prompts()[:9], controls=0)["effect"].values for one in (own, ours)
    )
    assert first == pytest.approx(second, abs=1e-4)


def test_processed_and_raw_weights_do_not_mix(folder_of, model_of):
    stimuli, raw_model = mg.data.foundations().test, model_of("gpt2")
    processed, raw = (
        mg.capture(own_instance(folder_of("gpt2"), processed=True), stimuli),
        mg.capture(raw_model, stimuli),
    )
    assert (processed.provenance.weights, raw.provenance.weights) == ("processed", "raw")
    dirs = mg.fit(processed, mg.mean_diff).transferable()
    for mix in (
        lambda: mg.accuracy(dirs, raw),
        lambda: mg.cosine(dirs, mg.fit(raw, mg.mean_diff)),
        lambda: raw_model.run_with_hooks(torch.tensor([[0, 5]]), fwd_hooks=mg.ablate(dirs, "care")),
    ):
        with pytest.raises(mg.MfgeomError, match="cannot be mixed"):
            mix()


@pytest.mark.skipif(not is_legacy(), reason="needs transformer-lens 3.9")
def test_the_old_bridge_is_refused(folder_of):
    from transformer_lens.model_bridge import TransformerBridge

    with pytest.raises(mg.MfgeomError, match="Use a HookedTransformer"):
        mg.capture(TransformerBridge.boot_transformers(str(folder_of("gpt2")), device="cpu"), TEXTS)


def test_a_model_remembers_its_config(folder):
    acts = mg.capture(mg.load_model(mg.HookConfig(model=str(folder), layers=[1, 3], pooling="last")), TEXTS)
    assert (acts.layers, acts.provenance.pooling) == ((1, 3), "last")


def test_an_adapter_is_merged(folder, model, tmp_path):
    peft = pytest.importorskip("peft")
    tuned = peft.get_peft_model(
        tiny.plain(folder), peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    )
    tuned.save_pretrained(tmp_path)
    expected = tiny.forward(tuned.get_base_model().eval(), tiny.ids(TEXTS[0]))[1][:, 1:].mean(1)
    base = mg.capture(model, TEXTS[0], mg.HookConfig(clip=False))
    for source in (tmp_path, mg.HookConfig(model=str(folder), adapter=str(tmp_path))):
        acts = mg.capture(mg.load_model(source, device="cpu", clip=False), TEXTS[0])
        torch.testing.assert_close(acts.values[:, 0], expected, atol=1e-3, rtol=0)
        assert acts.provenance.revision != base.provenance.revision
    assert not torch.allclose(base.values[:, 0], expected, atol=0.05)


def test_a_copied_folder_is_the_same_model(folder, dirs, tmp_path):
    copied = mg.load_model(shutil.copytree(folder, tmp_path / "copy"), device="cpu")
    assert mg.capture(copied, TEXTS).provenance.revision == dirs.provenance.revision


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), **changes}))


def drop_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    save_file(
        {name: value for name, value in weights.items() if "layers.1.mlp.up" not in name}, folder / "model.safetensors"
    )


def pickle_weights(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: hf.BertConfig().save_pretrained(f), "encoder-only"),
        (lambda f: hf.T5Config().save_pretrained(f), "not a causal language model"),
        (lambda f: edit_config(f, hidden_size=2**20, intermediate_size=2**22), "too large for memory: it needs"),
        (
            lambda f: edit_config(f, model_type="mine", auto_map={"AutoConfig": "mine.Config"}),
            "trust_remote_code = true",
        ),
        (lambda f: (f / "config.json").unlink(), "holds no config.json"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut short"), "could not be loaded"),
        (lambda f: [file.unlink() for file in f.glob("tokenizer*")], "tokenizer"),
        (drop_a_weight, "lacks weights that would be left random"),
        (pickle_weights, "allow_pickle = true"),
    ],
)
def test_unusable_checkpoints_are_named(folder, tmp_path, spoil, message):
    copy = shutil.copytree(folder, tmp_path / "model")
    spoil(copy)
    with pytest.raises(mg.MfgeomError, match=message):
        mg.load_model(copy)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ("GatedRepoError", "is gated. Accept its terms"),
        ("RepositoryNotFoundError", "was not found"),
        ("RevisionNotFoundError", "no revision 'v9'"),
    ],
)
def test_the_hubs_refusals_are_named(monkeypatch, error, message):
    def refuse(*args, **kwargs):
        kind = getattr(huggingface_hub.errors, error)
        raise kind.__new__(kind)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(mg.MfgeomError, match=message):
        mg.load_model("someone/model", revision="v9")


def test_other_mistakes_are_named(folder):
    with pytest.raises(mg.MfgeomError, match="has no revisions"):
        mg.load_model(folder, revision="main")
    with pytest.raises(mg.MfgeomError, match="device 'tpu' is not available"):
        mg.load_model(folder, device="tpu")
    with pytest.raises(mg.MfgeomError, match="Expected a TransformerLens model"):
        mg.capture(tiny.plain(folder), TEXTS)


def test_revisions_come_from_the_hubs_listing_in_order_of_step(monkeypatch):
    names = ["main", "stage1-step10000-tokens21B", "stage1-step0-tokens0B", "stage1-step2000-tokens5B"]
    names += ["stage2-ingredient1-step1000-tokens3B"]
    refs = SimpleNamespace(branches=[SimpleNamespace(name=name) for name in names])
    monkeypatch.setattr(huggingface_hub, "list_repo_refs", lambda model: refs)
    config = mg.HookConfig.read(Path(__file__).parents[2] / "hooks" / "olmo2-1b-early-training.toml")
    assert [one.revision for one in expand(config)] == [names[2], names[3], names[1], names[4]]
    assert [one.revision for one in expand(config.replace(revisions="."))][-2:] == [names[4], "main"]
    with pytest.raises(mg.MfgeomError, match="No branch"):
        expand(config.replace(revisions="epoch"))


def test_only_a_jobs_own_download_is_dropped(folder, monkeypatch):
    held = {"someone/old": "model.safetensors"}
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda name, *rest: held.get(name))
    for kept in (str(folder), "someone/old"):
        with dropping_download(mg.HookConfig(model=kept)) as config:
            assert config.download_folder is None
    with dropping_download(mg.HookConfig(model="someone/new")) as config:
        (weights := Path(config.download_folder, "model.safetensors")).write_bytes(b"weights")
    assert not weights.exists() and (folder / "model.safetensors").exists()
