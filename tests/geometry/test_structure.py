"""Each test of structure fires on planted structure, and stays quiet without it."""

import itertools

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import silhouette_score

import mfgeom as mg
from tests.rates import at_most

GROUPS = {"first": ["c0", "c1", "c2"], "second": ["c3", "c4", "c5"]}


def blocks(within, between, size=3):
    label = np.arange(2 * size) // size
    return np.where(np.eye(2 * size), 1, np.where(label[:, None] == label, within, between))


def random_directions(seed, count, width=12, layers=1):
    values = torch.randn(layers, count, width, generator=torch.Generator().manual_seed(seed))
    return mg.Directions.from_tensor(values, [f"c{index}" for index in range(count)])


@pytest.mark.parametrize(
    ("truth", "expected"), [(0.0, "isolation"), (0.4, "integration"), (1.0, "collapse"), (-0.19, "opposition")]
)
def test_regimes(truth, expected):
    acts = mg.planted(truth, d_model=256, noise=0.4, layers=5)[0].train
    observed, null = (mg.mean_cosine(mg.fit(acts, mg.mean_diff)), mg.mean_cosine(mg.label_flips(acts, mg.mean_diff)))
    assert (mg.regime(observed, null, mg.mean_cosine(mg.corrected_cosine(acts)))["regime"] == expected).sum() >= 4
    assert observed.max() < 0.95, "noise keeps even collapsed directions under the paper's line"


def test_noise_is_not_called_isolation():
    acts = mg.planted(0.0, d_model=256, noise=100.0)[0].train
    observed, null = (mg.mean_cosine(mg.fit(acts, mg.mean_diff)), mg.mean_cosine(mg.label_flips(acts, mg.mean_diff)))
    assert mg.regime(observed, null, mg.mean_cosine(mg.corrected_cosine(acts)))["regime"].item() == "undetermined"


def test_noise_that_beats_the_null_by_luck_is_not_called_integration():
    acts = mg.planted(0.0, d_model=64, noise=100.0, layers=300)[0].train
    observed, null = mg.mean_cosine(mg.fit(acts, mg.mean_diff)), mg.mean_cosine(mg.label_flips(acts, mg.mean_diff, 60))
    halves = mg.split_half(acts, mg.mean_diff)["split_half"].mean("concept")
    assert (mg.regime(observed, null)["regime"] == "integration").sum() >= 5
    found = mg.regime(observed, null, mg.mean_cosine(mg.corrected_cosine(acts)), halves)["regime"]
    assert at_most(found != "undetermined", 0.001)
    assert (mg.regime(observed + 0.5, null, observed * np.nan, halves + 0.5)["regime"] == "integration").all()


def test_noise_is_called_integrated_one_time_in_forty():
    acts, truth = mg.planted(0.0, 3, pairs=12, test_pairs=0, d_model=16, layers=2000)
    acts.values[:, ::2] -= truth.values.repeat_interleave(12, dim=1)
    observed = mg.mean_cosine(mg.fit(acts, mg.mean_diff, controls=0))
    found = mg.regime(observed, mg.mean_cosine(mg.label_flips(acts, mg.mean_diff, 79)))
    assert at_most(found["regime"] == "integration", 0.025) and at_most(found["p"] <= 0.05, 0.05)


def test_only_uncentred_dimensions_see_collapse():
    apart, together = (mg.spectrum(mg.cosine(mg.planted(cosine)[1])).squeeze() for cosine in (0.0, 0.99))
    assert apart["effective_dim"] == together["effective_dim"] == 5
    assert (apart["effective_dim_uncentred"], together["effective_dim_uncentred"]) == (6, 1)
    assert (apart["participation_ratio"].item(), together["participation_ratio"].item()) == pytest.approx(
        (6, 36 / (6 + 30 * 0.99**2))
    )


@given(seed=st.integers(0, 999), sizes=st.sampled_from([(3, 3), (2, 4), (2, 2, 2), (1, 2, 3), (1, 1, 3)]))
def test_the_group_test_equals_brute_force(seed, sizes):
    cosines, label = mg.cosine(random_directions(seed, 6)), np.repeat(range(len(sizes)), sizes)
    names = np.random.default_rng(seed).permutation(6)[: len(label)]
    same, apart = label[:, None] == label, ~np.eye(len(label), dtype=bool)
    matrices = (cosines.values[0][np.ix_(order, order)] for order in itertools.permutations(names))
    null = np.array([matrix[same & apart].mean() - matrix[~same].mean() for matrix in matrices])
    found = mg.group_test(cosines, {str(g): [f"c{i}" for i in names[label == g]] for g in range(len(sizes))})
    expected = null[0], (null >= null[0] - 1e-12).mean(), (null >= null.max() - 1e-12).mean()
    assert (found["statistic"].item(), found["p"].item(), found["p_floor"].item()) == pytest.approx(expected)
    splits = np.sort(null)[np.diff(np.sort(null), prepend=-np.inf) > 1e-12]
    assert (found["rank"].item(), found.attrs["splits"]) == ((splits >= null[0] - 1e-12).sum(), len(splits))
    assert (found["lowest"].item(), found["highest"].item()) == pytest.approx((null.min(), null.max()))


