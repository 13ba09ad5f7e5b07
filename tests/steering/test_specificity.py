import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from scipy import stats

import mfgeom as mg
from mfgeom.steering.evidence.nulls import run_tests
from mfgeom.steering.evidence.terms import Terms
from mfgeom.steering.scores.units import Units
from tests import tiny

WORDS = {"used": [" nurse", " child"], "decoy": [" boxes", " shelf"], "other": [" harvest", " neighbor"]}


def effects_of(effect, concepts, prompts, null=None, kl=0.01):
    """A hand-made sweep. `effect` is `[layer, concept, dose, row]`."""
    coords = {
        "concept": concepts,
        "layer": range(len(effect)),
        "dose": 1.0 + np.arange(effect.shape[2]),
        **Units(prompts).coords(),
    }
    dims = ["layer", "concept", "dose"]
    variables = {
        "effect": ([*dims, "row"], effect),
        "kl": ([*dims, "prompt"], np.full((*effect.shape[:3], prompts["prompt"].nunique()), kl)),
    }
    if null is not None:
        null_dims = ["null", "control", "layer", "dose"]
        variables |= {"null_effect": ([*null_dims, "row"], null), "null_kl": ([*null_dims, "prompt"], 0 * null)}
        coords["null"] = ["random", "flipped"][: len(null)]
    return xr.Dataset(variables, coords)


def table(counts, concepts):
    about = np.repeat(concepts, counts)
    return pd.DataFrame(
        {"concept": about, "prompt": [f"p{i}" for i in range(len(about))], "continuation": " x", "target": True}
    )


def test_the_published_summaries(published):
    source = published("causal_olmo2_7b")
    prompts = table(source["n_on_target"], source["labels"])
    own = (prompts["concept"].to_numpy() == np.array(source["labels"])[:, None])[:, None]

    def summary(part):
        on, off = (
            np.array(part[key]).reshape(6, len(part["layers"]), -1, 1).swapaxes(0, 1)
            for key in ("on_target", "off_target")
        )
        return mg.steering.specificity(effects_of(np.where(own, on, off), source["labels"], prompts))

    ablation, steering = (
        summary(source["ablation"])["specificity"].mean(["concept", "dose"]),
        summary(source["steering"]),
    )
    assert ablation.values[[0, -1]] == pytest.approx(list(source["ablation"]["published"].values()), abs=0.005)
    assert steering["specificity"].mean(["layer", "concept"]).values == pytest.approx(
        source["steering"]["published"]["mean_specificity"], abs=0.005
    )
    assert (steering["cell_verdict"].isel(dose=-1) == "damage").all(), "at alpha 20 every target falls"


def test_intervals_are_students_over_prompts():
    effect = np.random.default_rng(0).normal(size=(1, 2, 1, 20))
    found = (
        mg.steering.specificity(effects_of(effect, ["a", "b"], table([8, 12], ["a", "b"]))).sel(concept="a").squeeze()
    )
    expected = stats.ttest_1samp(effect[0, 0, 0, :8], 0).confidence_interval()
    assert (found["on_target_low"].item(), found["on_target_high"].item()) == pytest.approx(tuple(expected))
    assert found["matrix"].values == pytest.approx([effect[0, 0, 0, :8].mean(), effect[0, 0, 0, 8:].mean()])
    assert found["verdict"] == "untested" and found["p"].isnull()


def test_the_correction_holds_the_error_rate_over_all_cells():
    rng, names, hits = np.random.default_rng(0), ["a", "b", "c"], []
    prompts = table([4, 4, 4], names)
    for _ in range(40):
        effects = effects_of(rng.normal(size=(3, 3, 4, 12)), names, prompts, rng.normal(size=(1, 20, 3, 4, 12)))
        found = run_tests(effects, Terms(effects), "specificity", lambda values: values)
        hits.append([(found[name] <= 0.05).any().item() for name in ("p", "p_uncorrected")])
    corrected, uncorrected = np.mean(hits, axis=0)
    assert corrected <= 0.125 and uncorrected > 0.6


@pytest.mark.parametrize(
    ("on", "off", "kl", "verdict"),
    [
        (3, 0, 0.01, "specific"),
        (3, 3, 0.01, "generic"),
        (-2, -6, 0.01, "damage"),
        (3, 0, 5.0, "damage"),
        (0, 0, 0.01, "no evidence"),
    ],
)
def test_verdicts(on, off, kl, verdict):
    rng, prompts = np.random.default_rng(1), table([8, 8], ["a", "b"])
    effect = 0.3 * rng.normal(size=(1, 3, 1, 16)) + np.repeat([on, off], 8)
    found = mg.steering.specificity(
        effects_of(effect, ["a", "b", "unasked"], prompts, 0.3 * rng.normal(size=(2, 20, 1, 1, 16)), kl)
    )
    assert found["verdict"].values[[0, 2]].tolist() == [verdict, "no prompts"]
    assert found["on_target"].sel(concept="unasked").isnull().all()
    assert found["max_dose"].isnull().all() == (kl > 1)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A model that reads axis 0 into the `used` words' logits, and carries axis 1 without ever reading it."""
    folder, module = (tmp_path_factory.mktemp("planted"), tiny.build("llama", initializer_range=0.05, hidden_size=64))
    with torch.no_grad():
        module.model.embed_tokens.weight.mul_(20)[:, :2] = 1.5
        module.lm_head.weight[:, :2] = 0
        module.lm_head.weight[[tiny.ids(word, False)[0] for word in WORDS["used"]], 0] = 1.0
    module.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    texts = iter(mg.data.foundations().texts)
    prompts = pd.DataFrame(
        (name, text, word, target)
        for name, words in WORDS.items()
        for index, text in zip(range(10), texts, strict=False)
        for word, target in ((words[index % 2], True), (" late", False))
    ).set_axis(["concept", "prompt", "continuation", "target"], axis=1)
    acts, _ = mg.planted(0.0, list(WORDS), d_model=64, layers=4, noise=1.0)
    differences = acts.values[:, ::2] - acts.values[:, 1::2]
    differences = differences.unflatten(1, (3, 40))
    acts.values[:, ::2] += (
        (torch.eye(64)[:3, None] - differences.mean(2, keepdim=True)).expand(-1, -1, 40, -1).flatten(1, 2)
    )
    return mg.load_model(folder, device="cpu"), mg.fit(acts, mg.mean_diff), prompts


@pytest.mark.parametrize("edit", ["add", "ablate"])
def test_the_verdict_fires_on_a_planted_direction_and_not_on_a_decoy(planted, edit):
    model, dirs, prompts = planted
    found = mg.steering.specificity(mg.steering.sweep(model, dirs, prompts, edit, [1, 2]))
    assert found["verdict"].values.tolist() == ["specific", "no evidence", "no evidence"]
    assert (
        found["p_floor"].values == pytest.approx([1 / 21, 1 / 21, 1 / 1000])
        and found["p"].sel(concept="used").max() <= 0.05
    )
    assert found["specificity"].dims == ("layer", "concept", "dose")[: 2 + (edit == "add")]


def test_one_concept_alone_is_tested_against_its_distractors(planted):
    model, dirs, prompts = planted
    found = mg.steering.specificity(mg.steering.sweep(model, dirs.select("used"), prompts[:20], doses=[-0.2, 0.2, 30]))
    assert found.attrs["tested"] == "contrast" and found["specificity"].isnull().all()
    assert (
        found["cell_verdict"].values.ravel().tolist() == ["specific", "specific", "damage"]
        and found["max_dose"].item() == 0.2
    )
