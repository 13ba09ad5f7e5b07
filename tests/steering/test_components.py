"""Writers and readers against plain PyTorch code, and on a model whose circuit is known."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import mfgeom as mg
from mfgeom.engine import budget, loop
from mfgeom.steering import readers, writers
from mfgeom.steering.evidence.choosing import held_back
from tests import rates, tiny
from tests.steering import plain
from tests.steering.plain import ITEMS, PROMPTS

CARE = mg.Stimuli(mg.data.foundations().frame[:8])
DIRS = tiny.random_directions(["care"])
UNCLIPPED = mg.HookConfig(clip=False)


def gap(stimuli, value_of):
    values, positive = np.array([float(value_of(text)) for text in stimuli.texts]), stimuli.frame["positive"].to_numpy()
    return values[positive].mean() - values[~positive].mean()


def written(reference, layer, name, text):
    """A component's output for each token."""
    own, seen = plain.parts(reference, layer), []
    if name == "mlp":
        plain.log_prob(reference, text, " a", after=[(own.mlp_end, plain.keeping(seen))])
        return seen[0][0, 1:-1]
    plain.log_prob(reference, text, " a", before=[(own.projection, plain.keeping(seen))])
    heads = seen[0][0, 1:-1]
    output = own.projection(heads * plain.head_mask(int(name[-1]))) - own.projection(0 * heads)
    if own.attention_norm is None:
        return output
    whole = own.projection(heads)
    return output * own.attention_norm(whole) / whole


def shifted(reference, row, layer, name, vector, after=()):
    """A row's score when one component's input alone moves by `vector`."""
    own, score = plain.parts(reference, layer), partial(plain.log_prob, reference, row.prompt, row.continuation, after)
    if name == "mlp":
        return score([(own.mlp_start, plain.shift(vector))])
    seen, mask = [], plain.head_mask(int(name[-1]))
    score([(tiny.blocks(reference)[layer], plain.shift(vector)), (own.projection, plain.keeping(seen))])
    return score([(own.projection, lambda heads: torch.where(mask, seen[0], heads))])


def top(values):
    return values.squeeze("concept").to_series().idxmax()


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_writers_equal_each_components_own_output(architecture, model_of, reference_of):
    reference, direction = reference_of(architecture), DIRS.values[2, 0]
    found = writers(model_of(architecture), DIRS, CARE, 2, controls=0, config=UNCLIPPED)["share"].squeeze()
    for layer, name in ((0, "head 1"), (2, "head 3"), (1, "mlp")):
        expected = gap(CARE, lambda text, cell=(layer, name): written(reference, *cell, text).mean(0) @ direction)
        assert found.sel(layer=layer, component=name).item() == pytest.approx(expected, abs=1e-4)
    whole = gap(CARE, lambda text: tiny.forward(reference, tiny.ids(text))[1][2, 1:].mean(0) @ direction)
    assert found.sum().item() == pytest.approx(whole, abs=1e-4)


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2"])
@pytest.mark.parametrize("settings", [{"clip": 1.01}, {"pooling": "last"}, {"site": "resid_pre"}], ids=str)
def test_writers_add_up_however_the_texts_are_read(architecture, settings, model_of):
    model = model_of(architecture)
    acts = mg.capture(model, CARE, mg.HookConfig(**settings))
    dirs = mg.fit(acts, mg.mean_diff, controls=0)
    found = writers(model, dirs, CARE, 3, controls=0)["share"]
    assert found.sum().item() == pytest.approx(dirs.lengths[3].item(), abs=1e-4)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_readers_equal_the_derivative_through_each_components_input(architecture, model_of, reference_of):
    model, reference, direction = model_of(architecture), reference_of(architecture), DIRS.values[1, 0]
    found = readers(model, DIRS, PROMPTS[:1], 1, scale="raw", controls=0)["share"].squeeze()
    row, blocks = next(PROMPTS.itertuples()), tiny.blocks(reference)
    for layer, name in ((2, "head 0"), (2, "head 3"), (3, "head 1"), (2, "mlp"), (3, "mlp")):
        expected = plain.derivative(lambda dose, cell=(layer, name): shifted(reference, row, *cell, dose * direction))
        assert found.sel(layer=layer, component=name).item() == pytest.approx(expected, rel=1e-3, abs=1e-5)

    def added(layer, dose):
        return plain.log_prob(reference, row.prompt, row.continuation, [(blocks[layer], plain.shift(dose * direction))])

    assert found.sel(layer=3, component="direct").item() == pytest.approx(plain.derivative(partial(added, 3)), abs=1e-4)
    assert found.sum().item() == pytest.approx(plain.derivative(partial(added, 1)), abs=1e-4)


