from dataclasses import replace

import numpy as np
import pytest
import torch

from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError
from mfgeom.core.provenance import Provenance
from mfgeom.data.exchange.gguf import export_gguf, import_gguf
from mfgeom.data.exchange.npz import export_npz, import_npz


@pytest.fixture
def gguf():
    return pytest.importorskip("gguf")


@pytest.fixture
def dirs():
    values = torch.randn(12, 2, 8, generator=torch.Generator().manual_seed(0))
    made = Directions.from_tensor(values, ["care", "a/b_layer2"])
    return replace(made, norms=torch.arange(1.0, 13), provenance=Provenance(model="tiny", site="resid_post"))


def write_gguf(gguf, path, tensors):
    writer = gguf.GGUFWriter(path, "controlvector")
    for name, values in tensors.items():
        writer.add_tensor(name, np.array(values, dtype=np.float32))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return path


@pytest.mark.parametrize(("scale", "length"), [("relative", -0.5 * 4), ("raw", -0.5)])
def test_the_dose_is_baked_in(gguf, dirs, tmp_path, scale, length):
    export_gguf(dirs, "care", tmp_path / "v.gguf", dose=-0.5, layers=[3], scale=scale)
    reader = gguf.GGUFReader(tmp_path / "v.gguf")
    (tensor,) = reader.tensors
    assert (tensor.name, tensor.data.dtype) == ("direction.3", np.float32)
    np.testing.assert_allclose(tensor.data, length * dirs.values[3, 0], rtol=1e-6)
    fields = ["general.architecture", "controlvector.model_hint", "controlvector.layer_count"]
    assert [reader.fields[name].contents() for name in fields] == ["controlvector", "tiny", 1]


def test_a_relative_dose_of_one_reproduces_an_imported_file(gguf, dirs, tmp_path):
    export_gguf(dirs, "care", tmp_path / "v.gguf", dose=0.25)
    back = import_gguf(tmp_path / "v.gguf")
    assert (back.concepts, back.layers, back.provenance.model) == (("care",), tuple(range(1, 12)), "tiny")
    torch.testing.assert_close(back.values[:, 0], dirs.values[1:, 0])
    torch.testing.assert_close(back.norms, 0.25 * dirs.norms[1:])


def test_import_takes_layer_zero_an_offset_and_zero_vectors(gguf, tmp_path):
    path = write_gguf(
        gguf, tmp_path / "happy.gguf", {"direction.2": [0, 2], "direction.0": [3, 4], "direction.1": [0, 0]}
    )
    found = import_gguf(path)
    assert (found.concepts, found.layers, found.norms.tolist()) == (("happy",), (0, 2), [5, 2])
    moved = import_gguf(path, concept="joy", layer_offset=1)
    assert (moved.concepts, moved.layers) == (("joy",), (1, 3))
    with pytest.raises(MfgeomError, match="below layer 0"):
        import_gguf(path, layer_offset=-1)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"layers": [0, 1]}, "layer 0"),
        ({}, {"layers": [12]}, "out of range"),
        ({}, {"dose": float("nan")}, "non-finite"),
        ({}, {"scale": "rms"}, "Unknown dose scale"),
        ({"norms": None}, {}, "no norms"),
        ({"provenance": Provenance(site="mlp_out")}, {}, "site mlp_out"),
        ({"provenance": Provenance(weights="processed")}, {}, "processed weights"),
        ({"values": torch.full((12, 2, 8), torch.nan)}, {}, "'care' at layer 1 is zero or non-finite"),
        ({"values": torch.ones(3, 12, 2, 8), "lengths": None}, {}, "draw"),
    ],
)
def test_what_llama_cpp_would_misapply_is_not_exported(dirs, tmp_path, change, options, message):
    with pytest.raises(MfgeomError, match=message):
        export_gguf(replace(dirs, **change), "care", tmp_path / "v.gguf", **{"dose": 1.0, **options})
    assert not list(tmp_path.iterdir())


def test_a_model_is_not_a_control_vector(gguf, tmp_path):
    with pytest.raises(MfgeomError, match=r"not a control vector: it holds output\.weight"):
        import_gguf(write_gguf(gguf, tmp_path / "m.gguf", {"output.weight": [1, 2]}))


@pytest.mark.parametrize("kind", ["gguf", "npz"])
def test_a_file_cut_anywhere_is_refused(gguf, dirs, tmp_path, kind):
    path = tmp_path / "v"
    export_gguf(dirs, "care", path, dose=1.0, layers=[1, 2]) if kind == "gguf" else export_npz(dirs, path)
    whole = path.read_bytes()
    for length in range(0, len(whole), len(whole) // 97):
        path.write_bytes(whole[:length])
        with pytest.raises(MfgeomError, match="truncated"):
            (import_gguf if kind == "gguf" else import_npz)(path)


def test_npz_round_trips_in_deepsteers_layout(dirs, tmp_path):
    export_npz(dirs, tmp_path / "d.npz")
    with np.load(tmp_path / "d.npz") as archive:
        np.testing.assert_array_equal(archive["care_layer10"], dirs.values[10, 0])
    back = import_npz(tmp_path / "d.npz")
    assert (back.concepts, back.layers) == (dirs.concepts, dirs.layers)
    torch.testing.assert_close(back.values, dirs.values)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"weights": np.ones(2)}, "holds no directions, only: weights"),
        ({"a_layer0": np.array([{}], dtype=object)}, "plain arrays"),
        ({"a_layer0": np.ones(2), "b_layer1": np.ones(2)}, "no direction for 'b' at layer 0"),
        ({"a_layer0": np.ones(2), "a_layer1": np.ones(3)}, "one width"),
        ({"a_layer0": np.zeros(2)}, "zero or non-finite"),
    ],
)
def test_a_foreign_npz_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(MfgeomError, match=message):
        import_npz(tmp_path / "d.npz")


def test_any_concept_name_round_trips(tmp_path):
    names = ["../up", "<script>", "$x^$", "=1", "é"]
    export_npz(Directions.from_tensor(torch.ones(1, 5, 2), names), tmp_path / "d.npz")
    assert import_npz(tmp_path / "d.npz").concepts == tuple(names)
    assert [path.name for path in tmp_path.iterdir()] == ["d.npz"]
    with pytest.raises(MfgeomError, match="Rename it"):
        export_npz(Directions.from_tensor(torch.ones(1, 1, 2), ["a\0b"]), tmp_path / "d.npz")
