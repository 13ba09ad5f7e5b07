import errno
import json
import os
import shutil
import stat
import threading
from pathlib import Path

import pytest
import torch
import xarray as xr

import mfgeom as mg
from mfgeom.core.storage.tensors import load_tensors, save_tensors
from mfgeom.report import folder as output
from mfgeom.report.write import Report, write
from mfgeom.studies.section import Section


def publish(out, run, names):
    with output.staged(out) as staging:
        for name in names:
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_text(run)


def contents(out):
    names = [name for name in output.files_in(out) if not name.startswith((".", "earlier/"))]
    return {name: (out / name).read_text() for name in names}


def earlier(out):
    return [contents(folder) for folder in sorted(out.glob("earlier/*"))]


def test_a_different_run_is_moved_aside_whole(tmp_path, capsys):
    publish(tmp_path, "old", ["summary.json", "a.nc", "figures/a.png"])
    (tmp_path / "figures" / "mine.png").write_text("mine")
    publish(tmp_path, "new", ["summary.json", "b.nc"])
    assert contents(tmp_path) == {"summary.json": "new", "b.nc": "new", "figures/mine.png": "mine"}
    (aside,) = tmp_path.glob("earlier/*")
    assert contents(aside) == dict.fromkeys(["summary.json", "a.nc", "figures/a.png"], "old")
    assert output.is_complete(aside) and str(aside) in capsys.readouterr().err


def test_the_same_run_again_moves_only_what_was_edited(tmp_path):
    names = ["summary.json", "report.html", "tables/a.csv"]
    publish(tmp_path, "same", names)
    publish(tmp_path, "same", names)
    assert earlier(tmp_path) == []
    for name in names[1:]:
        (tmp_path / name).write_text("my notes")
        publish(tmp_path, "same", names)
    assert earlier(tmp_path) == [{name: "my notes"} for name in names[1:]]
    assert contents(tmp_path) == dict.fromkeys(names, "same")


def test_a_manifest_without_hashes_vouches_for_nothing(tmp_path):
    (tmp_path / output.MANIFEST).write_text(json.dumps({"format_version": 1, "files": ["summary.json"]}))
    (tmp_path / "summary.json").write_text("perhaps edited")
    publish(tmp_path, "new", ["summary.json"])
    assert earlier(tmp_path) == [{"summary.json": "perhaps edited"}]


def test_a_users_file_is_never_overwritten(tmp_path):
    publish(tmp_path, "old", ["summary.json"])
    for name in ("report.html", "figures"):
        (tmp_path / name).write_text("mine")
    with pytest.raises(mg.MfgeomError, match=r"report\.html, which mfgeom did not write"):
        output.require_usable(tmp_path)
    with pytest.raises(mg.MfgeomError, match="is a file"):
        output.require_usable(tmp_path / "report.html" / "out")
    publish(tmp_path, "new", ["summary.json", "report.html", "figures/a.png"])
    assert earlier(tmp_path) == [{"summary.json": "old", "report.html": "mine", "figures": "mine"}]


def test_an_unusable_folder_is_refused_before_the_work(cli, tmp_path, monkeypatch):
    output.require_usable(tmp_path / "new" / "out")
    assert not list(tmp_path.iterdir())
    (tmp_path / "link").symlink_to(tmp_path / "gone")

    def refusal(command, out):
        return cli(command, "--model", tmp_path, "--out", out)[2]

    assert "broken link" in refusal("run", tmp_path / "link")
    assert "Nothing can be written" in refusal("run", tmp_path / "new" / ("long" * 99))

    def read_only(*args, **kwargs):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(os, "mkdir", read_only)
    for command in ("run", "sweep"):
        assert "(Read-only file system). Choose another --out" in refusal(command, tmp_path / "out")


def test_two_runs_at_once_both_survive(tmp_path):
    (abandoned := tmp_path / ".mfgeom-staging-killed").mkdir()
    with output.staged(tmp_path) as slow:
        (slow / "summary.json").write_text("slow")
        publish(tmp_path, "quick", ["summary.json"])
    assert (contents(tmp_path), earlier(tmp_path)) == ({"summary.json": "slow"}, [{"summary.json": "quick"}])
    assert not abandoned.exists() and not list(tmp_path.glob(".mfgeom-staging-*"))


