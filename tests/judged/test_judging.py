"""What a judge sees, and what happens when it fails."""

import zlib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from scipy.stats import ttest_rel

import mfgeom as mg
from mfgeom.steering import score, slopes, specificity, sweep
from mfgeom.steering.judged.ratings import Ratings
from tests import rates, tiny
from tests.judged.listing import STEPS, WORDS, count_the, lengths

PROMPTS, DIRS = mg.data.neutrals("scene")[:24], tiny.random_directions(["care"])


@pytest.fixture(scope="module")
def the(terse):
    """At the last layer, this raises "the" against the other words."""
    rows = (terse.W_U.T[WORDS] * terse.ln_final.weight).detach()
    return mg.Directions.from_tensor((rows[0] - rows[1:].mean(0)).reshape(1, 1, -1), ["the"], [3])


def noise(seed, prompts, replies):
    return [
        zlib.crc32(f"{seed}{prompt}{reply}".encode()) % 1009 for prompt, reply in zip(prompts, replies, strict=True)
    ]


def test_each_distinct_reply_is_judged_once_and_in_batches(terse):
    calls = []

    def judge(prompts, replies):
        calls.append(list(zip(prompts, replies, strict=True)))
        return count_the(prompts, replies)

    task = mg.Judged(PROMPTS, judge, 8, STEPS)
    slopes(terse, DIRS, task, controls=0), score(terse, task)
    found = sweep(terse, DIRS, task, layers=[1], doses=[-0.5, 0, 0.5], controls=0)
    seen = [pair for call in calls for pair in call]
    wanted = {(PROMPTS[place[-2]], text) for place, text in np.ndenumerate(found["text"].to_numpy())}
    assert sorted(seen) == sorted(wanted) and max(map(len, calls)) <= 64 and len(calls) < 8


def test_a_killed_run_keeps_its_ratings(terse, tmp_path):
    seen, lives = [], [2]

    def judge(prompts, replies):
        lives[0] -= 1
        if not lives[0]:
            raise KeyboardInterrupt
        seen.extend(zip(prompts, replies, strict=True))
        return count_the(prompts, replies)

    def run(own):
        return sweep(
            terse, DIRS, mg.Judged(PROMPTS, own, 8, STEPS), layers=[1], doses=[0.5], controls=0, checkpoint=tmp_path
        )

    with pytest.raises(KeyboardInterrupt):
        run(judge)
    assert seen and run(judge)["effect"].equals(run(count_the)["effect"]) and len(seen) == len(set(seen))
    assert not run(lengths)["baseline"].equals(run(judge)["baseline"])


def test_judges_that_differ_in_a_setting_do_not_share_ratings():
    def longer_than(limit):
        return lambda prompts, replies: [len(reply) > limit for reply in replies]

    judges = [longer_than(3), longer_than(4), partial(noise, 0), partial(noise, 1), count_the, lengths]
    assert len({Ratings(judge).key for judge in judges}) == 6 and Ratings(longer_than(3)).key == Ratings(judges[0]).key


def test_stored_ratings_of_version_1_open(tmp_path):
    ratings = Ratings(lambda prompts, replies: [0] * len(replies))
    stored = Path(__file__).parents[1] / "stored" / "v1" / "ratings.safetensors"
    (tmp_path / f"ratings-{ratings.key}.safetensors").write_bytes(stored.read_bytes())
    assert ratings(["Why?"] * 2, ["Because.", "New."], tmp_path).tolist() == [0.25, 0]


@pytest.mark.parametrize("answer", [[1.0], "many", 3.0, None, [np.inf] * 2, [[1, 2], [3, 4]]])
def test_a_wrong_answer_is_named(answer):
    with pytest.raises(mg.MfgeomError, match="one finite number for each"):
        Ratings(lambda prompts, replies: answer)(["a", "b"], ["c", "d"], None)


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_unrated_replies_are_counted_and_many_give_no_verdict(share, terse, the):
    def judge(prompts, replies):
        fails = (np.array(noise(0, prompts, replies)) < share * 1009) | (np.array(prompts) == PROMPTS[0])
        return np.where(fails, np.nan, count_the(prompts, replies))

    task = mg.Judged(PROMPTS, judge, 4, STEPS)
    for effects in (slopes(terse, the, task), sweep(terse, the, task, doses=[0.1], controls=19)):
        found = specificity(effects)
        unrated = float(effects.get("rating", score(terse, task)["rating"]).isnull().mean())
        assert (found["verdict"].item() == "untested") == (share > 0.2) and found["unrated"].item() == pytest.approx(
            unrated
        )
        assert found["on_target"].item() == pytest.approx(float(effects["effect"].mean()))
        assert ("could not rate" in found["why_untested"].item()) == (share > 0.2)


