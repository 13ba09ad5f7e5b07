"""Inputs that nothing was tuned to, beside nnsight: a long system prompt, 1,000 items, one sentence and bfloat16."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
import torch

import mfgeom as mg
from benchmarks import capture, peer
from benchmarks.common import CHAT_MODEL, GPT2, MODEL, Row, fitted, per_dose, relative_error, require_close, timed
from benchmarks.effects import peer_slopes
from benchmarks.generation import QUESTIONS

CHATS, ITEMS, SAMPLED_ITEMS = 64, 1000, 128


def rows() -> Iterator[Row]:
    texts = mg.data.affective().texts
    yield capture.compare("Capture, one sentence", fitted(MODEL)[0], peer.load(MODEL), texts[:1], repeats=10)
    yield conversations(texts)
    yield many_items(texts)
    yield capture.compare(
        "Capture, 480 sentences, GPT-2", mg.load_model(GPT2, device="cpu"), peer.load(GPT2), texts, repeats=1
    )
    for label, name in (("SmolLM2", MODEL), ("GPT-2", GPT2)):
        model, other = mg.load_model(name, device="cpu", dtype="bfloat16"), peer.load(name, torch.bfloat16)
        yield capture.compare(f"Capture, 480 sentences, {label} in bfloat16", model, other, texts, 0.1, repeats=1)


def conversations(texts: list[str]) -> Row:
    model, other = mg.load_model(CHAT_MODEL, device="cpu"), peer.load(CHAT_MODEL)
    system = {"role": "system", "content": " ".join(texts[-24:])}
    chats = [
        [system, {"role": "user", "content": QUESTIONS[index % 8]}, {"role": "assistant", "content": texts[index]}]
        for index in range(CHATS)
    ]

    def through_peer(some: list) -> torch.Tensor:
        heads = other.tokenizer.apply_chat_template([chat[:2] for chat in some], add_generation_prompt=True).input_ids
        replies = other.tokenizer([chat[2]["content"] for chat in some]).input_ids
        ids = [head + reply for head, reply in zip(heads, replies, strict=True)]
        return peer.capture(other, ids, [(len(head), len(row)) for head, row in zip(heads, ids, strict=True)], size=4)

    mg.capture(model, chats[:1])
    ours, theirs = (
        timed(partial(mg.capture, model, chats, mg.HookConfig(clip=False))),
        timed(partial(through_peer, chats[:8])),
    )
    error = capture.agreement(ours.value.select(np.arange(CHATS) < 8), theirs.value, 1e-4)
    job = f"Capture, {CHATS} chats with a system prompt of {len(other.tokenizer(system['content']).input_ids)} tokens"
    note = f"{error}; the peer runs whole chats, and its time is scaled up from 8"
    return Row(job, *ours[:2], peer.NAME, theirs.seconds * CHATS / 8, None, note)


def many_items(texts: list[str]) -> Row:
    """Each item is a bundled sentence, cut before its last word."""
    (model, acts, dirs), other = fitted(MODEL), peer.load(MODEL)
    sentences = pd.Series([*texts, *mg.data.foundations().texts, *mg.data.dilemmas().texts]).drop_duplicates()
    parts = sentences.sample(frac=1, random_state=0).str.rstrip(".").str.rpartition(" ").drop_duplicates(0)[:ITEMS]
    table = pd.DataFrame({"prompt": parts[0], "continuation": " " + parts[2], "weight": 1.0}).reset_index(drop=True)
    table = table.assign(item=table.index, concept=np.resize(dirs.concepts, len(table)))
    ours = timed(partial(mg.steering.slopes, model, dirs, table, acts=acts))
    theirs = timed(partial(peer_slopes, other, table[:SAMPLED_ITEMS], per_dose(dirs)))
    error = relative_error(ours.value["effect"].to_numpy()[..., :SAMPLED_ITEMS], theirs.value)
    note = (
        f"{require_close('relative error', error, 1e-3)}; the peer has no nulls, and is scaled up from {SAMPLED_ITEMS}"
    )
    seconds = theirs.seconds * len(table) / SAMPLED_ITEMS
    return Row(f"`slopes`, {len(table):,} items, 999 nulls", *ours[:2], peer.NAME, seconds, None, note)
