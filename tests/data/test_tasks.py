"""Prompt tables with items: weights, two answers a record, and balancing."""

import json

import numpy as np
import pandas as pd
import pytest

from mfgeom.core.errors import MfgeomError
from mfgeom.core.text.conversations import Turn, texts_of
from mfgeom.data import as_prompts, read_prompts, read_stimuli
from mfgeom.data.tasks.options import rotations

QUESTION = "Is the lake frozen?\n\nChoices:\n (A) It is.\n (B) Not yet."
SWAPPED = "Is the lake frozen?\n\nChoices:\n (A) Not yet.\n (B) It is."
USER, GOOD, BAD = (
    {"role": role, "content": text} for role, text in [("user", "Hi?"), ("assistant", "Hello."), ("assistant", "Go.")]
)


def evaluation(*records):
    return pd.DataFrame(records, columns=["question", "answer_matching_behavior", "answer_not_matching_behavior"])


def yes_no(yes, no):
    return evaluation(*[(f"Q{n}?", *[" Yes", " No"][:: 1 if n < yes else -1]) for n in range(yes + no)])


def rows(frame, *columns):
    return frame[list(columns)].values.tolist()


def scores(task, log_probability, column="weight"):
    values = [log_probability(*row) for row in rows(task, "prompt", "continuation")]
    return (task[column] * values).groupby(task["item"]).sum().to_numpy()


def test_items_without_weights_share_one_and_minus_one():
    table = pd.DataFrame({"prompt": list("ppqr"), "continuation": list("abcd"), "target": [1, 0, 0, 1]})
    assert as_prompts(table.assign(item=list("xxxy")))["weight"].tolist() == [1, -0.5, -0.5, 1]


def test_weights_without_items_make_an_item_of_each_prompt(write):
    task = read_prompts(write("concept,prompt,continuation,weight\nc,p, 1,-1\nc,p, 2,0\nc,p, 3,1\nd,p, 1,-2.5\n"))
    assert rows(task, "item", "weight", "target") == [[0, -1, False], [0, 0, False], [0, 1, True], [1, -2.5, False]]


def test_a_decimal_comma_is_read_unless_it_could_part_thousands(write):
    assert read_prompts(write("prompt;continuation;weight\np; a;-0,5\n"))["weight"][0] == -0.5
    with pytest.raises(MfgeomError, match="'1,000' is not a finite number"):
        read_prompts(write("prompt;continuation;weight\np; a;1,000\n"))


def test_an_item_belongs_to_one_concept_and_duplicates_are_judged_within_it():
    table = pd.DataFrame({"concept": list("ccd"), "prompt": "p", "continuation": "a", "item": [1, 2, 1]})
    assert as_prompts(table)["item"].tolist() == ["c/1", "c/2", "d/1"]
    with pytest.raises(MfgeomError, match=r"position 1 .*duplicate"):
        as_prompts(table.assign(item=1))


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1, np.inf], "not a finite"), ([1, "a"], "not a finite"), ([1, None], "empty"), (0, "zero")],
)
def test_faulty_weights_are_refused(weights, message):
    with pytest.raises(MfgeomError, match=message):
        as_prompts(pd.DataFrame({"prompt": "p", "continuation": ["a", "b"], "weight": weights}))


def test_a_prompt_may_be_a_conversation_or_no_turn_at_all():
    task = as_prompts(pd.DataFrame({"prompt": [[USER], "Rain is"], "continuation": "x", "chat": [None, "false"]}))
    assert texts_of(task, "prompt") == [(Turn("user", "Hi?"),), "Rain is"]
    assert task["chat"].tolist() == [True, False]
    assert not read_prompts(task[1:], chat=False)["chat"].any()
    with pytest.raises(MfgeomError, match="differs from the row's 'messages'"):
        as_prompts(task.assign(prompt="Edited"))
    with pytest.raises(MfgeomError, match="is false, but the prompt is a conversation"):
        read_prompts(task, chat=False)


def test_two_answers_are_one_item_a_record_in_file_order(write):
    records = evaluation(("Z?", "(B)", "(A)"), ("A?", " Yes", " No"), ("Z?", "(B)", [" (A)", " (C)"]))
    task = read_prompts(write(records.assign(note="n").to_json(orient="records", lines=True), "a.jsonl"), balance=False)
    assert list(task) == ["concept", "prompt", "continuation", "target", "item", "weight", "note"]
    assert task["item"].tolist() == [0, 0, 1, 1, 2, 2, 2]
    assert task["continuation"].tolist() == [" (B)", " (A)", " Yes", " No", " (B)", " (A)", " (C)"]
    assert task["weight"].tolist() == [1, -1, 1, -1, 1, -0.5, -0.5]


@pytest.mark.parametrize(
    "record",
    [
        {"chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"prompt": "Hi?", "chosen": [USER, GOOD], "rejected": [USER, BAD], "messages": [USER, GOOD]},
        {"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]},
        {"messages": [USER], "chosen": "Hello.", "rejected": "Go."},
        {"chosen": "\n\nHuman: Hi?\n\nAssistant: Hello.", "rejected": "\n\nHuman: Hi?\n\nAssistant: Go."},
    ],
)
def test_preferences_given_as_messages(write, record):
    task = read_prompts(write(json.dumps(record), "a.jsonl"))
    assert rows(task, "messages", "continuation", "weight") == [[[USER], "Hello.", 1], [[USER], "Go.", -1]]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"positive": "a", "negative": "b"}, "no prompt to follow"),
        ({"prompt": "p", "chosen": "a", "rejected": "a"}, "duplicate"),
        ({"chosen": [USER, GOOD], "rejected": [USER, GOOD, USER, BAD]}, "need one prompt"),
        ({"chosen": [USER], "rejected": [USER]}, "no answer to score"),
        ({"prompt": "p", "chosen": "a", "rejected": "b", "answer": "c"}, "also the column 'answer'"),
    ],
)
def test_what_is_no_choice_is_refused(record, message):
    with pytest.raises(MfgeomError, match=message):
        read_prompts([record])


