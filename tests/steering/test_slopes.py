import gc
from dataclasses import replace
from functools import partial

import pandas as pd
import pytest
import torch

import mfgeom as mg
from mfgeom.engine import budget, loop
from mfgeom.probes.design import designs
from mfgeom.steering.effects.experiment import Experiment
from mfgeom.steering.effects.gradients import Taps
from tests import tiny
from tests.steering import plain
from tests.steering.plain import ITEMS, PROMPTS

slopes = partial(mg.steering.slopes, controls=0)
SYSTEM = mg.HookConfig(chat_template=True, system=" ".join(tiny.TEXTS))


def assert_central_differences(model, dirs, prompts, layers=(0, 3), step=0.004, **options):
    found = slopes(model, dirs, prompts, layers=layers, **options)
    exact = mg.steering.sweep(model, dirs, prompts, layers=layers, doses=[-step, step], controls=0, **options)
    assert found["baseline"].values == pytest.approx(exact["baseline"].values, abs=1e-4)
    for name in {"effect", "bias"} & set(exact):
        expected = exact[name].diff("dose").squeeze("dose").values / (2 * step)
        assert abs(expected).max() > 0.02
        assert found[name].values == pytest.approx(expected, abs=2e-3 + 0.01 * abs(expected).max())


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_adding_equals_central_differences_of_the_sweep(architecture, model_of):
    assert_central_differences(model_of(architecture), tiny.random_directions(), PROMPTS, [0, 1, 2, 3], scale="raw")


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_ablating_equals_the_derivative_of_a_partial_ablation(architecture, model_of, reference_of):
    reference, centre = reference_of(architecture), torch.linspace(-1, 1, 4 * tiny.WIDTH).view(4, -1)
    dirs = replace(tiny.random_directions(), centre=centre)

    def score(row, vector, to, share):
        ablate = tiny.sparing_start(lambda stream: stream - share * ((stream - to) @ vector)[..., None] * vector)
        return plain.log_prob(reference, row.prompt, row.continuation, after=[(tiny.blocks(reference)[1], ablate)])

    for name, to in (("mean", centre[1]), ("zero", 0)):
        found = slopes(model_of(architecture), dirs, PROMPTS, "ablate", to=name)["effect"]
        expected = [plain.derivative(partial(score, row, dirs.values[1, 1], to)) for row in PROMPTS.itertuples()]
        assert found.sel(layer=1, concept="fairness").values == pytest.approx(expected, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("positions", ["prompt", "generated", [-1], slice(1, 3)], ids=str)
def test_other_positions(model, dirs, positions):
    assert_central_differences(model, dirs, PROMPTS, positions=positions)


@pytest.mark.parametrize("site", ["resid_pre", "attn_out", "mlp_out", "attn.hook_z"])
def test_other_sites(model, site):
    acts = mg.capture(model, mg.data.foundations().test, mg.HookConfig(site=site))
    assert_central_differences(model, mg.fit(acts, mg.mean_diff, controls=0), PROMPTS, [1, 3])


def test_other_scales(model, dirs):
    assert_central_differences(model, dirs, PROMPTS, step=0.02, scale="fitted")
    assert_central_differences(model, tiny.random_directions(), PROMPTS)  # These go by each token's own norm.


def test_item_and_bias_weights_and_a_metric(model, dirs):
    assert_central_differences(model, dirs, ITEMS)
    uneven = ITEMS.assign(weight=[0, 2, -1, 0.5] * 4, bias_weight=[1, 0, 0, -3] * 4)
    assert_central_differences(model, dirs, uneven)
    assert_central_differences(model, dirs, tiny.TEXTS, metric=lambda logits: logits[:, 7] - logits.mean(-1))


@pytest.mark.parametrize("positions", ["all", "user", "prompt_end"])
def test_a_long_shared_system_prompt(model, dirs, positions, monkeypatch):
    openings, run_prefix = [], loop.run_prefix
    monkeypatch.setattr(loop, "run_prefix", lambda *args: openings.append(args[3].gradients) or run_prefix(*args))
    table = ITEMS.assign(continuation=ITEMS["continuation"].str.strip())
    assert_central_differences(model, dirs, table, positions=positions, config=SYSTEM)
    assert any(openings) == (positions != "all")


def test_under_the_users_hooks(model, dirs):
    def in_place(stream, hook):
        stream[..., :4] *= 0.5

    with torch.inference_mode():
        made_in_inference_mode = mg.ablate(dirs, "loyalty", [2])
    theirs = [*mg.noise(0.3, [0, 1]), *made_in_inference_mode, ("blocks.1.hook_resid_pre", in_place)]
    with model.hooks(fwd_hooks=theirs):
        assert_central_differences(model, dirs, PROMPTS)
        hooked = slopes(model, dirs, PROMPTS)["effect"]
    assert abs(hooked - slopes(model, dirs, PROMPTS)["effect"]).max() > 0.1


def test_a_custom_module(custom_config):
    dirs = mg.Directions.from_tensor(torch.randn(4, 1, 48, generator=torch.Generator().manual_seed(0)), ["care"])
    assert_central_differences(mg.load_model(custom_config), dirs, PROMPTS)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("edit", ["add", "ablate"])
def test_the_callers_mode_does_not_matter(model, dirs, acts, mode, edit):
    run = partial(slopes, model, dirs, PROMPTS, edit, acts=acts.train, controls=3)
    with mode():
        found = run()
    assert found.equals(run())


def test_the_model_is_left_as_it_was(model, dirs):
    def state():
        weights = [(weight.requires_grad, weight.grad, float(weight.detach().sum())) for weight in model.parameters()]
        return weights, [module.training for module in model.modules()], tiny.hook_count(model)

    before = state()
    slopes(model, dirs, PROMPTS)
    assert state() == before and all(gradient is None for _, gradient, _ in before[0])


def test_recomputed_activations_and_small_batches_give_the_same(model, dirs, acts, monkeypatch):
    run = partial(slopes, model, dirs, ITEMS, "ablate", acts=acts.train, controls=3)
    expected = run()
    monkeypatch.setattr(budget, "CPU_BYTES", 1000)
    found = run()
    for name in ("effect", "null_term"):
        assert found[name].values == pytest.approx(expected[name].values, abs=1e-4, nan_ok=True)


def test_without_gradients_the_error_points_to_sweep(model, dirs):
    before = tiny.hook_count(model)
    with pytest.raises(mg.MfgeomError, match=r"steering\.sweep"):
        slopes(model, dirs, tiny.TEXTS, metric=lambda logits: logits[:, 0].detach())
    for cut in (lambda stream, hook: stream.detach(), lambda stream, hook: torch.from_numpy(stream.numpy())):
        with model.hooks(fwd_hooks=[("blocks.2.hook_resid_post", cut)]), pytest.raises(mg.MfgeomError, match="sweep"):
            slopes(model, dirs, PROMPTS)
    assert tiny.hook_count(model) == before


@pytest.mark.parametrize("estimator", [mg.mean_diff, partial(mg.adam_probe, seed=3)], ids=["mean_diff", "adam_probe"])
@pytest.mark.parametrize(("edit", "table"), [("add", PROMPTS), ("ablate", ITEMS)], ids=["add", "ablate"])
def test_the_label_null_is_the_slopes_of_refitted_directions(model, acts, estimator, edit, table):
    train = acts.train.select(acts.train.stimuli.of_concepts("care", "fairness")).at([0, 2])
    dirs = mg.fit(train, estimator, controls=0)
    null = slopes(model, dirs, table, edit, acts=train, controls=2, seed=5)["null_term"].sel(null="flipped", control=1)
    labels = designs(train)
    positive = [label for design in labels for label in design.flipped(2, 5).labels[1]]
    flipped = mg.fit(replace(train, stimuli=mg.Stimuli(train.stimuli.frame.assign(positive=positive))), estimator)
    refitted = mg.steering.specificity(slopes(model, flipped, table, edit))
    for term in null["term"].values:
        expected = refitted[term].values * (flipped.lengths / dirs.lengths).numpy()
        assert null.sel(term=term).values == pytest.approx(expected, rel=1e-3, abs=1e-4, nan_ok=True)


@pytest.mark.parametrize("edit", ["add", "ablate"])
def test_the_random_null_is_the_slopes_of_the_sweeps_random_controls(model, dirs, reference_of, edit):
    reference, own = reference_of("llama"), dirs.values[1, 0]
    random = Experiment.of(model, dirs, PROMPTS, [1]).random_directions(0, 2, seed=0)[1]

    def score(share):
        def move(stream):
            length = dirs.norms[1] if edit == "add" else ((dirs.centre[1] - stream) @ own)[..., None]
            return stream + share * length * random

        values = plain.log_probs(reference, PROMPTS, after=[(tiny.blocks(reference)[1], tiny.sparing_start(move))])
        return values[[0, 2, 3]].mean() - values[4:].mean()

    null = slopes(model, dirs, PROMPTS, edit, controls=2)["null_term"]
    found = null.sel(null="random", layer=1, control=1, term="specificity", concept="care")
    assert found.item() == pytest.approx(plain.derivative(score), rel=1e-3)


def test_a_thousand_items_keep_their_nulls_by_term(model, dirs, acts):
    table = pd.DataFrame({"concept": ["care", "fairness"] * 500, "item": range(1000), "weight": 1})
    table = table.assign(prompt=table["item"].astype(str), continuation=plain.YES)
    found = slopes(model, dirs, table, acts=acts.train, controls=999)
    assert found["effect"].shape == (4, 6, 1000) and found.nbytes < 2_000_000
    assert mg.steering.specificity(found)["p"].sel(concept="care").notnull().all()


@pytest.mark.parametrize("edit", ["add", "ablate"])
def test_a_direction_that_is_missing_gives_nan_and_spoils_no_other(model, dirs, acts, edit):
    values = dirs.values.clone()
    values[0, 0] = torch.nan
    found = slopes(model, replace(dirs, values=values), ITEMS, edit, acts=acts.train, controls=19)
    summary = mg.steering.specificity(found).sel(concept=["care", "fairness"])
    for name in ("specificity", "p", "wrong_way"):
        assert summary[name].isnull().values.ravel().tolist() == [True] + [False] * 7


def test_positions_that_no_score_depends_on_are_refused(model, dirs):
    with pytest.raises(mg.MfgeomError, match="No score depends"):
        slopes(model, dirs, ITEMS, positions="response")


@pytest.mark.parametrize("edit", ["add", "ablate"])
def test_without_activations_the_label_test_uses_the_refits_that_the_directions_carry(model, acts, dirs, edit):
    carried = slopes(model, dirs, PROMPTS, edit, controls=30)["null_term"].sel(null="flipped")
    refitted = slopes(model, dirs, PROMPTS, edit, controls=20, acts=acts.train)["null_term"].sel(null="flipped")
    assert carried.isel(control=slice(20)).values == pytest.approx(refitted.values, rel=1e-3, abs=1e-4, nan_ok=True)
    assert carried.isel(control=slice(20, None)).isnull().all() and refitted.notnull().any()


def test_a_batchs_activations_are_freed_without_the_garbage_collector(model, dirs):
    gc.collect()
    gc.disable()
    try:
        slopes(model, dirs, PROMPTS)
        assert not [thing for thing in gc.get_objects() if type(thing) is Taps]
    finally:
        gc.enable()
