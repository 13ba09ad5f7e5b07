"""The rows here are made up; the real vignettes are not ours to bundle."""

import pandas as pd
import pytest

from mfgeom.core.errors import MfgeomError
from mfgeom.data import FOUNDATIONS, is_vignettes, neutrals, read_vignettes

CARE = ["Care (e)", "Care (p, a)", "Care (p, h)"]


@pytest.fixture
def table():
    rates = dict.fromkeys([name.title() for name in FOUNDATIONS], "1 %")
    rows = [{"Scenario": "norm", "Foundation": "Social Norms", **rates, "Care": "99 %"}]
    for name in FOUNDATIONS:
        for n, rate in enumerate([9, 83, 100, 83]):
            label = CARE[n % 3] if name == "care" else name.title()
            rows.append({"Scenario": f"{name} {n}", "Foundation": label, **rates, name.title(): f"{rate} %"})
    return pd.DataFrame(rows).assign(**{"Not Wrong": "0 %", "Wrong": 3.1})


@pytest.mark.parametrize("extension", ["csv", "xlsx"])
def test_the_top_vignettes_face_disjoint_neutrals(table, tmp_path, extension):
    path = tmp_path / f"vignettes.{extension}"
    if extension == "csv":
        table.to_csv(path, index=False)
    else:
        table.replace({"83 %": 0.83, "100 %": 1}).to_excel(path, index=False)
    assert is_vignettes(path)
    stimuli = read_vignettes(path, top=2)
    frame = stimuli.frame
    assert (stimuli.concepts, stimuli.paired, set(frame["split"])) == (FOUNDATIONS, False, {"train"})
    assert frame["text"][frame["positive"]].tolist() == [f"{name} {n}" for name in FOUNDATIONS for n in (2, 1)]
    negatives = frame[~frame["positive"]]
    assert sorted(negatives["text"]) == sorted(neutrals("scene"))
    assert set(negatives["concept"].value_counts()) == {20}


@pytest.mark.parametrize(
    ("change", "top", "message"),
    [
        ({"9 %": "many"}, 2, "row 3 .*'many' is not a rate"),
        ({"Loyalty": "Loyality"}, 2, "row 15 .*not a foundation"),
        ({}, 5, "4 care vignettes, not 5"),
    ],
)
def test_a_faulty_file_is_refused(table, write, change, top, message):
    with pytest.raises(MfgeomError, match=message):
        read_vignettes(write(table.replace(change).to_csv(index=False)), top)


def test_other_files_are_not_vignettes(write, tmp_path):
    path = write("scenario,label\na,1\n")
    assert not any(map(is_vignettes, [path, tmp_path, tmp_path / "absent.csv"]))
    with pytest.raises(MfgeomError, match="lacks the column for `foundation`"):
        read_vignettes(path)