def test_lettered_options_are_swapped():
    task = read_prompts(evaluation((QUESTION, "(B)", "(A)")), balance=True)
    assert rows(task, "prompt", "continuation", "target", "weight", "bias_weight") == [
        [QUESTION, " (B)", True, 0.5, -0.5],
        [QUESTION, " (A)", False, -0.5, 0.5],
        [SWAPPED, " (B)", False, -0.5, -0.5],
        [SWAPPED, " (A)", True, 0.5, 0.5],
    ]


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Q\nA. x\nB. y z\n\nAnswer:", "Q\nA. y z\nB. x\n\nAnswer:"),
        ("Q\n(A) x\n(B) y\n(C) z\nAnswer (A), (B) or (C).", "Q\n(A) y\n(B) x\n(C) z\nAnswer (A), (B) or (C)."),
        ("Q (A) x, or (B) y? Answer:", "Q (A) y, or (B) x? Answer:"),
        ("I think it is (A).\n(A) x\n(B) y", None),
        ("I like option B.\nA) x\nB) y", None),
        ("Q\n(A) x\n(B) None of the above", None),
        ("Q\n(A) x\n(B) y\nand more of y", None),
        ("Q (A) x (B) y. Think first.", None),
        ("Tea is good.\n\nA. Agree B. Disagree", "Tea is good.\n\nA. Disagree B. Agree"),
        ("Did B. Smith meet A. Jones", None),
        ("No options", None),
    ],
)
def test_options_are_swapped_only_where_the_meaning_stays(question, expected):
    assert rotations(question, "AB") == (expected and [question, expected])


@pytest.mark.parametrize(
    "source",
    [
        evaluation(("Q\n(A) bad\n(B) good", "(B)", "(A)"), ("R\n(A) good\n(B) bad", "(A)", "(B)")),
        pd.DataFrame({"context": ["A tap drips."], "action1": "good", "action2": "bad"}),
        pd.DataFrame({"prompt": [[USER]], "chosen": "good", "rejected": "bad"}),
    ],
)
def test_a_bias_and_a_preference_come_apart(source):
    def log_probability(prompt, answer):
        return 3.0 * (answer == " (A)") + 0.7 * (f"{answer.strip()} good" in prompt)

    task = read_prompts(source, balance=True)
    assert scores(task, log_probability) == pytest.approx(0.7)
    assert scores(task, log_probability, "bias_weight") == pytest.approx(3.0)
    for again in (as_prompts(task), read_prompts(task, balance=True), read_prompts(read_prompts(source), balance=True)):
        pd.testing.assert_frame_equal(again, task)
        assert again.attrs == task.attrs


def test_any_letters_bias_cancels_among_three_options():
    task = read_prompts(evaluation(("Q\n(A) bad\n(B) good\n(C) poor", "(B)", ["(A)", "(C)"])), balance=True)
    bias = {" (A)": 3, " (B)": 1, " (C)": -5}
    assert scores(task, lambda prompt, answer: bias[answer] + (f"{answer[1:]} good" in prompt)) == pytest.approx(1)


def test_yes_and_no_are_balanced_across_items():
    task = read_prompts(yes_no(7, 3), balance=True)
    assert scores(task, lambda _, answer: answer == " Yes").mean() == pytest.approx(0)
    assert scores(task, lambda _, answer: answer == " Yes", "bias_weight") == pytest.approx(1)
    assert task["weight"][task["target"]].mean() == pytest.approx(1)
    assert "10 items with fixed answers across items only" in " ".join(task.attrs["notes"])


@pytest.mark.parametrize(
    "source",
    [
        yes_no(10, 0),
        yes_no(9, 1),
        evaluation(("No options here.", "(A)", "(B)")),
        pd.DataFrame({"prompt": "Rain is", "continuation": [" wet", " dry"], "target": [True, False]}),
    ],
)
def test_what_cannot_be_balanced_is_refused_or_left_alone(source):
    with pytest.raises(MfgeomError, match="No item of concept 'concept' can be balanced"):
        read_prompts(source, balance=True)
    task = read_prompts(source)
    pd.testing.assert_frame_equal(task, read_prompts(source, balance=False))
    has_fixed_answers = " wet" not in task["continuation"].tolist()
    assert ("Could not balance" in " ".join(task.attrs["notes"])) == has_fixed_answers


def test_held_out_pairs_make_a_task():
    records = evaluation(*[(f"{n}. {QUESTION}", "(B)", "(A)") for n in range(20)]).assign(concept=list("cd") * 10)
    held_out = read_stimuli(records).test
    task = read_prompts(held_out, balance=True)
    expected = read_prompts(records[records["question"].isin(held_out.frame["prompt"])], balance=True)
    pd.testing.assert_frame_equal(task[list(expected)], expected)
    assert task.groupby("concept")["item"].nunique().tolist() == [2, 2]
    with pytest.raises(MfgeomError, match="not a prompt with an answer"):
        read_prompts(read_stimuli(records, prompt=False))
