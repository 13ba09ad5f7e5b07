import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import mfgeom as mg
from mfgeom.core.storage.files import atomic


def test_directions_come_back_whole(dirs, acts, tmp_path):
    for saved in (
        dirs,
        mg.bootstrap(acts.train, mg.mean_diff, 2),
        mg.Directions.from_tensor(torch.ones(1, 1, 2), ["é/<b>"], [7]),
    ):
        saved.save(tmp_path / "dirs.safetensors")
        loaded = mg.Directions.load(tmp_path / "dirs.safetensors")
        assert (loaded.concepts, loaded.layers, loaded.provenance) == (saved.concepts, saved.layers, saved.provenance)
        for name in ("values", "bias", "centre", "norms", "controls", "lengths"):
            torch.testing.assert_close(getattr(loaded, name), getattr(saved, name), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-10]), "truncated"),
        (lambda file: file.write_bytes(b""), "truncated"),
        (lambda file: torch.save({"values": 1}, file), "not an mfgeom directions file"),
        (lambda file: save_file({"values": torch.ones(2)}, file), "not one of mfgeom's directions files"),
        (
            lambda file: file.write_bytes(file.read_bytes().replace(b'"format_version":"3"', b'"format_version":"4"')),
            "newer.*Upgrade",
        ),
        (Path.unlink, "no such file"),
    ],
)
def test_unreadable_directions_are_named(dirs, tmp_path, spoil, message):
    dirs.save(file := tmp_path / "dirs.safetensors")
    spoil(file)
    with pytest.raises(mg.MfgeomError, match=message):
        mg.Directions.load(file)


def test_results_come_back_and_newer_ones_are_refused(dirs, tmp_path):
    mg.save_result(cosines := mg.cosine(dirs), tmp_path / "a.nc")
    loaded = mg.load_result(tmp_path / "a.nc")
    assert loaded["cosine"].equals(cosines) and loaded.attrs["protocol"] == "default"
    loaded.assign_attrs(format_version=2).to_netcdf(tmp_path / "b.nc", engine="h5netcdf")
    with pytest.raises(mg.MfgeomError, match="newer format"):
        mg.load_result(tmp_path / "b.nc")


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (file := tmp_path / "a.txt").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic(file) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert file.read_text() == "old" and list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda acts: mg.Activations.from_tensor(acts.values[:, :5], acts.stimuli), "one row for each of the 480"),
        (lambda acts: mg.Activations.from_tensor(acts.values / 0, acts.stimuli), "Non-finite"),
        (lambda acts: mg.Directions.from_tensor(torch.ones(2, 2, 4), ["a", "a"]), "1 distinct concepts"),
        (lambda acts: acts.at([7]), "Layer 7 is out of range"),
    ],
)
def test_wrong_shapes_are_named(acts, make, message):
    with pytest.raises(mg.MfgeomError, match=message):
        make(acts)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on a file's size")
def test_a_result_that_the_disk_refuses_is_an_error_and_leaves_the_old_file(tmp_path):
    script = """
import resource, sys, numpy, xarray, mfgeom as mg
save = mg.save_result
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
with mg.errors_without_traceback():
    save(xarray.DataArray(numpy.ones((300, 300))), sys.argv[1])
"""
    (file := tmp_path / "result.nc").write_text("old")
    done = subprocess.run([sys.executable, "-B", "-c", script, file], capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "File too large" in done.stderr
    assert file.read_text() == "old" and list(tmp_path.iterdir()) == [file]
