"""Adapters in half precision, against PEFT's own forward in float32."""

import json
import shutil

import pandas as pd
import peft
import pytest
import torch
import transformers as hf

import mfgeom as mg
from mfgeom.models.info import info_of, is_legacy
from tests import tiny
from tests.hooks.test_loaded import offloading

bridge_only = pytest.mark.skipif(is_legacy(), reason="HookedTransformer takes only a merged adapter")
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Setting `save_embedding_layers`")
TOKENS = torch.randint(2, 1200, (192, 32), generator=torch.Generator().manual_seed(0))


def lora(folder, size, **options):
    base = tiny.plain(folder)
    torch.manual_seed(0)
    settings = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False, **options}
    tuned = peft.get_peft_model(base, peft.LoraConfig(**settings)).eval()
    for name, weight in tuned.named_parameters():
        if "lora_B" in name:
            weight.data *= size
        elif "modules_to_save" in name:
            weight.data += 0.1 * torch.randn_like(weight)
    return tuned


@torch.no_grad()
def logits(model):
    output = model(TOKENS)
    return getattr(output, "logits", output).float()


def share_kept(change, true_change):
    return float((change * true_change).sum() / true_change.square().sum())


@pytest.fixture(scope="module")
def checkpoint(folder_of, tmp_path_factory):
    """Phi-3 fuses its gate and up projections, as well as its queries, keys and values."""
    phi = tmp_path_factory.mktemp("phi3")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tiny.ARCHITECTURES, "phi3", (hf.Phi3Config, tiny.ARCHITECTURES["llama"][1]))
        tiny.save(phi, "phi3")
    return lambda name: phi if name == "phi3" else folder_of(name)


@bridge_only
@pytest.mark.parametrize("name", ["llama", "gpt2", "neox", "phi3"])
def test_a_small_update_survives_half_precision(checkpoint, tmp_path, name):
    folder = checkpoint(name)
    (tuned := lora(folder, 4e-4)).save_pretrained(tmp_path)
    true_change = logits(tuned) - logits(tiny.plain(folder))
    ours, base = (mg.load_model(source, dtype="bfloat16", device="cpu") for source in (tmp_path, folder))
    assert share_kept(logits(ours) - logits(base), true_change) == pytest.approx(1, abs=0.08)
    half = tiny.plain(folder, dtype=torch.bfloat16)
    before = logits(half)
    merged = peft.PeftModel.from_pretrained(half, tmp_path).merge_and_unload()
    assert share_kept(logits(merged) - before, true_change) < 0.7


@bridge_only
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("llama", "gpt2", "neox", "phi3")),
        ("llama", {"use_dora": True}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["norm"]}),
    ],
)
def test_an_unmerged_adapter_is_exact_under_hooks(checkpoint, name, options):
    """A PEFT model given as an object is never merged, so float32 can show that nothing is lost."""
    tuned = lora(checkpoint(name), 1, **options)
    before = logits(tuned)
    model, dirs = mg.load_model(tuned, tokenizer=tiny.tokenizer()), tiny.random_directions()
    with model.hooks(fwd_hooks=mg.add(dirs, "care", 2, [1], scale="raw")):
        found = mg.capture(model, tiny.TEXTS, mg.HookConfig(clip=False)).values
    edit = {1: tiny.sparing_start(lambda stream: stream + 2 * dirs.values[1, 0])}
    expected = tiny.forward(tuned.get_base_model(), tiny.ids(tiny.TEXTS[0]), edit)[1][:, 1:].mean(1)
    torch.testing.assert_close(found[:, 0], expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(logits(model), before, atol=1e-3, rtol=0)
    assert torch.equal(logits(tuned), before)


@bridge_only
def test_an_offloaded_model_takes_an_adapter(folder, tmp_path):
    (tuned := lora(folder, 1)).save_pretrained(tmp_path)
    model = mg.load_model(tmp_path, device_map=offloading())
    assert any(weight.is_meta for weight in model.parameters())
    torch.testing.assert_close(logits(model), logits(tuned), atol=1e-3, rtol=0)
    for options in ({"use_dora": True}, {"modules_to_save": ["norm"]}):
        lora(folder, 1, **options).save_pretrained(tmp_path)
        with pytest.raises(mg.MfgeomError, match="only plain LoRA"):
            mg.load_model(tmp_path, device_map=offloading())


@bridge_only
def test_the_lens_sees_an_adapted_unembedding(folder):
    tuned, dirs = lora(folder, 1, target_modules=["lm_head"]), tiny.random_directions()
    found = mg.logit_lens(mg.load_model(tuned, tokenizer=tiny.tokenizer()), dirs, 1)["score"].sel(end="promoted")
    assert found.values == pytest.approx(tuned.lm_head(dirs.values[1]).topk(10).values.detach().numpy(), abs=1e-5)


@pytest.mark.parametrize("options", [{"use_dora": True}, *([{}] if is_legacy() else [])])
def test_what_cannot_be_kept_apart_is_refused(folder_of, tmp_path, options):
    lora(folder_of("neox"), 1, **options).save_pretrained(tmp_path)
    with pytest.raises(mg.MfgeomError, match='dtype = "float32"'):
        mg.load_model(tmp_path, dtype="bfloat16", device="cpu")


def test_a_trained_adapter_names_no_path_and_still_finds_its_base(folder, folder_of, tmp_path, monkeypatch):
    from mfgeom.models.identity.source import as_config, resolve_revision
    from mfgeom.rewards.training.state import save_checkpoint

    base, out = shutil.copytree(folder, tmp_path / "private-folder" / "base"), tmp_path / "out"
    out.mkdir()
    for _ in range(2):
        save_checkpoint(out, {"model": resolve_revision(as_config(base))}, lora(base, 1))
    files = [path for path in out.rglob("*") if path.is_file()]
    assert not [file for file in files if b"private-folder" in file.read_bytes()]
    assert len({file.stat().st_mode for file in files}) == 1 and len(list(out.glob("earlier/*/checkpoint"))) == 1
    assert as_config(out / "checkpoint").model == str(base)

    monkeypatch.setenv("MFGEOM_CACHE", str(tmp_path / "another-machine"))
    shutil.copytree(folder_of("llama", 1), out / "base")
    with pytest.raises(mg.MfgeomError, match="'base', which was not found"):
        as_config(out / "checkpoint")
    assert as_config(out / "checkpoint", base=str(base)).model == str(base)


def test_an_adapter_loads_the_revision_that_it_was_trained_on(tmp_path):
    from mfgeom.models.identity.source import as_config

    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "a/b", "revision": "step9"}))
    assert (as_config(tmp_path).model, as_config(tmp_path).revision) == ("a/b", "step9")


