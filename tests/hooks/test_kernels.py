"""oneDNN is chosen by the processor, so these tests switch it on and off themselves."""

from functools import partial
from unittest import mock

import pytest
import torch

import mfgeom as mg
from mfgeom.core import matmul
from mfgeom.engine import kernels, loop
from mfgeom.models.info import is_legacy
from mfgeom.probes import adam
from tests import tiny

ONEDNN = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
pytestmark = pytest.mark.skipif(ONEDNN is None, reason="no oneDNN")


def both_ways(monkeypatch, work):
    """The results without and with oneDNN, and whether each really used it."""
    results, used = [], []
    for quicker in (False, True):
        monkeypatch.setattr(matmul, "onednn_is_quicker", lambda quicker=quicker: quicker)
        with mock.patch.object(torch.ops.mkldnn, "_linear_pointwise", wraps=ONEDNN) as spy:
            results.append(work())
        used.append(spy.called)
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
    dense = []
    monkeypatch.setattr(matmul, "onednn_is_quicker", lambda: True)
    monkeypatch.setattr(
        torch.ops.mkldnn, "_linear_pointwise", lambda *args: dense.append(args[1].is_contiguous()) or ONEDNN(*args)
    )
    torch.testing.assert_close(matmul.linear(x, weight, bias), x @ weight.T + bias)
    assert dense == [True] * (rows == 300)


def test_threads_fill_in_every_part_and_give_the_cores_back():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with torch.inference_mode():
            done = torch.zeros(5)
            matmul.in_threads(lambda index: done[index].fill_(torch.get_num_threads()), range(5))
        assert done.tolist() == [1] * 5 and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("frozen", [True, False])
def test_gradients_are_the_plain_ones(monkeypatch, frozen):
    x, weight, bias = torch.randn(2, 5, 8, requires_grad=True), torch.randn(6, 8), torch.randn(6)
    learning = [x] if frozen else [x, weight.requires_grad_()]
    results, used = both_ways(
        monkeypatch, lambda: torch.autograd.grad(matmul.linear(x, weight, bias).square().sum(), learning)
    )
    assert used == [False, frozen]
    for found in results:
        torch.testing.assert_close(found, torch.autograd.grad((x @ weight.T + bias).square().sum(), learning))


@pytest.mark.skipif(is_legacy(), reason="HookedTransformer has no linear layers")
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "olmoe"])
def test_a_long_job_packs_each_weight_once(model_of, monkeypatch, architecture):
    model, packed = model_of(architecture), []
    options = {"layers": [0, 2], "doses": [0.5, 1], "controls": 0}
    sweep = partial(mg.steering.sweep, model, tiny.random_directions(), mg.data.prompts()[:9], **options)
    monkeypatch.setattr(matmul, "onednn_is_quicker", lambda: True)
    monkeypatch.setattr(kernels, "packed_linear", lambda *args: packed.append(args[0]) or matmul.packed_linear(*args))
    expected = sweep()["effect"].values
    assert not packed
    monkeypatch.setattr(loop, "TOKENS_WORTH_PACKING", 1)
    assert sweep()["effect"].values == pytest.approx(expected, abs=1e-4)
    assert len({weight.data_ptr() for weight in packed}) == len(packed) > 0
