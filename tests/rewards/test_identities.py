"""`rewards.geometry` against algebra, and against the rows that the paper prints."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mfgeom as mg
from mfgeom.rewards import geometry, reward_vectors

TILES = ("mold", "gold", "path")
ROWS = json.loads((Path(__file__).parent / "published.json").read_text())["rows"]
seeds = st.integers(0, 2**31)


def random_means(seed, layers=3, width=8):
    rng = np.random.default_rng(seed)
    return dict(zip(TILES, torch.from_numpy(rng.normal(size=(3, layers, width)) + 20), strict=True))


def planar(k):
    """Offsets from Path of equal length, whose cosine is k."""
    points = torch.tensor([[1, 0], [k, (1 - k**2) ** 0.5], [0, 0]], dtype=torch.float64)
    return dict(zip(TILES, points[:, None] + 3, strict=True))


@given(seeds)
def test_equation_1_is_one_and_a_half_centred_means_that_sum_to_zero(seed):
    raw = random_means(seed)
    means = mg.Vectors.from_mapping(raw)
    vectors = mg.one_vs_rest(means).values
    torch.testing.assert_close(vectors[:, 0], raw["mold"] - (raw["gold"] + raw["path"]) / 2)
    torch.testing.assert_close(vectors, 1.5 * mg.centred(means).values)
    assert vectors.sum(1).abs().max() < 1e-10
    a, b = mg.common_reference(means, "path").values.unbind(1)
    torch.testing.assert_close(reward_vectors(raw).values, torch.stack([a - b / 2, b - a / 2], dim=1))


@given(seeds)
def test_centred_angles_sum_to_a_full_turn(seed):
    result = geometry(random_means(seed))
    np.testing.assert_allclose(np.degrees(np.arccos(result["centred_cosine"])).sum("pair"), 360, atol=0.01)
    np.testing.assert_allclose(result["centred_cosine"].sel(pair="mold-gold"), result["one_vs_rest_cosine"], atol=1e-6)


@given(st.floats(-1, 0.99))
def test_the_two_cosines_are_tied_when_offsets_are_equally_long(k):
    result = geometry(planar(k))
    assert result["common_reference_cosine"].item() == pytest.approx(k, abs=1e-6)
    assert result["one_vs_rest_cosine"].item() == pytest.approx((5 * k - 4) / (5 - 4 * k), abs=1e-6)


@pytest.mark.parametrize(("k", "expected"), [(0.0, -0.8), (-0.60, -0.947)], ids=["orthogonal", "figure 21 and table 7"])
def test_known_points(k, expected):
    assert geometry(planar(k))["one_vs_rest_cosine"].item() == pytest.approx(expected, abs=0.0015)


def test_noise_alone_gives_the_stated_baselines():
    result = geometry(random_means(0, layers=4, width=20_000))
    for name, value in mg.rewards.NO_STRUCTURE.items():
        np.testing.assert_allclose(result[f"{name}_cosine"], value, atol=0.02)


@pytest.mark.parametrize("row", ROWS, ids=[row[0] for row in ROWS])
def test_published_rows(row):
    """Two of a row's angles fix the three centred means, and so its third cosine and the implied one."""
    _, minimum, *cosines, implied = row
    mold_gold, mold_path, gold_path = np.arccos(cosines)
    assert np.degrees(mold_gold + mold_path + gold_path) == pytest.approx(360, abs=0.1)
    mold = np.sin(2 * np.pi - mold_gold - mold_path) * np.array([1, 0])
    gold = np.sin(mold_path) * np.array([np.cos(mold_gold), np.sin(mold_gold)])
    result = geometry({"mold": mold[None] + 5, "gold": gold[None] + 5, "path": 5 - mold[None] - gold})
    np.testing.assert_allclose(result["centred_cosine"][0], cosines, atol=0.002)
    assert result["common_reference_cosine"].item() == pytest.approx(implied, abs=0.008)
    assert minimum <= result["one_vs_rest_cosine"].item()


def test_equal_means_give_nan_and_leave_the_summary():
    means = random_means(1)
    for tensor in means.values():
        tensor[0] = 20 + 1e-7 * tensor[0]
    curve = geometry(means)["one_vs_rest_cosine"]
    assert curve.isnull().to_numpy().tolist() == [True, False, False]
    summary = mg.over_layers(curve)
    assert (summary["mean"], summary["minimum"]) == (curve[1:].mean(), curve[1:].min())
    assert (summary["argmin"], summary["layers"]) == (1 + curve[1:].to_numpy().argmin(), 2)
    assert mg.over_layers(curve[:1])[["mean", "minimum", "argmin"]].to_dataarray().isnull().all()


def test_key_order_and_precision_do_not_matter():
    means = random_means(2)
    other = {name: means[name].float().numpy() for name in reversed(TILES)}
    np.testing.assert_allclose(geometry(other)["one_vs_rest_cosine"], geometry(means)["one_vs_rest_cosine"], atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gold": None}, "exactly mold, gold and path"),
        ({"gold": torch.empty(3, 0, 8).mean(1)}, "class is empty"),
        ({"gold": torch.ones(3, 9)}, "one shape"),
    ],
)
def test_unusable_means_are_refused(change, message):
    means = {name: value for name, value in (random_means(0) | change).items() if value is not None}
    with pytest.raises(mg.MfgeomError, match=message):
        geometry(means)


def test_norm_matching_changes_lengths_and_no_cosine(tmp_path):
    target, control = reward_vectors(random_means(3)), reward_vectors(random_means(4))
    mg.norm_matched(control, target).save(tmp_path / "control.safetensors")
    matched = mg.Vectors.load(tmp_path / "control.safetensors")
    np.testing.assert_allclose(matched.lengths(), target.lengths())
    np.testing.assert_allclose(mg.matched_cosine(matched.directions(), control.directions()), 1, atol=1e-6)
    with pytest.raises(mg.MfgeomError, match="one width"):
        mg.norm_matched(reward_vectors(random_means(4, width=5)), target)
