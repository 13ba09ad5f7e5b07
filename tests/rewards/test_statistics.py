"""Resampling, layer rules, emotion vectors and the scatter, against planted geometry and SciPy."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from scipy import stats
from sklearn.decomposition import PCA
from sklearn.metrics import roc_auc_score

import mfgeom as mg
from mfgeom import rewards
from tests.rewards.planted import WIDTH, tiles


def labelled(values, concepts, **columns):
    frame = {"text": [f"row {row}" for row in range(len(concepts))], "concept": concepts, "positive": True}
    return mg.Activations.from_tensor(values, mg.Stimuli(pd.DataFrame(frame | {"split": "train"} | columns)))


def one_layer(values, names=None):
    return mg.Directions.from_tensor(np.asarray(values)[None], names)


def test_class_means_use_the_positive_rows_of_uneven_classes():
    values = np.random.default_rng(0).normal(size=(2, 9, 4))
    acts = labelled(values, list("abbaccccb"), positive=[True] * 8 + [False])
    expected = pd.DataFrame(values[1, :8]).groupby(list("abbacccc")).mean()
    np.testing.assert_allclose(mg.class_means(acts).values[1], expected, atol=1e-6)
    with pytest.raises(mg.MfgeomError, match="'b' is empty"):
        mg.class_means(labelled(values[:, :2], ["a", "b"], positive=[True, False]))


def test_bootstrap_spread_is_the_standard_error():
    values = np.random.default_rng(0).normal(size=(1, 250, 30))
    draws = mg.bootstrap_means(labelled(values, ["a"] * 50 + ["b"] * 200), n=400)
    np.testing.assert_allclose(draws.values.std(0)[0].mean(-1), [50**-0.5, 200**-0.5], rtol=0.04)


def test_permutations_stay_within_mixed_groups_and_cross_plain_ones():
    acts = labelled(np.eye(6)[None], list("ababab"), group=[0, 0, 1, 1, 2, 3])
    chosen = (3 * mg.permuted_means(acts, n=200).values[:, 0, 0]).round()
    assert (chosen.reshape(200, 3, 2).sum(-1) == 1).all() and len(chosen.unique(dim=0)) == 8


def test_layer_scores_against_scikit_learn():
    acts = tiles(0.0, size=0.3, nuisance=0.1)
    dirs = rewards.reward_vectors(mg.class_means(acts.train)).directions()
    scores = mg.layer_scores(dirs, acts.test).sel(layer=1, concept="gold")
    along, own = ((acts.test.values[1] @ dirs.values[1, 1]).numpy(), acts.test.stimuli.frame["concept"] == "gold")
    assert scores["auroc"] == pytest.approx(roc_auc_score(own, along))
    t = stats.ttest_ind(along[own], along[~own]).statistic
    assert scores["cohens_d"] == pytest.approx(t * (1 / 10 + 1 / 20) ** 0.5, rel=1e-4)
    bins = pd.cut(along / acts.test.values[1].norm(dim=-1).numpy(), 50)
    assert scores["overlap"] == pytest.approx(pd.crosstab(bins, own, normalize="columns").min(axis=1).sum())


def test_layer_rules_and_their_ties():
    measures = {
        "auroc": [np.nan, 0.9, 1.0, 1.0, 0.8, 0.7],
        "cohens_d": [np.nan, 1.0, 2.0, 3.0, 1.0, -4.0],
        "overlap": [np.nan, 0.1, 0.3, 0.3, 0.2, 0.4],
    }
    scores = xr.Dataset({name: ("layer", row) for name, row in measures.items()}, {"layer": range(6)})
    scores = scores.expand_dims(concept=["mold"])
    assert (mg.readout_layer(scores), mg.steering_layer(scores).item()) == (3, (3 + 5 + 1) // 3)
    assert [mg.depth_layer(range(depth), *share) for depth in (36, 24) for share in ((5, 6), (2, 3))] == [
        30,
        24,
        20,
        16,
    ]


def test_the_planted_layer_is_chosen():
    acts = tiles(0.0, size=0.0, layers=4, nuisance=0.0)
    acts.values[2] = tiles(0.0, nuisance=0.0).values[0]
    assert rewards.choose_layers(acts)["emotion_layer"] == 2
    with pytest.raises(mg.Unsupported, match="No held-out"):
        rewards.choose_layers(acts.train)


def test_emotion_vectors_against_scikit_learn():
    rng = np.random.default_rng(0)
    stories, neutrals = rng.normal(size=(2, 12, 10)), rng.normal(size=(2, 40, 10)) * np.arange(1, 11) + 5
    acts = labelled(stories, list("aabbbbcccddd")), labelled(neutrals, ["neutral"] * 40)
    means = pd.DataFrame(stories[1]).groupby(list("aabbbbcccddd")).mean().to_numpy()
    centred, components = means - means.mean(0), PCA(0.5).fit(neutrals[1]).components_
    assert 1 < len(components) < 5
    expected = centred - centred @ components.T @ components
    np.testing.assert_allclose(rewards.emotion_vectors(*acts).values[1], expected, atol=1e-5)
    np.testing.assert_allclose(rewards.emotion_vectors(*acts, variance=0.0).values[1], centred, atol=1e-5)


def test_the_scatter_against_scipy_and_real_random_banks():
    rng = np.random.default_rng(0)
    axes = rewards.reward_vectors(mg.class_means(tiles(0.0))).directions()
    bank = mg.Directions.from_tensor(rng.normal(size=(2, 171, WIDTH)))
    result = mg.bank_scatter(bank, axes, 1)
    x, y = (bank.values[1] @ axes.values[1].T).T.numpy()
    line = stats.linregress(x, y)
    np.testing.assert_allclose([result[name] for name in ("slope", "intercept", "r")], line[:3], atol=1e-5)
    assert result["extreme"].sel(axis="gold", end="lowest").to_numpy().tolist() == list(map(str, y.argsort()[:5]))
    assert result["extreme_cosine"].sel(axis="mold", end="highest", rank=1) == pytest.approx(x.max(), abs=1e-6)
    banks = torch.nn.functional.normalize(torch.from_numpy(rng.normal(size=(300, 171, WIDTH))).float(), dim=-1)
    direct = [np.corrcoef(points.T)[0, 1] for points in (banks @ axes.values[1].T).numpy()]
    assert stats.ks_2samp(direct, result["null_r"]).pvalue > 0.01
    assert result["null_slope"].mean() == pytest.approx(result["axis_cosine"].item(), abs=0.01)


def valenced_bank(strength, rng):
    valence = rng.uniform(-1, 1, 171)
    points = rng.normal(size=(171, WIDTH))
    points[:, 0] += strength * valence
    return one_layer(points), {str(index): float(value) for index, value in enumerate(valence)}


def test_planted_valence_is_found_with_its_sign():
    bank, ratings = valenced_bank(2.0, np.random.default_rng(0))
    axes = one_layer([-np.eye(WIDTH)[0], np.eye(WIDTH)[0]], ["mold", "gold"])
    result = mg.ordering_test(bank, axes, 0, ratings, n=200)
    expected = stats.spearmanr(bank.values[0, :, 0], list(ratings.values())).statistic
    assert result["rho"] == pytest.approx(expected) and expected > 0.5 and result["p"] == 1 / 201
    draws = mg.Directions.from_tensor(axes.values[None], axes.concepts)
    assert mg.bank_draws(bank, draws, 0, ratings)["rho"].item() == pytest.approx(expected)
    with pytest.raises(mg.MfgeomError, match="no rating"):
        mg.ordering_test(bank, axes, 0, {"0": 1.0})


def test_shuffling_alone_would_pass_arbitrary_axes():
    rng = np.random.default_rng(0)
    bank, ratings = valenced_bank(6.0, rng)
    tests = [
        mg.ordering_test(bank, one_layer(rng.normal(size=(2, WIDTH))), 0, ratings, n=99, seed=seed)
        for seed in range(40)
    ]
    assert np.mean([test["null_p"].sel(null="shuffled") <= 0.05 for test in tests]) > 0.5
    assert np.mean([test["p"] <= 0.05 for test in tests]) <= 0.125


def test_battery_alignment_finds_only_the_planted_concept():
    battery, truth = mg.planted(0.0, 4, d_model=WIDTH, layers=2, noise=0.7)
    acts = tiles(0.0, size=0.0)
    acts.values[:, 40:80] += truth.values[:, 2:3]
    result = rewards.battery_alignment(acts, battery, 1, n=99).sel(axis="gold")
    assert (result["p"] <= 0.05).to_numpy().tolist() == [False, False, True, False]
    assert result["low"].sel(concept="c2") > 0.6


@pytest.mark.parametrize("resample", [mg.bootstrap_means, mg.permuted_means])
def test_many_classes_are_resampled_as_few_are(resample, monkeypatch):
    acts = mg.planted(0.2, pairs=5, d_model=8, layers=2)[0]
    dense = resample(acts, 7).values
    monkeypatch.setattr("mfgeom.geometry.means.classes.MOST_DENSE_CLASSES", 2)
    torch.testing.assert_close(resample(acts, 7).values, dense)
