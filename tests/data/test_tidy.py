import numpy as np
import pandas as pd
import pytest
import xarray as xr

from mfgeom.data.exchange.tidy import export_csv


@pytest.fixture
def lines(tmp_path):
    def lines(result):
        export_csv(result, tmp_path / "out.csv")
        return (tmp_path / "out.csv").read_text("utf-8-sig").splitlines()

    return lines


def test_an_array_is_one_row_a_value_with_names_as_text_and_numbers_as_numbers(lines):
    array = xr.DataArray([[-0.1, np.nan]], {"dose": [-1], "concept": ["=1+1", "é,"]}, name="effect")
    assert lines(array) == ["dose,concept,effect", "-1,'=1+1,-0.1", '-1,"é,",']
    assert lines(array[0, 0].rename(None)) == ["dose,concept,value", "-1,'=1+1,-0.1"]


def test_variables_with_the_same_dimensions_are_columns(lines):
    result = xr.Dataset({"p": ("layer", [0.1]), "ok": ("layer", [True])}, {"layer": [3]})
    assert lines(result) == ["layer,p,ok", "3,0.1,True"]


def test_variables_with_other_dimensions_are_not_broadcast(lines):
    result = xr.Dataset({"p": ("layer", [-0.5, 1]), "verdict": ("draw", ["-x"]), "n": 7}, {"layer": [3, 4]})
    assert lines(result) == ["variable,layer,draw,value", "p,3,,-0.5", "p,4,,1.0", "verdict,,0,'-x", "n,,,7"]
    wide = xr.Dataset({name: (f"{name}_axis", np.zeros(1000)) for name in "abcd"})
    assert len(lines(wide)) == 4001


def test_a_frame_keeps_a_meaningful_index_and_its_header_is_inert(lines):
    frame = pd.DataFrame({"@a": ["+b", -2]}, pd.Index(["x", "y"], name="concept"))
    assert lines(frame) == ["concept,'@a", "x,'+b", "y,-2"]
    assert lines(frame.reset_index(drop=True)) == ["'@a", "'+b", "-2"]
