"""Files that version 2 of each tensor format wrote. Never rewrite them: every later mfgeom must open them, whole."""

import shutil
from pathlib import Path

import torch

import mfgeom as mg
from mfgeom.engine.checkpoint import Checkpoint
from mfgeom.models.info import info_of

V2 = Path(__file__).parent / "v2"
VALUES = torch.tensor([[[0.6, 0.8], [1.0, 0.0]]])
READING = ("response", 2.0, "Be brief.", '{"enable_thinking": false}')


def reading(provenance):
    return provenance.positions, provenance.clip, provenance.system, provenance.template_options


def test_directions():
    dirs = mg.Directions.load(V2 / "directions.safetensors")
    assert (dirs.concepts, dirs.layers, reading(dirs.provenance)) == (("care", "é"), (7,), READING)
    assert torch.equal(dirs.values, VALUES)
    extras = [getattr(dirs, name).tolist() for name in ("bias", "centre", "norms", "lengths", "controls")]
    assert extras == [[[0.5, -1]], [[1, 2]], [3], [[4, 5]], [[[[0, 0.5], [0.25, 0]]]]]
    assert dirs.select("é").controls.tolist() == [[[[0.25, 0]]]]


def test_vectors():
    vectors = mg.Vectors.load(V2 / "vectors.safetensors")
    assert (vectors.concepts, reading(vectors.provenance)) == (("mold", "gold"), READING)
    assert torch.equal(vectors.values, 5 * VALUES)


def test_cached_activations(folder, tmp_path):
    cache = mg.ActivationCache(folder, tmp_path)
    cache.folder.mkdir(parents=True)
    shutil.copy(V2 / "activations.safetensors", cache.folder)
    acts = cache.capture(["b", "a"])
    assert torch.equal(acts.values, VALUES.flip(1)) and (acts.norms.tolist(), acts.layers) == ([[2, 1]], (7,))


def test_a_sweeps_progress(model, tmp_path):
    results = {"effect": torch.zeros(1, 2)}
    Checkpoint(info_of(model), tmp_path, results).save(now=True)
    shutil.copy(V2 / "progress.safetensors", next(tmp_path.iterdir()))
    Checkpoint(info_of(model), tmp_path, results)
    assert results["effect"].nan_to_num(9).tolist() == [[0.5, 9]]
