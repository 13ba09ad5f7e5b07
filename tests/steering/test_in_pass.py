import numpy as np
import pytest

import mfgeom as mg
from mfgeom.probes.fragility import first_crossing


@pytest.fixture(scope="module")
def dirs(acts):
    """Probes, which fit a random model's training rows well above the threshold."""
    return mg.fit(acts.train)


@pytest.mark.parametrize("scale", ["raw", "rms"])
def test_the_map_equals_plain_captures_under_noise(model, acts, dirs, scale):
    stimuli = acts.train.stimuli.select(acts.train.stimuli.of_concepts("care", "liberty"))
    found = mg.steering.in_pass_fragility(model, dirs, stimuli, [1, 3], [0.01, 1, 100], scale=scale, seed=4)
    for injection in (1, 3):
        expected = 0
        for mirrored in (False, True):
            with model.hooks(fwd_hooks=mg.noise(1, [injection], 4, scale=scale, mirrored=mirrored)):
                expected += mg.accuracy(dirs.select(stimuli.concepts), mg.capture(model, stimuli)) / 2
        ours = found["accuracy"].sel(injection=injection, sigma=1)
        assert ours[injection:].values == pytest.approx(expected[injection:].values) and ours[:injection].isnull().all()
    assert found["clean_accuracy"].values == pytest.approx(
        mg.accuracy(dirs.select(stimuli.concepts), acts.train).values
    )
    assert (found["kl"].diff("sigma") > 0).all() and found["kl"].sel(sigma=0.01).max() < 1e-3
    sigma = found["critical_sigma"].sel(injection=1, layer=1).item()
    assert 0.01 < sigma < 100 and not found["censored"].any()


def test_overwhelming_noise_gives_chance_however_lucky_the_draw(model, acts, dirs):
    found = mg.steering.in_pass_fragility(model, dirs, acts.test.stimuli, [2], [1e6], n=2).sel(layer=2)
    assert (found["accuracy"] == 0.5).all()
    assert len(np.unique(found["score"].isel(row=0))) == 4


def test_a_grid_that_ends_too_early_is_marked_and_not_reported(model, acts, dirs):
    found = mg.steering.in_pass_fragility(
        model, dirs, acts.train.stimuli.select(np.arange(384) < 64), [2], [1e-4, 1e-3]
    )
    assert found["critical_sigma"].isnull().all() and found["censored"].values.tolist() == [[False, False, True, True]]


def test_crossings_are_interpolated_in_log_sigma():
    curves = np.array([[0.9, 0.7, 0.5], [0.5, 0.5, 0.5], [0.9, 0.9, 0.9], [0.9, 0.6, 0.4]])
    np.testing.assert_allclose(first_crossing(curves, np.array([0.1, 1, 100]), 0.6), [10, np.nan, np.nan, 1])
