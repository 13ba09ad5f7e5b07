"""Files as people save them give the clean file's result, or a message that names the row."""

import json
import unicodedata

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mfgeom.core.errors import MfgeomError
from mfgeom.core.stimuli import COLUMNS, Stimuli
from mfgeom.data import read_stimuli

TEXTS = ["Water boils, then cools.", "The café is on the Moon.", 'The "sun" is hot.', "NA", "007", "None", "猫 👩‍🎨"]
LABELS = [1, 0, 1, 0, 1, 0, 1]
FRAME = pd.DataFrame({"text": TEXTS, "label": LABELS})
CSV = FRAME.to_csv(index=False, lineterminator="\n")
JSONL = FRAME.to_json(orient="records", lines=True, force_ascii=False)
RECORDS = FRAME.to_dict("records")

WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    "json": lambda frame, path: frame.to_json(path, orient="records"),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True, force_ascii=False),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
}


def assert_clean(stimuli):
    assert stimuli.texts == TEXTS
    assert stimuli.frame["positive"].tolist() == LABELS
    assert stimuli.data_hash == read_stimuli(FRAME).data_hash


def workbook(path, **sheets):
    with pd.ExcelWriter(path) as writer:
        for title, rows in sheets.items():
            pd.DataFrame([dict(enumerate(row)) for row in rows]).to_excel(
                writer, sheet_name=title, header=False, index=False
            )
    return path


@pytest.mark.parametrize("extension", WRITERS)
def test_every_format_gives_the_same_stimuli(tmp_path, extension):
    WRITERS[extension](FRAME, tmp_path / f"data.{extension}")
    assert_clean(read_stimuli((tmp_path / f"data.{extension}").rename(tmp_path / f"Ü.{extension.upper()}")))


CSV_VARIANTS = {
    "bom": CSV.encode("utf-8-sig"),
    "utf-16": CSV.encode("utf-16"),
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "semicolons": FRAME.to_csv(index=False, sep=";"),
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "pipes": FRAME.to_csv(index=False, sep="|"),
    "all quoted": FRAME.to_csv(index=False, quoting=1),
    "pandas index": FRAME.to_csv(),
    "header case and spaces": CSV.replace("text,label", " Text ,LABEL "),
    "space after separator": CSV.replace(",label", ", label").replace(",0", ", 0"),
    "title": 'My "best" data, v2\n\n' + FRAME.to_csv(index=False, sep=";"),
    "title without a gap": "My data,\n" + CSV,
    "sep line": "sep=,\n" + CSV,
    "empty rows": CSV.replace("NA,", "\n  \n,\nNA,") + ",\n\n",
    "trailing separator": CSV.replace("\n", ",\n"),
    "trailing separator below the header": CSV.replace("0\n", "0,\n").replace("1\n", "1,\n"),
    "decomposed accents": unicodedata.normalize("NFD", CSV),
    "no-break and outer spaces": CSV.replace("The café", " The\xa0café").replace("Moon.", "Moon. "),
    "labels in many spellings": FRAME.assign(label=["1.0", "0E+00", "TRUE", "no", " Yes", "false", "１"]).to_csv(),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_a_csv_variant_matches_the_clean_file(write, variant):
    assert_clean(read_stimuli(write(CSV_VARIANTS[variant])))


@pytest.mark.parametrize("name", ["data.json", "data.jsonl"])
@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + JSONL.replace("\n", "\r\n \r\n"),
        json.dumps(RECORDS, indent=1),
        json.dumps({"version": 2, "data": RECORDS}),
        json.dumps(FRAME.to_dict("list")),
        FRAME.to_json(),
    ],
)
def test_a_json_variant_matches_the_clean_file(write, content, name):
    assert_clean(read_stimuli(write(content, name)))


def test_a_workbook_may_have_notes_a_title_an_offset_and_mixed_cells(tmp_path):
    rows = [[None, text, "１" if text == "007" else label] for text, label in zip(TEXTS, LABELS, strict=True)]
    top = [["Title"], [], [None, "Text", "Label"]]
    stimuli = read_stimuli(workbook(tmp_path / "a.xlsx", notes=[["Read me"]], data=top + rows))
    assert_clean(stimuli)
    assert "sheet 'data'" in " ".join(stimuli.notes)


def test_two_sheets_of_data_need_a_choice(tmp_path):
    rows = [["positive", "negative"], ["a", "b"]]
    path = workbook(tmp_path / "a.xlsx", old=rows, new=[rows[0], ["c", "d"]])
    with pytest.raises(MfgeomError, match="several sheets: old, new"):
        read_stimuli(path)
    assert read_stimuli(path, sheet="new").texts == ["c", "d"]


