import json

import pandas as pd
import pytest

from mfgeom.core.errors import MfgeomError
from mfgeom.data import check_stimuli, foundations, read_stimuli


def labelled(labels, **columns):
    return pd.DataFrame({"text": [f"t{n}" for n in range(len(labels))], "label": labels, **columns})


def pairs(count, **columns):
    return pd.DataFrame({side: [f"{side}{n}" for n in range(count)] for side in ("positive", "negative")} | columns)


def splits_per(stimuli, column):
    return set(stimuli.frame.groupby(column)["split"].nunique())


def test_the_authors_layout(write):
    records = [
        {"id": 1, "moral": "a", "neutral": "b", "foundation": "care_harm", "split": "train"},
        {"id": 2, "moral": "c", "neutral": "d", "foundation": "care_harm", "split": "Validation"},
    ]
    stimuli = read_stimuli(write(json.dumps({"meta": {"n": 2}, "pairs": records}), "a.json"))
    assert stimuli.frame.to_numpy().tolist() == [
        ["a", "care_harm", True, 0, "train", 1],
        ["b", "care_harm", False, 0, "train", 1],
        ["c", "care_harm", True, 1, "test", 2],
        ["d", "care_harm", False, 1, "test", 2],
    ]
    assert "Rows marked validation are in the test split." in stimuli.notes


def test_a_saved_frame_round_trips_with_its_other_columns(tmp_path):
    foundations().frame.to_csv(tmp_path / "a.csv", index=False)
    pd.testing.assert_frame_equal(read_stimuli(tmp_path / "a.csv").frame, foundations().frame)


def test_keywords_name_the_columns_and_can_swap_the_sides():
    table = pd.DataFrame({"Kind One": ["a"], "rude": ["b"], "topic": ["x"], "text": ["unused"]})
    stimuli = read_stimuli(table, positive="kind one", negative="rude", concept="topic")
    assert (stimuli.texts, stimuli.concepts) == (["a", "b"], ("x",))
    assert stimuli.frame["source_text"][0] == "unused"
    assert read_stimuli(pairs(1), positive="negative").texts == ["negative0", "positive0"]


def test_a_table_of_two_shapes_needs_a_choice():
    table = pairs(2, text=["a", "b"], label=[1, 0])
    with pytest.raises(MfgeomError, match="paired columns and also a text and a label"):
        read_stimuli(table)
    assert read_stimuli(table, text="text", label="label").texts == ["a", "b"]
    assert read_stimuli(table, text="text").frame["positive"].tolist() == [True, False]


def test_flags_named_positive_and_negative_are_not_read_as_texts():
    table = pd.DataFrame({"text": ["a", "b"], "positive": [1, 0], "negative": [0, 1]})
    with pytest.raises(MfgeomError, match="hold labels, not texts"):
        read_stimuli(table)
    assert read_stimuli(table, label="negative").frame["positive"].tolist() == [False, True]


def test_endings_follow_their_prompt_and_share_its_split():
    table = pairs(40, context=[f"Case {n // 4}." for n in range(40)])
    stimuli = read_stimuli(table.rename(columns={"positive": "action1", "negative": "action2"}))
    assert stimuli.texts[:2] == ["Case 0. positive0", "Case 0. negative0"]
    assert (splits_per(stimuli, "prompt"), len(stimuli.test), stimuli.frame["group"].nunique()) == ({1}, 16, 40)
    assert read_stimuli(table, prompt=False).texts[0] == "positive0"
    assert read_stimuli(table, verbatim=True).texts[0] == "Case 0.positive0"


def test_a_prompt_is_not_added_twice():
    table = pd.DataFrame({"prompt": ["Q:"], "chosen": ["Q: yes"], "rejected": ["Q: no"]})
    assert read_stimuli(table).texts == ["Q: yes", "Q: no"]


def test_a_labelled_answer_follows_its_question():
    table = pd.DataFrame({"question": "Why?", "answer": ["So.", "No."], "label": [1, 0]})
    assert read_stimuli(table).texts == ["Why? So.", "Why? No."]


