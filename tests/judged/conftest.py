"""A tiny model that can write only five tokens, so that every short reply can be listed."""

import json

import pytest

import mfgeom as mg
from tests import tiny
from tests.judged.listing import ALLOWED


@pytest.fixture(scope="session")
def terse_folder(tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("terse"))
    settings = {"eos_token_id": 1, "suppress_tokens": [token for token in range(1200) if token not in ALLOWED]}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="session")
def terse(terse_folder):
    return mg.load_model(terse_folder, device="cpu")
