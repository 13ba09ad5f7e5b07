"""Models that only these tests use."""

import runpy
import shutil
from functools import cache
from pathlib import Path

import pytest

import mfgeom as mg
from tests import tiny


@pytest.fixture(scope="session")
def reference_of(folder_of):
    """`reference_of("olmo2")` is the plain Transformers model of that tiny checkpoint."""
    return cache(lambda name: tiny.plain(folder_of(name)).requires_grad_(False))


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    """From a Transformers module with the tiny vocabulary to a hooked model."""

    def saved_and_loaded(module):
        folder = tmp_path_factory.mktemp("built")
        module.save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
        return mg.load_model(folder, device="cpu")

    return saved_and_loaded


@pytest.fixture(scope="session")
def custom_config(tmp_path_factory):
    """The example of a module that has no heads. It names its mixing sublayer, but not its MLP."""
    source = Path(__file__).parents[2] / "examples" / "custom_model"
    folder = shutil.copytree(source, tmp_path_factory.mktemp("custom") / "model")
    runpy.run_path(str(folder / "gated_conv.py"))["train"](folder / "weights", steps=1)
    return mg.HookConfig.read(folder / "gated_conv.toml").replace(device="cpu")
