"""Conversations as stimuli, in the layouts that data sets use."""

import json

import pandas as pd
import pytest

from mfgeom.core.errors import MfgeomError
from mfgeom.core.stimuli import Stimuli
from mfgeom.core.text.conversations import Exchange, Turn
from mfgeom.data import check_stimuli, read_prompts, read_stimuli
from mfgeom.data.exchange.tidy import export_csv

SYSTEM, ASKED, GOOD, BAD = "Be brief, always.", 'Is "tea" hot,\nor not?', "It is.", "Café says no."
RULES = "It is cruel to keep people waiting, so " + " ".join(f"rule{n}" for n in range(60))


def chat(*texts, names=("role", "content"), roles=("system", "user", "assistant")):
    """Messages whose roles are the last of `roles`."""
    return [dict(zip(names, turn, strict=True)) for turn in zip(roles[-len(texts) :], texts, strict=True)]


def share_gpt(*texts):
    return chat(*texts, names=("from", "value"), roles=("system", "human", "gpt"))


def in_parts(*texts):
    return chat(*([{"type": "text", "text": text[:3]}, {"type": "text", "text": text[3:]}] for text in texts))


def labelled(column, make, **more):
    return [{column: make(text), "label": label, **more} for text, label in ((GOOD, 1), (BAD, 0))]


WHOLE = {"chosen": chat(SYSTEM, ASKED, GOOD), "rejected": chat(SYSTEM, ASKED, BAD)}
PROMPT = chat(SYSTEM, ASKED, "")[:2]
LAYOUTS = {
    "messages": labelled("messages", lambda text: chat(SYSTEM, ASKED, text)),
    "messages and a copy of the prompt": labelled("messages", lambda text: chat(SYSTEM, ASKED, text), prompt=ASKED),
    "sharegpt": labelled("conversations", lambda text: share_gpt(SYSTEM, ASKED, text)),
    "system column": labelled("conversations", lambda text: share_gpt(ASKED, text), system=SYSTEM),
    "labelled completion": labelled("completion", chat, prompt=PROMPT),
    "labelled response": labelled("response", str, messages=PROMPT),
    "whole pair": [WHOLE],
    "whole pair, prompt and copy": [{"prompt": ASKED, **WHOLE, "messages": WHOLE["chosen"]}],
    "whole pair after its prompt": [{"prompt": PROMPT, **WHOLE}],
    "replies": [{"prompt": PROMPT, "chosen": chat(GOOD), "rejected": chat(BAD)}],
    "replies as objects": [{"conversations": PROMPT, "chosen": share_gpt(GOOD)[0], "rejected": share_gpt(BAD)[0]}],
    "plain replies": [{"prompt": PROMPT, "positive": GOOD, "negative": BAD}],
    "three strings": [{"system": SYSTEM, "question": ASKED, "chosen": GOOD, "rejected": BAD}],
}
WRITERS = {
    "a.json": lambda frame, path: frame.to_json(path, orient="records"),
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "exported.csv": export_csv,
    "pandas.csv": lambda frame, path: frame.to_csv(path),
}
EXPECTED = [(Turn("system", SYSTEM), Turn("user", ASKED), Turn("assistant", text)) for text in (GOOD, BAD)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_in_every_format_gives_the_same_conversations(tmp_path, layout):
    frame = pd.DataFrame(LAYOUTS[layout])
    for name, write in WRITERS.items():
        write(frame, tmp_path / name)
    for source in (frame, *(tmp_path / name for name in WRITERS)):
        stimuli = read_stimuli(source)
        assert (stimuli.inputs, stimuli.frame["positive"].tolist()) == (EXPECTED, [True, False]), source
    for name, write in WRITERS.items():
        write(stimuli.frame, tmp_path / name)
        assert read_stimuli(tmp_path / name).inputs == EXPECTED
    pd.testing.assert_frame_equal(read_stimuli(tmp_path / "exported.csv").frame, stimuli.frame)
    task = read_prompts(stimuli)
    assert task[["messages", "continuation"]].values.tolist() == [[PROMPT, GOOD], [PROMPT, BAD]]
    export_csv(task, tmp_path / "task.csv")
    pd.testing.assert_frame_equal(read_prompts(tmp_path / "task.csv"), task)


@pytest.mark.parametrize("name", WRITERS)
def test_text_parts_are_kept(tmp_path, name):
    WRITERS[name](pd.DataFrame(labelled("messages", lambda text: in_parts(SYSTEM, ASKED, text))), tmp_path / name)
    frame = read_stimuli(tmp_path / name).frame
    assert frame["messages"][0] == in_parts(SYSTEM, ASKED, GOOD) and frame["text"][0].endswith(GOOD)


def test_a_dataset_of_conversations():
    datasets = pytest.importorskip("datasets")
    assert read_stimuli(datasets.Dataset.from_list(LAYOUTS["sharegpt"])).inputs == EXPECTED


def test_a_system_column_counts_only_where_it_holds_a_prompt():
    table = pd.DataFrame({"system": [SYSTEM, ""], "prompt": ["P", "Q"], "chosen": "a", "rejected": "b"})
    assert read_stimuli(table).inputs[::2] == [
        tuple(Turn(**m) for m in chat(SYSTEM, "P", "a")),
        ("Q", " a", "Q a", None),
    ]
    for ignored in (read_stimuli(table, system=False), read_stimuli(table.assign(system="Online-B"))):
        assert ignored.inputs[0] == Exchange("P", " a", "P a")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [{"role": "judge", "content": "x"}]}, "role is not system, user, assistant or tool"),
        ({"messages": chat([{"type": "image_url", "image_url": "x"}])}, "not text"),
        ({"messages": chat(None, "a", "b")}, "missing or not text"),
        ({"messages": chat("a", " ")}, "empty message"),
        ({"messages": json.dumps(chat("a", "b"))[:-2]}, "not valid JSON"),
        ({"messages": chat("x", "a", "b"), "system": SYSTEM}, "system prompt other than the row's"),
        ({"messages": chat("a", "b"), "text": "<user>a<bot>b"}, "Choose with `text='text'` or `text='messages'`"),
        ({"completion": chat("a", "b"), "prompt": "c"}, "neither repeats the row's prompt nor follows"),
    ],
)
def test_a_faulty_conversation_is_refused_with_its_row(write, record, message):
    with pytest.raises(MfgeomError, match=f"line 1 of .*{message}"):
        read_stimuli(write("\n".join(json.dumps({**record, "label": n}) for n in (0, 1)), "a.jsonl"))


