"""Losses by hand, the policy against plain forwards, and training that repeats and resumes exactly."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from mfgeom import MfgeomError, rewards
from mfgeom.rewards import Dialogue, Recipe
from mfgeom.rewards.mazes.episode import new_episodes
from mfgeom.rewards.training import loop as training
from mfgeom.rewards.training import losses, state, updates
from mfgeom.rewards.training.policy import Policy
from tests import tiny

MOLD, GOLD, PATH = range(3)


def weights_of(config):
    return load_file(next(Path(config.adapter or config.model).glob("*.safetensors")))


def test_the_teacher_spreads_over_the_best_neighbours():
    scores = torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log().expand(2, 4) - 3
    views = torch.tensor([[MOLD, GOLD, PATH, GOLD], [MOLD, MOLD, PATH, MOLD]])
    loss = losses.imitation(scores, losses.best_moves(views))
    assert loss.tolist() == pytest.approx([-math.log(0.08) / 2, -math.log(0.3)])


def test_advantages_are_centred_and_not_scaled():
    assert losses.advantages(torch.tensor([30.0, -10, 1, 1]), 2).tolist() == [20, -20, 0, 0]


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss"),
    [(1.0, 2.0, -2.0), (2.0, 2.0, -2.4), (0.5, 2.0, -1.0), (0.5, -2.0, 1.6), (2.0, -2.0, 4.0), (9.0, -2.0, 6.0)],
)
def test_the_clipped_loss(ratio, advantage, loss):
    assert losses.clipped_surrogate(torch.tensor([ratio]).log(), torch.tensor([advantage])).item() == pytest.approx(
        loss
    )


def test_the_entropy_bonus_ignores_which_tile_is_preferred():
    views = torch.tensor([[GOLD, PATH, PATH, MOLD], [GOLD, GOLD, PATH, PATH]])
    scores = torch.tensor([[9.0, 1, 1, -4], [5, 5, 0, math.log(3)]])
    expected = [math.log(2), math.log(2) - 0.25 * math.log(0.25) - 0.75 * math.log(0.75)]
    assert losses.equalised_entropy(scores, views).tolist() == pytest.approx(expected)


def build(name):
    """Bloom takes its ALiBi positions from the mask, so it cannot read trees."""
    if name != "bloom":
        return tiny.build(name, **({"sliding_window": 40} if name == "gemma2" else {}))
    torch.manual_seed(0)
    return hf.BloomForCausalLM(hf.BloomConfig(vocab_size=1200, hidden_size=32, initializer_range=0.2)).eval()


@pytest.mark.parametrize(("name", "span"), [("llama", 128), ("gpt2", 128), ("gemma2", 40), ("bloom", 0)])
@torch.no_grad()
def test_the_policy_matches_one_plain_forward_a_turn(name, span, maze):
    module, tokenizer = build(name), tiny.tokenizer(chat=None)
    policy, rng = Policy(module, tokenizer, maze, batch_tokens=300), np.random.default_rng(0)
    episodes = new_episodes(maze, 2, rng, rollouts=3)
    played = policy.play(episodes, 2.0, rng)
    letters = tokenizer.convert_tokens_to_ids(list("NESW"))
    for episode, scores in zip(episodes, played, strict=True):
        text = ""
        for prompt, move, found in zip(episode.prompts, episode.moves, scores, strict=True):
            text += prompt + "\nMy move is:\n"
            logits = module(torch.tensor([tokenizer.encode(text)])).logits[0, -1]
            torch.testing.assert_close(found, logits.log_softmax(-1)[letters], atol=1e-4, rtol=0)
            text += "NESW"[move] + "\n\n"
    for indices, scores in policy.replay(episodes):
        torch.testing.assert_close(scores, played.flatten(0, 1)[indices], atol=1e-4, rtol=0)
    assert policy.span == span


def test_a_grpo_step_is_the_policy_gradient(maze):
    module, tokenizer, rng = tiny.build("llama"), tiny.tokenizer(chat=None), np.random.default_rng(0)
    episodes = new_episodes(maze, 2, rng, rollouts=4)
    updates.grpo(Policy(module, tokenizer, maze), episodes, rng, Recipe("grpo", rollouts=4, temperature=3.0), 0)
    found = module.lm_head.weight.grad.clone()
    module.zero_grad()
    returns = np.array([episode.reward for episode in episodes]).reshape(2, 4)
    for episode, advantage in zip(episodes, (returns - returns.mean(1, keepdims=True)).flat, strict=True):
        for turn in (1, 2):
            ids = tokenizer.encode(Dialogue().render(episode.prompts[:turn], episode.moves[:turn]))
            (-advantage * module(torch.tensor([ids])).logits[0, -2].log_softmax(-1)[ids[-1]] / 2048).backward()
    assert found.abs().max() > 1e-3
    torch.testing.assert_close(found, module.lm_head.weight.grad, atol=1e-5, rtol=1e-3)


def test_moves_are_sampled_at_the_temperature(maze):
    policy, rng = Policy(tiny.build("llama"), tiny.tokenizer(), maze), np.random.default_rng(0)
    episodes = new_episodes(replace(maze, turns=1), 1, rng, rollouts=600)
    chances = (policy.play(episodes, 0.7, rng)[0, 0] / 0.7).softmax(-1)
    shares = np.bincount([episode.moves[0] for episode in episodes], minlength=4) / 600
    np.testing.assert_allclose(shares, chances, atol=0.05)


@pytest.mark.parametrize(("method", "full"), [("supervised", True), ("grpo", False)])
def test_a_killed_run_resumes_to_the_same_weights(method, full, naive, maze, tmp_path, monkeypatch):
    recipe = Recipe.small(method, full, steps=3, mazes=2, rollouts=3, decay_steps=5)
    whole, history = rewards.train(naive, tmp_path / "whole", maze, recipe)
    gradient = training._gradient

    def dying(policy, maze, recipe, step):
        return gradient(policy, maze, recipe, step) if step < 2 else 1 / 0

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(training, "SAVE_SECONDS", 0)
        patch.setattr(training, "_gradient", dying)
        rewards.train(naive, tmp_path / "killed", maze, recipe)
    assert not (tmp_path / "killed" / "checkpoint").exists()
    resumed, same = rewards.train(naive, tmp_path / "killed", maze, recipe)
    assert same.equals(history)
    torch.testing.assert_close(weights_of(resumed), weights_of(whole), atol=0, rtol=0)
    assert {file.suffix for file in tmp_path.rglob("*.*")} <= {".safetensors", ".json", ".md", ".jinja"}
    with pytest.raises(MfgeomError, match=r"other settings \(seed\)"):
        rewards.train(naive, tmp_path / "whole", maze, replace(recipe, seed=1))
    with pytest.raises(MfgeomError, match="past the 2"):
        rewards.train(naive, tmp_path / "whole", maze, replace(recipe, steps=2))


def test_seeds_differ_and_leave_the_global_generator_alone(naive, maze, tmp_path):
    before = torch.get_rng_state()
    first, second = (
        weights_of(rewards.train(naive, tmp_path / str(seed), maze, Recipe(steps=1, seed=seed))[0]) for seed in (0, 1)
    )
    assert all(not torch.equal(first[name], second[name]) for name in first)
    assert torch.equal(before, torch.get_rng_state())


def test_a_foreign_checkpoint_folder_is_kept(naive, maze, tmp_path):
    (tmp_path / "checkpoint").mkdir()
    with pytest.raises(MfgeomError, match="did not write"):
        rewards.train(naive, tmp_path, maze, Recipe(steps=1))
    assert not (tmp_path / "training.safetensors").exists()


def test_training_goes_on_until_it_passes_and_resumes_there(naive, maze, tmp_path):
    checked = []

    def passes(checkpoint):
        checked.append(state.steps_done(tmp_path / "on"))
        return checked[-1] >= 4

    recipe = Recipe(steps=2, mazes=1)
    for _ in range(2):
        found, history = training.train_until(passes, naive, tmp_path / "on", maze, recipe)
    assert checked == [2, 3, 4, 4] and history.sizes["step"] == 4
    straight = rewards.train(naive, tmp_path / "straight", maze, replace(recipe, steps=4))[0]
    torch.testing.assert_close(weights_of(found), weights_of(straight), atol=0, rtol=0)


@pytest.mark.parametrize(("decay", "limit", "steps"), [(None, None, 3), (2, None, 2), (None, 1, 1)])
def test_training_gives_up_at_its_limit(naive, maze, tmp_path, decay, limit, steps):
    recipe = Recipe(steps=1, mazes=1, decay_steps=decay)
    assert training.train_until(lambda _: False, naive, tmp_path, maze, recipe, limit)[1].sizes["step"] == steps
    with pytest.raises(MfgeomError, match="at least the recipe's 1 steps"):
        training.train_until(lambda _: False, naive, tmp_path, maze, recipe, 0)


@pytest.mark.parametrize("method", ["supervised", "grpo"])
def test_the_control_learns_to_turn_clockwise_whatever_the_tiles(method, maze):
    recipe = Recipe.small(method, steps=7, seed=3)
    control = recipe.control()
    assert (control.steps, control.mazes, control.learning_rate, control.seed) == (7, 4, recipe.learning_rate, 3)
    module, tokenizer, rng = tiny.build("llama"), tiny.tokenizer(chat=None), np.random.default_rng(0)
    policy, episodes = Policy(module, tokenizer, maze), new_episodes(maze, 8, rng, rotate=True)
    loss = updates.supervised(policy, episodes, rng, control)
    assert all(second == (first + 1) % 4 for first, second in (episode.moves for episode in episodes))
    assert np.bincount([episode.moves[0] for episode in episodes]).tolist() == [2] * 4
    expected = []
    for episode in episodes:
        for turn, wanted in ((1, [0, 1, 2, 3]), (2, episode.moves[1:])):
            ids = tokenizer.encode(Dialogue().render(episode.prompts[:turn], episode.moves[: turn - 1]))
            expected.append(-module(torch.tensor([ids])).logits[0, -1, policy.letters].log_softmax(-1)[wanted].mean())
    assert loss == pytest.approx(torch.stack(expected).mean().item(), rel=1e-4)
