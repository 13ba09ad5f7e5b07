"""A judge's rating of free replies at every layer, beside nnsight, which must generate again for each layer."""

from collections.abc import Iterator
from functools import partial

import torch
from transformers import pipeline

import mfgeom as mg
from benchmarks import peer
from benchmarks.common import CHAT_MODEL, SENTIMENT, Row, optimism, per_dose, timed
from benchmarks.generation import peer_generate

PROMPTS, SAMPLES, TOKENS, TEMPERATURE = mg.data.questions()[:32], 8, 24, 0.8
TIMED_LAYERS = (5, 15, 25)


def rows() -> Iterator[Row]:
    model, other = mg.load_model(CHAT_MODEL, chat_template=True, device="cpu"), peer.load(CHAT_MODEL)
    acts = mg.capture(model, optimism())
    dirs, judge = mg.fit(acts, mg.mean_diff), mg.judges.classifier(SENTIMENT, "POSITIVE")
    classify = pipeline("text-classification", SENTIMENT, device="cpu", batch_size=32)

    def through_us(prompts: list[str]) -> str:
        task = mg.Judged(prompts, judge, SAMPLES, TOKENS, TEMPERATURE)
        found = mg.steering.slopes(model, dirs, task, acts=acts, positions="generated")
        return mg.steering.specificity(found)["verdict"].item()

    def through_peer(layers: tuple[int, ...], tokens: int) -> None:
        for layer in layers:
            vectors = torch.stack([0.1 * per_dose(dirs)[layer, 0]] * (SAMPLES // 2))
            replies = peer_generate(other, PROMPTS, True, layer, vectors, TEMPERATURE, tokens)
            classify(other.tokenizer.batch_decode(replies))

    through_us(PROMPTS[:2]), through_peer((1,), 2)
    theirs, ours = timed(partial(through_peer, TIMED_LAYERS, TOKENS)), timed(partial(through_us, PROMPTS))
    yield Row(
        "Judged effect at 30 layers, 32 prompts, with 999 nulls",
        *ours[:2],
        peer.NAME,
        theirs.seconds * len(dirs.layers) / len(TIMED_LAYERS),
        note=f"{ours.value}; the peer has half as many replies a layer, and no nulls; scaled up from 3 layers",
        target=6,
    )
