"""Generation under several conditions at once, monitoring, and the doses that it is steered with."""

from functools import partial

import numpy as np
import pytest
import torch

import mfgeom as mg
from tests import tiny
from tests.steering import plain
from tests.tiny import TEXTS

generate = partial(mg.steering.generate, max_new_tokens=6, perplexity=False)
DIRS = tiny.random_directions()
CHATS = [
    [{"role": "user", "content": TEXTS[1]}],
    [{"role": "user", "content": TEXTS[0]}, {"role": "assistant", "content": "The nurse"}],
]


def greedy(reference, head, edits):
    ids = list(head)
    while len(ids) < len(head) + 6 and (chosen := int(tiny.forward(reference, ids, edits)[0][-1].argmax())) != 1:
        ids.append(chosen)
    return ids[len(head) :]


def halved(stream, hook=None):
    return stream / 2


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_conditions_and_projections_equal_plain_greedy_decoding(architecture, model_of, reference_of):
    reference = reference_of(architecture)
    end = reference.get_output_embeddings().weight[1]
    stop = greedy(reference, tiny.ids(TEXTS[0]), {})[2]
    trigger = tiny.forward(reference, tiny.ids(TEXTS[0]) + greedy(reference, tiny.ids(TEXTS[0]), {})[:3])[1][3, -1]

    def ending(stream, hook=None):
        """Ends the first text after three tokens."""
        return torch.where((stream - trigger).norm(dim=-1, keepdim=True) < 1e-2, 1e3 * end, stream)

    edits = {"plain": {}, "ends": {3: ending}, "care": {1: plain.shift(3 * DIRS.values[1, 0])}, "own": {0: halved}}
    conditions = {
        "plain": [],
        "ends": [("blocks.3.hook_resid_post", ending)],
        "care": mg.add(DIRS, "care", 3, [1], scale="raw"),
        "own": [("blocks.0.hook_resid_post", halved)],
    }
    monitor = DIRS.select(layers=[2, 1])
    for prompts in (TEXTS[:1], TEXTS[:3]):  # A finished row is dropped from the small batch, and kept in the large.
        found = generate(model_of(architecture), prompts, conditions=conditions, monitor=monitor, temperature=0)
        assert found["condition"].tolist() == np.repeat(list(edits), len(prompts)).tolist()
        assert found["token_ids"][len(prompts)][2:] == [stop]
        for row in found.itertuples():
            head = tiny.ids(row.prompt)
            streams = tiny.forward(reference, head + row.token_ids, edits[row.condition])
            chosen = streams[0][len(head) - 1 :].argmax(-1).tolist()
            assert [*row.token_ids, 1][:6] == chosen[:6]
            expected = DIRS.values[[1, 2]] @ streams[1][[1, 2], len(head) :].mT
            assert row.projection.sel(layer=[1, 2]).values == pytest.approx(expected.numpy(), abs=1e-3)


@pytest.mark.parametrize("positions", ["all", "prompt", "generated"])
def test_sampled_conditions_equal_one_at_a_time_and_share_their_random_numbers(model, positions):
    conditions = {
        "plain": [],
        "nearly": mg.add(DIRS, "care", 1e-5, [1]),
        "own": [("blocks.0.hook_resid_post", lambda stream, hook: -stream)],
    }
    sample = partial(generate, model, [*TEXTS[:2], TEXTS[0]], positions=positions, temperature=1.0, seed=3)
    always = mg.noise(0.3, [0])
    found = sample(always, conditions=conditions).groupby("condition")["token_ids"].agg(list)
    for name, hooks in conditions.items():
        assert found[name] == sample(always + hooks)["token_ids"].tolist()
    assert found["plain"] == found["nearly"] != found["own"] and found["plain"][0] != found["plain"][2]