@pytest.mark.parametrize(
    ("site", "layer", "options"),
    [("resid_pre", 2, {"positions": "generated"}), ("resid_post", 3, {}), ("resid_post", 0, {"edit": "ablate"})],
)
def test_readers_add_up_to_the_slope_of_any_edit_and_term(model, site, layer, options, monkeypatch):
    dirs = mg.fit(mg.capture(model, CARE, mg.HookConfig(site=site)), mg.mean_diff, controls=0)
    slope = mg.steering.slopes(model, dirs, ITEMS, layers=[layer], controls=0, **options)["effect"].values.ravel()
    run = partial(readers, model, dirs, ITEMS, layer, term="specificity", controls=0, **options)
    found = run()["share"]
    assert found.sum().item() == pytest.approx(slope[:2].mean() - slope[2:].mean(), abs=1e-4)
    monkeypatch.setattr(budget, "CPU_BYTES", 1000)  # Activations are then recomputed.
    assert run()["share"].values == pytest.approx(found.values, abs=1e-4)


@pytest.mark.parametrize(("mlp", "names"), [(None, ["block"]), ("feed", ["attention", "mlp"])])
def test_a_module_without_heads_is_split_as_far_as_it_can_be(custom_config, mlp, names):
    model = mg.load_model(custom_config.replace(module=replace(custom_config.module, mlp=mlp)))
    dirs = mg.fit(mg.capture(model, CARE), mg.mean_diff, controls=0)
    write = writers(model, dirs, CARE, 2, controls=0, confirm=int(bool(mlp)))
    assert write["component"].values.tolist() == ["embedding", *names, "biases"]
    assert write["share"].sum().item() == pytest.approx(dirs.lengths[2].item(), abs=1e-4)
    read = readers(model, dirs, ITEMS, 1, controls=0, confirm=3 * bool(mlp), dose=0.003)
    slope = mg.steering.slopes(model, dirs, ITEMS, layers=[1], controls=0)["effect"].values.ravel()[:2].mean()
    assert read["component"].values.tolist() == [*names, "direct"] and read["slope"] == pytest.approx(slope, abs=1e-4)
    if mlp:
        assert read["exact"].values == pytest.approx(read["estimate"].values, rel=0.05, abs=2e-3, nan_ok=True)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "neox", "olmo2"])
def test_hiding_an_edit_is_exact_and_approaches_the_estimate(architecture, model_of, reference_of):
    model, reference, vector = model_of(architecture), reference_of(architecture), DIRS.values[1, 0]
    table = PROMPTS.drop_duplicates("prompt")[:2].assign(concept="care", item=[0, 1], weight=1)
    row = list(table.itertuples())[held_back(np.zeros(2), seed=0).argmax()]
    run = partial(readers, model, DIRS, table, 1, scale="raw", controls=0, confirm=9)
    small, large = run(dose=0.01).squeeze(), run(dose=2).squeeze()
    assert small["exact"].values == pytest.approx(small["estimate"].values, abs=3e-3, nan_ok=True)
    edit = [(tiny.blocks(reference)[1], plain.shift(2 * vector))]
    edited = plain.log_prob(reference, row.prompt, row.continuation, edit)
    for cell, found in large["exact"].to_series().dropna().items():
        hidden = shifted(reference, row, *cell, -2 * vector, edit)
        assert found == pytest.approx(float(edited - hidden) / 2, abs=1e-4)