def test_a_judge_that_never_varies_is_not_no_effect(terse, the):
    task = mg.Judged(PROMPTS, lambda prompts, replies: [0.1 * len(prompt) for prompt in prompts], 3, STEPS)
    for effects in (slopes(terse, the, task), sweep(terse, the, task, doses=[0.1], controls=1)):
        found = specificity(effects)
        assert found["verdict"].item() == "untested" and "the same rating" in found["why_untested"].item()


def test_greedy_decoding_has_no_slope_and_is_refused_before_any_judging(terse):
    with pytest.raises(mg.MfgeomError, match="greedy"):
        slopes(terse, DIRS, mg.Judged(PROMPTS, lambda *_: 1 / 0, temperature=0))
    assert score(terse, mg.Judged(PROMPTS[:2], count_the, 2, STEPS, 0), mg.add(DIRS, "care", 1.0))["kl"].min() > 0


def test_meaningless_judges_pass_at_the_stated_rate(terse, the):
    task = mg.Judged(PROMPTS, count_the, 4, STEPS)
    found = [
        specificity(slopes(terse, the, task.with_judge(partial(noise, n)), controls=99, seed=n)) for n in range(30)
    ]
    assert rates.at_most([own["verdict"].item() == "effective" for own in found], 0.05)


def test_only_equal_prompts_are_one_unit(terse, the):
    alike = [f"The nurse stayed late to count box number {n}." for n in range(8)]
    for prompts, units in ((alike, 8), (alike[:2] * 4, 2)):
        assert specificity(slopes(terse, the, mg.Judged(prompts, count_the, 3, STEPS)))["units"].item() == units


def test_broken_replies_are_damage_whatever_the_judge_says(model):
    token = tiny.ids(" the", start=False)[0]
    dirs = mg.Directions.from_tensor(
        (model.W_U.T[token] * model.ln_final.weight).detach().reshape(1, 1, -1), layers=[3]
    )
    task = mg.Judged(PROMPTS[:8], count_the, 4, 12, 0.3)
    found = specificity(sweep(model, dirs, task, doses=[0.01, 30], controls=0)).squeeze()
    assert found["cell_verdict"].values.tolist() == ["untested", "damage"] and found["on_target"][1] > 5
    assert found["max_dose"] == 0.01 and "length_change" in found


def test_several_judges_give_a_matrix_and_their_scales_do_not_matter(terse):
    rows = (terse.W_U.T[WORDS] * terse.ln_final.weight).detach()
    dirs = mg.Directions.from_tensor((rows[:2] - rows.mean(0)).unsqueeze(0), ["the", "a"], [3])

    def tested(scale):
        def count_a(prompts, replies):
            return [scale * reply.split().count("a") for reply in replies]

        return specificity(slopes(terse, dirs, mg.Judged(PROMPTS, {"the": count_the, "a": count_a}, 8, STEPS)))

    found, rescaled = tested(1), tested(1000)
    alone = slopes(terse, dirs, mg.Judged(PROMPTS, count_the, 8, STEPS), controls=0)["effect"].mean("item")
    assert found["matrix"].sel(other="the").to_numpy() == pytest.approx(alone.to_numpy(), rel=1e-3)
    assert found.attrs["tested"] == "specificity" and found["verdict"].values.tolist() == ["effective"] * 2
    assert rescaled["p_by_null"].to_numpy() == pytest.approx(found["p_by_null"].to_numpy(), abs=0.003)
    assert (rescaled["specificity"] / found["specificity"]).to_numpy()[0] == pytest.approx([1, 1000], rel=1e-3)


