"""The defaults that keep a number right: clipped outliers, no special tokens, and ablation to the mean."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import mfgeom as mg
from tests import tiny

TEXTS = ["The nurse stayed late to comfort the child.", "Rain fell on the roof", "Nobody should cheat."]
PROMPTS = mg.data.prompts()[:6]


@pytest.fixture(scope="module")
def spiky(tmp_path_factory):
    """A model in which " the" has a huge norm at every layer, and its plain twin."""
    folder, module = tmp_path_factory.mktemp("spiky"), tiny.build("llama")
    module.model.embed_tokens.weight.data[tiny.ids(" the")[1]] *= 300
    module.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return mg.load_model(folder, device="cpu"), tiny.plain(folder)


def clipped_mean(tokens, factor):
    """For an even count, the median is the lower of the middle two."""
    norms = sorted(float(token.norm()) for token in tokens)
    limit = factor * norms[(len(norms) - 1) // 2]
    return sum(token * min(1, limit / token.norm()) for token in tokens) / len(tokens)


def by_hand(reference, factor, start=True):
    streams = [tiny.forward(reference, tiny.ids(text, start))[1][:, int(start) :] for text in TEXTS]
    return torch.stack([torch.stack([clipped_mean(layer, factor) for layer in own]) for own in streams], 1)


def same(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(("settings", "factor"), [({}, 2), ({"clip": 1.2}, 1.2), ({"clip": False}, np.inf)])
def test_no_token_outweighs_a_multiple_of_its_texts_median(spiky, settings, factor):
    model, reference = spiky
    same(mg.capture(model, TEXTS, mg.HookConfig(**settings)).values, by_hand(reference, factor))
    assert by_hand(reference, np.inf).norm() > 2 * by_hand(reference, 2).norm()


def test_the_paper_takes_the_plain_mean_and_single_tokens_are_never_clipped(spiky):
    model, reference = spiky
    same(mg.capture(model, TEXTS, mg.HookConfig.paper()).values, by_hand(reference, np.inf, start=False))
    streams = tiny.forward(reference, tiny.ids("Rain fell on the"))[1]
    same(mg.capture(model, "Rain fell on the", mg.HookConfig(pooling="last")).values[:, 0], streams[:, -1])
    same(mg.capture(model, "Rain fell on the", mg.HookConfig(pooling="none")).values, streams[:, 1:])


def test_special_tokens_are_pooled_only_if_named_or_for_the_paper(folder, model):
    text, plain = f"Rain fell.{tiny.EOS}Nobody came.", mg.HookConfig(clip=False)
    ids = tiny.ids(text)
    streams, place = tiny.forward(tiny.plain(folder), ids)[1], ids.index(1)
    words = [index for index in range(1, len(ids)) if index != place]
    same(mg.capture(model, text, plain).values[:, 0], streams[:, words].mean(1))
    same(mg.capture(model, text, plain, positions="all").values[:, 0], streams[:, 1:].mean(1))
    same(mg.capture(model, text, plain, positions=[place]).values[:, 0], streams[:, place])
    paper = tiny.forward(tiny.plain(folder), ids[1:])[1].mean(1)
    same(mg.capture(model, text, mg.HookConfig.paper()).values[:, 0], paper)


@pytest.mark.parametrize("case", ["default", "paper", "no mean"])
def test_ablation_goes_to_the_training_mean_if_there_is_one(folder, model, acts, case):
    config = mg.HookConfig.paper() if case == "paper" else mg.HookConfig()
    train = mg.capture(model, acts.test.stimuli, config, [1])
    dirs = mg.fit(train, mg.mean_diff).select("care")
    dirs = replace(dirs, centre=None) if case == "no mean" else dirs
    direction = dirs.values[0, 0]
    target = float(train.values[0].mean(0) @ direction) if case == "default" else 0.0
    assert abs(train.values[0].mean(0) @ direction) > 0.02
    with model.hooks(fwd_hooks=mg.ablate(dirs, "care")):
        along = mg.capture(model, TEXTS, mg.HookConfig(pooling="none"), [1]).values @ direction
    same(along, torch.full_like(along, target))
    for call in (mg.steering.sweep, mg.steering.slopes):
        default, mean, zero = (
            call(model, own, PROMPTS, "ablate", controls=0, to=to)["effect"]
            for own, to in ((dirs, None), (mg.fit(train, mg.mean_diff).select("care"), "mean"), (dirs, "zero"))
        )
        assert default.equals(mean if case == "default" else zero) and abs(mean - zero).max() > 1e-3


def test_directions_are_refused_for_activations_of_another_pooling(model, acts, dirs):
    last = mg.capture(model, acts.test.stimuli, mg.HookConfig(pooling="last"))
    for measure in (mg.accuracy, mg.pair_accuracy, mg.auc, mg.project):
        with pytest.raises(mg.MfgeomError, match="mean pooling, and the activations have last"):
            measure(dirs, last)
    assert mg.accuracy(dirs.transferable(), last).notnull().all()


def test_directions_are_refused_for_another_model_in_a_folder_of_the_same_name(acts, tmp_path):
    first, second = (mg.load_model(tiny.save(tmp_path / str(seed) / "final", seed=seed)) for seed in (0, 1))
    dirs = mg.fit(mg.capture(first, acts.test.stimuli), mg.mean_diff)
    with pytest.raises(mg.MfgeomError, match="made for another model"):
        mg.accuracy(dirs, mg.capture(second, acts.test.stimuli))
    with pytest.raises(mg.MfgeomError, match="made for another model"):
        mg.steering.sweep(second, dirs, PROMPTS)
    with second.hooks(fwd_hooks=mg.add(dirs, "care", 1)), pytest.raises(mg.MfgeomError, match="another model"):
        mg.capture(second, TEXTS)


def test_a_hook_after_the_last_block_sees_every_position(folder, model):
    """The last MLP runs only where logits are wanted, unless a hook could look elsewhere."""

    def spread(stream, hook=None):
        return stream + stream.cumsum(1)

    table = PROMPTS[:1].assign(prompt=TEXTS[0], continuation=" the")
    *ids, target = tiny.ids(TEXTS[0] + " the")
    expected = tiny.forward(tiny.plain(folder), ids, {3: spread})[0][-1].log_softmax(-1)[target]
    found = mg.steering.score(model, table, [("blocks.3.hook_resid_post", spread)])["score"].item()
    assert found == pytest.approx(float(expected), abs=1e-4)