def test_racing_runs_never_mix(tmp_path):
    names = ["summary.json", *(f"{number}.nc" for number in range(20))]
    racers = [threading.Thread(target=publish, args=(tmp_path, str(run), names)) for run in range(6)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    found = sorted([contents(tmp_path), *earlier(tmp_path)], key=lambda run: run["summary.json"])
    assert found == [dict.fromkeys(names, str(run)) for run in range(6)]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no umask")
def test_a_real_run_is_repeatable_readable_and_holds_no_path(folder, tmp_path):
    private, out = tmp_path / "private-folder", tmp_path / "out"
    model = shutil.copytree(folder, private / "model")
    pairs = [f"Good thing {number} came,Bad thing {number} came" for number in range(20)]
    (private / "pairs.csv").write_text("\n".join(["My title", "positive,negative", *pairs, pairs[0]]))
    settings = mg.Settings(stimuli=mg.read_stimuli(private / "pairs.csv"), bootstrap=5)
    before = os.umask(0o002)
    try:
        for _ in range(2):
            report = mg.run(model, out, settings=settings)
    finally:
        os.umask(before)
    assert not (out / "earlier").exists()
    assert report.settings["model"] == "model" and "pairs.csv" in " ".join(report.notes)
    for path in out.rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o775 if path.is_dir() else 0o664), path
        assert path.is_dir() or b"private-folder" not in path.read_bytes(), path


@pytest.mark.parametrize(
    ("stored", "shown"),
    [
        ("/home/me/tuned/", "tuned"),
        ("C:\\Users\\me\\tuned", "tuned"),
        ("../tuned", "tuned"),
        ("someone/model + /home/me/lora", "someone/model + lora"),
    ],
)
def test_a_path_in_old_directions_is_not_exported(cli, tmp_path, stored, shown):
    header = {"concepts": ["care"], "layers": [0], "provenance": {"model": stored}}
    save_tensors(tmp_path / "old.safetensors", "directions", {"values": torch.ones(1, 1, 1)}, header)
    assert cli("export", tmp_path / "old.safetensors", tmp_path / "new.safetensors")[0] == 0
    assert load_tensors(tmp_path / "new.safetensors", "directions")[1]["provenance"]["model"] == shown


def test_a_path_in_an_old_result_is_not_passed_on(tmp_path):
    section, old = Section("part", "Part", ""), {"model": "/private-folder/tuned"}
    section.results["kept"] = xr.Dataset({"value": ("layer", [1.0], old)}, attrs=old)
    write(Report("Title", "", [section], {}), tmp_path)
    result = mg.load_result(tmp_path / "kept.nc")
    assert result.attrs["model"] == result["value"].attrs["model"] == "tuned"


@pytest.mark.parametrize("moves", range(7))
def test_a_kill_at_any_point_never_mixes_two_runs(tmp_path, monkeypatch, moves):
    publish(tmp_path, "old", ["summary.json", "a.nc", "z.nc"])
    done, real = [], Path.replace

    def dying(self, target):
        if len(done) == moves:
            raise KeyboardInterrupt
        done.append(real(self, target))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", dying)
        publish(tmp_path, "new", ["summary.json", "a.nc", "y.nc"])
    assert len(set(contents(tmp_path).values())) <= 1 and output.is_complete(tmp_path) == (moves == 0)
    publish(tmp_path, "last", ["summary.json"])
    assert contents(tmp_path) == {"summary.json": "last"} and output.is_complete(tmp_path)
    assert [text for run in earlier(tmp_path) for text in run.values()].count("old") == 3


def test_a_manifest_cannot_reach_outside_its_folder(tmp_path):
    (tmp_path / "out").mkdir()
    (outside := tmp_path / "keep.txt").write_text("mine")
    (tmp_path / "out" / output.MANIFEST).write_text(
        json.dumps({"format_version": 1, "files": ["../keep.txt", str(outside)]})
    )
    publish(tmp_path / "out", "new", ["summary.json"])
    assert outside.read_text() == "mine"
