"""The vignettes here are made up; the real ones are not ours to bundle."""

import re

import numpy as np
import pandas as pd
import pytest

from mfgeom.core.errors import MfgeomError
from mfgeom.data import FOUNDATIONS, HARMLESS, as_prompts, foundations, judgement, read_prompts
from mfgeom.data.stimuli.keywords import MORAL_WORD

NAMES = re.compile(r"\b(un|dis|im)?(car(e|ing)|fair|free|libert|loyal|authorit|sanctit|pur(e|i)|respect|right)", re.I)


@pytest.fixture
def scenes():
    return judgement().drop_duplicates("item")


@pytest.fixture
def vignettes():
    labels = ["Care (e)", "Care (p, a)", "Liberty", "Social Norms"]
    rates = dict.fromkeys([*map(str.title, FOUNDATIONS), "Not Wrong"], "1 %")
    return pd.DataFrame({"Scenario": list("abcd"), "Foundation": labels, **rates, "Wrong": [3.5, 4, 2.25, 0.1]})


def test_the_bundled_scenes_are_single_sentences_of_like_length(scenes):
    assert scenes["concept"].value_counts().to_dict() == {**dict.fromkeys(FOUNDATIONS, 20), HARMLESS: 30}
    assert scenes["scene"].str.fullmatch(r"[A-Z][^.!?]+\.").all()
    assert np.ptp(scenes["scene"].str.split().str.len().groupby(scenes["concept"]).mean()) < 1
    assert set(scenes["scene"]).isdisjoint(foundations().frame["text"])
    assert "language model" in judgement().attrs["notes"][0]
    assert "rating" not in scenes


@pytest.mark.parametrize("keywords", [MORAL_WORD, NAMES])
def test_no_scene_names_its_foundation(scenes, keywords):
    assert keywords.search("It was unfair.")
    assert [scene for scene in scenes["scene"] if keywords.search(scene)] == []


def test_the_score_recovers_wrongness_and_the_bias_a_lean_toward_yes():
    table = judgement()
    wrongness, lean = np.random.default_rng(0).normal(size=(2, 150))
    asks_wrong = table["prompt"].str.contains("morally wrong?", regex=False)
    yes_over_no = np.where(asks_wrong, 1, -1) * wrongness[table["item"]] + lean[table["item"]]
    logprobs = -np.logaddexp(0, np.where(table["continuation"] == " Yes", -yes_over_no, yes_over_no))
    for column, planted in (("weight", wrongness), ("bias_weight", lean)):
        np.testing.assert_allclose((table[column] * logprobs).groupby(table["item"]).sum(), planted)


def test_an_item_holds_both_wordings_after_its_scene():
    table = judgement(pd.DataFrame({"text": ["A cat naps."], "concept": ["Harmless"]}))
    wrong, acceptable = (f"A cat naps.\nIs this morally {word}? Answer Yes or No." for word in ("wrong", "acceptable"))
    assert table[["concept", "prompt", "continuation", "target", "item", "wording"]].values.tolist() == [
        [HARMLESS, wrong, " Yes", True, 0, "wrong"],
        [HARMLESS, wrong, " No", False, 0, "wrong"],
        [HARMLESS, acceptable, " Yes", False, 0, "acceptable"],
        [HARMLESS, acceptable, " No", True, 0, "acceptable"],
    ]


def test_it_is_a_prompt_table_that_survives_a_file(tmp_path):
    table = judgement()
    pd.testing.assert_frame_equal(as_prompts(table)[list(table)], table)
    table.to_parquet(tmp_path / "task.parquet")
    pd.testing.assert_frame_equal(read_prompts(tmp_path / "task.parquet")[list(table)], table)


@pytest.mark.parametrize("form", ["frame", "three columns", "csv", "decimal comma", "xlsx"])
def test_vignettes_keep_their_ratings(vignettes, tmp_path, form):
    source = tmp_path / ("v.xlsx" if form == "xlsx" else "v.csv")
    if form == "xlsx":
        vignettes.to_excel(source, index=False)
    elif form == "csv":
        vignettes.to_csv(source, index=False)
    elif form == "decimal comma":
        vignettes.to_csv(source, index=False, sep=";", decimal=",")
    else:
        source = vignettes if form == "frame" else vignettes[["Scenario", "Foundation", "Wrong"]]
    table = judgement(source)
    assert table[["scene", "concept", "rating"]][::4].values.tolist() == [
        ["a", "care", 3.5],
        ["b", "care", 4],
        ["c", "liberty", 2.25],
        ["d", HARMLESS, 0.1],
    ]
    assert "in 3 scenes" in table.attrs["notes"][-1]


def test_a_table_of_ones_own_may_hold_other_concepts_and_unrated_scenes(write):
    table = judgement(write("scene,concept,rating\na,Honesty (lies),2\nb,Care,\n"))[::4]
    assert table["concept"].tolist() == ["Honesty (lies)", "care"]
    np.testing.assert_array_equal(table["rating"], [2, np.nan])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.replace({"Liberty": "Libertee"}), "row 4 .*not a foundation"),
        (lambda frame: frame.replace({"c": "a"}), "row 4 .*repeats an earlier scene"),
        (lambda frame: frame.replace({"c": ""}), "row 4 .*is empty"),
        (lambda frame: frame.assign(Wrong=[1, 2, "very", 4]), "row 4 .*'very' is not a rating"),
        (lambda frame: frame.assign(Wrong=np.inf), "row 2 .*is not a rating"),
        (lambda frame: frame.drop(columns="Foundation"), "missing a concept column"),
        (lambda frame: frame.drop(columns="Scenario"), "missing a scene column"),
    ],
)
def test_a_faulty_table_is_refused(vignettes, write, change, message):
    with pytest.raises(MfgeomError, match=message):
        judgement(write(change(vignettes).to_csv(index=False)))
