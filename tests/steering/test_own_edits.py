"""Edits that the user writes: `mg.edit`, `edit=` as a function, and a dose for each prompt."""

import math
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

import mfgeom as mg
from mfgeom.steering import generate, readers, score, slopes, specificity, sweep
from mfgeom.steering.effects.experiment import Experiment
from tests import tiny
from tests.steering import plain
from tests.steering.plain import ITEMS, PROMPTS

OTHER = torch.nn.functional.normalize(torch.arange(32.0) - 9, dim=0)


def rotation(stream, direction, dose, trig=math):
    """By the angle `dose`, in the plane of the direction and a fixed vector."""
    across = torch.nn.functional.normalize(OTHER - (OTHER @ direction) * direction, dim=0)
    x, y = (stream @ across)[..., None], (stream @ direction)[..., None]
    return stream + (trig.cos(dose) - 1) * (x * across + y * direction) + trig.sin(dose) * (x * direction - y * across)


def affine(stream, direction, dose, trig=None):
    """Set the coordinate to the dose."""
    return stream + (dose - stream @ direction)[..., None] * direction


@pytest.fixture(scope="module")
def two(dirs):
    return dirs.select(["care", "fairness"])


@pytest.mark.parametrize("edit", [rotation, affine])
def test_a_function_gets_a_sweep_and_slopes_with_nulls(model, reference_of, two, acts, edit):
    reference, direction = reference_of("llama"), two.values[1, 0]

    def scores(change):
        return plain.log_probs(reference, PROMPTS, after=[(tiny.blocks(reference)[1], tiny.sparing_start(change))])

    swept = sweep(model, two, PROMPTS, edit, [1], [0.5])
    expected = scores(lambda stream: edit(stream, direction, 0.5)) - scores(lambda stream: stream)
    np.testing.assert_allclose(swept["effect"].sel(concept="care").squeeze(), expected, atol=1e-4)

    def moved(dose):
        return scores(lambda x: x + edit(x, direction, dose, torch) - edit(x, direction, 0 * dose.detach(), torch))

    sloped = slopes(model, two, PROMPTS, edit, acts=acts.train)
    expected = torch.autograd.functional.jacobian(moved, torch.zeros(()))
    np.testing.assert_allclose(sloped["effect"].sel(layer=1, concept="care"), expected, atol=1e-4, rtol=1e-4)
    for found in map(specificity, (swept, sloped)):
        assert found["p_by_null"].notnull().all() and set(found["null"].values) == {"random", "flipped", "items"}
        assert found.attrs["edit"] == f"function {edit.__name__}"


def test_adding_as_a_function_gives_all_that_adding_does(model, two, acts):
    def adding(stream, direction, dose):
        stream += dose * direction

    options = {"scale": "raw", "positions": "generated"}
    for call, names in (
        (partial(sweep, doses=[2], controls=2), ["effect", "kl", "null_effect"]),
        (partial(slopes, acts=acts.train, controls=7), ["effect", "null_term", "words"]),
        (partial(readers, layer=1, controls=7, confirm=2), ["share", "p", "exact"]),
    ):
        found, expected = (call(model, two, ITEMS, edit=edit, **options) for edit in (adding, "add"))
        for name in names:
            np.testing.assert_allclose(found[name], expected[name], atol=2e-4)


def test_the_null_slopes_of_a_function_are_those_of_its_controls_in_a_sweep(model, two):
    options = {"edit": rotation, "layers": [1], "controls": 3}
    swept = sweep(model, two, ITEMS, doses=[-0.02, 0.02], **options)
    exact = (swept["null_effect"] * swept["null_weight"]).diff("dose").squeeze("dose") / 0.04
    expected = exact.where(swept["about"] == swept["concept"]).mean("item")
    found = slopes(model, two, ITEMS, **options)["null_term"].sel(term="on_target")
    np.testing.assert_allclose(found, expected.transpose(*found.dims), atol=3e-3)


def test_a_random_control_moves_each_token_as_far_as_the_function_does(model, two):
    experiment, stream = Experiment.of(model, two, PROMPTS, [1], edit=rotation), torch.randn(2, 5, 32)
    random = experiment.random_directions(0, 1, seed=0)[0]
    own, control = (experiment.hook(0, 1, 0.7, random=way)[1](stream) - stream for way in (None, random))
    torch.testing.assert_close(own.norm(dim=-1), control.norm(dim=-1))
    assert not torch.allclose(own, control, atol=0.05)


@pytest.mark.parametrize(
    ("edit", "options", "message"),
    [
        (lambda stream, direction, dose: stream[0], {}, "the stream's shape"),
        (lambda stream, direction, dose: 2 * stream, {}, "does not depend on the dose"),
        (lambda stream, direction, dose: stream + (dose > 0), {}, "not smooth"),
        (affine, {"scale": "relative"}, "as it is given"),
    ],
)
def test_unusable_functions_are_named(model, two, edit, options, message):
    with pytest.raises(mg.MfgeomError, match=message):
        slopes(model, two, PROMPTS, edit, controls=0, **options)


@pytest.mark.parametrize("positions", ["all", "generated", -1])
def test_an_edit_of_ones_own_keeps_to_its_positions_even_in_place(model, two, positions):
    own = mg.edit(lambda stream: stream.add_(2 * two.values[1, 0]), [1], positions=positions)
    built_in = mg.add(two, "care", 2, [1], scale="raw", positions=positions)
    np.testing.assert_allclose(score(model, PROMPTS, own)["score"], score(model, PROMPTS, built_in)["score"], atol=1e-5)


def test_a_dose_may_differ_by_prompt(model, two):
    prompts, doses = [tiny.TEXTS[0], tiny.TEXTS[2], tiny.TEXTS[0]], [0.5, -1.0, 2.0]
    table = pd.DataFrame(
        {"prompt": [tiny.TEXTS[2], tiny.TEXTS[0], tiny.TEXTS[2]], "continuation": [" a", " b", " c d"]}
    )
    tokens = torch.tensor([tiny.ids(prompts[0])] * 3)

    def results(dose, of_table):
        hooks = mg.add(two, "care", dose, [0, 1])
        with model.hooks(fwd_hooks=hooks):
            yield from (mg.capture(model, prompts).values.transpose(0, 1), model(tokens).detach())
        conditions = {"plain": [], "edited": hooks}
        yield generate(model, prompts, conditions=conditions, max_new_tokens=4)["token_ids"][3:].tolist()
        yield score(model, table, mg.add(two, "care", of_table, [0, 1]))["score"].values

    together = list(results(doses, torch.tensor(doses[:2])))
    for row, dose in enumerate(doses):
        for found, expected in zip(together, results(dose, doses[row % 2]), strict=True):
            np.testing.assert_allclose(found[row], expected[row], atol=2e-4)
    with pytest.raises(mg.MfgeomError, match="3 doses for 2 prompts"):
        score(model, table, mg.add(two, "care", doses, [1]))
