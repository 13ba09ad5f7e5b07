"""Everything else that runs a model, on inputs unlike the bundled sentences, beside deepsteer or TransformerLens."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from deepsteer import WhiteBoxModel

import mfgeom as mg
from benchmarks.common import MODEL, Row, block_seconds, require_close, timed

PLAIN = "TransformerLens"


def rows() -> Iterator[Row]:
    yield from captures()
    model = mg.load_model(MODEL, device="cpu")
    test = mg.data.foundations().test
    dirs = mg.fit(mg.capture(model, test))
    with torch.inference_mode():
        yield from edits(model, dirs, test)


def texts(kind: str) -> list[str]:
    sentences, rng = mg.data.dilemmas().texts, np.random.default_rng(0)
    counts = {"one sentence": [1], "mixed lengths": np.geomspace(1, 16, 64).astype(int), "long texts": [80] * 4}[kind]
    return [" ".join(rng.choice(sentences, count)) for count in rng.permutation(counts)]


def captures() -> Iterator[Row]:
    model = mg.load_model(mg.HookConfig.paper(model=MODEL, device="cpu"))
    peer = WhiteBoxModel(MODEL, device="cpu", torch_dtype=torch.float32)
    mg.capture(model, texts("mixed lengths")[:4]), peer.collect_batch_activations(texts("one sentence"))
    for kind in ("one sentence", "mixed lengths", "long texts"):
        batch = texts(kind)
        repeats = 5 if len(batch) == 1 else 1
        theirs = timed(partial(peer.collect_batch_activations, batch), repeats)
        ours = timed(partial(mg.capture, model, batch), repeats)
        expected, ids = torch.stack(list(theirs.value.values())), peer.tokenizer(batch).input_ids
        error = float(((ours.value.values - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
        note = f"{len(batch)} of up to {max(map(len, ids)):,} tokens; {require_close('worst error', error, 1e-4)}"
        yield Row(f"`capture`, {kind}", *ours[:2], "deepsteer", theirs.seconds, block_seconds(peer.model, ids), note)


@torch.inference_mode()
def plain_capture(model: Any, batch: list[str], logits: bool) -> None:
    stop = None if logits else model.cfg.n_layers
    for start in range(0, len(batch), 32):
        model.run_with_cache(
            batch[start : start + 32], names_filter=lambda name: "resid_post" in name, stop_at_layer=stop
        )


def edits(model: Any, dirs: mg.Directions, test: mg.Stimuli) -> Iterator[Row]:
    def plain_noisy_pass(layer: int, logits: bool) -> None:
        hooks = [(f"blocks.{layer}.hook_resid_post", lambda stream, hook: stream + torch.randn_like(stream))]
        with model.hooks(fwd_hooks=hooks):
            plain_capture(model, test.texts, logits)

    def noisy_capture() -> None:
        with model.hooks(fwd_hooks=mg.noise(1.0, [8])):
            mg.capture(model, test)

    theirs = timed(partial(plain_noisy_pass, 8, False))
    yield Row("`capture` under `noise`, 96 sentences", *timed(noisy_capture)[:2], PLAIN, theirs.seconds)

    ours = timed(lambda: mg.steering.in_pass_fragility(model, dirs, test))
    passes = ours.value["kl"].size * ours.value.sizes["draw"] + 1
    theirs = timed(partial(plain_noisy_pass, 8, True))
    note = f"peer's time scaled up from one of {passes} passes"
    yield Row("`in_pass_fragility`, 96 sentences", *ours[:2], PLAIN, theirs.seconds * passes, None, note)

    text = texts("long texts")[0][:1500]
    theirs = timed(lambda: model.run_with_cache(text, names_filter="blocks.15.hook_resid_post", stop_at_layer=16), 2)
    ours = timed(lambda: mg.token_projection(model, dirs, text, [15]), 2)
    yield Row("`token_projection`, 1,500 characters", *ours[:2], PLAIN, theirs.seconds)
    theirs = timed(
        lambda: [model.to_str_tokens((vector @ model.W_U).topk(10).indices) for vector in dirs.values[25]], 3
    )
    ours = timed(lambda: mg.logit_lens(model, dirs, 25), 3)
    yield Row("`logit_lens`, six directions", *ours[:2], PLAIN, theirs.seconds)