def as_peft_runs(tuned, text="The nurse stayed"):
    ids = tiny.ids(text)
    return tuned(torch.tensor([ids])).logits[0].log_softmax(-1)[-2, ids[-1]].item()


def as_we_run(folder, **keys):
    table = pd.DataFrame({"prompt": ["The nurse"], "continuation": " stayed"})
    return mg.steering.score(mg.load_model(folder, **keys), table)["score"].item()


def with_lora(module, **settings):
    torch.manual_seed(1)
    return peft.get_peft_model(
        module, peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM", **settings)
    ).eval()


@pytest.mark.parametrize("targets", [["lm_head"], ["embed_tokens"], ["lm_head", "embed_tokens"]])
def test_an_adapter_on_a_tied_matrix_leaves_its_twin_alone(tmp_path, targets):
    tuned = with_lora(tiny.plain(tiny.save(tmp_path / "base", tie_word_embeddings=True)), target_modules=targets)
    tuned.save_pretrained(tmp_path / "adapter")
    assert as_we_run(tmp_path / "adapter") == pytest.approx(as_peft_runs(tuned), abs=1e-3)


def test_the_check_compares_with_peft_itself(folder, tmp_path, monkeypatch):
    with_lora(tiny.plain(folder), target_modules=["q_proj"]).save_pretrained(tmp_path)
    assert mg.check_model(tmp_path)["passed"].dropna().all()
    monkeypatch.setattr("mfgeom.models.loading.adapters._merged", lambda tuned, config: tuned.unload())
    assert not mg.check_model(tmp_path).set_index("check")["passed"]["logits equal a plain forward"]


@pytest.mark.parametrize("rows", [1202, 1216, None])
def test_an_adapter_brings_its_tokenizer_template_stop_tokens_and_added_tokens(folder, tmp_path, rows):
    module, words = tiny.plain(folder), tiny.tokenizer(chat="{{ messages[0].content }}<ask>")
    words.add_tokens(["<ask>", "<tell>"], special_tokens=True)
    if rows:
        module.resize_token_embeddings(rows)
    tuned = with_lora(module, target_modules=["q_proj"], modules_to_save=rows and ["embed_tokens", "lm_head"])
    for part in (tuned, words, hf.GenerationConfig(eos_token_id=[1, 1201])):
        part.save_pretrained(tmp_path)
    reference = tuned if rows else peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    assert as_we_run(tmp_path) == pytest.approx(as_peft_runs(reference), abs=1e-3)
    model = mg.load_model(tmp_path, chat_template=True, pooling="none")
    assert mg.capture(model, "Rain", positions="all").stimuli.frame["token"].tolist()[-1] == "<ask>"
    assert info_of(model).kind.stop_ids == [1, 1201]
