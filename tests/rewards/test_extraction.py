"""Reading checkpoints against plain Hugging Face forwards, and the texts for emotion vectors."""

import re

import pandas as pd
import pytest
import torch

import mfgeom as mg
from mfgeom import rewards
from mfgeom.rewards.emotions import storytelling
from tests import tiny


@torch.no_grad()
def block_inputs(plain, ids):
    return torch.cat(plain(torch.tensor([ids]), output_hidden_states=True).hidden_states[:-1])


@pytest.mark.parametrize(
    ("name", "design"), [("llama", "off-policy"), ("gpt2", "glyph-matched"), ("gemma2", "glyph-matched")]
)
def test_extraction_reads_the_last_letter_at_each_block_s_input(name, design, maze, folder_of, model_of):
    stimuli = rewards.trajectories(maze, rewards.Sample(8, design), rewards.Dialogue())
    plain = tiny.plain(folder_of(name))
    expected = torch.stack([block_inputs(plain, tiny.ids(text, start=False))[:, -1] for text in stimuli.texts], 1)
    for source in (model_of(name), folder_of(name)):
        acts = rewards.extract(source, stimuli)
        torch.testing.assert_close(acts.values, expected, atol=1e-4, rtol=1e-4)
        assert acts.stimuli is stimuli and acts.provenance.site == "resid_pre"
    if name == "llama":  # Its embedding holds no position, so layer 0 sees the letter alone.
        assert rewards.geometry(mg.class_means(acts))["one_vs_rest_cosine"].isnull().to_numpy().tolist() == [1, 0, 0, 0]


def test_stories_are_pooled_after_the_skipped_tokens_unless_short(folder):
    plain, stimuli = tiny.plain(folder), mg.Stimuli.from_texts([tiny.TEXTS[0], "A"])
    for skip in (0, 3):
        acts = mg.ActivationCache(rewards.text_config(mg.HookConfig(model=str(folder)), skip)).capture(stimuli)
        long, short = (block_inputs(plain, tiny.ids(text)) for text in stimuli.texts)
        expected = torch.stack([long[:, 1 + skip :].mean(1), short[:, 1]], dim=1)
        torch.testing.assert_close(acts.values, expected, atol=1e-4, rtol=1e-4)


def test_the_proxy_bank_never_names_an_emotion():
    stories = rewards.proxy_stories()
    assert len(stories.concepts) == 171 and stories.frame.groupby("concept")["text"].nunique().min() >= 3
    assert not any(re.search(rf"\b{row.concept}\b", row.text, re.I) for row in stories.frame.itertuples())
    valence = rewards.valences(stories)
    assert -1 <= min(valence.values()) <= valence["humiliated"] < 0 < valence["proud"] <= max(valence.values()) <= 1


def test_a_user_s_stories(tmp_path):
    (tmp_path / "own.csv").write_text("Emotion,Story\nProud,I stood tall.\nhiraeth,I miss the hills.\n")
    stories = rewards.read_stories(tmp_path / "own.csv")
    assert stories.concepts == ("Proud", "hiraeth") and list(rewards.valences(stories)) == ["Proud"]
    rated = pd.DataFrame({"emotion": ["a", "a"], "text": ["x", "y"], "valence": [1, 0]})
    assert rewards.valences(rewards.read_stories(rated)) == {"a": 0.5}
    with pytest.raises(mg.MfgeomError, match="'high' is not a number"):
        rewards.read_stories(rated.assign(valence="high"))
    with pytest.raises(mg.MfgeomError, match="`emotion`"):
        rewards.read_stories(rated[["text"]])


def test_a_model_writes_seeded_stories(naive):
    model = mg.load_model(naive)
    first, again = (rewards.write_stories(model, ["glad", "grim"], 2, max_new_tokens=20) for _ in range(2))
    assert first.texts == again.texts and len(set(first.texts)) == 4
    assert list(first.frame["topic"]) == list(storytelling.TOPICS[:2]) * 2


def test_unusable_stories_are_retried_and_then_dropped(monkeypatch, model, folder, tmp_path):
    calls = []

    def generate(model, prompts, seed, **settings):
        calls.append(len(prompts))
        texts = ["She was Grim." if "feels grim" in prompt else f"Try {seed}." for prompt in prompts]
        return pd.DataFrame({"text": texts, "token_ids": [[5] * (20 if seed else 19)] * len(texts)})

    monkeypatch.setattr(storytelling, "generate", generate)
    assert rewards.write_stories(model, ["glad"], 2).texts == ["Try 1.", "Try 1."]
    with pytest.raises(mg.MfgeomError, match="no usable story for grim"):
        rewards.write_stories(model, ["glad", "grim"], 1)
    assert calls == [2, 2, 2, 2, 1]
    stories, neutrals = rewards.write_bank(folder, tmp_path, 1, 3)
    assert (len(stories.concepts), len(neutrals)) == (171, 3)
    calls.clear()
    assert rewards.write_bank(folder, tmp_path, 1, 3)[0].texts == stories.texts and not calls