def test_a_prefilled_reply_is_continued(model, reference_of):
    found = generate(
        model, CHATS, conditions={"plain": [], "own": [("blocks.0.hook_resid_post", halved)]}, temperature=0
    )
    head = tiny.ids(tiny.tokenizer().apply_chat_template(CHATS[1], tokenize=False, continue_final_message=True))
    assert found["token_ids"][3] == greedy(reference_of("llama"), head, {0: halved})
    reply = {"role": "assistant", "content": "The nurse" + found["text"][3], "token_ids": found["token_ids"][3]}
    assert found["messages"][3] == [CHATS[1][0], reply]


def test_monitoring_equals_token_projection(model, dirs, reference_of):
    """Random tokens would not be tokenized the same again, so an edit above the monitor picks a word."""
    word = mg.Directions.from_tensor(
        reference_of("llama").lm_head.weight[plain.token(" child")].view(1, 1, -1), ["word"], [3]
    )
    dirs = dirs.select(layers=[0, 2])
    (row,) = generate(model, TEXTS[0], mg.add(word, "word", 100), monitor=dirs, temperature=0).itertuples()
    assert tiny.ids(TEXTS[0] + row.text)[-6:] == row.token_ids
    expected = mg.token_projection(model, dirs, TEXTS[0] + row.text).isel(row=slice(-6, None))
    assert row.projection.values == pytest.approx(expected.values, abs=1e-3)
    assert row.projection["token"].values.tolist() == expected["token"].values.tolist()


def test_replies_go_straight_to_capture(model, dirs):
    conditions = {"plain": [], "care": mg.add(dirs, "care", 1.0, [1])}
    found = generate(model, TEXTS[:2], conditions=conditions, monitor=dirs, chat=True, temperature=0)
    acts = mg.capture(model, found)
    torch.testing.assert_close(acts.values, mg.capture(model, found["messages"].tolist(), positions="response").values)
    labelled = mg.capture(model, mg.Stimuli(found.assign(positive=found["condition"] == "care")))
    expected = acts.values[:, 2:].mean(1) - acts.values[:, :2].mean(1)
    torch.testing.assert_close(mg.fit(labelled, mg.mean_diff).lengths[:, 0], expected.norm(dim=-1))


def moved(hooks):
    ((_, edit),) = hooks
    return edit(torch.zeros(1, 2, tiny.WIDTH))[0, 1]


def test_a_fitted_dose_is_a_multiple_of_the_mean_difference(acts, dirs):
    care = acts.train.select(acts.train.stimuli.of_concepts("care"))
    positive = care.stimuli.frame["positive"].to_numpy(copy=True)
    difference = care.values[:, positive].mean(1) - care.values[:, ~positive].mean(1)
    vectors = mg.Vectors.from_mapping({"care": difference})
    torch.testing.assert_close(moved(mg.add(dirs, "care", -2, [1], scale="fitted")), -2 * difference[1])
    torch.testing.assert_close(moved(mg.add(vectors, "care", 3, [1])), 3 * difference[1])
    torch.testing.assert_close(moved(mg.add(vectors, "care", 3, [1], from_layer=2)), 3 * difference[2])
    assert moved(mg.add(vectors, "care", 3, [1], scale="raw")).norm() == pytest.approx(3)


@pytest.mark.parametrize(("floor", "cap"), [(0.3, None), (None, 0.25), (0.1, 0.8)])
def test_clamping_moves_one_coordinate_into_the_training_quantiles(acts, dirs, floor, cap):
    direction, stream = dirs.values[2, 1], 3 * torch.randn(2, 50, tiny.WIDTH)
    along = (acts.train.select(acts.train.stimuli.of_concepts("fairness")).values[2] @ direction).numpy()
    low, high = (None if share is None else float(np.quantile(along, share)) for share in (floor, cap))
    ((_, edit),) = mg.clamp(dirs, "fairness", acts.train, [2], floor=floor, cap=cap, spare_start=False)
    change = (stream @ direction).clamp(low, high) - stream @ direction
    torch.testing.assert_close(edit(stream), stream + change[..., None] * direction)
    with pytest.raises(mg.MfgeomError, match="rising quantiles"):
        mg.clamp(dirs, "care", acts.train, floor=0.9, cap=0.1)


