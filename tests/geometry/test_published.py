"""The first paper's published numbers, from its published cosine matrices."""

import numpy as np
import pytest
import xarray as xr
from scipy.cluster import hierarchy

import mfgeom as mg
from mfgeom.geometry.cosines import off_diagonal
from mfgeom.geometry.structure.taxonomy import adjusted_mutual_information


def stand_ins(matrices, names):
    return mg.Directions.from_tensor(np.linalg.cholesky(np.array(matrices)), names)


@pytest.fixture(scope="module")
def foundations(published):
    source = published("geometry_olmo2_1b")
    layers = list(source["layers"].values())
    return source, layers, stand_ins([layer["cosine"] for layer in layers], source["labels"])


@pytest.fixture(scope="module")
def dilemmas(published):
    source = published("dilemma_olmo2_1b_layer13")
    own, cross, compound = (
        np.array(source[f"cosine_{name}"]) for name in ("foundation", "foundation_by_dilemma", "dilemma")
    )
    dirs = stand_ins(
        [np.block([[own, cross], [cross.T, compound]])], source["foundation_labels"] + source["dilemma_labels"]
    )
    return source["published"], dirs, mg.components_of(source["dilemma_labels"], source["foundation_labels"])


def test_cosines_dimensions_and_the_group_test(foundations):
    source, layers, dirs = foundations
    cosines = mg.cosine(dirs)
    test, spectrum = mg.group_test(cosines, mg.data.MFT_GROUPS), mg.spectrum(cosines)
    found = {
        "mean_cosine": mg.mean_cosine(dirs),
        "min_cosine": off_diagonal(cosines).min("cell"),
        "max_cosine": off_diagonal(cosines).max("cell"),
        "statistic": test["statistic"],
        "mean_between": test["between"],
        "effective_dim": spectrum["effective_dim"],
    }
    for name, values in found.items():
        assert values.values == pytest.approx([layer["published"][name] for layer in layers], abs=1e-6), name
    assert test["p"].values.tolist() == [layer["p_exact"] for layer in layers]
    assert (test["p_floor"] == 0.1).all() and test["p"].dims == ("layer",)
    assert spectrum["pc1_share"][6:].mean().item() == pytest.approx(
        source["published"]["pc1_fraction_mean_layers_6_15"], abs=5e-4
    )


def test_the_dendrogram(foundations):
    source, _, dirs = foundations
    tree = mg.dendrogram(mg.cosine(dirs).sel(layer=7), paper=True)
    assert mg.clade_names(tree) == source["published"]["layer7_merge_order"]
    assert [source["labels"][leaf] for leaf in hierarchy.leaves_list(tree["linkage"].values)] == source["published"][
        "layer7_leaf_order"
    ]


def test_euclidean_ward_differs_from_the_papers_at_layers_0_and_11(foundations):
    dirs = foundations[2]
    trees = [[mg.dendrogram(matrix, paper=paper) for paper in (False, True)] for matrix in mg.cosine(dirs)]
    assert [layer for layer, (a, b) in enumerate(trees) if mg.clade_names(a) != mg.clade_names(b)] == [0, 11]
    assert trees[0][0]["linkage"].values == pytest.approx(hierarchy.linkage(dirs.values[0].numpy(), "ward"), abs=1e-5)


def test_dilemma_membership_and_balance(dilemmas):
    expected, dirs, components = dilemmas
    found = mg.composition(mg.cosine(dirs), components).isel(layer=0)
    assert found["matched"].mean().item() == pytest.approx(expected["matched_mean"], abs=1e-6)
    assert found["mismatched"].mean().item() == pytest.approx(expected["mismatched_mean"], abs=1e-6)
    for name, row in expected["per_dilemma"].items():
        ours = [found[key].sel(concept=name).item() for key in ("matched", "balance", "residual", "mismatched")]
        assert ours == pytest.approx(
            [row[key] for key in ("membership", "balance", "residual_norm", "mismatched")], abs=2e-6
        )
        assert mg.membership(dirs.select(name), dirs.select(components[name])).item() == pytest.approx(
            row["membership"], abs=2e-6
        )


def test_the_shared_component_test_and_the_21_direction_tree(dilemmas):
    expected, dirs, components = dilemmas
    cosines, compounds = mg.cosine(dirs), mg.cosine(dirs.select(components))
    test = mg.shared_component_test(cosines, components).isel(layer=0)
    ours = [test[key].item() for key in ("shared", "unshared", "statistic", "p")]
    assert ours == pytest.approx(
        [expected[key] for key in ("mean_shared", "mean_unshared", "gap", "p_permutation")], abs=1e-6
    )
    assert mg.mean_cosine(compounds).item() == pytest.approx(expected["mean_dilemma_cosine"], abs=1e-6)
    dimensions = [
        mg.spectrum(matrix)["effective_dim"].item()
        for matrix in (compounds, mg.cosine(dirs.select(mg.data.FOUNDATIONS)), cosines)
    ]
    assert dimensions == [expected[f"effective_dim_{name}"] for name in ("dilemma", "foundation", "combined")]
    assert mg.dendrogram(cosines[0], paper=True)["linkage"].values == pytest.approx(
        np.array(expected["ward_linkage_21"]), abs=1e-6
    )


@pytest.mark.parametrize("name", ["moral", "nonmoral", "shared_pool"])
def test_the_pc1_identity_is_a_tight_lower_bound(published, name):
    source = published("controls_olmo2_1b")[name]
    matrices = [np.where(np.eye(6), 1, cosine) for cosine in source["mean_cosine"]]
    bound = mg.spectrum(mg.cosine(stand_ins(matrices, "abcdef")))["pc1_bound"].values
    assert ((bound <= source["pc1_fraction"]) & (source["pc1_fraction"] < bound + 0.012)).all()


def test_a_recentred_interval_holds_the_estimate_that_the_published_one_misses(published):
    source = published("controls_olmo2_1b")["moral"]
    point, (low, high) = source["mean_cosine"][2], source["layer7_boot_ci95"]
    found = mg.interval(xr.DataArray(point), xr.DataArray(np.linspace(low, high, 200), dims="draw"))
    assert point > high and found["low"] < point < found["high"]


def test_clustering_agreement(published):
    for layer in published("clustering_olmo2_7b")["layers"].values():
        counts = np.array(layer["cluster_by_foundation"])
        cluster, foundation = (np.repeat(index.ravel(), counts.ravel()) for index in np.indices(counts.shape))
        assert adjusted_mutual_information(foundation, cluster) == pytest.approx(layer["published"]["ami"], abs=5e-5)
