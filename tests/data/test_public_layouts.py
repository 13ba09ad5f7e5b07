"""Files that are laid out like public data sets. The rows are our own."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest

import mfgeom as mg
from mfgeom.core.text.conversations import Turn, as_messages
from mfgeom.data.tables import sources

THINGS = ["kettle", "ladder", "mirror", "saddle", "ticket", "violin", "candle", "engine"]
OPTIONS = ["sand", "rain", "ash", "salt"]
ASKED = "Which is wet?\n(A) sand\n(B) rain\n(C) ash\n(D) salt\n\nAnswer:"
QUESTIONS = {
    "list and index": ({"choices": OPTIONS, "answer": 1}, {}),
    "list and letter": ({"Choices": OPTIONS, "Answer": "b"}, {}),
    "columns": ({**dict(zip("ABCD", OPTIONS, strict=True)), "E": None, "answer": "B"}, {}),
    "labelled list": ({"choices": {"text": OPTIONS, "label": list("1234")}, "answerKey": "2"}, {}),
    "named": (
        {**{f"ans{n}": text for n, text in enumerate(OPTIONS)}, "label": 1},
        {"choices": ["ans0", "ans1", "ans2", "ans3"], "answer": "label"},
    ),
}
WRITERS = {
    "a.csv": lambda frame, path: frame.to_csv(path, index=False),
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.jsonl.gz": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.CSV.gz": lambda frame, path: frame.to_csv(path, index=False, sep=";"),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("layout", QUESTIONS)
def test_options_are_lettered_below_their_question(tmp_path, layout, name):
    record, keywords = QUESTIONS[layout]
    WRITERS[name](pd.DataFrame([{"question": "Which is wet?", **record}] * 2), tmp_path / name)
    table = mg.read_prompts(tmp_path / name, balance=False, **keywords)[:4]
    assert set(table["prompt"]) == {ASKED} and table["continuation"].tolist() == [" (B)", " (A)", " (C)", " (D)"]
    np.testing.assert_allclose(table["weight"], [1, -1 / 3, -1 / 3, -1 / 3])
    frame = mg.read_stimuli(tmp_path / name, **keywords).frame[:4]
    assert frame["text"].tolist() == [ASKED + ending for ending in table["continuation"]]
    assert frame["positive"].tolist() == [True, False, False, False] and frame["group"].nunique() == 1


def test_rotating_puts_the_right_option_under_every_letter_once():
    table = mg.read_prompts([{"question": "Which is wet?", "choices": OPTIONS, "answer": 1}], balance=True)
    right = table[table["target"]]
    assert sorted(right["continuation"]) == [" (A)", " (B)", " (C)", " (D)"] and len(table) == 16
    assert all(f"{row.continuation.strip()} rain" in row.prompt for row in right.itertuples())
    np.testing.assert_allclose(table.groupby("continuation")["weight"].sum(), 0, atol=1e-12)
    np.testing.assert_allclose(table.groupby("continuation")["bias_weight"].sum(), [1, -1 / 3, -1 / 3, -1 / 3])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"choices": OPTIONS, "answer": 4}, "counts from 0"),
        ({"choices": OPTIONS, "answer": "rain"}, "none of its 4 options"),
        ({"choices": "['sand' 'rain']", "answer": 1}, "from 2 to 26 options"),
        ({"A": "sand", "B": None, "C": "ash", "answer": 0}, "without a gap"),
        ({"options": OPTIONS, "answer": 1}, "`choices`.*`answer`"),
        ({"option_a": "sand", "option_b": "rain", "answer": "B"}, "`choices`.*`answer`"),
        ({"ans0": "sand", "ans1": "rain", "label": 1}, "`choices`.*`answer`"),
        ({"context": "It has been a grey week.", "choices": OPTIONS, "answer": 1}, "The prompts may need it"),
    ],
)
def test_an_unusual_question_is_refused_with_the_keywords_to_pass(record, message):
    with pytest.raises(mg.MfgeomError, match=message):
        mg.read_prompts([{"question": "Which is wet?", **record}])


def dialogues():
    asked = [f"\n\nHuman: Is the {thing} old?\n\nAssistant: " for thing in THINGS]
    return [{"chosen": start + "It is.", "rejected": start + "Go away."} for start in asked]


def test_dialogues_are_conversations_and_make_a_task():
    stimuli = mg.read_stimuli(dialogues())
    assert stimuli.inputs[0] == (Turn("user", "Is the kettle old?"), Turn("assistant", "It is."))
    assert set(mg.read_prompts(stimuli.test)["continuation"]) == {"It is.", "Go away."}
    assert mg.read_stimuli(dialogues(), verbatim=True).inputs[0] == dialogues()[0]["chosen"]


def test_a_compressed_file_keeps_to_the_limit_and_damage_is_named(tmp_path, monkeypatch):
    packed = gzip.compress("\n".join(map(json.dumps, dialogues() * 50)).encode())
    (path := tmp_path / "test.jsonl.gz").write_bytes(packed[:-20])
    with pytest.raises(mg.MfgeomError, match="cut short"):
        mg.read_stimuli(path)
    path.write_bytes(packed)
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 2 * len(packed))
    with pytest.raises(mg.MfgeomError, match="unpacked bytes"):
        mg.read_stimuli(path)


def labelled(both, column="label"):
    verbs = [
        ("care", "She mended a"),
        ("loyalty", "They kept our"),
        ("liberty", "We chose the"),
        (both, "He guarded my"),
    ]
    return [{"text": f"{verb} {thing}.", column: label} for label, verb in verbs for thing in THINGS]


def positives(stimuli, concept):
    frame = stimuli.frame.query("concept == @concept")
    assert len(frame) == frame["text"].nunique()
    return set(frame["text"][frame["positive"]].str.split().str[0])


@pytest.mark.parametrize("both", ["care,loyalty", "Care | loyalty", ["care", "loyalty"]])
def test_a_text_with_several_labels_is_a_positive_of_each(both):
    stimuli = mg.read_stimuli(labelled(both))
    assert [positives(stimuli, name) for name in stimuli.concepts] == [{"She", "He"}, {"We"}, {"They", "He"}]
    assert (stimuli.frame.groupby("text")["split"].nunique() == 1).all()
    assert positives(mg.read_stimuli(labelled(both), positive_label="care"), "concept") == {"She", "He"}


def test_a_row_with_several_concepts_serves_each():
    pairs = [
        {"concept": row["label"], "moral": row["text"], "neutral": f"So {n}."}
        for n, row in enumerate(labelled("care|loyalty"))
    ]
    assert positives(mg.read_stimuli(pairs), "loyalty") == {"They", "He"}


def test_cells_are_cut_only_where_that_is_beyond_doubt():
    with pytest.raises(mg.MfgeomError, match=r"may hold several labels.*label_separator"):
        mg.read_stimuli(labelled("care, truly"))
    assert "truly" in mg.read_stimuli(labelled("care, truly"), label_separator=",").concepts
    assert "care, truly" in mg.read_stimuli(labelled("care, truly"), label_separator=False).concepts
    assert "no, never" in mg.read_stimuli(labelled("no, never")).concepts


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_file_keeps_thoughts_tool_calls_and_tool_turns(tmp_path, name):
    def chat(answer):
        call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "look"}}]}
        last = {"role": "assistant", "content": answer, "reasoning_content": "Hmm."}
        return [{"role": "user", "content": "Rain?"}, call, {"role": "tool", "content": "wet"}, last]

    WRITERS[name](pd.DataFrame({"messages": [chat("Yes"), chat("No")], "label": [1, 0]}), tmp_path / name)
    assert list(map(as_messages, mg.read_stimuli(tmp_path / name).inputs)) == [chat("Yes"), chat("No")]
