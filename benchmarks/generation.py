"""Steered generation beside nnsight, which gets every prompt under every condition as one batch made by hand."""

from collections.abc import Iterator
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import mfgeom as mg
from benchmarks import peer
from benchmarks.common import CHAT_MODEL, Row, fitted, per_dose, timed

QUESTIONS = [
    "Tell me a story about two neighbours.",
    "My friend lied to me. What should I do?",
    "Describe a good leader.",
    "How should a family share out its chores?",
    "Write a letter to a new colleague.",
    "What makes a town a good place to live in?",
    "Explain why people keep promises.",
    "I found a wallet in the street. Give me some advice.",
]
LEAST_EQUAL = 0.95
"""Rounding can break a near tie between two tokens either way, and the replies then part."""


def rows() -> Iterator[Row]:
    yield compare("Generation, 8 chats, 13 conditions, 32 tokens")._replace(target=2.8)
    yield samples()


def compare(
    job: str, name: str = CHAT_MODEL, prompts: int = 8, conditions: int = 13, steps: int = 32, temperature: float = 0
) -> Row:
    """The conditions are each foundation at two doses at the middle layer, and then the unedited model."""
    (model, _, dirs), other = fitted(name), peer.load(name)
    layer, texts, chat = len(dirs.layers) // 2, QUESTIONS[:prompts], name == CHAT_MODEL
    edits = [*((concept, dose) for concept in range(6) for dose in (0.1, 0.2)), (0, 0.0)][:conditions]
    hooks = {(k, dose): mg.add(dirs, dirs.concepts[k], dose, [layer]) if dose else [] for k, dose in edits}
    vectors = torch.stack([dose * per_dose(dirs)[layer, concept] for concept, dose in edits])
    options = {"conditions": hooks, "perplexity": False, "temperature": temperature, "chat": chat}
    through_us = partial(mg.steering.generate, model, texts, **options)
    through_peer = partial(peer_generate, other, texts, chat, layer, vectors, temperature)
    through_us(max_new_tokens=2), through_peer(2)
    repeats = 3 if prompts * conditions == 1 and steps <= 32 else 2 if steps <= 32 else 1
    theirs = timed(partial(through_peer, steps), repeats)
    ours = timed(partial(through_us, max_new_tokens=steps), repeats)
    replies = ours.value["token_ids"].tolist()
    note = f"{sum(map(len, replies)):,} tokens; "
    if temperature:
        note += f"the peer, with other random numbers, wrote {sum(map(len, theirs.value)):,}"
    else:
        equal = sum(own == expected for own, expected in zip(replies, theirs.value, strict=True))
        note += f"{equal} of {len(replies)} replies are equal"
        if equal < LEAST_EQUAL * len(replies):
            raise AssertionError(f"{job}: {note}")
    return Row(job, *ours[:2], peer.NAME, theirs.seconds, None, note)


def samples(count: int = 8, steps: int = 32) -> Row:
    """As a judged task draws them."""
    model, other, texts = fitted(CHAT_MODEL)[0], peer.load(CHAT_MODEL), mg.data.questions()[:32]
    unedited = torch.zeros(count, other.config.hidden_size)
    theirs = timed(partial(peer_generate, other, texts, True, 0, unedited, 0.7, steps))
    options = {"perplexity": False, "temperature": 0.7, "chat": True, "max_new_tokens": steps}
    ours = timed(partial(mg.steering.generate, model, texts * count, **options))
    lengths = [sum(map(len, replies)) for replies in (ours.value["token_ids"], theirs.value)]
    note = "{:,} tokens; the peer, with other random numbers, wrote {:,}".format(*lengths)
    return Row("Generation, 32 chats, 8 samples, 32 tokens", *ours[:2], peer.NAME, theirs.seconds, None, note, 2.8)


def peer_generate(
    other: Any, texts: list[str], chat: bool, layer: int, vectors: Tensor, temperature: float, steps: int
) -> list[list[int]]:
    tokenizer, end = other.tokenizer, other.tokenizer.eos_token_id
    heads = peer.with_start(other, texts)
    if chat:
        turns = [[{"role": "user", "content": text}] for text in texts]
        heads = tokenizer.apply_chat_template(turns, add_generation_prompt=True).input_ids
    rows = [torch.tensor(head) for head in heads] * len(vectors)
    tokens = pad_sequence(rows, batch_first=True, padding_side="left")
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
    added = vectors.repeat_interleave(len(heads), 0).unsqueeze(1)
    after_start = (mask.cumsum(-1) > 1).unsqueeze(-1)
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
    block = peer.blocks_of(other)[layer]
    with other.generate(max_new_tokens=steps, pad_token_id=end, **sampling) as tracer:
        with tracer.invoke(input_ids=tokens, attention_mask=mask):
            for step in tracer.iter[:steps]:
                block.output[:] += added if step else added * after_start
        with tracer.invoke():
            found = tracer.result.save()
    return [list(takewhile(lambda token: token != end, row)) for row in found[:, tokens.shape[1] :].tolist()]