def test_results_can_be_stored(model, tmp_path):
    task = mg.Judged(PROMPTS[:3], {"care": lengths, "other": count_the}, 2, 3)
    effects = sweep(model, DIRS, task, layers=[1], doses=[0, 0.2], controls=1)
    effects["text"][0, 0, 0, 0, 0] = "\0"
    for result in (score(model, task), effects, specificity(effects), specificity(slopes(model, DIRS, task))):
        mg.save_result(result, tmp_path / "result.nc")
        assert set(mg.load_result(tmp_path / "result.nc")) == set(result)


def test_persona_is_a_difference_of_log_probabilities_whatever_hooks_are_on(model, folder):
    def by_hand(system):
        head = tiny.ids(f"{system}[user]\nWhy?\n[bot]\n")
        ids = head + tiny.ids("Rain fell.", start=False)
        log_probs = tiny.forward(tiny.plain(folder), ids)[0].log_softmax(-1)
        return float(log_probs[range(len(head) - 1, len(ids) - 1), ids[len(head) :]].sum())

    with model.hooks(fwd_hooks=mg.add(DIRS, "care", 1.0)):
        found = mg.judges.persona(model, "Be sad.")(["Why?"] * 3, ["Rain fell.", " ", "rain " * 200])
    assert (
        found[0] == pytest.approx(by_hand("[system]\nBe sad.\n") - by_hand(""), abs=1e-3) and np.isnan(found[1:]).all()
    )


def test_a_model_that_cannot_answer_easy_questions_is_no_judge(model):
    with pytest.raises(mg.MfgeomError, match="cannot do this task"):
        mg.judges.question(model, "Is the reply polite?")


@pytest.mark.parametrize("labels", [["Bad", "Good"], ["contradiction", "neutral", "entailment"]])
def test_a_classifier_equals_transformers_own(labels, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    settings = hf.BertConfig(
        vocab_size=1200, max_position_embeddings=32, id2label=dict(enumerate(labels)), initializer_range=0.5, **sizes
    )
    plain, tokenizer = hf.BertForSequenceClassification(settings).eval(), tiny.tokenizer()
    tokenizer.pad_token = tiny.EOS
    plain.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    statement = "It rains." if len(labels) == 3 else None
    found = mg.judges.classifier(tmp_path, statement or "good")(["?"] * 3, [*tiny.TEXTS[:2], "rain " * 40])
    with torch.no_grad():
        logits = torch.cat([plain(**tokenizer(text, statement, return_tensors="pt")).logits for text in tiny.TEXTS[:2]])
    assert found[:2] == pytest.approx(logits[:, [0, -1]].softmax(-1)[:, 1].numpy(), abs=1e-5) and np.isnan(found[2])
    with pytest.raises(mg.MfgeomError, match="has no label 'nice'"):
        mg.judges.classifier(tmp_path, "nice")


def test_the_loss_of_plain_texts(model, folder):
    found = score(model, tiny.TEXTS[:3], mg.add(DIRS, "care", 2.0, [1], scale="raw"))["loss"]
    for text, loss in zip(tiny.TEXTS[:3], found, strict=True):
        ids, edits = tiny.ids(text), {1: tiny.sparing_start(lambda stream: stream + 2 * DIRS.values[1, 0])}
        logits = tiny.forward(tiny.plain(folder), ids, edits)[0]
        assert loss == pytest.approx(
            float(torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(ids[1:]))), abs=1e-4
        )


def test_no_direction_is_specific_to_one_of_several_equal_judges(terse):
    """The difference between such judges is rounding alone, and so is its null."""
    dirs = tiny.random_directions(list("abcdef"))
    found = specificity(slopes(terse, dirs, mg.Judged(PROMPTS, dict.fromkeys(dirs.concepts, count_the), 4, STEPS)))
    assert (found["specificity"] == 0).all() and found["p"].min() > 0.05


def test_the_figure_gives_other_conditions_the_interval_of_their_change(terse, the):
    task = mg.Judged(PROMPTS, count_the, 4, STEPS)
    curve = specificity(sweep(terse, the, task, layers=[3], doses=[0.5], controls=0))
    other = score(terse, task, mg.add(the, "the", 0.2))
    *_, point = mg.plot.dose_response(curve, beside={"other": other}).containers
    expected = ttest_rel(other["score"], score(terse, task)["score"]).confidence_interval()
    assert point.lines[2][0].get_segments()[0][:, 1] == pytest.approx(expected) and expected.low < expected.high
