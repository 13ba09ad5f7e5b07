"""Cached activations and sweep progress are reused only if they are what would be computed now."""

import errno
import os
import shutil
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
from safetensors import SafetensorError

import mfgeom as mg
from mfgeom.core.storage import tensors
from mfgeom.engine.forward import Pass
from tests import tiny

TEXTS = mg.Stimuli.from_texts(tiny.TEXTS)
PROMPTS = mg.data.prompts()[:6]
DIRS = tiny.random_directions(["care"])


def matrix(model):
    return next(weight for weight in model.blocks[0].mlp.parameters() if weight.ndim > 1)


def lens_hook(model):
    return model.hooks(fwd_hooks=[("blocks.0.hook_resid_post", lambda stream, hook: stream + 1)])


def torch_hook(model):
    return model.blocks[0].mlp.register_forward_hook(lambda module, args, output: output + 1)


def torch_pre_hook(model):
    return model.blocks[0].mlp.register_forward_pre_hook(lambda module, args: (args[0] + 1,))


def in_place_hook_on_a_block(model):
    return model.blocks[0].register_forward_hook(lambda module, args, output: output.add_(1))


def global_hook(model):
    return torch.nn.modules.module.register_module_forward_hook(
        lambda module, args, output: output + 1 if module is model.blocks[0].mlp else None
    )


def in_place(model):
    with torch.no_grad():
        matrix(model).mul_(2)
    return nullcontext()


def through_data(model):
    matrix(model).data[0] += 1  # This leaves the tensor's version counter as it was.
    return nullcontext()


def new_dtype(model):
    model.to(torch.bfloat16)
    return nullcontext()


CHANGES = [lens_hook, torch_hook, torch_pre_hook, in_place_hook_on_a_block, global_hook]
CHANGES += [in_place, through_data, new_dtype]


def source(folder, where):
    return mg.ActivationCache(mg.HookConfig(str(folder), device="cpu"), where)


def sweep(model, checkpoint=None):
    return mg.steering.sweep(model, DIRS, PROMPTS, layers=[2], controls=0, checkpoint=checkpoint)["effect"].to_numpy()


def same(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4)


@contextmanager
def no_passes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Pass, "__enter__", lambda run: pytest.fail("stored work was done again"))
        yield


def zero_second_half(file):
    data = file.read_bytes()
    kept = (8 + int.from_bytes(data[:8], "little") + len(data)) // 2
    file.write_bytes(data[:kept].ljust(len(data), b"\0"))


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_neither_reads_the_cache_nor_poisons_it(folder, model, tmp_path, change):
    cache, clean = source(folder, tmp_path), mg.capture(model, TEXTS).values
    cache.capture(mg.Stimuli.from_texts(tiny.TEXTS[:2]))
    with change(cache.model):
        changed = cache.capture(TEXTS).values
        same(changed, mg.capture(cache.model, TEXTS).values)
    assert (changed - clean).abs().amax((0, 2)).min() > 1e-3
    same(source(folder, tmp_path).capture(TEXTS).values, clean)


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_neither_resumes_a_sweep_nor_poisons_it(folder, model, tmp_path, change):
    changing = mg.load_model(folder, device="cpu")
    clean = sweep(changing, tmp_path)
    with change(changing):
        changed = sweep(changing, tmp_path)
        same(changed, sweep(changing))
    assert abs(changed - clean).max() > 1e-3
    same(sweep(model, tmp_path), clean)


def test_a_hook_on_a_block_that_edits_in_place_is_applied_once(model):
    with lens_hook(model):
        expected = sweep(model)
    with in_place_hook_on_a_block(model):
        same(sweep(model), expected)


def test_an_unchanged_model_reuses_both(folder, tmp_path):
    cache = source(folder, tmp_path)
    captured, swept = cache.capture(TEXTS).values, sweep(cache.model, tmp_path / "progress")
    with no_passes():
        assert torch.equal(cache.capture(TEXTS).values, captured)
        assert np.array_equal(sweep(cache.model, tmp_path / "progress"), swept)


def test_half_zeroed_files_are_computed_again(folder, tmp_path):
    cache = source(folder, tmp_path)
    captured, swept = cache.capture(TEXTS).values, sweep(cache.model, tmp_path / "progress")
    for file in tmp_path.rglob("*.safetensors"):
        zero_second_half(file)
    same(source(folder, tmp_path).capture(TEXTS).values, captured)
    same(sweep(cache.model, tmp_path / "progress"), swept)


@pytest.mark.parametrize(
    "error", [None, OSError(errno.EROFS, "Read-only file system"), SafetensorError("No space left on device")]
)
def test_a_cache_that_cannot_be_written_costs_only_time(folder, model, tmp_path, monkeypatch, error):
    def refuse(*args):
        raise error

    where = tmp_path / "cache"
    if error is None:
        where.write_text("A file in its place stops even root, which ignores permissions.")
    else:
        monkeypatch.setattr(tensors, "save_file", refuse)
    expected = mg.capture(model, TEXTS).values
    monkeypatch.setenv("MFGEOM_CACHE", str(where))
    monkeypatch.setattr(tensors, "MEMORY_SHARE", 0.0)
    same(source(folder, None).capture(TEXTS).values, expected)
    same(sweep(model, where / "progress"), sweep(model))
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and file != where]


def test_with_every_disk_full_a_tensor_stays_in_memory_if_it_can(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    monkeypatch.setattr(tensors, "MEMORY_SHARE", 0.0)
    assert tensors.allocate(3, 4).untyped_storage().resizable()
    with pytest.raises(mg.MfgeomError, match="set MFGEOM_CACHE to a larger disk"):
        tensors.allocate(2**25, 2**25)


def test_the_cache_keeps_to_its_size_and_drops_what_was_used_longest_ago(folder, model, tmp_path, monkeypatch):
    monkeypatch.setenv("MFGEOM_CACHE", str(tmp_path))
    cache, files = source(folder, None), {}
    for age, text in enumerate("abc"):
        cache.capture([text])
        (files[text],) = set(tmp_path.rglob("*.safetensors")) - set(files.values())
        os.utime(files[text], (age, age))
    (mine := cache.folder / "mine.safetensors.txt").write_text("not mfgeom's")
    monkeypatch.setenv("MFGEOM_CACHE_GB", str(3.1 * files["a"].stat().st_size / 1e9))
    cache.capture(["a", "d"])
    assert [file.exists() for file in files.values()] == [True, False, True]
    sweep(model, tmp_path / "progress")
    assert not files["c"].exists() and mine.exists() and list(tmp_path.glob("progress/*"))
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.safetensors")) <= 3.1 * files["a"].stat().st_size
