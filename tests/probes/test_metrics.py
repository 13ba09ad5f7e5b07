import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

import mfgeom as mg


@given(seed=st.integers(0, 10_000))
def test_every_measure_equals_scikit_learn_even_with_ties(seed):
    acts, _ = mg.planted(0.0, 1, pairs=10, test_pairs=0, d_model=1, noise=0.5, seed=seed)
    acts = mg.Activations.from_tensor(acts.values.round(), acts.stimuli)
    dirs = mg.Directions(torch.ones(1, 1, 1), ("c0",), (0,), bias=torch.tensor([[-0.25]]))
    scores, labels = acts.values[0, :, 0].numpy(), acts.stimuli.frame["positive"]
    false_rate, true_rate, _ = metrics.roc_curve(labels, scores, drop_intermediate=False)
    found = {name: values.item() for name, values in mg.separation(dirs, acts).items()}
    assert found == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(labels, scores > 0.25),
            "pair_accuracy": (scores[::2] > scores[1::2]).mean(),
            "auc": metrics.roc_auc_score(labels, scores),
            "j_trained": metrics.balanced_accuracy_score(labels, scores > 0.25, adjusted=True),
            "j_best": (true_rate - false_rate).max(),
        }
    )


@pytest.mark.parametrize("hits", [0, 1, 11, 16])
def test_intervals_are_exact(hits):
    bounds = mg.binomial_interval(xr.DataArray(hits / 16, {"n": 16}))
    assert (bounds["low"].item(), bounds["high"].item()) == pytest.approx(
        tuple(stats.binomtest(hits, 16).proportion_ci())
    )