def test_a_split_no_better_than_the_others_is_supported_one_time_in_twenty():
    groups = {"a": ["c0", "c1", "c2"], "b": ["c3", "c4", "c5", "c6", "c7"]}
    found = mg.group_test(mg.cosine(random_directions(0, 8, layers=2000)), groups)
    assert at_most(found["verdict"] == "supported", 0.05)
    assert set(found["verdict"].values) == {"supported", "no evidence"}
    alike = mg.group_test(mg.cosine(mg.planted(0.4, 8)[1]), groups)
    assert (alike["rank"].item(), alike["verdict"].item()) == (56, "no evidence")


def test_a_test_that_cannot_reject_is_undecided_whatever_the_data():
    for truth, rank in ((blocks(0.8, 0.0), 1), (blocks(0.1, 0.2), 10)):
        found = mg.group_test(mg.cosine(mg.planted(truth)[1]), GROUPS)
        assert (found["rank"].item(), found["verdict"].item()) == (rank, "undecided")


def test_many_concepts_are_sampled():
    groups = {name: [f"c{index}" for index in range(start, start + 20)] for name, start in (("a", 0), ("b", 20))}
    planted, plain = (
        mg.group_test(mg.cosine(d), groups, n=999)
        for d in (mg.planted(blocks(0.3, 0.1, 20))[1], random_directions(0, 40))
    )
    assert (
        planted.attrs["method"] == "sampled"
        and planted["p"].item() == planted["p_floor"].item() == 0.001 < 0.05 < plain["p"].item()
    )
    with pytest.raises(mg.MfgeomError, match="over the limit"):
        mg.group_test(mg.cosine(random_directions(0, 40)), groups, n=10**9)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"a": ["c0", "c1"]}, "two groups"),
        ({"a": ["c0", "c1"], "b": ["c1"]}, "more than once"),
        ({"a": ["c0", "c1"], "b": ["x"]}, "Unknown concept"),
        ({"a": ["c0"], "b": ["c1"]}, "two concepts"),
    ],
)
def test_bad_groups_are_named(groups, message):
    with pytest.raises(mg.MfgeomError, match=message):
        mg.group_test(mg.cosine(random_directions(0, 4)), groups)


@pytest.mark.parametrize("spread", [0.0, 0.15])
def test_predicted_power_matches_fresh_studies_of_concepts_that_differ(spread):
    rng = np.random.default_rng(0)

    def truth(gap):
        own = np.triu(rng.uniform(-spread, spread, (6, 6)), 1)
        return blocks(0.3 + 0.6 * gap, 0.3 - 0.4 * gap) + own + own.T

    def studies(gap, count):
        options = {"test_pairs": 0, "d_model": 64, "noise": 0.3}
        return [mg.planted(truth(gap), seed=seed, **options)[0] for seed in range(count)]

    predicted = sum(mg.group_power(acts, GROUPS, 0, gaps=[0, 0.07])["power"] for acts in studies(0, 10)) / 10
    fresh = studies(0.07, 100)
    values = torch.cat([acts.values for acts in fresh])
    dirs = mg.fit(mg.Activations.from_tensor(values, fresh[0].stimuli), mg.mean_diff, controls=0)
    found = (mg.group_test(mg.cosine(dirs), GROUPS)["rank"] == 1).mean().item()
    assert predicted[0].item() == pytest.approx(0.1, abs=0.02)
    assert predicted[1].item() == pytest.approx(found, abs=0.12)
    assert (found > 0.7) == (spread == 0), "concepts that differ hide a gap that identical ones would show"


def test_support_is_high_only_for_true_clades():
    acts = mg.planted(blocks(0.7, 0.0), noise=0.5)[0].train
    tree = mg.dendrogram(mg.cosine(mg.fit(acts, mg.mean_diff))[0], mg.cosine(mg.bootstrap(acts, mg.mean_diff))[:, 0])
    support = dict(zip(map(tuple, mg.clade_names(tree)), tree["support"].values, strict=True))
    assert support[tuple(GROUPS["first"])] == support[tuple(GROUPS["second"])] == 1
    assert all(value < 0.9 for clade, value in support.items() if len(clade) == 2)


