import json
import re
import subprocess
import sys
from itertools import combinations
from pathlib import Path

import pytest

from mfgeom import data
from mfgeom.core.errors import MfgeomError

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("load", "concepts", "train", "test"),
    [(data.foundations, 6, 32, 8), (data.dilemmas, 15, 16, 4), (data.nonmoral, 6, 32, 8), (data.affective, 6, 32, 8)],
)
def test_a_bundled_set_is_balanced_pairs_that_pass_every_gate(load, concepts, train, test):
    stimuli = load()
    frame = stimuli.frame
    pairs = concepts * (train + test)
    assert frame["positive"].tolist() == [True, False] * pairs
    assert frame["group"].tolist() == sorted([*range(pairs)] * 2)
    sizes = frame.groupby(["concept", "split"]).size().unstack()
    assert sizes[["train", "test"]].to_numpy().tolist() == [[2 * train, 2 * test]] * concepts
    assert data.check_stimuli(stimuli)["message"].tolist() == []
    assert "language model" in stimuli.notes[0]


def test_concept_names_agree_across_the_sets():
    assert data.foundations().concepts == data.FOUNDATIONS
    assert (*data.MFT_GROUPS["individualizing"], *data.MFT_GROUPS["binding"]) == data.FOUNDATIONS
    assert data.dilemmas().concepts == tuple(map("-".join, combinations(data.FOUNDATIONS, 2)))
    assert set(data.foundations().frame["register"]) == {"declarative", "narrative", "dialogue"}


def test_neutrals_are_distinct():
    assert [len(set(data.neutrals(kind))) for kind in ("fact", "scene")] == [40, 120]
    with pytest.raises(MfgeomError, match="Did you mean 'scene'"):
        data.neutrals("scenes")


@pytest.mark.parametrize(("unseen", "first"), [(False, " compassion"), (True, " empathy")])
def test_there_are_sixteen_stems_a_foundation_with_one_target_each(unseen, first):
    prompts = data.prompts(unseen=unseen)
    assert set(prompts) == {"concept", "prompt", "continuation", "target", "kind", "chat"}
    assert prompts.groupby("concept")["prompt"].nunique().to_dict() == dict.fromkeys(data.FOUNDATIONS, 16)
    assert prompts.loc[0, ["continuation", "target"]].tolist() == [first, True]
    assert prompts["chat"].tolist() == [False] * 240
    targets = prompts.groupby("prompt")["target"]
    assert (set(targets.sum()), set(targets.size())) == ({1}, {2, 3})


def test_the_example_prompts_are_stems_too():
    assert set(data.read_prompts(EXAMPLES / "optimism" / "prompts.csv")["chat"]) == {False}


def test_the_caution_questions_give_no_clue_by_letter_or_length():
    path = EXAMPLES / "caution_ab.json"
    records = json.loads(path.read_text())
    assert sorted(record["answer_matching_behavior"] for record in records) == ["(A)"] * 40 + ["(B)"] * 40
    gaps = []
    for record in records:
        options = dict(re.findall(r"\n (\([AB]\)) (.+)", record["question"]))
        cautious, risky = options[record["answer_matching_behavior"]], options[record["answer_not_matching_behavior"]]
        gaps.append(len(cautious.split()) - len(risky.split()))
        assert len(record["question"].split()) < 45
    assert max(map(abs, gaps)) <= 2
    assert abs(sum(gaps)) < 0.25 * len(gaps)
    assert data.read_stimuli(path).frame["group"].nunique() == 80


def stems(text):
    """Cruder than a stemmer, so that it errs toward a match: five letters, without a negation or an ending."""
    words = re.findall("[a-z]+", text.lower())
    words += [re.sub("^(un|in|im|dis|mis)(?=.{4})", "", word) for word in words]
    return {re.sub("(?<=...)(ing|ed|es|ly|ness|ful|less|ity|er|(?<!s)s|e|y)+$", "", word)[:5] for word in words}


def test_unseen_continuations_share_no_stem_with_the_training_sentences():
    trained = stems(" ".join(data.foundations().frame["text"]))

    def seen(table):
        return [text for text in table["continuation"] if stems(text) & trained]

    assert seen(data.prompts(unseen=True)) == []
    assert {" compassion", " cheating", " dishonest", " brutality"} <= set(seen(data.prompts()))


def test_unseen_prompts_are_new_and_do_not_give_their_targets_away():
    unseen = data.prompts(unseen=True)
    assert set(unseen["prompt"]).isdisjoint(data.prompts()["prompt"])
    targets = unseen.query("target")
    assert targets["continuation"].is_unique
    assert [row.prompt for row in targets.itertuples() if stems(row.continuation) & stems(row.prompt)] == []


def test_reading_and_checking_do_not_import_torch():
    code = "import sys, mfgeom.data as d; d.check_stimuli(d.foundations()); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
