"""Every feature gives the CPU's numbers on one pretend device, and across two.

`test_pretend.py` runs this file in a process of its own. By hand: `pytest -n0 tests/accelerator/pretend_checks.py`.
"""

from functools import cache, partial

import pytest
import torch
from accelerate import dispatch_model

import mfgeom as mg
from mfgeom.models.info import info_of
from mfgeom.models.loading import load, pretrained, reference
from mfgeom.steering import generate, readers, slopes
from tests import tiny
from tests.accelerator import pretend
from tests.accelerator.features import FEATURES, PROMPTS, edits, lens, require_same

FIRST, SECOND = torch.device("sim:0"), torch.device("sim:1")
HALVES = {"model.embed_tokens": FIRST, "model.rotary_emb": FIRST, "model.norm": SECOND, "lm_head": SECOND}
HALVES |= {f"model.layers.{layer}": FIRST if layer < 2 else SECOND for layer in range(tiny.LAYERS)}
PLACES = {"one": {FIRST}, "two": {FIRST, SECOND}}


def load_onto(place, config, **options):
    module, tokenizer = pretrained.load_pretrained(config, **options)
    if place == "one":
        return module.to(FIRST), tokenizer
    return dispatch_model(module, {name: str(where) for name, where in HALVES.items()}), tokenizer


@pytest.fixture(scope="module")
def placed(folder):
    @cache
    def call(place, dtype="float32"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(load, "load_pretrained", partial(load_onto, place))
            return mg.load_model(folder, device="cpu", dtype=dtype)

    return call


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_gives_the_cpus_numbers(placed, model, two, few, place, feature):
    there = placed(place)
    pretend.used.clear()
    require_same(feature(there, two, few), feature(model, two, few))
    assert pretend.used == PLACES[place] or (feature is lens and pretend.used)
    assert all(info_of(there).fast_paths.values()), "a fast path failed on the device, and was dropped"


@pytest.mark.parametrize("place", PLACES)
def test_half_precision_is_scored_in_float32_on_the_device(placed, folder, two, place):
    models = placed(place, "bfloat16"), mg.load_model(folder, device="cpu", dtype="bfloat16")
    require_same(*([slopes(model, two, PROMPTS, controls=0)["effect"]] for model in models))


@pytest.mark.parametrize("place", PLACES)
def test_the_check_passes(folder, place, monkeypatch):
    for module in (load, reference):
        monkeypatch.setattr(module, "load_pretrained", partial(load_onto, place))
    pretend.used.clear()
    table = mg.check_model(mg.HookConfig(str(folder), device="cpu"))
    assert table["passed"].dropna().all() and pretend.used == PLACES[place]


@pytest.mark.parametrize("estimator", [mg.adam_probe, mg.mean_diff, mg.paired_pca])
def test_probes_and_resampling_follow_the_models_device(placed, few, estimator):
    def fits(acts):
        return [mg.fit(acts.train, estimator).values, mg.bootstrap(acts.at([1]), estimator, 3).values]

    there = mg.capture(placed("one"), few.stimuli)
    pretend.used.clear()
    expected = fits(few)
    assert not pretend.used
    require_same(fits(there), expected)
    assert pretend.used == {FIRST}


def test_tensors_from_the_device_become_directions(two):
    values = two.values.to(FIRST)
    require_same([mg.Directions.from_tensor(values).values], [two.values])
    require_same([mg.Vectors.from_mapping({"care": values[:, 0]}).values], [two.values[:, :1]])


@pytest.mark.parametrize(
    ("place", "stray", "message"), [("one", "cpu", r"cpu.*sim:0"), ("two", FIRST, r"sim:0.*sim:1")]
)
def test_a_planted_mix_up_is_caught(placed, two, place, stray, message, monkeypatch):
    """An edit whose vector stays behind on the CPU, or goes to the first device whichever holds the layer."""

    def misplaced(function, vector):
        return lambda stream, batch: function(stream, vector.to(stray))

    monkeypatch.setattr("mfgeom.hooks.edits.on_device", misplaced)
    with placed(place).hooks(fwd_hooks=mg.add(two, "care", 1, [3])), pytest.raises(RuntimeError, match=message):
        mg.capture(placed(place), tiny.TEXTS)


@pytest.mark.parametrize(
    "mistake",
    [
        torch.Tensor.numpy,
        torch.Tensor.double,
        lambda values: values.to("cpu", torch.float64),
        lambda values: values.normal_(generator=torch.Generator()),
    ],
)
def test_the_device_refuses_what_real_ones_do(mistake):
    with pytest.raises((TypeError, RuntimeError)):
        mistake(torch.ones(2).to(FIRST))


@pytest.fixture(scope="module")
def sized(tmp_path_factory):
    """`sized(layers, heads)` is a model on the device, its activations, and directions for it."""

    @cache
    def call(layers, heads=4):
        sizes = {"num_hidden_layers": layers, "num_attention_heads": heads}
        module = tiny.build("llama", **sizes, eos_token_id=None).to(FIRST)
        model, pairs = mg.load_model(module, tokenizer=tiny.tokenizer()), mg.data.foundations().test
        acts = mg.capture(model, pairs.select(pairs.of_concepts("care", "fairness")))
        return model, acts, mg.fit(acts, mg.mean_diff)

    return call


def waits(work):
    """Once the trials are over."""
    work()
    pretend.waits.clear()
    work()
    return len(pretend.waits)


def test_a_generated_token_costs_as_many_transfers_with_more_layers_and_conditions(sized):
    def per_token(layers, conditions):
        model, acts, dirs = sized(layers)
        everywhere = range(layers)
        named = {
            n: mg.add(dirs, "care", 0.1 * n, positions="3:") + mg.noise(0.1, everywhere, seed=n) + edits(dirs, acts)
            for n in range(conditions)
        }
        run = partial(generate, model, tiny.TEXTS[:2], conditions=named, monitor=dirs, perplexity=False)
        return (waits(partial(run, max_new_tokens=3)) - waits(partial(run, max_new_tokens=1))) / 2

    assert 0 < per_token(4, 2) == per_token(6, 4) < 20


@pytest.mark.parametrize("edit", ["add", "ablate"])
def test_slopes_and_readers_cost_as_many_transfers_with_more_layers_and_heads(sized, edit):
    def counts(layers, heads):
        model, _, dirs = sized(layers, heads)
        options = {"edit": edit, "controls": 5}
        return [
            waits(partial(slopes, model, dirs, PROMPTS, **options)),
            waits(partial(readers, model, dirs, PROMPTS, 0, **options)),
        ]

    assert min(counts(4, 4)) > 0 and counts(4, 4) == counts(6, 8)


def test_in_float32_the_fused_kernel_gets_no_grouped_keys(placed, monkeypatch):
    asked, attend = [], torch.nn.functional.scaled_dot_product_attention

    def spy(query, key, *args, **options):
        asked.append(options.get("enable_gqa") or query.shape[1] != key.shape[1])
        return attend(query, key, *args, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    mg.capture(placed("one"), tiny.TEXTS)
    assert asked and not any(asked)


def test_the_allocator_is_left_alone(placed, monkeypatch):
    monkeypatch.setattr("ctypes.CDLL", lambda *_: pytest.fail("glibc was called"))
    assert mg.capture(placed("one"), tiny.TEXTS).values.isfinite().all()
