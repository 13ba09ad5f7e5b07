"""The maze's turns under chat templates, against the templates' own rendering."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from mfgeom import MfgeomError
from mfgeom.rewards import Dialogue
from mfgeom.rewards.mazes.episode import new_episodes
from mfgeom.rewards.training.policy import Policy
from tests import tiny
from tests.rewards.conftest import CHAT

CHANNELS = (
    "<open>system<say>Today is Monday.<shut>"
    "{% for m in messages %}<open>{{ m.role }}{% if m.role == 'assistant' %}<channel>final{% endif %}<say>"
    "{{ m.content }}{% if loop.last and m.role == 'assistant' %}<done>{% else %}<shut>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<open>assistant{% endif %}"
)
"""Laid out as gpt-oss's: answers go to a channel, and the last one ends with a marker of its own."""
THINKING = (
    "{% for m in messages %}<open>{{ m.role }}\n"
    "{% if loop.last and m.role == 'assistant' %}<think>\n\n</think>\n\n{% endif %}"
    "{{ m.content }}<shut>\n{% endfor %}{% if add_generation_prompt %}<open>assistant\n{% endif %}"
)
"""Laid out as Qwen3's: only the last answer shows its thoughts."""
TEMPLATES = {
    "system message": (CHAT, "[system]\nBe brief.</s>", "</s>"),
    "channels": (CHANNELS, "<open>system<say>Today is Monday.<shut>", "<done>"),
    "thinking": (THINKING, "", "<shut>\n"),
    "end of text": (THINKING + "<end>", "", "<shut>\n<end>"),
}
"""Each with the system message that it adds, and what it puts after the last answer."""


def tokenizer_for(template):
    tokenizer = tiny.tokenizer(chat=template)
    tokenizer.add_tokens(["<say>"])
    return tokenizer


def templated(tokenizer, prompts, letters):
    turns = []
    for prompt, letter in zip(prompts, letters, strict=True):
        turns += [{"role": "user", "content": prompt}, {"role": "assistant", "content": letter}]
    return tokenizer.apply_chat_template(turns, tokenize=False)


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_dialogue_is_the_template_without_its_system_message(name, turns):
    template, system, ending = TEMPLATES[name]
    tokenizer, prompts, moves = tokenizer_for(template), "abc"[:turns], [0, 3, 1][:turns]
    dialogue = Dialogue.of(tokenizer)
    assert system + dialogue.render(prompts, moves) + ending == templated(tokenizer, prompts, "NWE"[:turns])
    assert dialogue.render(prompts, moves[:-1]) == dialogue.render(prompts, moves)[:-1]


@pytest.mark.parametrize("name", ["channels", "thinking"])
@torch.no_grad()
def test_moves_are_played_and_trained_where_the_template_puts_them(name, maze):
    template, system, ending = TEMPLATES[name]
    tokenizer, rng = tokenizer_for(template), np.random.default_rng(0)
    module = tiny.build("llama", vocab_size=len(tokenizer), max_position_embeddings=512)
    policy, episodes = Policy(module, tokenizer, maze, batch_tokens=200), new_episodes(maze, 2, rng, rollouts=2)
    played = policy.play(episodes, 2.0, rng).flatten(0, 1)
    expected = []
    for episode in episodes:
        for turn in (1, 2):
            text = templated(tokenizer, episode.prompts[:turn], ["NESW"[move] for move in episode.moves[:turn]])
            ids = tokenizer.encode(text.removeprefix(system).removesuffix(ending))
            expected.append(module(torch.tensor([ids])).logits[0, -2].log_softmax(-1)[policy.letters])
    replayed = torch.full_like(played, torch.nan)
    for turns, scores in policy.replay(episodes):
        replayed[turns] = scores
    for found in (played, replayed):
        torch.testing.assert_close(found, torch.stack(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("adds_bos", [False, True])
def test_a_template_s_bos_appears_once(adds_bos):
    tokenizer = tiny.tokenizer(adds_bos, chat="{{ bos_token }}" + tiny.CHAT)
    ids = tokenizer.encode(Dialogue.of(tokenizer).render(["a", "b"], [0, 3]))
    assert ids[0] == 0 and ids.count(0) == 1


def test_a_letter_that_is_not_one_token_is_refused(maze):
    tokenizer = tiny.tokenizer(chat=tiny.CHAT.replace("]\n", "] "))
    tokenizer.add_tokens(["] S"])
    with pytest.raises(MfgeomError, match=r"move letter '.' is not one token"):
        Policy(tiny.build("llama"), tokenizer, maze)


@pytest.mark.parametrize("name", [*TEMPLATES, None])
def test_a_dialogue_serves_as_a_chat_template(name):
    tokenizer = tokenizer_for(name and TEMPLATES[name][0])
    dialogue = replace(Dialogue.of(tokenizer), opening='"{{ \\ \u2603')
    tokenizer.chat_template = dialogue.template()
    assert templated(tokenizer, "ab", "NW") == dialogue.render("ab", [0, 3]) + dialogue.between
