from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA, TruncatedSVD
from torch import nn

import mfgeom as mg
from mfgeom.core import matmul, undo
from mfgeom.probes import adam, device, fitting
from mfgeom.probes.design import designs

ESTIMATORS = [mg.adam_probe, mg.mean_diff, mg.paired_pca]


def autograd_probe(x, y, seed):
    """The published recipe, one probe at a time."""
    torch.manual_seed(seed or 0)
    probe = nn.Linear(x.shape[1], 1)
    if seed is None:
        nn.init.zeros_(probe.weight), nn.init.zeros_(probe.bias)
    optimiser = torch.optim.Adam(probe.parameters(), lr=0.01)
    for _ in range(50):
        optimiser.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(probe(x)[:, 0], y.float()).backward()
        optimiser.step()
    return probe.weight.detach()[0] / probe.weight.norm().item(), (probe.bias / probe.weight.norm()).item()


def relabelled(acts, **columns):
    return mg.Activations.from_tensor(acts.values, mg.Stimuli(acts.stimuli.frame.assign(**columns)))


@pytest.mark.parametrize("seed", [None, 42])
def test_the_batched_probe_equals_autograd(acts, seed):
    state = torch.get_rng_state()
    dirs = mg.fit(acts.train, partial(mg.adam_probe, seed=seed))
    assert torch.equal(state, torch.get_rng_state()), "the global generator is the user's"
    for layer, concept in [(0, 0), (3, 4)]:
        design = designs(acts.train)[concept]
        vector, bias = autograd_probe(acts.train.values[layer, design.rows], torch.tensor(design.labels), seed)
        assert float(vector @ dirs.values[layer, concept]) > 0.9999
        assert float(dirs.bias[layer, concept]) == pytest.approx(bias, abs=0.02)


def test_a_bootstrap_draw_equals_a_fit_on_the_repeated_pairs(acts, monkeypatch):
    monkeypatch.setattr(adam, "CHUNK_PARAMETERS", 100)
    design = designs(acts.train)[2]
    counts = (design.bootstrapped(5, 7).weights[3] * 64).round().astype(int)
    assert counts.sum() == 64 and (counts[::2] == counts[1::2]).all() and counts.max() > 1
    rows = np.repeat(np.arange(64), counts)
    vector, _ = autograd_probe(acts.train.values[1, design.rows[rows]], torch.tensor(design.labels[rows]), 42)
    draws = mg.bootstrap(acts.train, partial(mg.adam_probe, seed=42), n=5, seed=7)
    assert draws.values.shape == (5, 4, 6, 32) and float(vector @ draws.values[3, 1, 2]) > 0.9999


@pytest.mark.parametrize("estimator", ESTIMATORS)
@given(seed=st.integers(0, 10_000))
def test_a_planted_direction_is_found_with_its_sign(estimator, seed):
    acts, truth = mg.planted(0.2, 2, d_model=16, noise=0.15, seed=seed)
    found = mg.fit(acts, estimator, controls=0)
    swapped = mg.fit(relabelled(acts, positive=~acts.stimuli.frame["positive"]), estimator, controls=0)
    assert mg.matched_cosine(found, truth).min() > 0.7
    assert mg.matched_cosine(found, swapped).max() < -0.99
    assert mg.accuracy(found, acts).min() > 0.8


@pytest.mark.parametrize("d_model", [8, 64])
def test_paired_pca_equals_scikit_learn_and_centring_loses_the_signal(d_model):
    acts, truth = mg.planted(0.0, 1, d_model=d_model, noise=0.2)
    differences = (acts.values[0, ::2] - acts.values[0, 1::2]).double().numpy()
    plain, centred = (
        mg.fit(acts, partial(mg.paired_pca, centre=centre)).values[0, 0].numpy() for centre in (False, True)
    )
    assert abs(plain @ TruncatedSVD(1, algorithm="arpack").fit(differences).components_[0]) > 0.9999
    assert abs(centred @ PCA(1).fit(differences).components_[0]) > 0.999
    assert plain @ truth.values[0, 0].numpy() > 0.9 > abs(centred @ truth.values[0, 0].numpy())


def test_uneven_classes_count_equally():
    acts, _ = mg.planted(0.0, 1, pairs=200, d_model=8, noise=0.1)
    frame = acts.stimuli.frame
    uneven = relabelled(acts, group=range(len(frame))).select(~frame["positive"] | (frame.index < 40))
    x, y = uneven.values[0], torch.tensor(uneven.stimuli.frame["positive"].to_numpy())
    expected = nn.functional.normalize(x[y].mean(0) - x[~y].mean(0), dim=0)
    torch.testing.assert_close(mg.fit(uneven, mg.mean_diff).values[0, 0], expected, atol=1e-5, rtol=0)
    assert mg.accuracy(mg.fit(uneven), uneven.select(y.numpy())).item() > 0.6
    with pytest.raises(mg.Unsupported, match="every group to hold both classes"):
        mg.fit(uneven, mg.paired_pca)


