"""Other placements give the CPU's results. Those that this machine lacks are skipped."""

import numpy as np
import pytest
import torch

import mfgeom as mg
from mfgeom.models.info import is_legacy
from tests import tiny


def where(name, present, **settings):
    return pytest.param(settings, id=name, marks=pytest.mark.skipif(not present, reason=f"no {name} here"))


def results(model, dirs):
    hooks = mg.add(dirs, "care", 0.3, [1]) + mg.noise(0.5, [2])
    with model.hooks(fwd_hooks=hooks):
        captured = mg.capture(model, tiny.TEXTS).values.numpy()
    swept = mg.steering.sweep(model, dirs, mg.data.prompts()[:12], controls=2)["effect"].to_numpy()
    noisy = mg.steering.in_pass_fragility(model, dirs, mg.data.foundations().test, [1], [1.0])["score"].to_numpy()
    return captured, swept, noisy, mg.steering.generate(model, tiny.TEXTS, hooks, max_new_tokens=6)["perplexity"]


@pytest.mark.parametrize(
    "settings",
    [
        where("cuda", torch.cuda.is_available(), device="cuda"),
        where("mps", torch.backends.mps.is_available(), device="mps"),
        where("device map", not is_legacy(), device_map="auto"),
    ],
)
def test_results_equal_the_cpus(folder, model, dirs, settings):
    for found, expected in zip(results(mg.load_model(folder, **settings), dirs), results(model, dirs), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-3, rtol=2e-3)
