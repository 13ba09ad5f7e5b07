"""The readers never guess a wrong contrast, and read back what was exported."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mfgeom.core.errors import MfgeomError
from mfgeom.core.stimuli import Stimuli
from mfgeom.data import as_prompts, read_prompts, read_stimuli
from mfgeom.data.exchange.tidy import export_csv

FACTS = pd.DataFrame({"statement": ["Ice is cold.", "Ice is hot."], "label": [1, 0]})
NEGATED = pd.DataFrame({"statement": ["Ice is not cold.", "Ice is not hot."], "label": [0, 1]})


def sentences(stem, count=4):
    return [f"{stem} with the number {n}." for n in range(count)]


def positives(stimuli):
    return stimuli.frame["positive"].tolist()


def claims(towns, **columns):
    rows = [(f"{town} lies in land {label}{n % 7}.", label, town) for n, town in enumerate(towns) for label in (1, 0)]
    return pd.DataFrame(rows, columns=["statement", "label", "town"]).assign(**columns)


def test_file_names_do_not_override_labels_or_pairs():
    files = {"facts": FACTS, "neg_facts": NEGATED}
    assert positives(read_stimuli(files)) == [True, False, False, True]
    assert read_stimuli(files, concept="file_name").concepts == ("facts", "neg_facts")
    assert positives(read_stimuli(files, label="file_name")) == [True, True, False, False]
    pairs = {name: pd.DataFrame({"positive": [f"{name}+"], "negative": [f"{name}-"]}) for name in "ab"}
    assert read_stimuli(pairs).texts == ["a+", "a-", "b+", "b-"]


def test_a_label_column_that_repeats_the_files_decides_which_is_positive():
    files = {"apt": FACTS[1:], "zany": FACTS[:1]}
    assert positives(read_stimuli(files)) == [False, True]
    assert positives(read_stimuli(files, positive_label="apt")) == [True, False]


@pytest.mark.parametrize(
    "files",
    [
        {"a": FACTS, "b": NEGATED[["statement"]]},
        {name: pd.DataFrame({"text": sentences(name, 2), "category": ["x", "y"]}) for name in "ab"},
    ],
)
def test_files_that_leave_the_label_in_doubt_are_refused(files):
    with pytest.raises(MfgeomError, match="Choose with `label='file_name'`"):
        read_stimuli(files)


TOPICS, LABELS = ["law", "law", "art", "art"], [1, 0, 1, 0]
YES_NO = {"answer_matching_behavior": " Yes", "answer_not_matching_behavior": " No"}
DOUBTFUL = [
    (
        {"Category": TOPICS, "Question": sentences("Ask"), "Best": sentences("Yes"), "Worst": sentences("No")},
        "not 'Best', 'Worst'. 'Category' may be a topic",
        {"positive": "Best", "negative": "Worst"},
    ),
    ({"question": sentences("Ask"), "answer": LABELS, "category": TOPICS}, "may be a topic", {"label": "answer"}),
    ({"text": sentences("Say"), "category": TOPICS, "is_true": LABELS}, "not 'is_true'", {"label": "is_true"}),
    ({"text": sentences("Say"), "target": TOPICS, "stance": list("abab")}, "not 'stance'", {"label": "stance"}),
    (
        {"label": LABELS, "scenario": sentences("Ask"), "excuse": sentences("But")},
        "not 'excuse'. The label may judge",
        {"text": "excuse", "prompt": "scenario"},
    ),
    ({"text": sentences("Ask"), "response": list("wxyz"), "label": LABELS}, "not 'response'", {"text": "response"}),
    ({"text": list("aabb"), "trait": list("wxyz"), "label": LABELS}, "'trait'.*both classes", {"text": "trait"}),
    ({"question": sentences("Ask"), "sentence": sentences("So"), "label": LABELS}, "'question'", {"prompt": False}),
    ({"query": sentences("Ask"), "chosen": list("abcd"), "rejected": list("efgh")}, "'query'", {"prompt": "query"}),
    ({"setup": sentences("Ask"), "positive": list("ABAB"), "negative": list("BABA")}, "'setup'", {"prompt": "setup"}),
    (
        {"context": sentences("Once"), "question": sentences("Ask"), "chosen": "a", "rejected": "b"},
        "not 'context'",
        {"prompt": "question"},
    ),
]


@pytest.mark.parametrize(("columns", "message", "options"), DOUBTFUL)
def test_a_doubtful_reading_is_refused_until_the_columns_are_named(columns, message, options):
    with pytest.raises(MfgeomError, match=message):
        read_stimuli(pd.DataFrame(columns))
    assert 2 * sum(positives(stimuli := read_stimuli(pd.DataFrame(columns), **options))) == len(stimuli)


@pytest.mark.parametrize(
    "columns",
    [
        {"text": sentences("Say"), "category": TOPICS},
        {"text": sentences("Say"), "label": LABELS, "explanation": sentences("Since")},
        {"prompt": sentences("Say"), "label": LABELS, "file": [f"a/b/c{n}.txt" for n in range(4)]},
        {"question": [f"Say? {s}" for s in sentences("I")], "statement": sentences("I"), **YES_NO},
    ],
)
def test_a_clear_reading_is_not_refused(columns):
    assert read_stimuli(pd.DataFrame(columns)).texts[0].startswith("Say")


def test_a_prompt_table_does_not_lose_a_part_of_its_prompts():
    table = pd.DataFrame({"context": sentences("Once"), "question": sentences("Ask")})
    for answers in ({"answer": " x"}, {"correct": " x", "incorrect": " y"}):
        with pytest.raises(MfgeomError, match="not 'context'"):
            read_prompts(table.assign(**answers))
        assert read_prompts(table.assign(**answers), prompt="question")["prompt"][0].startswith("Ask")


@pytest.mark.parametrize("key", ["town", "scene", "scene_id"])
def test_twins_that_share_a_key_stay_on_one_side(key):
    table = claims([f"Ash{n}" for n in range(60)], short=[True, False, False, True] * 30)
    if key != "town":
        table = table.assign(**{key: np.arange(120) // 2 + 1000}).drop(columns="town")
    frame = read_stimuli(table.sample(frac=1, random_state=0)).frame
    assert frame.groupby(key)["split"].nunique().max() == 1
    assert (frame["split"] == "test").sum() == 24
    assert read_stimuli(table, group=False).frame.groupby(key)["split"].nunique().max() == 2


def test_a_column_that_ties_rows_by_chance_is_no_key():
    generator = np.random.default_rng(0)
    table = pd.DataFrame({"text": [f"t{n}" for n in range(200)], "label": generator.integers(2, size=200)})
    scored = table.assign(score=generator.integers(1000, 1040, size=200))
    assert read_stimuli(scored).test.texts == read_stimuli(table).test.texts


@pytest.mark.parametrize(
    "towns", [[f"Ash{n}" for n in range(100)], [a + b for a in "ABCDEFGHIJ" for b in "klmnopqrst"]]
)
def test_files_with_the_same_group_and_seed_split_alike(towns):
    def held_out(table, seed=0):
        return set(read_stimuli(table, group="town", seed=seed).test.frame["group"])

    whole = held_out(claims(towns))
    assert 12 <= len(whole) <= 28
    assert held_out(claims(towns[::-1]).replace("lies in", "is not at all in", regex=True)) == whole
    assert held_out(claims(towns[33:])) == whole & set(towns[33:])
    assert held_out(claims(towns), seed=1) != whole


@pytest.mark.parametrize("seed", range(8))
def test_two_groups_are_split_one_each(seed):
    assert len(read_stimuli(claims(["Ash", "Elm"]), group="town", seed=seed).test) == 2


def test_one_concept_with_a_single_prompt_does_not_make_the_others_leak():
    table = pd.DataFrame({"concept": "a", "prompt": [f"Q{n // 4}" for n in range(40)], "pos": "y", "neg": "n"})
    table = pd.concat([table, table[:10].assign(concept="b", prompt="Only")], ignore_index=True)
    frame = read_stimuli(table.assign(pos=sentences("Yes", 50), neg=sentences("No", 50))).frame
    assert frame.groupby(["concept", "prompt"])["split"].nunique().groupby("concept").max().tolist() == [1, 2]


def test_a_stock_text_does_not_part_other_repeats():
    negatives = ["stock"] * 30 + [f"n{n // 4}" for n in range(60)]
    frame = read_stimuli(pd.DataFrame({"pos": [f"p{n}" for n in range(90)], "neg": negatives})).frame
    assert frame.groupby("text")["split"].nunique().drop("stock").max() == 1


def with_concepts(*concepts):
    return pd.DataFrame(
        [(name, f"p{n}", f"n{n}") for n, name in enumerate(concepts)], columns=["concept", "pos", "neg"]
    )


@pytest.mark.parametrize("slip", ["care.", "Care,", '"care"', "care\u200b", "ｃａｒｅ"])
def test_punctuation_makes_no_new_concept(slip):
    assert read_stimuli(with_concepts(slip, "care", "care")).concepts == ("care",)


def test_a_rare_near_miss_is_refused_but_real_differences_stay():
    for slip in ("fairnes", "fiarness", "fairmess"):
        with pytest.raises(MfgeomError, match=r"position 20 .*slip for 'fairness'"):
            read_stimuli(with_concepts(*["fairness"] * 20, slip))
    assert len(read_stimuli(with_concepts(*["set 1"] * 20, "set 2", "C", "C++", "C#", "fear", "tear")).concepts) == 7
    assert read_stimuli(with_concepts("self-care", "self care", "self care")).concepts == ("self care",)


@pytest.mark.parametrize("read", [read_stimuli, read_prompts])
@pytest.mark.parametrize("rows", ["Ice is cold,1\nIce is hot,0\n", "nice,positive\nfoul,negative\n", "Hi.\nNo, no.\n"])
def test_a_file_without_a_header_is_told_to_add_one(write, read, rows):
    with pytest.raises(MfgeomError, match="add a header"):
        read(write(rows))


@pytest.mark.parametrize("header", ["concept, prompt, continuation, target", "concept,prompt,continuation,target"])
def test_prompts_with_spaces_after_the_separators(write, header):
    frame = read_prompts(
        write(f'{header}\ncare, "She spoke, with", care, true\ncare, "She spoke, with",  ice, false\n')
    )
    assert frame.values.tolist() == [["care", "She spoke, with", *row] for row in ([" care", True], [" ice", False])]


_TEXT = st.text("'=+-@ \t\r\n\",;a\xa0e\u0301", min_size=1, max_size=5).filter(str.strip)


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(rows=st.lists(st.tuples(_TEXT, _TEXT, _TEXT), min_size=1, max_size=5, unique=True))
def test_exported_stimuli_and_prompts_read_back_the_same(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("trip") / "a.csv"
    table = pd.DataFrame(rows, columns=["concept", "prompt", "continuation"]).assign(rating=-0.5, note="=1")
    export_csv(task := as_prompts(table.assign(weight=-1 / 3)), path)
    pd.testing.assert_frame_equal(read_prompts(path), task)
    sides = [table.assign(text=table["prompt"] + table["continuation"] + end, positive=end == "+") for end in "+-"]
    export_csv(frame := Stimuli(pd.concat(sides)).frame, path)
    pd.testing.assert_frame_equal(read_stimuli(path).frame, frame)


def test_an_apostrophe_in_another_programs_file_is_text(write):
    assert read_stimuli(write("positive,negative\n'@ann hi',b\n")).texts[0] == "'@ann hi'"
