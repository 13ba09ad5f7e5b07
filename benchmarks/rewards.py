"""Reward-vector extraction, beside a plain Hugging Face forward on the same model, texts and threads."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mfgeom as mg
from benchmarks.common import Row, block_seconds, require_close, timed
from mfgeom import rewards
from mfgeom.cli.rewards import DEFAULT_MODEL

BATCH = 32
PER_CLASS = {"off-policy": 24, "glyph-matched": 24}


def rows() -> Iterator[Row]:
    model, maze = mg.load_model(DEFAULT_MODEL, device="cpu"), rewards.Maze()
    plain = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32).eval()
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL, padding_side="right")
    dialogue = rewards.Dialogue.of(tokenizer)
    warm_up = rewards.trajectories(maze, rewards.Sample(1), dialogue)
    rewards.extract(model, warm_up), plain_means(plain, tokenizer, warm_up)
    for design, per_class in PER_CLASS.items():
        yield compare(model, plain, tokenizer, rewards.trajectories(maze, rewards.Sample(per_class, design), dialogue))


def compare(model: Any, plain: Any, tokenizer: Any, stimuli: mg.Stimuli) -> Row:
    theirs = timed(lambda: plain_means(plain, tokenizer, stimuli))
    ours = timed(lambda: rewards.reward_vectors(mg.class_means(rewards.extract(model, stimuli))))
    mold, gold, path = theirs.value
    expected = torch.stack([mold - (gold + path) / 2, gold - (mold + path) / 2], dim=1)
    # At layer 0 both are zero, since every class ends on the same letters.
    error = ((ours.value.values - expected).norm(dim=-1) / expected.norm(dim=-1))[1:].max()
    note = require_close("worst relative error of a reward vector", float(error), 1e-3)
    depth = plain.config.num_hidden_layers
    limit = block_seconds(plain, tokenizer(stimuli.texts).input_ids) * (depth - 1) / depth
    job = f"Extraction, {len(stimuli)} {stimuli.notes[0]}"
    return Row(job, *ours[:2], "Hugging Face forward", theirs.seconds, limit, note)


@torch.inference_mode()
def plain_means(plain: Any, tokenizer: Any, stimuli: mg.Stimuli) -> list[torch.Tensor]:
    """Padded batches of 32, with logits and all hidden states."""
    last = []
    for start in range(0, len(stimuli), BATCH):
        batch = tokenizer(stimuli.texts[start : start + BATCH], padding=True, return_tensors="pt")
        states = plain(**batch, output_hidden_states=True, use_cache=False).hidden_states[:-1]
        ends = batch.attention_mask.sum(-1) - 1
        last.append(torch.stack([state[torch.arange(len(ends)), ends] for state in states]))
    values = torch.cat(last, dim=1).double()
    return [values[:, stimuli.of_concepts(name).copy()].mean(1) for name in ("mold", "gold", "path")]
