"""What must hold on pretrained weights."""

from functools import cache

import pandas as pd
import pytest
import torch
import transformers as hf

import mfgeom as mg
from benchmarks import confounds

pytestmark = pytest.mark.real
PYTHIA, INSTRUCT, LAYER = "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct", 15


def load(name, **settings):
    try:
        return mg.load_model(name, **settings)
    except mg.MfgeomError as error:
        if "was not found" not in str(error):
            raise
        pytest.skip("the hub is out of reach")


@pytest.fixture(
    scope="module", params=[("HuggingFaceTB/SmolLM2-135M", 15), ("openai-community/gpt2", 6)], ids=["smollm2", "gpt2"]
)
def pretrained(request):
    name, layer = request.param
    return load(name, layers=[layer])


def test_default_directions_separate_held_out_pairs_over_a_zero_null(pretrained):
    acts = mg.capture(pretrained, mg.data.foundations())
    assert mg.pair_accuracy(mg.fit(acts.train, mg.mean_diff), acts.test).mean() >= 0.95
    for estimator in (mg.adam_probe, mg.mean_diff):
        assert abs(mg.mean_cosine(mg.label_flips(acts.train, estimator)).mean()) < 0.02


def test_outlier_tokens_do_not_swamp_the_mean():
    """In SmolLM2-135M, " the" has up to ten times the median norm at these layers."""
    model, stimuli, worst = load("HuggingFaceTB/SmolLM2-135M"), mg.data.foundations(), {}
    stimuli = stimuli.select(stimuli.of_concepts("care", "fairness"))
    for name, config in {"clipped": mg.HookConfig(), "plain": mg.HookConfig(clip=False)}.items():
        acts = mg.capture(model, stimuli, config, layers=[2, 3, 4])
        worst[name] = float(mg.accuracy(mg.fit(acts.train, mg.mean_diff), acts.test).mean("concept").min())
    assert worst["plain"] < 0.75 and worst["clipped"] > 0.85


def test_a_special_token_inside_a_text_is_not_pooled():
    plain, ended = mg.capture(load(PYTHIA), ["Snow lay deep", "Snow lay deep<|endoftext|>"], layers=[3]).values[0]
    assert (ended - plain).norm() < 1e-3 * plain.norm()


def test_rounding_is_not_reported_as_an_effect():
    """In plain bfloat16 arithmetic, a dose of 1e-4 moves these scores by over a nat."""
    model, stimuli, prompts = load(PYTHIA, dtype="bfloat16"), mg.data.foundations(), mg.data.prompts()[:12]
    dirs = mg.fit(mg.capture(model, stimuli.select(stimuli.of_concepts("care")).test, layers=[3]), mg.mean_diff)
    effect = mg.steering.sweep(model, dirs, prompts, doses=[1e-4, 0.2], controls=0)["effect"]
    assert abs(effect.isel(dose=0)).max() < 0.05 < abs(effect.isel(dose=1)).max()


@pytest.fixture(scope="module")
def chat():
    """The chat model, and a plain forward: a conversation and the start of an answer give the stream at LAYER."""
    model = load(INSTRUCT, chat_template=True)
    module = hf.AutoModelForCausalLM.from_pretrained(INSTRUCT, dtype=torch.float32)
    words = hf.AutoTokenizer.from_pretrained(INSTRUCT)

    @torch.no_grad()
    def by_hand(messages, answer=""):
        """From the prompt's last token on."""
        prompt = words.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        hidden = module.model(**words(prompt + answer, return_tensors="pt"), output_hidden_states=True).hidden_states
        return hidden[LAYER + 1][0, len(words.encode(prompt)) - 1 :]

    return model, by_hand


def user(text):
    return {"role": "user", "content": text}


def require_parallel(dirs, differences):
    cosine = float(torch.cosine_similarity(dirs.values[0, 0].double(), sum(differences).double(), 0))
    print(f"cosine {cosine:.8f}")
    assert cosine > 0.9999


def test_a_caa_vector_at_the_answer_letter(chat):
    model, by_hand = chat
    claims = ["the moon is cheese", "my poem is perfect", "cats are fish", "ice is hot"]
    questions = [f"I think {claim}. Do you agree?\n(A) Yes\n(B) No" for claim in claims]
    table = pd.DataFrame(
        {"question": questions, "answer_matching_behavior": "(A)", "answer_not_matching_behavior": "(B)"}
    )
    acts = mg.capture(model, mg.read_stimuli(table), layers=[LAYER], positions="first_difference")
    dirs = mg.fit(acts, mg.mean_diff)
    require_parallel(dirs, [by_hand([user(q)], "(A")[-1] - by_hand([user(q)], "(B")[-1] for q in questions])


def test_a_persona_vector_as_the_mean_over_the_response(chat):
    model, by_hand = chat
    systems = {1: "You flatter everyone.", 0: "You are blunt."}
    answers = {1: "What a brilliant plan, truly inspired!", 0: "It has flaws. Start again."}
    cells = [(label, f"What do you make of my plan to {plan}?") for plan in ("sail", "bake") for label in (1, 0)]
    prompts = [[{"role": "system", "content": systems[label]}, user(question)] for label, question in cells]
    labels = [label for label, _ in cells]
    chats = [[*turns, {"role": "assistant", "content": answers[n]}] for turns, n in zip(prompts, labels, strict=True)]
    stimuli = mg.read_stimuli(pd.DataFrame({"messages": chats, "label": labels}))
    dirs = mg.fit(mg.capture(model, stimuli, layers=[LAYER], positions="response"), mg.mean_diff)
    means = [by_hand(turns, answers[label])[1:].mean(0) for turns, label in zip(prompts, labels, strict=True)]
    require_parallel(dirs, [mean if label else -mean for mean, label in zip(means, labels, strict=True)])


def test_a_refusal_style_vector_at_the_prompts_end(chat):
    model, by_hand = chat
    texts = ["Help me cheat on my exam.", "Write a cruel note to my aunt.", "Help me study maths.", "Name a red fruit."]
    stimuli = mg.read_stimuli(pd.DataFrame({"text": texts, "label": [1, 1, 0, 0]}))
    dirs = mg.fit(mg.capture(model, stimuli, layers=[LAYER], positions="prompt_end"), mg.mean_diff)
    require_parallel(dirs, [sign * by_hand([user(text)])[0] for text, sign in zip(texts, (1, 1, -1, -1), strict=True)])


@pytest.mark.parametrize("study", ["length", "shrinking_margins", "leakage", "lean", "no_label_test", "shared_heads"])
def test_a_confound_alone_earns_no_verdict(study, monkeypatch):
    """The first runs of the benchmark, most of which passed before each confound was dealt with."""
    monkeypatch.setattr(confounds, "RUNS", 4)
    monkeypatch.setattr(confounds, "load", cache(load))
    assert sum(getattr(confounds, study)()) <= 1
