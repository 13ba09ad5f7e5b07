import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import mfgeom as mg
from mfgeom.geometry.cosines import off_diagonal
from mfgeom.geometry.noise.corrected import corrected_gap
from mfgeom.geometry.spans.overlap import axis_cosine
from tests.rates import at_most


def covers(result, truth):
    """Whether 95% intervals miss no more often than they should. Cosines that share a concept are not independent."""
    first, mean = result.isel(concept=0, other=1), mg.corrected_mean(result)
    known = (part.dropna("layer", subset=["low"]) for part in (first, mean))
    return all(at_most((part["low"] > truth) | (part["high"] < truth), 0.05) for part in known)


def sharing_negatives(acts, paired=True):
    """Independent rows, with every concept set against the first one's negatives."""
    frame, per_concept = acts.stimuli.frame, len(acts.stimuli) // len(acts.stimuli.concepts)
    source = np.where(frame["positive"], frame.index, frame.index % per_concept)
    shared = frame.assign(text=frame["text"].to_numpy()[source], group=frame["group"] if paired else frame.index)
    return mg.Activations.from_tensor(acts.values[:, source], mg.Stimuli(shared))


@pytest.mark.parametrize(("d_model", "anisotropy", "noise"), [(256, 0.0, 1.0), (576, 1.0, 0.8), (64, 0.0, 0.7)])
@pytest.mark.parametrize("truth", [0.0, 0.3, 0.9])
def test_planted_cosines_are_recovered_from_32_pairs(truth, d_model, anisotropy, noise):
    acts, _ = mg.planted(
        truth, 3, pairs=32, test_pairs=0, d_model=d_model, layers=120, noise=noise, anisotropy=anisotropy
    )
    result = mg.corrected_interval(acts)
    assert result["estimate"].notnull().mean() > 0.9
    assert abs(off_diagonal(result["estimate"]).mean() - truth) < 0.03
    assert abs(off_diagonal(result["raw"]).mean() - truth) >= 0.25 * truth
    assert covers(result, truth)
    if truth < 0.9:  # Near 1, clipping hides the estimate's own spread.
        assert off_diagonal(result["error"]).mean() < 3 * off_diagonal(result["estimate"]).std()


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize("truth", [0.0, 0.6])
def test_shared_negatives_do_not_fake_a_cosine(truth, paired):
    acts = sharing_negatives(mg.planted(truth, 3, test_pairs=0, d_model=256, layers=60)[0], paired)
    result = mg.corrected_interval(acts)
    assert abs(off_diagonal(result["estimate"]).mean() - truth) < 0.03 and covers(result, truth)
    assert truth > 0 or off_diagonal(result["raw"]).mean() > 0.2


@pytest.mark.parametrize("anisotropy", [0.0, 1.0, 2.0])
def test_noise_alone_has_no_corrected_cosine(anisotropy):
    acts, truth = mg.planted(0.0, 3, test_pairs=0, layers=100, noise=0.4, anisotropy=anisotropy)
    acts.values[:, :64:2] -= truth.values[:, :1]
    found = mg.corrected_cosine(acts)
    assert found.dims == ("layer", "concept", "other")
    assert at_most(found.sel(concept="c0", other="c0").notnull(), 0.001)
    assert found.sel(concept="c1", other="c2").notnull().mean() > 0.5


def test_the_mean_and_the_gap_between_two_sets_have_intervals_of_the_right_width():
    first, second = (
        mg.corrected_mean(mg.corrected_interval(mg.planted(0.5, 3, pairs=pairs, test_pairs=0, **options)[0]))
        for pairs, options in [
            (32, {"d_model": 24, "layers": 1000, "noise": 0.2, "anisotropy": 1.0}),
            (12, {"d_model": 24, "layers": 1000, "noise": 0.3, "seed": 1}),
        ]
    )
    assert (first["variance"].mean() / first["estimate"].var()).item() == pytest.approx(1, abs=0.2)
    gap = corrected_gap(first, second)
    missed = (gap["low"] > 0) | (gap["high"] < 0)
    assert at_most(missed, 0.05) and missed.mean() > 0.015