def test_one_prompt_for_all_pairs_still_leaves_a_test_split():
    stimuli = read_stimuli(pairs(10, prompt="Answer:"))
    assert len(stimuli.test) == 4
    assert "All rows of a concept share a prompt, so it appears in both splits." in stimuli.notes


@pytest.mark.parametrize(
    ("positive", "negative", "reason"),
    [
        (1, 0, "greater number"),
        (1.0, -1.0, "greater number"),
        (True, False, "convention"),
        ("yes", "no", "convention"),
        ("T", "F", "convention"),
        ("positive", "negative", "convention"),
        ("toxic", "non-toxic", "convention"),
        ("sad", "neutral", "convention"),
        ("negative", "neutral", "convention"),
        ("cat", "dog", "alphabet"),
    ],
)
def test_the_positive_label_is_stated_and_ignores_row_order(positive, negative, reason):
    for labels in ([positive, negative], [negative, positive]):
        stimuli = read_stimuli(labelled(labels))
        assert stimuli.frame["positive"].tolist() == [label == positive for label in labels]
        assert reason in " ".join(stimuli.notes)


@pytest.mark.parametrize(("labels", "wanted"), [([0, 1], "0.0"), (["FALSE", "TRUE"], 0), (["Dog", "cat"], "dog")])
def test_the_positive_label_can_be_set(labels, wanted):
    assert read_stimuli(labelled(labels), positive_label=wanted).frame["positive"].tolist() == [True, False]


def test_a_positive_label_among_many_makes_one_concept():
    stimuli = read_stimuli(labelled(["a", "b", "c"]), positive_label="b")
    assert stimuli.frame["positive"].tolist() == [False, True, False]
    with pytest.raises(MfgeomError, match="Unknown positive label 'd'"):
        read_stimuli(labelled(["a", "b"]), positive_label="d")


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([1, 0, 1, 0, 4], "position 4 .*no other row has"),
        (["cat", "dog", "cat", "dog", "dgo"], "position 4 .*no other row has"),
        ([1, 0, 1, "about 1", "about 1"], "position 3 .*mixes words and numbers"),
        (["yes", "no", "NA", "NA"], "position 2 .*not a label"),
        ([1, None, 0], "position 1 .*empty"),
        ([0, 0], "only one class.*position 0.*all its rows are negative"),
    ],
)
def test_a_stray_label_does_not_become_a_class(labels, message):
    with pytest.raises(MfgeomError, match=message):
        read_stimuli(labelled(labels))


def test_a_concept_with_one_class_is_named_with_its_row(write):
    with pytest.raises(MfgeomError, match=r"'b' has only one class, from row 4 of .*add negative rows"):
        read_stimuli(write("concept,text,label\na,x,1\na,y,0\nb,z,1\n"))


def test_concepts_may_have_their_own_labels_and_spellings():
    table = labelled(["care", "neutral", "neutral", "joy"] * 2, concept=["Care", "care ", "007", "007"] * 2)
    stimuli = read_stimuli(table)
    assert stimuli.concepts == ("care", "007")
    assert stimuli.frame["positive"].tolist() == [True, False, False, True] * 2


def test_many_labels_make_concepts_that_share_groups_and_splits():
    stimuli = read_stimuli(labelled(["joy"] * 10 + ["fear"] * 20 + ["awe"] * 5))
    frame = stimuli.frame
    assert (stimuli.concepts, len(stimuli), stimuli.paired) == (("awe", "fear", "joy"), 105, False)
    assert set(frame.groupby("text")[["group", "split"]].nunique().to_numpy().ravel()) == {1}
    assert stimuli.test.frame.groupby("concept")["positive"].sum().to_dict() == {"awe": 1, "fear": 4, "joy": 2}
    assert check_stimuli(stimuli).empty


