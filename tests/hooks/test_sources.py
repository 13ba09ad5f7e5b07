"""Where a model's files come from: a stand-in for the hub's cache, and the folders of custom modules."""

import io
import shutil
import sys
import weakref

import huggingface_hub
import pytest
import torch
from transformers import modeling_utils

import mfgeom as mg
from mfgeom.models.config import ModulePaths
from mfgeom.models.identity import checkpoints
from mfgeom.models.identity.source import resolve_revision
from mfgeom.models.info import info_of
from tests import tiny
from tests.hooks.test_load import pickle_weights

NAME, COMMIT = "someone/model", "c" * 40


@pytest.fixture
def downloads(folder, tmp_path, monkeypatch):
    """A download folder that holds one model, on a machine that is offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "downloads" / "models--someone--model"
    shutil.copytree(folder, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    return repository.parent


def test_a_download_folder_works_offline(downloads, model):
    config = mg.HookConfig(model=NAME, download_folder=str(downloads), device="cpu")
    acts = mg.capture(mg.load_model(config), tiny.TEXTS)
    assert (acts.provenance.model, acts.provenance.revision) == (NAME, COMMIT)
    torch.testing.assert_close(acts.values, mg.capture(model, tiny.TEXTS).values)
    with checkpoints.dropping_download(config) as kept:
        assert kept == config


def test_a_loaded_model_gets_its_hub_commit(downloads, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(downloads))
    assert info_of(mg.load_model(tiny.plain(NAME), tokenizer=tiny.tokenizer())).revision == COMMIT


def test_pickled_weights_are_never_swapped_for_a_conversion(downloads, monkeypatch):
    pickle_weights(next(downloads.glob("*/snapshots/*")))
    conversions = []
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(downloads))
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr(modeling_utils, "is_offline_mode", lambda: False)
    monkeypatch.setattr(modeling_utils, "auto_conversion", lambda *args, **kwargs: conversions.append(args))
    for revision in (None, "main"):
        with pytest.raises(mg.MfgeomError, match="allow_pickle = true"):
            mg.load_model(NAME, revision=revision)
    assert info_of(mg.load_model(NAME, allow_pickle=True)).revision == COMMIT and not conversions


@pytest.mark.parametrize("fails", [False, True])
def test_a_download_is_dropped_only_once_its_model_is_gone(downloads, tmp_path, monkeypatch, fails):
    from mfgeom.report import jobs

    models, alive_at_deletion, remove = [], [], shutil.rmtree

    def run(config, *args, **kwargs):
        shutil.copytree(downloads, config.download_folder, dirs_exist_ok=True)
        model = mg.load_model(config)
        models.extend(weakref.ref(weight) for weight in model.parameters())
        mg.capture(model, tiny.TEXTS, layers=[99] if fails else None)

    def watched(path, *args, **kwargs):
        if "download-" in str(path):
            alive_at_deletion.append(any(weight() is not None for weight in models))
        remove(path, *args, **kwargs)

    monkeypatch.setattr(jobs, "run", run)
    monkeypatch.setattr(jobs, "resolve_revision", lambda config: COMMIT)
    monkeypatch.setattr(shutil, "rmtree", watched)
    status = mg.run_many([NAME], tmp_path / "out", drop_downloads=True)["status"].item()
    assert models and (status, alive_at_deletion) == ("failed" if fails else "done", [False])


@pytest.fixture
def custom(tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights" / "model.safetensors").write_text("weights")
    (tmp_path / "factory.py").write_text("import layers\nTABLE = 'table.npy'\n")
    (tmp_path / "layers.py").write_text("from parts.norm import gain\n")
    return mg.HookConfig(str(tmp_path / "weights"), module=ModulePaths(f"{tmp_path}/factory.py:build", "a", "b", 8))


@pytest.mark.parametrize(
    "name",
    [*(f"weights/{name}" for name in ("a.pt", "a.pth", "a.ckpt", "best/a.npz", "a")), "parts/norm.py", "table.npy"],
)
def test_whatever_a_factory_may_read_is_part_of_the_revision(custom, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    revisions = set()
    for contents in ("first", "retrained"):
        (tmp_path / name).write_text(contents)
        revisions.add(resolve_revision(custom))
    assert len(revisions) == 2


def test_results_kept_beside_a_model_are_not(custom, folder, tmp_path):
    from mfgeom.report.folder import staged

    plain = mg.HookConfig(str(shutil.copytree(folder, tmp_path / "plain")))
    before = resolve_revision(custom), resolve_revision(plain)
    for place in (tmp_path / "weights", tmp_path / "plain"):
        tiny.random_directions().save(place / "directions.safetensors")
        (place / "notes.md").write_text("notes")
        with staged(place / "report") as staging:
            (staging / "summary.json").write_text("{}")
    (tmp_path / "analysis.py").write_text("import factory")
    assert (resolve_revision(custom), resolve_revision(plain)) == before


def test_check_takes_a_bare_name_and_prints_on_any_console(cli, folder, tmp_path, monkeypatch):
    model = shutil.copytree(folder, tmp_path / "模型")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), encoding="cp1252", write_through=True))
        status = cli("check", model)[0]
    assert status == 0 and b"\\u6a21\\u578b is usable" in console.buffer.getvalue()