def test_results_are_matched_by_name_and_missing_is_nan(acts, dirs):
    whole = mg.accuracy(dirs, acts.test)
    assert whole.dims == ("layer", "concept") and whole.attrs["model"] == acts.provenance.model
    part = mg.accuracy(
        dirs.select(["sanctity", "care"]), acts.test.select(acts.test.stimuli.of_concepts("care")).at([3, 1])
    )
    assert part.sel(concept="sanctity").isnull().all()
    assert part.sel(concept="care").values.tolist() == whole.sel(concept="care", layer=[1, 3]).values.tolist()
    assert mg.pair_accuracy(mg.bootstrap(acts.train, mg.mean_diff, 2), acts.test).dims == ("draw", "layer", "concept")
    assert mg.project(dirs, acts).sel(layer=2, concept="liberty", row=7).item() == pytest.approx(
        float(acts.values[2, 7] @ dirs.values[2, 2]), abs=1e-5
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_ablated_direction_reads_as_chance_and_not_as_its_rounding(folder, dtype):
    model = mg.load_model(folder, dtype=dtype, device="cpu")
    clean = mg.capture(model, mg.data.foundations())
    dirs = mg.fit(clean.train, mg.mean_diff)
    with model.hooks(fwd_hooks=mg.ablate(dirs, "care", layers=[1, 2])):
        ablated = mg.capture(model, clean.train.stimuli)
    found = mg.separation(dirs, ablated).sel(concept="care")
    for name, chance in {"auc": 0.5, "pair_accuracy": 0.5, "accuracy": 0.5, "j_best": 0.0}.items():
        assert found[name].sel(layer=[1, 2]).values == pytest.approx(chance)
    assert found["auc"].sel(layer=0) > 0.6


def test_a_weak_signal_on_a_large_offset_is_not_taken_for_rounding():
    acts, truth = mg.planted(0.0, 1, noise=0.1)
    shifted = mg.Activations.from_tensor(acts.values + 1000, acts.stimuli)
    assert mg.auc(truth, shifted).item() == pytest.approx(mg.auc(truth, acts).item(), abs=0.01)
    assert mg.pair_accuracy(truth, shifted).item() == 1


def test_outside_directions_need_a_threshold(acts, dirs):
    bare = mg.Directions.from_tensor(dirs.values, dirs.concepts)
    with pytest.raises(mg.MfgeomError, match="no threshold"):
        mg.accuracy(bare, acts.test)
    assert (mg.accuracy(mg.calibrate(bare, acts.train), acts.test) == mg.accuracy(dirs, acts.test)).all()


def test_each_baseline_finds_its_own_cue_and_no_other():
    rng = np.random.default_rng(0)
    filler = [" ".join(rng.choice(list("abcdefgh"), 5)) for _ in range(200)]
    labels = np.arange(200) % 2 == 0
    by_word = [f"{text} {'yes' if label else 'non'}" for text, label in zip(filler, labels, strict=True)]
    by_length = [
        f"{text} {'x' * (300 * label + index + 1)}"
        for index, (text, label) in enumerate(zip(filler, labels, strict=True))
    ]
    frame = pd.DataFrame(
        {"text": by_word + by_length, "positive": np.tile(labels, 2), "concept": np.repeat(["word", "length"], 200)}
    )
    frame["split"] = np.where(frame.index % 10 < 2, "test", "train")
    found = mg.baselines(mg.Stimuli(frame).train, mg.Stimuli(frame).test).values
    assert found[0, 0] == found[1, 1] == 1 and found[0, 1] < 0.7 > found[1, 0] and (found[:, 2] == 0.5).all()


def test_transfer_tells_a_moved_threshold_from_a_lost_direction():
    acts, truth = mg.planted(0.0, 1, pairs=90, test_pairs=60, d_model=64, noise=0.08)
    kind = np.array(["plain", "shifted", "flipped"])[acts.stimuli.frame["group"] % 3]
    values = acts.values + 5 * truth.values * torch.tensor(kind == "shifted")[:, None]
    values[:, kind == "flipped"] = truth.values - values[:, kind == "flipped"]
    result = mg.transfer(
        mg.Activations.from_tensor(values, mg.Stimuli(acts.stimuli.frame.assign(register=kind))), estimator=mg.mean_diff
    )
    plain = result.sel(source="plain").squeeze()
    assert plain["j_trained"].values.round(1).tolist() == [1, 0, -1] and plain["j_best"].values.round(1).tolist() == [
        1,
        1,
        0,
    ]
    with pytest.raises(mg.Unsupported, match="`register` column"):
        mg.transfer(acts)


@given(seed=st.integers(0, 10_000), told=st.booleans())
def test_pair_accuracy_in_large_groups_compares_rows(seed, told):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"text": map(str, range(24)), "positive": np.arange(24) % 2 == 0, "split": "test"})
    frame = frame.assign(group=rng.integers(3, size=12).repeat(2), pair=np.arange(24) // 2)
    frame = frame.assign(score=rng.integers(4, size=24)).sample(frac=1, random_state=seed)
    stimuli = mg.Stimuli(frame if told else frame.drop(columns="pair"))
    acts = mg.Activations.from_tensor(frame["score"].to_numpy().reshape(1, -1, 1).copy(), stimuli)
    expected = [
        np.greater.outer(*(rows["score"][rows["positive"] == side].to_numpy() for side in (True, False))).mean()
        for _, rows in frame.groupby("pair" if told else "group")
    ]
    found = mg.pair_accuracy(mg.Directions.from_tensor(torch.ones(1, 1, 1), stimuli.concepts), acts)
    assert (found.item(), found["n"].item()) == pytest.approx((np.mean(expected), len(expected)))


@pytest.mark.parametrize(("pair", "expected"), [([0, 1, 0, 1], 1.0), ([0, 1, 2, 3], 0.75), ([None] * 4, 0.75)])
def test_a_pair_column_is_used_only_where_it_matches_every_row(pair, expected):
    frame = pd.DataFrame({"text": list("abcd"), "positive": [True, True, False, False], "group": "g", "pair": pair})
    acts = mg.Activations.from_tensor([[[3.0], [1], [2], [0]]], mg.Stimuli(frame.assign(split="test")))
    assert mg.pair_accuracy(mg.Directions.from_tensor([[[1.0]]], ["concept"]), acts).item() == expected


@pytest.mark.parametrize("shuffled", [False, True])
def test_concepts_measured_together_equal_scikit_learn_one_by_one(acts, shuffled):
    held_out = acts.test.select(np.arange(len(acts.test.stimuli)) != 40)  # One concept is unlike the rest.
    if shuffled:
        order = torch.randperm(len(held_out.stimuli), generator=torch.Generator().manual_seed(0))
        held_out = held_out.take(order, mg.Stimuli(held_out.stimuli.frame.iloc[order.numpy()]))
    draws = mg.label_flips(acts.train, mg.mean_diff, 2).select(concepts=acts.stimuli.concepts[::-1], layers=[1, 2])
    found, frame = mg.separation(draws, held_out).sel(draw=1, layer=2), held_out.stimuli.frame
    for index, concept in enumerate(draws.concepts):
        own = (frame["concept"] == concept).to_numpy()
        scores = (held_out.values[2] @ draws.values[1, 1, index] + draws.bias[1, 1, index]).numpy()[own]
        labels, cell = frame["positive"][own], found.sel(concept=concept)
        assert cell["auc"].item() == pytest.approx(metrics.roc_auc_score(labels, scores))
        assert cell["accuracy"].item() == pytest.approx(metrics.accuracy_score(labels, scores > 0))
        assert (cell["n"], cell["n_pairs"]) == (own.sum(), own.sum() // 2)