@given(seed=st.integers(0, 999), rank=st.integers(1, 5))
def test_membership_is_least_squares_whatever_the_basis(seed, rank):
    dirs, basis = random_directions(seed, 3), random_directions(seed + 1, rank)
    fitted = basis.values[0].T.numpy() @ np.linalg.lstsq(basis.values[0].T.numpy(), dirs.values[0].T.numpy())[0]
    repeated = mg.Directions.from_tensor(torch.cat([basis.values, basis.values.sum(1, keepdim=True)], 1))
    for span in (basis, repeated):
        assert mg.membership(dirs, span).values[0] == pytest.approx((fitted**2).sum(0), abs=1e-5)
    assert mg.membership(mg.project_onto(dirs, basis), basis).values == pytest.approx(1, abs=1e-5)
    assert mg.membership(mg.project_out(dirs, basis), basis).values == pytest.approx(0, abs=1e-5)
    assert mg.project_out(basis, basis).values.isnan().all()


def test_the_random_null_of_membership():
    found = mg.membership(random_directions(0, 1000, 50, 10), random_directions(1, 6, 50, 10))
    assert (found.mean().item(), found.quantile(0.95).item()) == pytest.approx(mg.random_membership(6, 50), rel=0.04)


def test_the_peak_is_read_at_each_compounds_own_layer():
    result = xr.Dataset(
        {
            "matched": (("layer", "concept"), [[0.1, 0.6], [0.3, 0.2]]),
            "mismatched": (("layer", "concept"), [[1.0, 2], [3, 4]]),
        },
        {"layer": [0, 1]},
    )
    summary = mg.composition_summary(result)
    assert summary["matched"].values == pytest.approx([0.3, 0.45]) and summary["mismatched"].values.tolist() == [
        2.5,
        2.5,
    ]


def test_alignment_is_signed_and_a_shared_axis_is_no_replication():
    def halves(cosine):
        acts = mg.planted(cosine, test_pairs=32, noise=0.5)[0]
        return acts.train, acts.test

    real, shared = mg.alignment(*halves(0.2)), mg.alignment(*halves(1.0))
    assert (real["p"] < 0.01).all() and real["specificity_p"].item() == pytest.approx(1 / 720)
    assert (shared["p"] < 0.01).all() and shared["specificity_p"].item() > 0.05
    first, second = halves(0.2)
    frame = second.stimuli.frame
    opposite = mg.alignment(
        first, mg.Activations.from_tensor(second.values, mg.Stimuli(frame.assign(positive=~frame["positive"])))
    )
    assert (opposite["matched"] < -0.5).all() and (opposite["p"] > 0.9).all()


def test_corrected_alignment_does_not_depend_on_the_second_sets_size():
    acts = mg.planted(0.3, 3, pairs=64, test_pairs=12, layers=60, noise=0.4)[0]
    found = mg.alignment(acts.train, acts.test, n=1).mean("layer")
    assert found["matched"].mean() < 0.75
    assert (found["corrected_same"].item(), found["corrected_different"].item()) == pytest.approx((1, 0.3), abs=0.05)


def test_clusters_follow_whatever_is_planted():
    acts, _ = mg.planted(0.0, 4, pairs=24, test_pairs=0, d_model=200, noise=0.1)
    frame = acts.stimuli.frame
    register = frame["group"].to_numpy() % 3
    styled = mg.Activations.from_tensor(
        acts.values + 4 * torch.eye(200)[register], mg.Stimuli(frame.assign(register=register))
    )
    texts, differences = (mg.taxonomy(styled).squeeze("layer"), mg.taxonomy(styled, of="differences").squeeze("layer"))
    assert (texts["k"] == 3).all() and texts["ami"].values.round(1).tolist() == [[0, 1], [0, 1]]
    assert (differences["k"] == 4).all() and differences["ami"].values.round(1).tolist() == [[1, 0], [1, 0]]
    points = torch.nn.functional.normalize(styled.values[0, ::2], dim=-1)
    assert texts["silhouette"][0].max().item() == pytest.approx(silhouette_score(points, texts["cluster"][0]), abs=1e-5)


def test_impossible_cosines_cannot_be_planted():
    with pytest.raises(mg.MfgeomError, match="No unit vectors have these cosines"):
        mg.planted(-0.5, 6)