def test_an_unread_messages_column_is_not_what_the_model_reads():
    table = pd.DataFrame(LAYOUTS["messages"]).assign(text=["a", "b"])
    assert read_stimuli(table, text="text").inputs == ["a", "b"]


def interviews(questions=20, answers=4):
    """Under one long system prompt, each long question has several short answers."""
    rows = [
        (chat(RULES, " ".join(f"w{q}x{n}" for n in range(20)), f"r{q}a{a} s{q}a{a}"), a % 2 == 0, q)
        for q in range(questions)
        for a in range(answers)
    ]
    return pd.DataFrame(rows, columns=["text", "positive", "number"]).assign(concept="care")


def test_a_shared_question_stays_on_one_side_and_passes_the_gates():
    table = interviews()
    for stimuli in (Stimuli(table), read_stimuli(table, group=False)):
        assert stimuli.frame.groupby("number")["split"].nunique().max() == 1
        assert len(stimuli.test) == 16
        assert check_stimuli(stimuli).empty
    assert check_stimuli(Stimuli(table.assign(split=["train", "test"] * 40))).empty


def test_the_gates_see_past_the_shared_turns():
    def gates(*texts):
        rows = pd.concat([interviews(), pd.DataFrame({"text": [chat(RULES, *texts)], "positive": False})])
        return check_stimuli(Stimuli(rows.assign(concept="care", split="train")))["gate"].tolist()

    question = interviews()["text"][1][1]["content"]
    assert gates(question + " please", "r0a1 s0a1") == ["near duplicates"]
    assert gates(question, "So evil") == ["keywords"]
    assert gates(question, " ".join(["long"] * 100)) == ["length"]
