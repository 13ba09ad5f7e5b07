from functools import partial

import numpy as np
import pytest
import torch
from scipy import stats

import mfgeom as mg
from mfgeom.steering.generation.replies import repetition
from tests import tiny
from tests.tiny import TEXTS

generate = partial(mg.steering.generate, max_new_tokens=6)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_greedy_steered_text_equals_a_plain_loop(architecture, folder_of, model_of):
    reference, dirs = tiny.plain(folder_of(architecture)), tiny.random_directions()
    edits = {1: tiny.sparing_start(lambda stream: stream + 3 * dirs.values[1, 0])}
    found = generate(model_of(architecture), TEXTS[:3], mg.add(dirs, "care", 3, [1], scale="raw"), temperature=0)
    for text, row in zip(TEXTS, found.itertuples(), strict=False):
        ids = head = tiny.ids(text)
        for _ in range(6):
            ids = [*ids, int(tiny.forward(reference, ids, edits)[0][-1].argmax())]
        assert row.token_ids == ids[len(head) :] and row.text == tiny.tokenizer().decode(row.token_ids)
        loss = torch.nn.functional.cross_entropy(
            tiny.forward(reference, ids)[0][len(head) - 1 : -1], torch.tensor(row.token_ids)
        )
        assert row.perplexity == pytest.approx(float(loss.exp()), rel=1e-3)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.parametrize("positions", ["all", "prompt", "generated", [-1, 2]])
@pytest.mark.parametrize("chat", [False, True])
def test_samples_agree_batched_alone_cached_and_uncached(architecture, model_of, positions, chat):
    hooks = mg.add(tiny.random_directions(), "care", 1.0, [1]) + mg.noise(0.5, [2])
    sample = partial(generate, model_of(architecture), hooks=hooks, positions=positions, chat=chat, seed=5, top_p=0.9)
    together = sample(TEXTS[:3])["token_ids"].tolist()
    assert together == sample(TEXTS[:3], use_cache=False)["token_ids"].tolist()
    assert together == [sample(text)["token_ids"][0] for text in TEXTS[:3]]


def test_positions_select_what_any_hook_may_change(model):
    def marked(positions):
        seen = []
        mark = ("blocks.1.hook_resid_post", lambda stream, hook: stream.zero_())
        with model.hooks(
            fwd_hooks=[("blocks.2.hook_resid_pre", lambda stream, hook: seen.append(stream[0].abs().sum(-1) == 0))]
        ):
            generate(model, "The nurse", [mark], positions=positions, max_new_tokens=3)
        return torch.cat(seen[:3]).int().tolist()

    assert tiny.ids("The nurse") == tiny.ids("The nurse")[:3]
    assert marked("prompt") == [1, 1, 1, 0, 0] and marked(3) == [0, 0, 0, 1, 0]
    assert marked("generated") == [0, 0, 1, 1, 1], "the first new token is chosen at the prompt's last position"


def test_activations_while_generating_equal_a_teacher_forced_pass(folder, model):
    seen = []
    found = generate(model, TEXTS[1], [("blocks.2.hook_resid_post", lambda stream, hook: seen.append(stream[0]))])
    forced = tiny.forward(tiny.plain(folder), tiny.ids(TEXTS[1]) + found["token_ids"][0])[1][2, :-1]
    torch.testing.assert_close(torch.cat(seen), forced, atol=1e-4, rtol=0)


def test_sampling_follows_the_models_distribution_and_its_seed(folder, model):
    state = torch.get_rng_state()
    found = generate(model, [TEXTS[1]] * 1500, max_new_tokens=1, temperature=0.25)
    assert torch.equal(state, torch.get_rng_state())
    chances = (tiny.forward(tiny.plain(folder), tiny.ids(TEXTS[1]))[0][-1] / 0.25).softmax(-1).double().numpy()
    counts, top = (
        np.bincount([ids[0] if ids else 1 for ids in found["token_ids"]], minlength=1200),
        np.argsort(-chances)[:8],
    )
    assert (
        stats.chisquare(
            [*counts[top], 1500 - counts[top].sum()], 1500 * np.array([*chances[top], 1 - chances[top].sum()])
        ).pvalue
        > 0.01
    )
    assert generate(model, TEXTS[1], seed=1)["text"][0] != generate(model, TEXTS[1], seed=2)["text"][0]
    assert generate(model, TEXTS[1], top_p=1e-6)["text"][0] == generate(model, TEXTS[1], temperature=0)["text"][0]


def test_an_overdose_shows_as_repetition(model, dirs):
    assert (
        generate(model, TEXTS[0], mg.add(dirs, "care", 100, [3]), temperature=0, max_new_tokens=12)["repetition"][0]
        == 0.9
    )
    assert repetition([1, 2, 3, 4]) == 0 and np.isnan(repetition([1]))


def test_generation_stops_at_the_end_token(folder, model):
    toward_end = mg.Directions.from_tensor((tiny.plain(folder).lm_head.weight[1])[None, None], ["end"], [3])
    found = generate(model, TEXTS[:2], mg.add(toward_end, "end", 100), temperature=0)
    assert found["text"].tolist() == ["", ""] and found["perplexity"].isna().all()


def test_generation_past_the_context_is_refused(model):
    with pytest.raises(mg.MfgeomError, match="longer than the model's context"):
        generate(model, TEXTS[0], max_new_tokens=tiny.CONTEXT)
