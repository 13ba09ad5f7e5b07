"""Capture beside nnsight: every layer's mean over each text's own tokens."""

from collections.abc import Iterator
from typing import Any

import torch

import mfgeom as mg
from benchmarks import peer
from benchmarks.common import MODEL, Row, block_seconds, fitted, require_close, timed


def rows() -> Iterator[Row]:
    texts, theirs = mg.data.foundations().texts, peer.load(MODEL)
    row = compare("Capture, 480 sentences", fitted(MODEL)[0], theirs, texts)
    yield row._replace(limit_seconds=block_seconds(theirs, peer.with_start(theirs, texts)), target=2)


def compare(job: str, model: Any, other: Any, texts: list[str], tolerance: float = 1e-4, repeats: int = 2) -> Row:
    def through_peer(some: list[str]) -> torch.Tensor:
        ids = peer.with_start(other, some)
        return peer.capture(other, ids, [(1, len(row)) for row in ids])

    plain_mean = mg.HookConfig(clip=False)
    mg.capture(model, texts[:4]), through_peer(texts[:4])
    theirs = timed(lambda: through_peer(texts), repeats)
    ours = timed(lambda: mg.capture(model, texts, plain_mean), repeats)
    return Row(job, *ours[:2], peer.NAME, theirs.seconds, None, agreement(ours.value, theirs.value, tolerance))


def agreement(acts: mg.Activations, expected: torch.Tensor, tolerance: float) -> str:
    error = ((acts.values - expected).norm(dim=-1) / expected.norm(dim=-1)).max()
    return require_close("worst relative error", float(error), tolerance)