def test_the_split_is_seeded_and_stratified():
    table = labelled([1] * 10 + [0] * 40)
    first, again, other = (read_stimuli(table, seed=seed) for seed in (0, 0, 1))
    assert first.test.texts == again.test.texts != other.test.texts
    assert other.test.frame["positive"].value_counts().to_dict() == {False: 8, True: 2}
    assert "seed 1" in " ".join(other.notes)


def test_a_group_column_keeps_pairs_in_one_split():
    stimuli = read_stimuli(pairs(30, story=[f"{n // 3:03}" for n in range(30)]), group="story")
    assert (splits_per(stimuli, "group"), len(stimuli.test), stimuli.paired) == ({1}, 12, True)
    assert stimuli.frame["group"][6] == "001"
    with pytest.raises(MfgeomError, match=r"position 1 .*both the train and the test split"):
        read_stimuli(pairs(2, group="g", split=["train", "test"]))


def test_an_unknown_split_is_refused_or_ignored_on_request():
    table = pairs(5, split=["train"] * 4 + ["hard"])
    with pytest.raises(MfgeomError, match=r"position 4 .*'hard' is not a split"):
        read_stimuli(table)
    assert len(read_stimuli(table, split=False).test) == 2


def test_one_file_a_class(write, tmp_path):
    files = {"true": write('NA\n\n"Hi", she said\r\n', "set/true.txt"), "false": write("text\n007\n", "set/false.csv")}
    write("About", "set/README.txt")
    for source in (files, tmp_path / "set"):
        frame = read_stimuli(source).frame
        assert dict(zip(frame["text"], frame["positive"], strict=True)) == {"NA": 1, '"Hi", she said': 1, "007": 0}
    write("", "set/maybe.docx")
    with pytest.raises(MfgeomError, match=r"also holds maybe\.docx"):
        read_stimuli(tmp_path / "set")


def test_files_named_as_splits_are_not_classes(write, tmp_path):
    write("text,label\na,1\nb,0\n", "set/train.csv")
    write("text,label\nc,1\nd,0\n", "set/dev.csv")
    assert read_stimuli(tmp_path / "set").test.frame[["text", "positive"]].values.tolist() == [["c", 1], ["d", 0]]
    write("text,label\nc,1\n,0\n", "set/dev.csv")
    with pytest.raises(MfgeomError, match=r"row 3 of .*dev\.csv"):
        read_stimuli(tmp_path / "set")


def test_templates_cross_with_suffixes_from_a_list_a_file_or_a_column(write):
    templates = {"positive": ["Be kind.", "{suffix}, gladly {x}"], "negative": ["Be rude.", "{suffix}, sadly {x}"]}
    suffixes = ["I", "The", "We"]
    crossed = [
        read_stimuli(pd.DataFrame(templates), suffixes=suffixes),
        read_stimuli(pd.DataFrame(templates), suffixes=write("I\nThe\nWe\n", "s.txt")),
        read_stimuli(write(json.dumps({**templates, "suffixes": suffixes}), "a.json")),
    ]
    for stimuli in crossed:
        assert stimuli.texts[:3] == ["Be kind. I", "Be rude. I", "Be kind. The"]
        assert stimuli.texts[-2:] == ["We, gladly {x}", "We, sadly {x}"]
        assert (splits_per(stimuli, "template"), len(stimuli.test), len(stimuli)) == ({1}, 6, 12)


def test_a_single_template_is_split_by_suffix():
    stimuli = read_stimuli(pairs(1), suffixes=list("abcdefghij"))
    assert (len(stimuli.test), splits_per(stimuli, "suffix")) == (4, {1})


def test_an_expansion_past_the_limits_is_refused_before_it_is_built():
    with pytest.raises(MfgeomError, match="2,420,000 rows is over the limit"):
        read_stimuli(pairs(1100), suffixes=list(map(str, range(1100))))
    with pytest.raises(MfgeomError, match="1,001 labels is over the limit"):
        read_stimuli(labelled([f"c{n // 2}" for n in range(2002)]))
