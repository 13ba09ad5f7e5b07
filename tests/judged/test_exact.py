"""Scores, divergences and slopes of judged tasks, against a list of every short reply."""

import numpy as np
import pytest
import torch

import mfgeom as mg
from mfgeom.steering import dose_for, readers, score, slopes, specificity, sweep
from tests import tiny
from tests.judged import listing
from tests.judged.listing import STEPS, adding, chances, count_the, kl, mean_rating

PROMPT, DIRS, SAMPLES = tiny.TEXTS[1], tiny.random_directions(["care"]), 3000
VECTOR = DIRS.values[1, 0]


@pytest.fixture(scope="module")
def plain(terse_folder):
    return tiny.plain(terse_folder)


@pytest.fixture(scope="module", params=[0.6, 1.3])
def task(request):
    return mg.Judged([PROMPT], count_the, SAMPLES, STEPS, request.param)


def test_scores_and_kl(task, terse, plain):
    unedited, edited = (
        chances(plain, tiny.ids(PROMPT), task.temperature, own) for own in (None, adding(4 * VECTOR, 1))
    )
    assert sum(chance for reply, chance in unedited.items() if 1 in reply[:2]) > 0.05
    for hooks, exact in (([], unedited), (mg.add(DIRS, "care", 4, [1], scale="raw"), edited)):
        found = score(terse, task, hooks).squeeze()
        assert found["score"] == pytest.approx(
            mean_rating(exact), abs=3.5 * float(found["rating"].std()) / SAMPLES**0.5
        )
        assert found["kl"] == pytest.approx(kl(exact, unedited), rel=0.04)
        assert found["length"] == pytest.approx(sum(p * (len(r) - (1 in r)) for r, p in exact.items()), abs=0.06)


def test_slopes_and_their_kl(task, terse, plain):
    found = slopes(terse, DIRS, task, scale="raw", controls=0).sel(concept="care").squeeze()
    unedited = chances(plain, tiny.ids(PROMPT), task.temperature)
    for layer in (1, 3):
        up, down = (
            chances(plain, tiny.ids(PROMPT), task.temperature, adding(step * DIRS.values[layer, 0], layer))
            for step in (0.05, -0.05)
        )
        fisher = (kl(up, unedited) + kl(down, unedited)) / 0.05**2
        terms = {r: (r.count(listing.WORDS[0]) - mean_rating(unedited)) * np.log(up[r] / down[r]) / 0.1 for r in up}
        error = 3.5 * (sum(unedited[reply] * term**2 for reply, term in terms.items()) / SAMPLES) ** 0.5
        assert found["effect"][layer] == pytest.approx((mean_rating(up) - mean_rating(down)) / 0.1, abs=error)
        fourth = sum(chance * (np.log(up[reply] / down[reply]) / 0.1) ** 4 for reply, chance in unedited.items())
        assert found["fisher"][layer] == pytest.approx(fisher, abs=3.5 * ((fourth - fisher**2) / SAMPLES) ** 0.5)


def test_the_slope_is_that_of_the_very_replies_that_were_sampled(terse, plain):
    """No sampling error here: the estimate is computed again from the same replies."""
    task = mg.Judged(tiny.TEXTS[:3], count_the, 6, STEPS, 0.8)
    found, replies = slopes(terse, DIRS, task, layers=1, scale="raw"), score(terse, task)
    by_reply = np.empty((3, 6))
    for (item, sample), text in np.ndenumerate(replies["text"].to_numpy()):
        head = tiny.ids(tiny.TEXTS[item])
        up, down = (chances(plain, head, 0.8, adding(step * VECTOR, 1)) for step in (0.02, -0.02))
        reply = (*tiny.ids(text, start=False), 1)[:STEPS]
        by_reply[item, sample] = np.log(up[reply] / down[reply]) / 0.04
    ratings = replies["rating"].to_numpy()
    others = (ratings.sum(1, keepdims=True) - ratings) / 5
    expected = ((ratings - others) * by_reply).mean(1)
    assert found["effect"].to_numpy().ravel() == pytest.approx(expected, abs=2e-4)
    efficiency = expected.mean() / (ratings.var(1, ddof=1).mean() * (by_reply**2).mean()) ** 0.5
    assert specificity(found)["efficiency"].item() == pytest.approx(efficiency, abs=2e-3)