def test_mean_ablation_equals_hand_written_code(model, reference_of):
    reference, direction = reference_of("llama"), DIRS.values[1, 0]
    twice = mg.Stimuli(CARE.frame.iloc[[0, 1, 0, 1]].assign(group=[0, 0, 1, 1], pair=[0, 0, 1, 1], split="train"))
    found = writers(model, DIRS, twice, 1, controls=0, confirm=9, config=UNCLIPPED).squeeze()

    def pooled(module, when, text, **hooks):
        seen = []
        hooks[when] = [*hooks.get(when, []), (module, plain.keeping(seen))]
        plain.log_prob(reference, text, " a", **hooks)
        return seen[0][0, 1:-1].mean(0)

    for (layer, name), loss in found["exact"].to_series().dropna().items():
        own = plain.parts(reference, layer)
        module, when = (own.mlp_end, "after") if name == "mlp" else (own.projection, "before")
        mean = torch.stack([pooled(module, when, text) for text in twice.texts]).mean(0)
        mask = torch.tensor(True) if name == "mlp" else plain.head_mask(int(name[-1]))
        ablated = partial(pooled, tiny.blocks(reference)[1], "after")
        ablated = partial(ablated, **{when: [(module, tiny.sparing_start(partial(torch.where, mask, mean)))]})
        assert loss == pytest.approx(
            found["gap"].item() - gap(twice, lambda text, f=ablated: f(text) @ direction), abs=1e-4
        )


@pytest.fixture(scope="module")
def circuit(load):
    """Head 2 of block 1 copies a word's mark from axis 0 to 1, and head 1 of block 3 from there to a target's axis."""
    module = tiny.build("llama", initializer_range=0.02, num_key_value_heads=4)
    with torch.no_grad():
        module.model.embed_tokens.weight.mul_(50)[:, :3] = 0
        module.model.embed_tokens.weight[plain.token(plain.YES), 0] = 3
        module.lm_head.weight[:, :3] = 0
        module.lm_head.weight[plain.token(" child"), 2] = 1
        for layer, head, source, gain in ((1, 2, 0, 8), (3, 1, 1, 1)):
            attention = module.model.layers[layer].self_attn
            attention.v_proj.weight[8 * head, source], attention.o_proj.weight[source + 1, 8 * head] = 1, gain
    openings = [" ".join(text.split()[:4]) for text in mg.data.foundations().texts[::2][:32]]
    frame = pd.DataFrame(
        {"text": f"The{word} {opening}", "positive": word == plain.YES, "group": group}
        for group, opening in enumerate(openings)
        for word in (plain.YES, plain.NO)
    )
    stimuli = mg.Stimuli(frame.assign(split=np.repeat(["train", "test"], 32)))
    prompts = pd.DataFrame({"prompt": list(dict.fromkeys(openings))[:12], "continuation": " child"})
    model = load(module)
    return model, mg.capture(model, stimuli, layers=[2]), prompts


def test_the_planted_writer_and_reader_rank_first_and_carry_the_effect(circuit):
    model, acts, prompts = circuit
    dirs = mg.fit(acts.train, mg.mean_diff)
    for stimuli in (acts.train.stimuli, acts.test.stimuli):
        write = writers(model, dirs, stimuli, 2, confirm=1)
        assert top(write["share"]) == top(write["low"]) == top(write["exact"]) == (1, "head 2")
        assert write["p"].sel(layer=1, component="head 2") <= 0.05 and write["carried"] > 0.8
    read = partial(readers, model, layer=2, acts=acts.train, confirm=1)
    found = read(dirs, prompts)
    assert top(found["share"]) == top(found["exact"]) == (3, "head 1")
    assert found["p"].sel(layer=3, component="head 1") <= 0.05 and found["carried"] > 0.9
    lowered = read(dirs, prompts.assign(item=range(12), weight=-1), controls=0)
    assert lowered["slope"] < 0 and top(-lowered["exact"]) == (3, "head 1") and lowered["carried"] > 0.9


def test_nothing_passes_with_flipped_labels(circuit):
    model, acts, prompts = circuit
    passed = {"held out": [], "refitted": [], "readers": []}
    for seed in range(8):
        coins = np.random.default_rng(seed).integers(2, size=32).repeat(2) == 1
        frame = acts.stimuli.frame
        flipped = replace(acts, stimuli=mg.Stimuli(frame.assign(positive=frame["positive"] ^ coins)))
        dirs = mg.fit(flipped.train, mg.mean_diff, controls=0)
        results = [writers(model, dirs, part.stimuli, 2, controls=99) for part in (flipped.test, flipped.train)]
        results.append(readers(model, dirs, prompts, 2, acts=flipped.train, controls=99))
        for runs, result in zip(passed.values(), results, strict=True):
            runs.append(bool((result["p"] <= 0.05).any()))
    assert all(rates.at_most(runs, 0.05) for runs in passed.values()), passed


