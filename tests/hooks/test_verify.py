"""`check_model` passes on sound models, and every one of its checks can fail."""

import gc
import weakref

import pytest
import torch

import mfgeom as mg
from mfgeom.engine import resume
from mfgeom.hooks import check as verify
from mfgeom.models.info import info_of
from tests import tiny


def failures(table):
    return set(table["check"][table["passed"].eq(False)])


def detail(table, check):
    return table.set_index("check")["detail"][check]


@pytest.fixture
def check_with(folder, monkeypatch):
    """Check a model that `spoil` has tampered with after loading."""

    def call(spoil, **settings):
        def load(config):
            model = mg.load_model(config)
            spoil(model)
            return model

        monkeypatch.setattr(verify, "load_model", load)
        return mg.check_model(mg.HookConfig(model=str(folder), device="cpu", **settings))

    return call


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_every_architecture_passes_with_its_fast_paths_on(architecture, folder_of):
    table = mg.check_model(folder_of(architecture))
    assert not failures(table) and table["passed"].eq(True).sum() == 7
    on, off = detail(table, "fast paths").split(". Dropped")
    assert off.endswith(": none.") and "resuming at blocks 1 to 4" in on and "key-value cache" in on
    for path in ("quick kernels", "shared positions", "shared openings"):
        assert f"{path};" in on and f"{path}, with gradients" in on


@pytest.mark.parametrize(
    "settings",
    [
        {"site": "resid_pre"},
        {"site": "attn_out"},
        {"protocol": "paper"},
        {"chat_template": True},
        {"dtype": "bfloat16"},
        {"layers": [0]},
    ],
)
def test_other_configs_pass(folder, settings):
    assert not failures(mg.check_model(mg.HookConfig(model=str(folder), **settings)))


def test_one_copy_of_the_model_is_in_memory_at_a_time(check_with, monkeypatch):
    first, alive, real = [], [], verify.reference_pass
    monkeypatch.setattr(verify, "reference_pass", lambda *args: alive.append(first[0]() is not None) or real(*args))
    gc.collect()
    check_with(lambda model: first.append(weakref.ref(next(model.blocks[1].mlp.parameters()))))
    assert alive == [False]


def test_a_wrong_port_fails(check_with):
    table = check_with(lambda model: next(model.blocks[1].mlp.parameters()).data.mul_(1.01))
    assert failures(table) == {"captures equal a plain forward", "logits equal a plain forward"}


def test_a_hook_name_for_another_site_fails(check_with):
    assert "captures equal a plain forward" in failures(
        check_with(lambda model: None, hook_name="blocks.{layer}.hook_resid_pre")
    )


def test_rows_that_leak_into_each_other_fail(check_with):
    def leak(model):
        point = model.hook_dict["blocks.0.hook_resid_post"]
        point.forward = lambda stream: stream + 0.1 * (stream.mean(0) - stream)

    assert "batching changes nothing" in failures(check_with(leak))


def test_a_hook_whose_edit_is_dropped_fails(check_with):
    def deafen(model):
        point = model.hook_dict["blocks.2.hook_resid_post"]
        point._call_impl = lambda stream, call=point._call_impl: (call(stream), stream)[1]

    assert failures(check_with(deafen)) == {"an edit reaches the logits"}


def test_a_zero_edit_that_changes_something_fails(check_with, monkeypatch):
    monkeypatch.setattr(verify, "add", lambda dirs, name, dose: mg.add(dirs, name, dose + 0.01))
    assert failures(check_with(lambda model: None)) == {"a zero edit changes nothing"}


@pytest.fixture
def broken_resume(monkeypatch):
    monkeypatch.setattr(resume.Replay, "_record", tiny.recording_times(2))


def test_a_wrong_resume_that_is_trusted_fails(check_with, broken_resume):
    table = check_with(lambda model: info_of(model).fast_paths.update({"resuming at block 3": True}))
    assert failures(table) == {"resuming equals the full pass"}


def test_an_unsound_resume_gives_way_to_the_plain_path(check_with, folder, model, dirs, request):
    expected = mg.steering.sweep(model, dirs, mg.data.prompts()[:9], controls=0)["effect"].values
    request.getfixturevalue("broken_resume")
    table = check_with(lambda model: None)
    assert not failures(table) and detail(table, "fast paths").endswith(
        "is used: resuming at blocks 1 to 3."
    )  # At block 4 only the final norm reads the stream.
    found = mg.steering.sweep(mg.load_model(folder, device="cpu"), dirs, mg.data.prompts()[:9], controls=0)
    assert found["effect"].values == pytest.approx(expected, abs=1e-4)


def test_outlier_positions_are_listed(folder, tmp_path):
    assert detail(mg.check_model(folder), "outlier-norm positions") == "none"
    sink = tiny.build("llama")
    with torch.no_grad():
        sink.model.embed_tokens.weight[0] *= 1e4
    sink.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    found = detail(mg.check_model(tmp_path), "outlier-norm positions")
    assert found.startswith("position 0 (") and found.endswith("not pooled)")