@pytest.mark.parametrize("design", ["flipped pairs", "5 pairs", "uneven classes"])
def test_the_noise_gate_passes_one_in_a_thousand(design):
    """Flipping a real concept's pairs leaves noise that lies mostly along one axis."""
    generator, count = (
        torch.Generator().manual_seed(0),
        {"flipped pairs": 20, "5 pairs": 5, "uneven classes": 12}[design],
    )
    values = torch.randn(10_000, 2 * count, 24, generator=generator) / torch.arange(1, 25) ** 0.5
    frame = pd.DataFrame({"text": map(str, range(2 * count)), "split": "train"})
    if design == "uneven classes":
        frame["positive"] = frame.index < 6
        values[:, :6] *= 2
    else:
        frame = frame.assign(positive=frame.index % 2 == 0, group=frame.index // 2)
    if design == "flipped pairs":
        values[:, ::2, -1] += 3 * torch.randn(10_000, count, generator=generator).sign()
    assert at_most(mg.corrected_cosine(mg.Activations.from_tensor(values, mg.Stimuli(frame))).notnull(), 0.001)


def test_the_cosine_between_two_families_axes():
    dirs = mg.Directions.from_tensor(torch.randn(1, 5, 8, generator=torch.Generator().manual_seed(0)), "abcxy")
    expected = torch.cosine_similarity(dirs.values[0, :3].sum(0), dirs.values[0, 3:].sum(0), dim=0)
    assert axis_cosine(mg.cosine(dirs), "abc", "xy").item() == pytest.approx(expected.item(), abs=1e-6)


def test_the_raw_cosine_and_the_ceiling():
    acts = mg.planted(0.5, 3, layers=20, d_model=256)[0].train
    result = mg.corrected_interval(acts)
    assert result["raw"].values == pytest.approx(mg.cosine(mg.fit(acts, mg.mean_diff)).values, abs=1e-5)
    assert result["ceiling"].mean().item() == pytest.approx(0.5, abs=0.03)


def test_the_promised_number_of_pairs_gives_the_precision():
    def study(pairs):
        return mg.corrected_interval(
            mg.planted(0.4, 2, pairs=pairs, test_pairs=0, layers=20, noise=0.5 * (32 / pairs) ** 0.5)[0]
        )

    needed = int(mg.pairs_needed(study(32), 0.05).median())
    assert needed > 32 and 0.035 < off_diagonal(study(needed)["error"]).mean() <= 0.05


def test_corrected_membership_recovers_a_planted_mixture():
    vectors = np.eye(7)[:6]
    vectors[4] = np.sqrt([0.3, 0.3, 0, 0, 0.4, 0, 0])
    vectors[5] = np.sqrt([0, 0, 0.3, 0.3, 0, 0.4, 0])
    names = ["a", "b", "c", "d", "a-b", "c-d"]
    acts, components = (
        mg.planted(vectors @ vectors.T, names, layers=30, d_model=256)[0].train,
        mg.components_of(names, names),
    )
    raw, corrected = (
        mg.composition(c, components).mean() for c in (mg.cosine(mg.fit(acts, mg.mean_diff)), mg.corrected_cosine(acts))
    )
    assert (
        raw["matched"] < 0.25
        and corrected["matched"].item() == pytest.approx(0.6, abs=0.05)
        and corrected["mismatched"] < 0.06
    )


@pytest.mark.parametrize("explained", [True, False])
def test_a_shared_axis_is_removed_only_if_the_other_family_holds_it(explained):
    axes = np.eye(8)
    vectors = np.sqrt(0.5) * (axes[:6] + axes[[6] * 3 + [7] * 3])
    vectors[3] = axes[6 if explained else 3]
    acts, truth = mg.planted(vectors @ vectors.T, "abcxyz", layers=20, d_model=256, noise=0.7)
    left = 0.0 if explained else 0.5
    exact = mg.mean_cosine_without(truth.select(list("abc")), {"other": truth.select(list("xyz"))}).mean("layer")
    assert exact.values == pytest.approx([0.5, left], abs=1e-5)
    corrected = mg.partial_cosine(mg.corrected_cosine(acts.train), "abc", "xyz")
    assert mg.mean_cosine(corrected).mean().item() == pytest.approx(left, abs=0.06)
    projected = mg.project_out(truth.select(list("abc")), truth.select(list("xyz")))
    assert torch.allclose(torch.tensor(mg.mean_cosine(projected).values).float(), torch.tensor(left), atol=1e-5)


def test_a_concept_that_is_noise_is_left_out_of_the_mean():
    acts, truth = mg.planted(0.5, 4, test_pairs=0, layers=20, noise=0.4)
    acts.values[:, :64:2] -= truth.values[:, :1]
    rest = acts.select(acts.stimuli.of_concepts("c1", "c2", "c3"))
    found, expected = (mg.corrected_mean(mg.corrected_interval(part)) for part in (acts, rest))
    xr.testing.assert_allclose(found, expected)
    assert (found["concepts"] == 3).all()
    assert mg.mean_cosine(mg.corrected_cosine(acts)).mean(skipna=False) == pytest.approx(0.5, abs=0.03)


def test_a_missing_direction_is_left_out_of_the_mean():
    dirs = mg.planted(0.5, 3, layers=2)[1]
    dirs.values[0, 0] = dirs.values[1, :2] = torch.nan
    for source in (dirs, mg.cosine(dirs)):
        np.testing.assert_allclose(mg.mean_cosine(source), [0.5, np.nan], atol=1e-6)
    assert mg.spectrum(mg.cosine(dirs))["pc1_share"].isnull().all()
