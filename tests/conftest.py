"""Shared fixtures. Everything runs offline on tiny random models, except tests marked `real`."""

import gc
import json
import os
from functools import cache
from pathlib import Path

os.environ["TQDM_DISABLE"] = "1"
os.environ["MPLBACKEND"] = "Agg"
os.environ["OMP_NUM_THREADS"] = "1"  # Tests run in parallel processes instead.

import pytest
from hypothesis import settings

import mfgeom as mg
from tests import tiny

gc.set_threshold(50_000)  # The default spends much of a test run in the collector.
settings.register_profile("quick", derandomize=True, max_examples=20, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MFGEOM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Loading a model collects garbage, which would otherwise walk through every imported library each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """`folder_of("olmo2")` is the folder of a tiny checkpoint."""
    return cache(lambda name, seed=0: tiny.save(tmp_path_factory.mktemp(f"tiny-{name}"), name, seed))


@pytest.fixture(scope="session")
def model_of(folder_of):
    return cache(lambda name: mg.load_model(folder_of(name), device="cpu"))


@pytest.fixture(scope="session")
def folder(folder_of):
    return folder_of("llama")


@pytest.fixture(scope="session")
def model(model_of):
    return model_of("llama")


@pytest.fixture(scope="session")
def acts(model):
    return mg.capture(model, mg.data.foundations())


@pytest.fixture(scope="session")
def dirs(acts):
    return mg.fit(acts.train, mg.mean_diff)


@pytest.fixture(scope="session")
def published():
    """Figures from the first paper's stored outputs; each file credits its sources."""
    return lambda name: json.loads((Path(__file__).parent / "published" / f"{name}.json").read_bytes())


@pytest.fixture
def cli(capsys):
    """Run the command line in this process: `status, out, err = cli("run", "--model", folder)`."""
    from mfgeom.cli import main

    def call(*arguments):
        status = 0
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code or 0
        return status, *capsys.readouterr()

    return call
