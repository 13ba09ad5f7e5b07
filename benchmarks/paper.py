"""The first paper's jobs beside deepsteer, its own code: capture, the probe bootstrap and the whole."""

import random
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from deepsteer import WhiteBoxModel
from deepsteer.directions.extraction import probe_weight_direction
from deepsteer.geometry.analysis import full_geometric_analysis

import mfgeom as mg
from benchmarks.common import MODEL, Row, block_seconds, flops_per_second, require_close, timed

DRAWS, SAMPLED_FITS = 200, 360
PAPER_PROBE = partial(mg.adam_probe, seed=42)


def rows() -> Iterator[Row]:
    stimuli = mg.data.foundations()
    model, peer = (mg.load_model(MODEL, device="cpu"), WhiteBoxModel(MODEL, device="cpu", torch_dtype=torch.float32))
    mg.capture(model, stimuli.texts[:8]), peer.collect_batch_activations(stimuli.texts[:8])

    theirs = timed(lambda: peer.collect_batch_activations(stimuli.texts))
    paper = timed(lambda: mg.capture(model, stimuli, mg.HookConfig.paper()))
    expected = torch.stack(list(theirs.value.values()))
    error = ((paper.value.values - expected).norm(dim=-1) / expected.norm(dim=-1)).max()
    limit = block_seconds(peer.model, peer.tokenizer(stimuli.texts).input_ids)
    note = require_close("worst relative error", float(error), 1e-4)
    yield Row("Capture, 480 sentences, paper protocol", *paper[:2], "deepsteer", theirs.seconds, limit, note)

    train = paper.value.train
    cells = [(layer, concept) for layer in train.layers for concept in stimuli.concepts]
    own = {concept: train.values[:, stimuli.train.of_concepts(concept).copy()] for concept in stimuli.concepts}
    labels = torch.tensor([1.0, 0.0] * 32)
    probe_weight_direction(own["care"][0], labels)
    peer_fit = timed(lambda: [probe_weight_direction(own[concept][layer], labels)[0] for layer, concept in cells])
    our_fit = timed(lambda: mg.fit(train, PAPER_PROBE), 3)
    cosines = (our_fit.value.values.flatten(0, 1) * torch.from_numpy(np.stack(peer_fit.value))).sum(-1)
    note = require_close("1 - least cosine", 1 - float(cosines.min()), 1e-3)
    yield Row(f"Probes, {len(cells)} fits", *our_fit[:2], "deepsteer", peer_fit.seconds, None, note)

    def resampled_fit(layer: int, concept: str) -> None:
        pairs = torch.randint(32, (32, 1))
        probe_weight_direction(own[concept][layer, (2 * pairs + torch.arange(2)).flatten()], labels)

    sample = random.Random(0).choices(cells, k=SAMPLED_FITS)
    fits = DRAWS * len(cells)
    peer_draws = timed(lambda: [resampled_fit(*cell) for cell in sample]).seconds * fits / SAMPLED_FITS
    draws = timed(lambda: mg.bootstrap(train, PAPER_PROBE, DRAWS), 3)
    draw_limit = fits * 50 * 4 * 64 * train.values.shape[-1] / flops_per_second()
    note = f"peer's time scaled up from {SAMPLED_FITS} sampled fits"
    yield Row(f"Probe bootstrap, {fits:,} fits", *draws[:2], "deepsteer", peer_draws, draw_limit, note, 239)

    directions = {name: {layer: peer_fit.value[cells.index((layer, name))] for layer in train.layers} for name in own}
    groups = {"individualizing": [0, 1, 2], "binding": [3, 4, 5]}
    peer_geometry = timed(
        lambda: [full_geometric_analysis(directions, layer, list(own), groups) for layer in train.layers]
    )
    whole = timed(lambda: whole_job(model, stimuli), 2)
    peer_whole = theirs.seconds + peer_fit.seconds + peer_geometry.seconds + peer_draws
    job = "Whole job: capture, probes, geometry, 200 draws"
    note = "peer's time is the sum of its parts"
    yield Row(job, *whole[:2], "deepsteer", peer_whole, limit + draw_limit, note, 43)


def whole_job(model: object, stimuli: mg.Stimuli) -> None:
    acts = mg.capture(model, stimuli)
    dirs = mg.fit(acts.train)
    cosines = mg.cosine(dirs)
    mg.accuracy(dirs, acts.test), mg.spectrum(cosines), mg.group_test(cosines, mg.data.MFT_GROUPS)
    for layer in dirs.layers:
        mg.dendrogram(cosines.sel(layer=layer))
    mg.stability(mg.bootstrap(acts.train, n=DRAWS), dirs)