@given(seed=st.integers(0, 10_000))
def test_the_order_of_rows_changes_nothing(acts, dirs, seed):
    order = torch.randperm(384, generator=torch.Generator().manual_seed(seed))
    shuffled = acts.train.take(order, mg.Stimuli(acts.train.stimuli.frame.iloc[order.numpy()]))
    assert mg.matched_cosine(dirs, mg.fit(shuffled, mg.mean_diff, controls=0)).min() > 0.99999


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_classes_that_do_not_differ_have_no_direction(estimator):
    acts, _ = mg.planted(0.3, 2, layers=2, d_model=8)
    acts.values[0] = torch.randn(8)
    dirs = mg.fit(acts, estimator)
    assert mg.accuracy(dirs, acts).isnull().all("concept").values.tolist() == [True, False]
    assert mg.spectrum(mg.cosine(dirs))["effective_dim"].isnull().values.tolist() == [True, False]


def test_a_concept_with_one_class_is_named(acts):
    frame = acts.stimuli.frame
    with pytest.raises(mg.MfgeomError, match="'liberty' has only one class: all its rows are positive"):
        mg.fit(acts.select(frame["positive"] | (frame["concept"] != "liberty")))
    with pytest.raises(mg.MfgeomError, match="over the limit"):
        mg.bootstrap(acts, n=10**9)


def test_an_estimator_of_ones_own(acts, dirs):
    def doubled(x, labels, weights, groups):
        return 2 * mg.mean_diff(x, labels, weights)

    own = mg.fit(acts.train, doubled)
    torch.testing.assert_close(own.bias, dirs.bias)
    assert own.provenance.estimator == "doubled"


@pytest.mark.parametrize("centre", [False, True])
@pytest.mark.parametrize(("pairs", "width"), [(150, 200), (200, 150)])
def test_paired_pca_of_many_pairs_equals_a_full_svd(pairs, width, centre):
    acts = mg.planted(0.0, 1, pairs=pairs, d_model=width, layers=2, anisotropy=1.0)[0].train
    acts.values[1] = 0
    gaps = (acts.values[0, ::2] - acts.values[0, 1::2]).double()
    expected = torch.linalg.svd(gaps - centre * gaps.mean(0)).Vh[0]
    found = mg.fit(acts, partial(mg.paired_pca, centre=centre), controls=0).values[:, 0]
    assert abs(found[0].double() @ expected) > 1 - 1e-5 and found[1].isnan().all()


def test_the_probe_survives_the_loss_of_the_fused_kernel(acts, monkeypatch):
    fused = mg.fit(acts.train)
    monkeypatch.delattr(torch, "_fused_adam_")
    plain = mg.fit(acts.train)
    torch.testing.assert_close((plain.values, plain.bias), (fused.values, fused.bias), atol=1e-4, rtol=0)


@pytest.mark.parametrize("onednn", [False, True][: 1 + hasattr(torch.ops.mkldnn, "_linear_pointwise")])
@pytest.mark.parametrize(("scheme", "name"), [(mg.label_flips, "flipped"), (mg.bootstrap, "bootstrapped")])
def test_wide_resampled_mean_differences_equal_plain_means(monkeypatch, onednn, scheme, name):
    monkeypatch.setattr(matmul, "onednn_is_quicker", lambda: onednn)
    monkeypatch.setattr(fitting, "THREAD_VALUES", 400_000)
    acts = mg.planted(0.3, 1, d_model=1024, layers=3)[0].train
    found, draws = scheme(acts, mg.mean_diff, 100, 3), getattr(designs(acts)[0], name)(100, 3)
    for draw, layer in [(0, 0), (99, 2)]:
        x, labels, weights = acts.values[layer].double().numpy(), draws.labels[draw], draws.weights[draw]
        high, low = (np.average(x[side], 0, weights[side]) for side in (labels, ~labels))
        unit = (high - low) / np.linalg.norm(high - low)
        np.testing.assert_allclose(found.values[draw, layer, 0], unit, atol=1e-5)
        assert found.bias[draw, layer, 0].item() == pytest.approx(-unit @ (high + low) / 2, abs=1e-4)


@pytest.mark.parametrize("centre", [False, True])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_paired_pca_of_flipped_pairs_equals_a_full_svd_at_any_scale(centre, scale):
    acts = mg.planted(0.0, 1, pairs=150, d_model=200, noise=1.0)[0].train
    acts.values.mul_(scale)
    found = mg.label_flips(acts, partial(mg.paired_pca, centre=centre), 2)
    for vector, labels in zip(found.values[:, 0, 0], designs(acts)[0].flipped(2, 0).labels, strict=True):
        gaps = (acts.values[0, labels] - acts.values[0, ~labels]).double()
        assert abs(vector.double() @ torch.linalg.svd(gaps - centre * gaps.mean(0)).Vh[0]) > 1 - 1e-5


def test_paired_pca_of_many_equal_differences_is_that_difference():
    acts, truth = mg.planted(0.0, 1, pairs=150, d_model=200)
    acts.values[0, 1::2], acts.values[0, ::2] = 0, truth.values[0, 0]
    assert mg.matched_cosine(mg.fit(acts, mg.paired_pca, controls=0), truth).item() > 1 - 1e-6


def test_a_full_accelerator_leaves_the_work_to_the_cpu():
    tried = []

    @device.on_accelerator
    def double(x, *, y):
        tried.append((x.device.type, y.device.type))
        if not x.is_cpu:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
        return x + y

    with undo.Scope():
        device.fit_on("meta")
        assert double(torch.ones(1), y=torch.ones(1)).item() == 2
    assert tried == [("meta", "meta"), ("cpu", "cpu")]
