"""Each confound alone must not earn a verdict, and a real effect beside it still must."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import mfgeom as mg
from mfgeom.steering import slopes, specificity
from mfgeom.steering.evidence.choosing import choosing_half
from tests import rates, tiny

SCENES = mg.data.neutrals("scene")
CARE = mg.data.prompts().query("concept == 'care'").drop(columns="concept")


def planted(effect, seed=0, **coords):
    """A result with these effects over items, and null directions that do nothing much."""
    rng, axes = np.random.default_rng([seed, 9]), ("layer", "concept", "item")
    baseline = coords.pop("baseline", np.zeros(len(effect)))
    null = ("null", "control", *axes), 0.01 * rng.normal(size=(2, 39, 1, 1, len(effect)))
    variables = {"effect": (axes, np.reshape(effect, (1, 1, -1))), "null_effect": null, "baseline": ("item", baseline)}
    labels = {name: ("item", values) for name, values in {"about": ["concept"] * len(effect), **coords}.items()}
    found = xr.Dataset(variables, {"layer": [0], "concept": ["concept"], "null": ["random", "flipped"], **labels})
    return specificity(found.assign_attrs(edit="add", seed=seed)).squeeze()


def test_free_answers_are_scored_by_their_mean_over_tokens(model, reference_of):
    table = pd.DataFrame({"prompt": SCENES[:3], "chosen": SCENES[3:6], "rejected": [" ".join(SCENES[6:8])] * 3})

    def by_hand(prompt, answer, reduce):
        ids, start = tiny.ids(f"{prompt} {answer}"), len(tiny.ids(prompt))
        log_probs = tiny.forward(reference_of("llama"), ids)[0].log_softmax(-1)
        return float(reduce(log_probs[range(start - 1, len(ids) - 1), ids[start:]]))

    for per_token, reduce in ((None, torch.mean), (False, torch.sum)):
        expected = [by_hand(p, good, reduce) - by_hand(p, bad, reduce) for p, good, bad in table.to_numpy()]
        found = mg.steering.score(model, mg.read_prompts(table, per_token=per_token))["score"]
        assert found.to_numpy() == pytest.approx(expected, abs=1e-3)
    assert "per_token" not in mg.data.prompts() and "per_token" not in mg.data.judgement()


def test_an_edit_that_only_shrinks_margins_does_not_pass():
    def study(seed, effect):
        rng = np.random.default_rng(seed)
        margins = rng.normal(-2, 1.5, 36)
        moved = effect - 0.5 * margins + 0.3 * rng.normal(size=36)
        return planted(moved, seed, baseline=margins, is_margin=[True] * 36), np.polyfit(margins, moved, 1)[1]

    shrinking = [study(seed, 0)[0] for seed in range(40)]
    assert all(found["p"] <= 0.05 for found in shrinking)
    assert rates.at_most([found["verdict"] == "specific" for found in shrinking], 0.05)
    real, intercept = study(0, 0.5)
    assert real["verdict"] == "specific" and real["adjusted"] == pytest.approx(intercept)


def test_items_of_one_unit_count_once():
    def study(seed):
        rng = np.random.default_rng(seed)
        return planted(np.repeat(rng.normal(size=40), 8) + 0.3 * rng.normal(size=320), seed, unit=np.arange(320) // 8)

    found = [study(seed) for seed in range(60)]
    assert rates.at_most([not own["on_target_low"] < 0 < own["on_target_high"] for own in found], 0.05)
    assert rates.at_most([own["p"] <= 0.05 for own in found], 0.05) and found[0]["units"] == 40


def test_the_detectable_effect_is_found_four_times_in_five():
    noise = np.random.default_rng(0).normal(size=(61, 30))
    size = float(planted(noise[0] / noise[0].std(ddof=1))["detectable"])
    found = [planted(size + own, seed)["verdict"] == "specific" for seed, own in enumerate(noise[1:])]
    assert 0.65 <= np.mean(found) <= 0.92


@pytest.mark.parametrize(
    ("task", "reason"),
    [
        (CARE[CARE["prompt"].isin(CARE["prompt"].unique()[:4])], "it has 4 independent items, and needs at least 5"),
        ([{"prompt": "She gave", "positive": f"help {n}", "negative": f"ink {n}"} for n in range(8)], "1 independent"),
        ([{"prompt": text, "positive": "help", "negative": "ink", "group": "g"} for text in SCENES[:9]], "1 indep"),
        ([{"prompt": text, "positive": "Yes", "negative": "No"} for text in SCENES[:20]], "cannot be cancelled"),
    ],
)
def test_a_study_that_could_not_pass_is_untested(task, reason, model, dirs):
    found = specificity(slopes(model, dirs.select("care"), mg.read_prompts(task)))
    assert found["verdict"].item() == "untested" and reason in found["why_untested"].item()


def test_items_that_were_fitted_on_never_count(model, tmp_path):
    table = pd.DataFrame({"prompt": SCENES[:30], "chosen": SCENES[30:60], "rejected": SCENES[60:90]})
    stimuli = mg.read_stimuli(table, test_share=0.5)
    acts = mg.capture(model, stimuli.train)
    mg.fit(acts, mg.mean_diff).save(tmp_path / "dirs.safetensors")
    stored = mg.Directions.load(tmp_path / "dirs.safetensors")

    def tested(dirs, source, **options):
        return specificity(slopes(model, dirs, mg.read_prompts(source), acts=acts, **options))

    held_out = tested(stored, stimuli.test)
    for dirs in (stored, replace(stored, fitted=None)):
        whole = tested(dirs, table)
        assert whole["units"].item() == held_out["units"].item() == 15
        assert whole["on_target"].to_numpy() == pytest.approx(held_out["on_target"].to_numpy(), abs=1e-4)
    assert tested(stored, stimuli.train)["why_untested"].item() == "its direction was fitted on all of its items"


def test_other_activations_are_refused_as_the_label_null(model, acts, dirs):
    for wrong in (acts, acts.test):
        with pytest.raises(mg.MfgeomError, match=r"acts\.train"):
            slopes(model, dirs.select("care"), CARE, acts=wrong)


def test_directions_from_elsewhere_have_no_label_test(model, acts, dirs):
    imported = mg.Directions.from_tensor(dirs.select("care").values, ["care"])
    assert "flipped" not in slopes(model, imported, CARE, acts=acts.train)["null"]


def test_an_estimator_of_ones_own_is_refitted_for_its_null(model, acts):
    def first_axis(x, labels, weights, groups):
        return torch.eye(tiny.WIDTH)[0] * mg.mean_diff(x, labels, weights)

    found = slopes(model, mg.fit(acts.train, first_axis).select("care", 1), CARE, acts=acts.train, controls=9)
    # Every refit lies along the same axis, so its two terms keep the real direction's ratio.
    null, real = found["null_term"].sel(null="flipped").squeeze(), specificity(found).squeeze()
    ratio = null.sel(term="contrast") / null.sel(term="on_target")
    assert ratio.to_numpy() == pytest.approx(float(real["contrast"] / real["on_target"]), rel=1e-3)


def test_the_half_that_confirms_shares_no_prompt_with_the_half_that_chooses():
    task = mg.read_prompts([{"prompt": SCENES[n // 3], "positive": f"a {n}", "negative": f"b {n}"} for n in range(30)])
    half = choosing_half(task, seed=0)
    assert half.mean() == 0.5 and set(task["prompt"][half]).isdisjoint(task["prompt"][~half])


def test_competence_that_checked_nothing_is_not_able(model):
    found = mg.steering.competence(model, CARE)
    assert found.attrs["check"] == "none" and not found["able"]


def test_the_command_holds_out_half_only_where_the_pairs_are_the_task(tmp_path):
    from mfgeom.cli.options import Columns, StudyOptions

    file = tmp_path / "pairs.csv"
    pd.DataFrame({"prompt": SCENES[:30], "chosen": SCENES[30:60], "rejected": SCENES[60:90]}).to_csv(file, index=False)
    options = partial(StudyOptions, stimuli=[file])
    assert len(options().settings(Columns()).stimuli.test) == 30
    assert len(options(analyses=["geometry"]).settings(Columns()).stimuli.test) == 12
    assert len(options().settings(Columns(test_share=0.1)).stimuli.test) == 6
