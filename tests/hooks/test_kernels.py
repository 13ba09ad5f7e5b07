"""oneDNN is chosen by the processor, so these tests switch it on and off themselves."""

from functools import partial

import pytest
import torch

import mfgeom as mg
from mfgeom.core import matmul
from mfgeom.hooks.info import is_legacy
from mfgeom.probes import adam
from tests import tiny

pytestmark = pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="no oneDNN")


def both_ways(monkeypatch, work):
    """The results without and with oneDNN, and whether each really used it."""
    results, used = [], []
    for quicker in (False, True):
        monkeypatch.setattr(matmul, "onednn_is_quicker", lambda quicker=quicker: quicker)
        with torch.profiler.profile() as profile:
            results.append(work())
        used.append(any("_linear_pointwise" in event.name for event in profile.events()))
    return results, used


@pytest.mark.skipif(is_legacy(), reason="HookedTransformer has no linear layers")
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "neox", "olmoe"])
def test_captures_are_the_same_with_onednn(model_of, monkeypatch, architecture):
    model = model_of(architecture)
    results, used = both_ways(monkeypatch, lambda: mg.capture(model, tiny.TEXTS).values)
    assert used == [False, True]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert not any("forward" in vars(part) for part in model.modules() if isinstance(part, torch.nn.Linear))


def test_probes_are_the_same_with_onednn(monkeypatch):
    monkeypatch.setattr(adam, "ONEDNN_PRODUCT", 1)
    acts = mg.planted(0.3, concepts=2, d_model=48, layers=3)[0].train
    results, used = both_ways(monkeypatch, partial(mg.bootstrap, acts, partial(mg.adam_probe, seed=42), 7))
    assert used == [False, True]
    assert mg.matched_cosine(*results).min() > 1 - 1e-5


@pytest.mark.parametrize("rows", [0, 3, 300])
def test_onednn_never_gets_a_strided_weight(monkeypatch, rows):
    x, weight, bias = torch.randn(rows, 8), torch.randn(8, 24)[:, 8:16].T, torch.randn(16)[::2]
    real, dense = torch.ops.mkldnn._linear_pointwise, []
    monkeypatch.setattr(matmul, "onednn_is_quicker", lambda: True)
    monkeypatch.setattr(
        torch.ops.mkldnn, "_linear_pointwise", lambda *args: dense.append(args[1].is_contiguous()) or real(*args)
    )
    torch.testing.assert_close(matmul.linear(x, weight, bias), x @ weight.T + bias)
    assert dense == [True] * (rows == 300)
