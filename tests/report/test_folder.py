import json
from pathlib import Path

import pytest

import mfgeom as mg
from mfgeom.report import folder as output


def publish(out, run, names):
    with output.staged(out) as staging:
        for name in names:
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_text(run)


def contents(out):
    return {name: (out / name).read_text() for name in output.files_in(out) if not name.startswith(".")}


def test_a_new_run_replaces_the_old_one_and_leaves_the_users_files(tmp_path):
    publish(tmp_path, "old", ["summary.json", "a.nc", "figures/a.png"])
    (tmp_path / "figures" / "mine.png").write_text("mine")
    publish(tmp_path, "new", ["summary.json", "b.nc"])
    assert contents(tmp_path) == {"summary.json": "new", "b.nc": "new", "figures/mine.png": "mine"}


def test_a_users_file_is_never_overwritten(tmp_path):
    publish(tmp_path, "old", ["summary.json"])
    (tmp_path / "report.html").write_text("mine")
    for attempt in (
        lambda: output.require_usable(tmp_path),
        lambda: publish(tmp_path, "new", ["summary.json", "report.html"]),
    ):
        with pytest.raises(mg.MfgeomError, match=r"report\.html, which mfgeom did not write"):
            attempt()
    assert contents(tmp_path) == {"summary.json": "old", "report.html": "mine"}
    with pytest.raises(mg.MfgeomError, match="is a file"):
        output.require_usable(tmp_path / "report.html" / "out")


@pytest.mark.parametrize("moves", range(4))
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
    assert len(set(contents(tmp_path).values())) <= 1 and not output.is_complete(tmp_path)
    publish(tmp_path, "last", ["summary.json"])
    assert contents(tmp_path) == {"summary.json": "last"} and output.is_complete(tmp_path)


def test_a_manifest_cannot_reach_outside_its_folder(tmp_path):
    (tmp_path / "out").mkdir()
    (outside := tmp_path / "keep.txt").write_text("mine")
    (tmp_path / "out" / output.MANIFEST).write_text(
        json.dumps({"format_version": 1, "files": ["../keep.txt", str(outside)]})
    )
    publish(tmp_path / "out", "new", ["summary.json"])
    assert outside.read_text() == "mine"
