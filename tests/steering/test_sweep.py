from functools import partial

import numpy as np
import pytest
import torch

import mfgeom as mg
from mfgeom.engine import checkpoint
from mfgeom.steering.effects.experiment import Experiment
from mfgeom.steering.scores import scoring
from tests import tiny
from tests.steering import plain
from tests.steering.plain import ITEMS, PROMPTS


def plain_scores(reference, prompt, continuation, edits, paper=False):
    head = tiny.ids(prompt, not paper)
    tail = tiny.ids(continuation, False)[: 1 if paper else None]
    log_probs = tiny.forward(reference, head + tail, edits)[0].log_softmax(-1)[len(head) - 1 : -1]
    return float(log_probs[range(len(tail)), tail].sum()), log_probs[0]


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@pytest.mark.parametrize("edit", ["add", "ablate"])
def test_effects_equal_plain_forwards(architecture, edit, folder_of, model_of):
    reference, dirs = tiny.plain(folder_of(architecture)), tiny.random_directions()
    for paper, layer in ((False, 0), (False, 3), (True, 2)):
        config = mg.HookConfig.paper() if paper else mg.HookConfig()
        found = mg.steering.sweep(model_of(architecture), dirs, PROMPTS, edit, [1, layer], [-1, 2], "raw", 1, config)
        found = found.sel(layer=layer, concept="fairness", **({"dose": 2} if edit == "add" else {}))
        vector = dirs.values[layer, 1]
        change = partial(torch.add, 2 * vector) if edit == "add" else lambda x, v=vector: x - (x @ v)[..., None] * v
        for index, row in PROMPTS.iterrows():
            score = partial(plain_scores, reference, row["prompt"], row["continuation"], paper=paper)
            (clean, before), (edited, after) = (
                score({}),
                score({layer: change if paper else tiny.sparing_start(change)}),
            )
            assert found["baseline"][index].item() == pytest.approx(clean, abs=2e-4)
            assert found["effect"][index].item() == pytest.approx(edited - clean, abs=2e-4)
            kl = float((before.exp() * (before - after)).sum())
            assert found["kl"][found["of_prompt"][index].item()].item() == pytest.approx(kl, abs=1e-4)


@pytest.mark.parametrize("site", ["resid_pre", "attn_out", "mlp_out", "resid_post"])
@pytest.mark.parametrize("layer", [0, 2])
def test_a_sweep_equals_the_same_hook_at_any_site_and_under_the_users_hooks(model, site, layer):
    dirs = mg.fit(mg.capture(model, mg.data.foundations().test, mg.HookConfig(site=site)), mg.mean_diff)
    theirs = mg.noise(0.2, [0, 1, 2, 3]) + mg.noise(0.2, [2, 3], site="resid_pre")
    with model.hooks(fwd_hooks=theirs):
        found = mg.steering.sweep(model, dirs, PROMPTS, layers=[layer], doses=[0.5], controls=0)
        with model.hooks(fwd_hooks=mg.add(dirs, "care", 0.5, [layer])):
            edited = mg.steering.sweep(model, dirs, PROMPTS, doses=[0], controls=0)
    assert found["effect"].sel(concept="care").values.ravel() == pytest.approx(
        (edited["baseline"] - found["baseline"]).values, abs=2e-4
    )
    assert abs(edited["effect"]).max() < 1e-4 < abs(found["effect"]).max()


@pytest.mark.parametrize(("positions", "chosen"), [("generated", slice(-1, None)), ([1], slice(1, 2))], ids=str)
def test_a_band_of_layers_is_edited_at_once_at_the_chosen_positions(model, reference_of, positions, chosen):
    reference, dirs = reference_of("llama"), tiny.random_directions()

    def add(layer, stream):
        stream[:, :-1][:, chosen] += 2 * dirs.values[layer, 0]  # The last token is the answer.
        return stream

    edits = [(tiny.blocks(reference)[layer], partial(add, layer)) for layer in (1, 2)]
    change = plain.log_probs(reference, ITEMS, after=edits) - plain.log_probs(reference, ITEMS)
    found = mg.steering.sweep(model, dirs, ITEMS, "add", [1, 2], [2], "raw", 0, positions=positions, band=True)
    assert found["layer"].values.tolist() == [1]
    for name, column in (("effect", "weight"), ("bias", "bias_weight")):
        assert found[name].sel(concept="care").values.ravel() == pytest.approx(
            plain.by_item(ITEMS, change, column), abs=1e-4
        )


def test_the_tables_other_columns_are_kept_where_an_item_has_one_value(model, dirs):
    table = ITEMS.assign(rating=ITEMS["item"] / 2, layer="top", varying=range(len(ITEMS)))
    found = mg.steering.sweep(model, dirs, table, controls=0)
    assert found["rating"].values.tolist() == [0, 0.5, 1, 1.5] and set(found["source_layer"].values) == {"top"}
    assert "varying" not in found.coords


