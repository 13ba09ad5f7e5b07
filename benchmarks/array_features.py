"""Everything that needs no model, on planted activations of four shapes.

Peers work on one concept at one layer, so they are timed on a few such cells and scaled up to all of them.
"""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from deepsteer.directions.extraction import mean_diff_direction, probe_weight_direction, transfer_metrics
from deepsteer.geometry.clustering import permutation_test
from deepsteer.geometry.reliability import split_half_self_cosine
from sklearn.cluster import KMeans, SpectralClustering
from sklearn.decomposition import PCA
from sklearn.metrics import silhouette_score

import mfgeom as mg
from benchmarks.common import Row, flops_per_second, timed

SHAPES = {
    "small": {"concepts": 6, "pairs": 32, "test_pairs": 8, "d_model": 576, "layers": 30},
    "wide": {"concepts": 6, "pairs": 32, "test_pairs": 8, "d_model": 4096, "layers": 32},
    "200 concepts": {"concepts": 200, "pairs": 32, "test_pairs": 8, "d_model": 576, "layers": 4},
    "10x rows": {"concepts": 6, "pairs": 320, "test_pairs": 80, "d_model": 576, "layers": 30},
}
DRAWS = 200

Peer = tuple[str, Callable[[], Any], float]
"""A name, one unit of its work, and how many such units the job is."""


def rows() -> Iterator[Row]:
    tiny = mg.planted(0.3, d_model=32, noise=0.4)[0]
    for _, work, _ in features(tiny):  # Imports and first calls are not part of any job.
        work()
    for shape, sizes in SHAPES.items():
        acts = mg.planted(0.3, noise=0.4, anisotropy=1.0, **sizes)[0]
        for job, work, peer in features(acts):
            ours = timed(work)
            ours = timed(work, 3)._replace(peak_mb=ours.peak_mb) if ours.seconds < 0.3 else ours
            name, seconds = ("", None) if peer is None else (peer[0], timed(peer[1], 2).seconds * peer[2])
            products = DRAWS * 50 * 4 * acts.train.values.numel() if job.startswith("`bootstrap`") else 0
            yield Row(f"{job}; {shape}", *ours[:2], name, seconds, products / flops_per_second())


def features(acts: mg.Activations) -> Iterator[tuple[str, Callable[[], Any], Peer | None]]:
    train, test, names = acts.train, acts.test, acts.stimuli.concepts
    layers, cells = len(acts.layers), len(acts.layers) * len(names)
    dirs = mg.fit(train)
    x, held_out = (part.values[0, part.stimuli.of_concepts(names[0]).copy()] for part in (train, test))
    y, positive, negative = torch.tensor([1.0, 0.0]).repeat(len(x) // 2), x[::2].numpy(), x[1::2].numpy()
    cosines, half = mg.cosine(dirs), len(names) // 2
    groups, sides = {"a": names[:half], "b": names[half:]}, (list(range(half)), list(range(half, len(names))))
    probe = partial(probe_weight_direction, x, y)

    yield "`fit`", partial(mg.fit, train), ("deepsteer", probe, cells)
    yield "`bootstrap`, 200 draws", partial(mg.bootstrap, train, n=DRAWS), ("deepsteer", probe, cells * DRAWS)
    yield (
        "`label_flips` of `mean_diff`, 200 draws",
        partial(mg.label_flips, train, mg.mean_diff, DRAWS),
        ("deepsteer", partial(mean_diff_direction, x, y), cells * DRAWS),
    )
    yield (
        "`paired_pca`",
        partial(mg.fit, train, mg.paired_pca, controls=0),
        ("scikit-learn", lambda: PCA(1).fit(positive - negative), cells),
    )
    yield (
        "`split_half` of `mean_diff`, 20 splits",
        partial(mg.split_half, train, mg.mean_diff),
        ("deepsteer", partial(split_half_self_cosine, positive, negative, n_splits=20), cells),
    )
    yield (
        "`separation`",
        partial(mg.separation, dirs, test),
        ("deepsteer", partial(transfer_metrics, held_out, y[: len(held_out)], dirs.values[0, 0].numpy()), cells),
    )
    yield (
        "`group_test`",
        partial(mg.group_test, cosines, groups),
        ("deepsteer", partial(permutation_test, cosines[0].to_numpy(), *sides, n_perm=50), layers * 200),
    )
    yield "`taxonomy`, one layer", partial(mg.taxonomy, acts, 0), ("scikit-learn", partial(plain_taxonomy, acts), 1)
    yield "`corrected_interval`", partial(mg.corrected_interval, train), None
    yield "`group_power`", partial(mg.group_power, train, groups, 0), None
    yield "`pooled_fragility`", partial(mg.pooled_fragility, acts), None
    yield "`grid_fragility`", partial(mg.grid_fragility, acts), None
    yield "`alignment`", partial(mg.alignment, train, test), None
    yield "`baselines`", partial(mg.baselines, train.stimuli, test.stimuli), None
    yield "`cosine`, `spectrum`, `dendrogram`, `membership`", partial(summaries, dirs), None
    yield "`bootstrap_means`, `permuted_means`", lambda: (mg.bootstrap_means(train), mg.permuted_means(train)), None
    yield "`save`, `load`, `export_npz`, `export_csv`", partial(round_trip, dirs), None


def plain_taxonomy(acts: mg.Activations) -> None:
    """The same clusterings of as many points, with nothing shared between them."""
    points = acts.values[0, ::2][:2000].numpy()
    points = points / np.linalg.norm(points, axis=-1, keepdims=True)
    for k in range(2, 9):
        for method in (KMeans(k, n_init=10), SpectralClustering(k, affinity="nearest_neighbors")):
            silhouette_score(points, method.fit_predict(points))


def summaries(dirs: mg.Directions) -> None:
    cosines = mg.cosine(dirs)
    mg.spectrum(cosines), mg.dendrogram(cosines[0]), mg.membership(dirs, dirs.select(dirs.concepts[:2]))


def round_trip(dirs: mg.Directions) -> None:
    with tempfile.TemporaryDirectory() as folder:
        dirs.save(Path(folder, "a.safetensors"))
        mg.export_npz(mg.Directions.load(Path(folder, "a.safetensors")), Path(folder, "a.npz"))
        mg.export_csv(mg.cosine(dirs), Path(folder, "a.csv"))