@pytest.mark.parametrize(("kl", "sign", "as_vectors"), [(0.002, 1, False), (0.5, -1, False), (0.1, 1, True)])
def test_the_dose_for_a_kl_gives_that_kl_when_it_is_added(model, dirs, reference_of, kl, sign, as_vectors):
    source = mg.Vectors(5 * DIRS.values, DIRS.concepts, DIRS.layers) if as_vectors else dirs.select(DIRS.concepts)
    doses = mg.steering.dose_for(model, source, TEXTS, kl, [0, 2], sign=sign)
    for (layer, concept), dose in doses.to_series().items():
        edits = {layer: plain.shift(moved(mg.add(source, concept, dose, [layer])))}
        clean, edited = (
            torch.stack(
                [tiny.forward(reference_of("llama"), tiny.ids(text), own)[0][-1] for text in TEXTS]
            ).log_softmax(-1)
            for own in ({}, edits)
        )
        assert (clean.exp() * (clean - edited)).sum(-1).mean() == pytest.approx(kl, rel=0.011) and dose * sign > 0


def test_a_kl_that_is_out_of_reach_has_no_dose(model, dirs):
    doses = mg.steering.dose_for(model, dirs.select("care"), plain.ITEMS, kl=500)
    assert doses.isnull().all() and 0 < doses["kl"].item() < 500


def test_a_dose_of_vectors_means_the_same_in_every_function(model):
    vectors, steering = mg.Vectors(5 * DIRS.values, DIRS.concepts, DIRS.layers).select("care"), mg.steering
    table = plain.ITEMS[plain.ITEMS["concept"] == "care"]
    dose = steering.dose_for(model, vectors, table, 0.05, [1]).item()
    swept = steering.sweep(model, vectors, table, layers=[1], doses=[dose, 1e-3], controls=0).squeeze()
    added = steering.score(model, table, mg.add(vectors, "care", dose, [1]))["score"] - swept["baseline"]
    assert swept["kl"][0].mean() == pytest.approx(0.05, rel=0.011)
    assert swept["effect"][0].values == pytest.approx(added.values, abs=1e-4)
    slope = steering.slopes(model, vectors, table, layers=[1], controls=0)["effect"].values.ravel()
    assert slope == pytest.approx(swept["effect"][1].values / 1e-3, rel=0.03, abs=3e-3)
    assert steering.readers(model, vectors, table, 1, controls=0)["slope"] == pytest.approx(slope.mean(), abs=1e-4)


def test_topics_say_whose_items_are_a_directions_own(model):
    topics = {"care": "fairness", "fairness": "concept"}
    effects = mg.steering.slopes(model, DIRS, plain.ITEMS, layers=[1], controls=0, topics=topics)
    care, fairness = effects["effect"].values[0]
    found = mg.steering.specificity(effects)["on_target"].values[0]
    assert found == pytest.approx([care[2:].mean(), fairness.mean()])


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2"])
@pytest.mark.parametrize("positions", ["all", "generated", "-9:", "user"])
def test_a_shared_opening_and_shared_prompts_change_no_reply(architecture, positions, model_of):
    model, config = model_of(architecture), mg.HookConfig(system=" ".join(TEXTS))
    edit = mg.add(tiny.random_directions(), "care", 4.0, [0, 2], scale="raw", positions=positions)
    conditions = {"plain": [], "edited": edit, "noisy": mg.noise(0.3, [1])}
    sample = partial(
        generate, model, [*TEXTS[:4], "Why?"] * 2, conditions=conditions, max_new_tokens=5, perplexity=False
    )
    assert (
        sample(config=config)["token_ids"].tolist() == sample(config=config.replace(fast=False))["token_ids"].tolist()
    )