def test_lower_blocks_are_skipped_and_batches_stay_within_the_budget(model, dirs, monkeypatch):
    sizes, dirs = {0: [], 3: []}, dirs.select("care")
    for block, seen in sizes.items():
        point = model.hook_dict[f"blocks.{block}.hook_resid_pre"]
        monkeypatch.setattr(point, "forward", lambda x, seen=seen: seen.append(x.shape[:2].numel()) or x)
    config = mg.HookConfig(batch_tokens=100)
    mg.steering.sweep(model, dirs, PROMPTS[3:4], layers=[1], controls=0)
    for seen in sizes.values():
        seen.clear()
    small = mg.steering.sweep(model, dirs, PROMPTS[3:4], layers=[1], config=config)
    assert len(sizes[0]) == 1 < len(sizes[3]) and max(sizes[3]) <= 100
    large = mg.steering.sweep(model, dirs, PROMPTS[3:4], layers=[1])
    assert small["null_effect"].values == pytest.approx(large["null_effect"].values, abs=1e-4)


def test_controls_are_seeded_and_kept_to_the_chosen_doses(model, dirs):
    sweep = partial(mg.steering.sweep, model, dirs, PROMPTS, doses=[0.1, 0.3], controls=22, control_doses=[0.3])
    first, again, other = (sweep(seed=seed)["null_effect"] for seed in (0, 0, 1))
    assert first.equals(again) and not first.sel(null="random").equals(other.sel(null="random"))
    assert first.sel(dose=0.1).isnull().all()
    assert first.sel(dose=0.3).notnull().all(["layer", "concept", "row"]).sum("control").values.tolist() == [22, 20]


def test_a_random_control_moves_the_stream_as_far_as_each_concepts_ablation_does(model, dirs):
    experiment, stream = Experiment.of(model, dirs, PROMPTS, [1], edit="ablate"), torch.randn(1, 5, 32)
    random = experiment.random_directions(0, 1, seed=0)[0]
    for concept in range(6):
        own, control = (experiment.hook(0, concept, 1.0, random=way)[1](stream) - stream for way in (None, random))
        torch.testing.assert_close(own.norm(dim=-1), control.norm(dim=-1))
        assert torch.cosine_similarity(own, control, dim=-1).abs().max() < 0.6
    null = mg.steering.sweep(model, dirs, PROMPTS, "ablate", [1], controls=1)["null_effect"].sel(null="random")
    assert len(set(null.isel(row=0).values.ravel())) == 6


def test_a_killed_sweep_resumes(model, dirs, tmp_path, monkeypatch):
    sweep = partial(mg.steering.sweep, model, dirs, PROMPTS, controls=2, config=mg.HookConfig(batch_tokens=40))
    passes, real, limit = [], scoring.read_scores, [np.inf]

    def counted(*args, **options):
        if len(passes) >= limit[0]:
            raise KeyboardInterrupt
        passes.append(1)
        return real(*args, **options)

    monkeypatch.setattr(scoring, "read_scores", counted)
    monkeypatch.setattr(checkpoint, "SAVE_EVERY_SECONDS", 0)
    expected, total = sweep(), len(passes)
    limit[0] = total + total // 2
    with pytest.raises(KeyboardInterrupt):
        sweep(checkpoint=tmp_path)
    limit[0] = np.inf
    resumed = sweep(checkpoint=tmp_path)
    assert len(passes) <= 2 * total + 2
    for name in ("effect", "kl", "null_effect", "baseline"):
        assert resumed[name].values == pytest.approx(expected[name].values, abs=1e-5)
    assert not sweep(checkpoint=tmp_path, scale="raw")["effect"].equals(resumed["effect"])


def test_a_prompts_trailing_space_goes_with_its_continuation(model, dirs):
    moved = PROMPTS.assign(prompt=PROMPTS["prompt"] + " ", continuation=PROMPTS["continuation"].str.lstrip())
    first, second = (mg.steering.sweep(model, dirs, table, controls=0)["effect"].values for table in (PROMPTS, moved))
    assert first == pytest.approx(second, abs=1e-5)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"continuation": ""}, {}, "continuation.*empty|empty.*continuation"),
        ({"prompt": "The nur", "continuation": "se"}, {}, "'se' merges with the last token"),
        ({"continuation": "count"}, {}, "Start it with a space"),
        ({"concept": "truth"}, {}, "no prompts for any of the concepts"),
        ({"continuation": " word" * 200}, {}, "longer than the model's context"),
        ({}, {"layers": [4]}, "Layer 4 is out of range"),
        ({}, {"edit": "remove"}, "Unknown edit"),
        ({}, {"doses": [float("inf")]}, "finite"),
        ({}, {"doses": [1e38], "controls": 0}, "non-finite logits"),
        ({}, {"doses": []}, "empty"),
    ],
)
def test_bad_input_is_named(model, dirs, change, options, message):
    with pytest.raises(mg.MfgeomError, match=message):
        mg.steering.sweep(model, dirs, PROMPTS[:1].assign(**change), **options)
