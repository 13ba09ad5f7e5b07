from pathlib import Path

import pytest

import mfgeom as mg

CLEAN = 'model = "a/b"\nlayers = [1, 2]\npooling = "last"\nchat_template = true\n'
SHIPPED = sorted((Path(__file__).parents[2] / "hooks").glob("*.toml"))


def read(tmp_path, text):
    (tmp_path / "config.toml").write_bytes(text.encode())
    return mg.HookConfig.read(tmp_path / "config.toml")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "# Title\n\n" + CLEAN.rstrip(),
        CLEAN.replace("model", "Model").replace("last", "Last"),
    ],
)
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, text):
    assert read(tmp_path, text) == mg.HookConfig(model="a/b", layers=(1, 2), pooling="last", chat_template=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('poolng = "mean"', "Unknown key 'poolng'. Did you mean 'pooling'"),
        ('pooling = "max"', "Unknown pooling 'max'"),
        ('layers = "1, 2"', "'layers' must be of type list"),
        ("layers = [1.5]", "whole numbers"),
        ('chat_template = "false"', "true or false"),
        ("model = a/b", "not valid TOML"),
        ('hook_name = "blocks.3.hook_out"', "must hold {layer}"),
        ("format_version = 2", "Upgrade"),
        ('[module]\nfactory = "a.py:f"', "needs the key 'blocks'"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(mg.MfgeomError, match=message):
        read(tmp_path, text)


def test_a_folder_is_found_beside_the_config(tmp_path):
    (tmp_path / "weights").mkdir()
    assert read(tmp_path, 'model = "weights"').model == str(tmp_path.resolve() / "weights")


def test_the_protocol_sets_the_start_token(tmp_path):
    assert read(tmp_path, 'protocol = "paper"') == mg.HookConfig.paper()
    assert (mg.HookConfig.paper().start_policy, mg.HookConfig().start_policy) == ("tokenizer", "one")


@pytest.mark.parametrize("file", SHIPPED, ids=lambda file: file.stem)
def test_shipped_configs_name_a_hub_model(file):
    assert mg.HookConfig.read(file).model.count("/") == 1


@pytest.mark.parametrize("line", ['format_version = "1"', "Format_Version = 1"])
def test_the_version_may_be_quoted_or_in_any_case(tmp_path, line):
    (file := tmp_path / "hooks.toml").write_text(f'{line}\nmodel = "a/b"')
    assert mg.HookConfig.read(file) == mg.HookConfig("a/b")
