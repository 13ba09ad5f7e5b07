import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest

import mfgeom as mg

ROOT = Path(__file__).parents[2]


def test_stimuli_passes_the_bundled_set_and_fails_a_leak(cli, tmp_path):
    assert cli("stimuli")[0] == cli("stimuli", ROOT / "mfgeom/data/sets/foundations.csv")[0] == 0
    table = pd.read_csv(ROOT / "mfgeom/data/sets/foundations.csv")
    pd.concat([table, table[table["split"] == "train"][:1].assign(split="test")]).to_csv(
        tmp_path / "a.csv", index=False
    )
    status, _, err = cli("stimuli", tmp_path / "a.csv")
    assert status == 1 and "leak" in err


def test_check_exits_with_zero_only_for_a_usable_config(cli, folder, tmp_path):
    status, out, _ = cli("check", "--model", folder)
    assert status == 0 and out.count("pass ") >= 6
    for name, message in (("hook_resid_pre", "failed: captures equal"), ("hook_nothing", "Unknown hook name")):
        (tmp_path / "a.toml").write_text(f"model = '{folder}'\nhook_name = 'blocks.{{layer}}.{name}'")
        status, _, err = cli("check", "--hooks", tmp_path / "a.toml")
        assert status == 1 and message in err


def test_export_converts_between_formats(cli, dirs, tmp_path, monkeypatch):
    pytest.importorskip("gguf")
    monkeypatch.chdir(tmp_path)
    dirs.save("d.safetensors")
    mg.save_result(mg.cosine(dirs), "c.nc")
    assert "--concept and --dose" in cli("export", "d.safetensors", "d.gguf")[2]
    for arguments in (
        ["d.safetensors", "d.gguf", "--concept", "care", "--dose", 0.5],
        ["d.gguf", "d.npz"],
        ["c.nc", "c.csv"],
    ):
        assert cli("export", *arguments)[0] == 0
    assert mg.import_gguf("d.gguf").norms.tolist() == pytest.approx((0.5 * dirs.norms[1:]).tolist())
    assert mg.matched_cosine(mg.import_npz("d.npz"), dirs).min() > 0.99999
    assert pd.read_csv("c.csv")["cosine"].tolist() == pytest.approx(mg.cosine(dirs).values.ravel().tolist())


@pytest.mark.parametrize(
    ("script", "options", "printed", "written"),
    [
        ("ablation", ["--controls", "1"], "untested", "ablation.png"),
        ("dose_response", ["--controls", "0", "--doses", "0.1", "0.2", "--layers", "3"], "on_target", "kl.png"),
        ("in_pass_noise", ["--layers", "2"], "Critical sigma", "in_pass_fragility.png"),
        ("generate", ["Rain", "--tokens", "4"], "perplexity", "generations.csv"),
        ("slopes", ["--controls", "19", "--edit-positions", "-1"], "no evidence", "slopes.png"),
        ("learn", ["--toward", "Be sad.", "--questions", "12", "--tokens", "4"], "system prompt", "vector.safetensors"),
        ("components", ["--layer", "2"], "The largest readers", "readers.nc"),
    ],
)
def test_the_steering_scripts_run(folder, tmp_path, monkeypatch, capsys, script, options, printed, written):
    monkeypatch.setattr(sys, "argv", [script, *options, "--model", str(folder), "--out", str(tmp_path)])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(ROOT / "steering" / f"{script}.py"), run_name="__main__")
    assert not stop.value.code and printed in capsys.readouterr().out and (tmp_path / written).stat().st_size > 100