@pytest.mark.parametrize(("label", "problem"), [("#N/A", "spreadsheet error"), (None, "empty"), ("n/a", "not a label")])
def test_a_bad_cell_in_a_workbook_is_named_by_its_row(tmp_path, label, problem):
    rows = [[], ["text", "label"], ["a", 1], ["b", 0], ["c", label]]
    with pytest.raises(MfgeomError, match=f"row 5 of .*{problem}"):
        read_stimuli(workbook(tmp_path / "a.xlsx", data=rows))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "Title\n\ntext,label\na,1\n\n ,0\n", "row 6 of .*'text' cell is empty"),
        ("a.csv", "positive,negative\na,b\nc\n", "row 3 of .*'negative' cell is empty"),
        ("a.csv", "positive,negative\na,b\nc, then d,e\n", "Row 3 of .* has 3 cells"),
        ("a.csv", "positive,negative,note\na,b,\nc, then d,e,\n", "Row 3 of .* has 4 cells"),
        ("a.csv", "positive,negative,\na,b,\nc, then d,e\n", "Row 3 of .* has 3 cells"),
        ("a.csv", 'text,label\na,1\n"b,0\nc,1\n', "row 3 of .*malformed"),
        ("a.csv", "positive,negative\na,b\npositive,negative\n", "row 3 of .*copy of the header"),
        ("a.csv", "a,b\npositive,negative\nc,d\n", "Row 1 of .*above the header"),
        ("a.csv", "text,label,Label\na,1,0\nb,0,1\n", "more than one column named 'label'"),
        ("a.csv", "text,label\n#NAME?,1\nb,0\n", "row 2 of .*spreadsheet error"),
        ("a.csv", "My data\nwords,label\na,1\n", "missing a text column.*'words', 'label'"),
        ("a.csv", "concept,positive\na,b\n", "missing a negative column"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "", "is empty"),
        ("a.csv", "text,label\na,1\ncafé,0\n".encode("cp1252"), "Line 3 of .* not UTF-8.*cp1252"),
        ("a.jsonl", '{"text": "a", "label": 1}\n\n{"label": 0}\n', "line 3 of .*'text' cell is empty"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b",}\n', "Line 2 of .* not valid JSON"),
        ("a.jsonl", '{"text": "a", "label": 1, "label": 0}\n', "repeats one of its keys"),
        ("a.json", '[{"text": ["a"], "label": 1}]', "record 1 of .*not text"),
        ("a.json", '[{"text": "a\\ud83d", "label": 1}]', "record 1 of .*half of a character"),
        ("a.json", "[[1, 2]]", "record 1 is .*not an object"),
        ("a.json", '{"a": [{"text": "x"}], "b": [{"text": "y"}]}', "several lists of records: a, b"),
        ("a.json", "{}", "is empty"),
        ("a.xlsx", "text,label\n", "not an xlsx file"),
        ("a.parquet", "PAR1", "not a Parquet file"),
        ("a.pkl", "", "not in a known format"),
    ],
)
def test_a_faulty_file_is_refused_with_its_row(write, name, content, message):
    with pytest.raises(MfgeomError, match=message):
        read_stimuli(write(content, name))


def test_a_missing_file_or_column_is_named(tmp_path):
    with pytest.raises(MfgeomError, match=r"absent\.csv was not found"):
        read_stimuli(tmp_path / "absent.csv")
    with pytest.raises(MfgeomError, match=r"Unknown column 'lable'\. Did you mean 'label'"):
        read_stimuli(FRAME, label="lable")


def test_a_code_page_is_read_when_named(write):
    path = write("positive;negative\nкот;пёс\n".encode("cp1251"))
    assert read_stimuli(path, encoding="cp1251").texts == ["кот", "пёс"]


def test_everything_skipped_or_changed_is_noted(write):
    path = write('Title\ntext,label\n a,1\n\n"b\nc",0\nd\0,0\n')
    stimuli = read_stimuli(path)
    assert stimuli.texts == ["a", "b\nc", "d\0"]
    notes = " ".join(stimuli.notes)
    for part in ("'Title'", "1 empty row (first: row 4", "Tidied", "line breaks", "control"):
        assert part in notes
    assert read_stimuli(path, verbatim=True).texts[0] == " a"


@pytest.mark.parametrize("extension", WRITERS)
def test_input_past_the_limits_is_refused(tmp_path, monkeypatch, extension):
    path = tmp_path / f"data.{extension}"
    WRITERS[extension](FRAME, path)
    monkeypatch.setattr("mfgeom.data.tables.table.MAX_ROWS", 6)
    with pytest.raises(MfgeomError, match="7 rows is over the limit of 6"):
        read_stimuli(path)
    monkeypatch.setattr("mfgeom.data.tables.sources.MAX_FILE_BYTES", 10)
    with pytest.raises(MfgeomError, match=r"bytes in .* over the limit of 10"):
        read_stimuli(path)


def test_a_dataset_keeps_its_label_names_and_splits():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["pos", "neg"]))
    train, held = (datasets.Dataset.from_dict({"text": list(t), "label": [0, 1]}, features) for t in ("ab", "cd"))
    frame = read_stimuli(datasets.DatasetDict(train=train, validation=held)).frame
    assert frame["positive"].tolist() == [True, False, True, False]
    assert frame["split"].tolist() == ["train", "train", "test", "test"]


_TEXT = st.one_of(
    st.sampled_from(["NA", "null", "007", "1.0", "TRUE", "a,b;c\td", '"', "text", " a ", "a\u2028b\x85c"]),
    st.text(st.characters(exclude_categories=["Cs", "Cc", "Cn"], include_characters='\n\t",'), min_size=1, max_size=9),
).filter(lambda text: text.strip() and not text.startswith("="))


@pytest.mark.parametrize("extension", WRITERS)
@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(pairs=st.lists(st.tuples(_TEXT, _TEXT, _TEXT), min_size=1, max_size=6))
def test_our_own_layout_round_trips(tmp_path_factory, extension, pairs):
    rows = [
        {"text": text, "concept": concept, "positive": side == 0, "group": group}
        for group, (concept, *texts) in enumerate(pairs)
        for side, text in enumerate(texts)
    ]
    stimuli = Stimuli(pd.DataFrame(rows))
    path = tmp_path_factory.mktemp("trip") / f"data.{extension}"
    WRITERS[extension](stimuli.frame, path)
    again = read_stimuli(path, verbatim=True).frame
    assert again[COLUMNS].to_numpy().tolist() == stimuli.frame.to_numpy().tolist()
