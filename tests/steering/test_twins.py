import pandas as pd
import pytest
import torch

import mfgeom as mg
from tests import tiny
from tests.steering import plain

DIRS = tiny.random_directions(["care"])
TASK = pd.DataFrame({"prompt": "A {text} late to", "continuation": [" comfort the child", " count"], "weight": [1, -1]})
TWINS = [("nurse stayed", "child stayed"), ("fair nurse stayed", "child stayed"), ("nurse stayed", "fair child stayed")]


def patch_twins(model, twins=TWINS, task=TASK, layers=(1, 3)):
    frame = pd.DataFrame({"text": [text for pair in twins for text in pair], "positive": [True, False] * len(twins)})
    stimuli = mg.Stimuli(frame.assign(concept="care", group=frame.index // 2, split="test"))
    return mg.steering.patch_twins(model, DIRS, stimuli, task, layers).squeeze("concept")


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_patches_equal_hand_written_ones(architecture, model_of, reference_of):
    reference, found, direction = reference_of(architecture), patch_twins(model_of(architecture)), DIRS.values[1, 0]
    block = tiny.blocks(reference)[1]
    closing = len(tiny.ids(" stayed late to", False))

    def effect(positive, negative, span, patch, continuation):
        seen, ours = [], tiny.ids(f"A {negative} late to")
        plain.log_prob(reference, f"A {positive} late to", continuation, [(block, plain.keeping(seen))])
        first, after, end = len(tiny.ids("A")), len(ours) - closing, len(ours) - 1
        start, stop = {"difference": (first, after), "after": (after, end), "end": (end, 99), "all": (first, 99)}[span]

        def copied(stream):
            stream, donor = stream.clone(), seen[0]
            for position in range(start, min(stop, stream.shape[1])):
                change = donor[0, max(first, position + donor.shape[1] - stream.shape[1])] - stream[0, position]
                stream[0, position] += change if patch == "stream" else (change @ direction) * direction
            return stream

        patched = plain.log_prob(reference, ours, continuation, [(block, copied)])
        return float(patched - plain.log_prob(reference, ours, continuation))

    for (span, patch, pair), value in found["effect"].sel(layer=1).to_series().items():
        raised, lowered = (effect(*TWINS[pair], span, patch, answer) for answer in TASK["continuation"])
        assert value == pytest.approx(raised - lowered, abs=2e-4)


def test_the_whole_stream_at_the_last_layer_restores_everything(model):
    found = patch_twins(model).sel(layer=3, patch="stream")
    assert found["restored"].values == pytest.approx([0, 0, 1, 1], abs=1e-3)
    assert found["effect"].sel(span="all").values == pytest.approx(found["pair_effect"].values, abs=1e-4)
    assert (found["high"] - found["low"]).max() < 1e-2


def test_pairs_that_share_a_negative_keep_their_own_donors(model):
    together = patch_twins(model, TWINS[:2], layers=[1])["effect"]
    alone = patch_twins(model, TWINS[1:2], layers=[1])["effect"]
    assert together.isel(pair=1).values == pytest.approx(alone.isel(pair=0).values, abs=1e-4)


def test_one_token_equals_transformer_lens_own_patching(model):
    from transformer_lens import patching

    positive, negative = (torch.tensor([tiny.ids(f"A {text} late to")]) for text in TWINS[0])
    (position,) = (positive != negative)[0].nonzero()[:, 0].tolist()

    def metric(logits):
        return logits[0, -1].log_softmax(-1)[plain.token(" count")]

    with torch.no_grad():
        cache = model.run_with_cache(positive)[1]
        theirs = patching.get_act_patch_resid_pre(model, negative, cache, metric)[2, position] - metric(model(negative))
    found = patch_twins(model, TWINS[:1], TASK[1:].assign(weight=1))["effect"]
    assert found.sel(layer=1, span="difference", patch="stream").item() == pytest.approx(float(theirs), abs=1e-4)


def test_twins_that_are_the_same_are_refused(model):
    with pytest.raises(mg.MfgeomError, match="same"):
        patch_twins(model, [("nurse", "nurse")])