def test_a_system_prompt_is_measured_from_the_model_without_it(terse, plain):
    task, config = mg.Judged([PROMPT], count_the, SAMPLES, STEPS, 1.0), mg.HookConfig(chat_template=True)
    found = score(terse, task, system="Be brief.", config=config).squeeze()
    without, told = (
        chances(plain, tiny.ids(f"{system}[user]\n{PROMPT}\n[bot]\n"), 1.0) for system in ("", "[system]\nBe brief.\n")
    )
    assert found["kl"] == pytest.approx(kl(told, without), rel=0.04)
    assert found["score"] == pytest.approx(mean_rating(told), abs=0.05)


def test_a_hook_on_the_newest_token_has_the_kl_of_an_edit_of_the_generated_ones(terse):
    def newest(stream, hook):
        stream[:, -1] += 3 * VECTOR

    task, hooks = mg.Judged(tiny.TEXTS[:2], count_the, 3, STEPS), [("blocks.1.hook_resid_post", newest)]
    own, ours = (
        score(terse, task, hooks),
        score(terse, task, mg.add(DIRS, "care", 3, [1], scale="raw", positions="generated")),
    )
    assert own["kl"].to_numpy() == pytest.approx(ours["kl"].to_numpy(), rel=1e-3) and own["text"].equals(ours["text"])
    with terse.hooks(fwd_hooks=hooks), pytest.raises(mg.MfgeomError, match="acts differently on a whole reply"):
        slopes(terse, DIRS, task)


@pytest.mark.parametrize("edit", ["add", "ablate", lambda stream, direction, dose: stream + dose * direction])
def test_random_controls_have_the_real_edits_kl(edit, terse):
    task = mg.Judged(tiny.TEXTS, count_the, 12, STEPS)
    options = {} if edit == "ablate" else {"doses": [0.3], "scale": "raw"}
    found = sweep(terse, DIRS, task, edit, layers=[1], controls=3, **options)
    assert found["null_kl"].sel(null="random").mean("item").to_numpy().ravel() == pytest.approx(
        float(found["kl"].mean()), rel=0.2
    )
    if edit != "ablate":
        first_order = slopes(terse, DIRS, task, edit, layers=[1], scale="raw", controls=3).squeeze()
        assert found["kl"].mean() == pytest.approx(0.3**2 * float(first_order["fisher"].mean()) / 2, rel=0.3)


def test_a_random_slope_is_scaled_to_the_real_ones_kl(terse):
    task = mg.Judged(tiny.TEXTS, count_the, 8, STEPS)
    for band in (False, True):
        found = (
            slopes(terse, DIRS, task, layers=[1, 2], scale="raw", controls=2, band=band)
            .isel(layer=0)
            .squeeze("concept")
        )
        random = torch.stack(
            [
                torch.from_numpy(np.random.default_rng([0, n]).standard_normal((2, tiny.WIDTH), np.float32))
                for n in (1, 2)
            ]
        )
        own = slopes(terse, mg.Directions.from_tensor(random, layers=[1, 2]), task, scale="raw", controls=0, band=band)
        own = own.isel(layer=0).mean("item")
        expected = own["effect"] * (found["fisher"].mean() / own["fisher"]) ** 0.5
        assert found["null_term"].sel(term="on_target", null="random").to_numpy() == pytest.approx(
            expected.to_numpy(), rel=1e-3
        )


def test_doses_are_found_for_a_kl_in_both_directions(terse):
    task = mg.Judged(tiny.TEXTS, count_the, 8, STEPS)
    found = sweep(terse, DIRS, task, layers=[1], kl=[-0.2, 0, 0.2], controls=0).squeeze()
    assert found["kl"].mean("item").to_numpy() == pytest.approx([0.2, 0, 0.2], rel=0.06)
    assert np.sign(found["size"]).values.tolist() == [-1, 0, 1] and not found["effect"].sel(dose=0).any()
    dose = dose_for(terse, DIRS, task, kl=0.2, layers=1).item()
    again = score(terse, task, mg.add(DIRS, "care", dose, [1]))
    assert (
        dose == pytest.approx(found["size"][2].item())
        and again["text"].values.tolist() == found["text"][2].values.tolist()
    )


def test_readers_add_up_to_the_slope(terse):
    task = mg.Judged(tiny.TEXTS, listing.lengths, 4, STEPS)
    whole = slopes(terse, DIRS, task, layers=1, controls=0)["effect"].mean()
    assert readers(terse, DIRS, task, 1, controls=19, confirm=2)["slope"].item() == pytest.approx(
        float(whole), rel=1e-3
    )
