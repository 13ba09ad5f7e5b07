import pytest
import torch

import mfgeom as mg
from mfgeom.core.storage import tensors
from mfgeom.hooks import cache as cache_module
from tests import tiny


@pytest.fixture
def captured(monkeypatch):
    """The number of texts that each capture sends through the model."""
    counts, real = [], cache_module.pooled_pieces
    monkeypatch.setattr(
        cache_module,
        "pooled_pieces",
        lambda info, encoded, *rest: counts.append(len(encoded)) or real(info, encoded, *rest),
    )
    return counts


def capture(folder, where, stimuli=None, **settings):
    return mg.ActivationCache(mg.HookConfig(model=str(folder), device="cpu", **settings), where).capture(
        stimuli or mg.data.foundations().test
    )


def test_a_second_run_never_loads_the_model(folder, acts, tmp_path, monkeypatch):
    first = capture(folder, tmp_path)
    monkeypatch.setattr(cache_module, "load_model", lambda config: pytest.fail("the model was loaded"))
    second = capture(folder, tmp_path)
    assert torch.equal(first.values, second.values) and torch.equal(first.norms, second.norms)
    assert first.provenance == second.provenance == acts.test.provenance
    torch.testing.assert_close(first.values, acts.test.values, atol=1e-4, rtol=0)


def test_only_new_texts_are_captured(folder, acts, tmp_path, captured):
    capture(folder, tmp_path)
    whole = capture(folder, tmp_path, mg.data.foundations())
    assert captured == [96, 384]
    torch.testing.assert_close(whole.values, acts.values, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "change",
    [
        {"pooling": "last"},
        {"site": "mlp_out"},
        {"protocol": "paper"},
        {"dtype": "bfloat16"},
        {"layers": [1]},
        {"chat_template": True},
    ],
)
def test_every_setting_that_matters_is_in_the_key(folder, tmp_path, change):
    assert not torch.equal(capture(folder, tmp_path).values, capture(folder, tmp_path, **change).values)


def test_a_changed_checkpoint_is_noticed(tmp_path):
    before = capture(tiny.save(tmp_path / "model", seed=0), tmp_path)
    after = capture(tiny.save(tmp_path / "model", seed=1), tmp_path)
    assert not torch.allclose(before.values, after.values, atol=0.1)


def test_a_killed_capture_resumes(folder, acts, tmp_path, captured, monkeypatch):
    saves = []

    def dying(*args):
        if len(saves) == 2:
            raise KeyboardInterrupt
        saves.append(len(args[3]["texts"]))
        tensors.save_tensors(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache_module, "save_tensors", dying)
        capture(folder, tmp_path, batch_tokens=300)
    torch.testing.assert_close(capture(folder, tmp_path).values, acts.test.values, atol=1e-4, rtol=0)
    assert captured == [96, 96 - sum(saves)]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"not a tensor file",
        lambda data: data.replace(b'"format_version":"2"', b'"format_version":"9"'),
        lambda data: data.replace(b"mfgeom.activations", b"others.activations"),
    ],
)
def test_an_unreadable_entry_is_recomputed(folder, tmp_path, captured, spoil):
    first = capture(folder, tmp_path)
    file = next(tmp_path.rglob("*.safetensors"))
    file.write_bytes(spoil(file.read_bytes()))
    torch.testing.assert_close(capture(folder, tmp_path).values, first.values, atol=1e-4, rtol=0)
    assert len(captured) == 2