@pytest.mark.parametrize("estimator", [mg.mean_diff, mg.adam_probe])
def test_a_direction_is_refitted_on_its_own_texts_however_they_are_passed(model, acts, estimator):
    """The tiny model knows no concept, yet a direction separates the texts that it was fitted on."""
    both = acts.at([2]).select(acts.stimuli.of_concepts("care", "fairness"))
    dirs, train = mg.fit(both.train, estimator, controls=0), both.train.stimuli
    run = partial(writers, model, dirs, layer=2, controls=39)
    expected = run(train)["p"]
    assert (expected > 0.05).all() and run(both.stimuli)["p"].equals(expected)
    # One concept's texts have another hash than all the training texts, yet give the same test.
    care = train.select(train.of_concepts("care"))
    assert run(care)["p"].equals(writers(model, dirs.select("care"), train, 2, controls=39)["p"])
    unknown = mg.Directions.from_tensor(dirs.values + 0.01, dirs.concepts, [2])
    assert writers(model, unknown, care, 2, controls=39)["p"].min() < run(care)["p"].min() / 2


def test_a_bias_does_not_pass_by_the_rounding_of_a_mean(model_of):
    texts = [
        (f"{letter} b c" + " d" * 4 * positive, positive) for letter in "abcdefghijkl" for positive in (True, False)
    ]
    stimuli = mg.Stimuli(pd.DataFrame(texts, columns=["text", "positive"]).assign(concept="care"))
    found = writers(model_of("gpt2"), DIRS, stimuli, 3, config=UNCLIPPED)
    assert (found["p"].sel(component="biases") == 1).all() and (found["p"] <= 0.05).any()


def test_what_cannot_be_split_is_named(model):
    with model.hooks(fwd_hooks=mg.noise(1.0, [1])), pytest.raises(mg.MfgeomError, match="such as an active hook"):
        writers(model, DIRS, CARE, 2, controls=0)
    with pytest.raises(mg.MfgeomError, match="Fit at resid_post"):
        readers(model, DIRS, ITEMS, 1, config=mg.HookConfig(site="mlp_out"))
    with pytest.raises(mg.MfgeomError, match="at least two heads or MLPs"):
        readers(model, DIRS, ITEMS, 3, controls=0, confirm=1)
    with pytest.raises(mg.MfgeomError, match="other than 0"):
        readers(model, DIRS, ITEMS, 1, confirm=1, dose=0)


def test_confirmation_runs_on_no_more_items_than_it_is_given(circuit, monkeypatch):
    model, acts, prompts = circuit
    dirs, sizes, passes = mg.fit(acts.train, mg.mean_diff), {}, loop.Loop.run
    monkeypatch.setattr(loop.Loop, "run", lambda own: sizes.update({own.job.title: len(own.job.rows)}) or passes(own))
    for most, pairs, items in ((3, 3, 3), (100, 8, 6)):
        write = writers(model, dirs, acts.train.stimuli, 2, controls=0, confirm=1, confirm_on=most)
        read = readers(model, dirs, prompts, 2, controls=0, confirm=1, confirm_on=most)
        assert 0 < sizes["Ablating"] <= 2 * pairs and sizes["Patching"] == items
        assert write["carried"] > 0.8 and read["carried"] > 0.9
    assert sizes["Ablating"] > 6


def test_heads_count_as_shared_only_beyond_what_meaningless_concepts_share():
    rng = np.random.default_rng(0)
    coords = {"concept": list("abc"), "layer": range(6), "component": [f"head {head}" for head in range(8)]}
    large_heads = 5 * rng.normal(size=(6, 8))

    def p(shares):
        flipped = ("draw", *coords), large_heads + rng.normal(size=(99, 3, 6, 8))
        return mg.steering.shared_heads(xr.Dataset({"share": xr.DataArray(shares, coords), "flipped_share": flipped}))

    same_heads = large_heads + rng.normal(size=(6, 8)) + 0.2 * rng.normal(size=(3, 6, 8))
    found = p(same_heads)
    expected = np.corrcoef(same_heads.reshape(3, -1))[np.triu_indices(3, 1)].mean()
    assert found["p"] == 0.01 and found["overlap"] == pytest.approx(expected)
    same_layers = [p(large_heads + rng.normal(size=(3, 6, 8))) for _ in range(60)]
    assert np.median([own["overlap"] for own in same_layers]) > 0.8
    assert rates.at_most([bool(own["p"] <= 0.05) for own in same_layers], 0.05)
