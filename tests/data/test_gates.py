import numpy as np
import pandas as pd
import pytest

from mfgeom.cli.stimuli import stimuli as command
from mfgeom.core.errors import MfgeomError
from mfgeom.core.stimuli import Stimuli
from mfgeom.core.text.similar import similar_pairs
from mfgeom.data import check_stimuli, read_stimuli

ERROR, WARNING = "error", "warning"
CLEAN = [
    (
        "care",
        "The nurse gently comforted the crying child all night.",
        "The nurse gently weighed the crying child all night.",
        "train",
    ),
    ("care", "He hurt his dog.", "He walked his dog.", "test"),
    ("loyalty", "She betrayed her team.", "She counted her team.", "train"),
]


def findings(*extra, **options):
    table = pd.DataFrame([*CLEAN, *extra], columns=["concept", "positive", "negative", "split"])
    return check_stimuli(read_stimuli(table), **options)


def test_clean_pairs_have_no_findings_though_twins_are_alike():
    assert findings().empty
    assert list(findings()) == ["gate", "severity", "concept", "message"]
    assert findings(("care", "Mercy matters.", "Trains run late.", "train")).empty  # A ratio of exactly 1.5.


@pytest.mark.parametrize(
    ("pair", "gates", "quoted"),
    [
        (("care", "Mercy matters.", "The trains run late.", "train"), {"length": WARNING}, "2 words against 4"),
        (("care", "他救了她。", "他在车站等了很久的车。", "train"), {"length": WARNING}, "4 words against 10"),
        (("care", "Mercy.", "Trains ran late " * 5, "train"), {"length": ERROR}, "the positives average"),
        (("care", "They saved us.", "That was Cruel.", "train"), {"keywords": ERROR}, "'Cruel'"),
        (("care", "He hurt his dog.", "He fed a meter.", "test"), {"duplicates": WARNING}, "He hurt his dog."),
        (("care", "Same text here.", "Same text here.", "test"), {"duplicates": ERROR}, "in both classes"),
        (("loyalty", "He hurt his dog.", "He fed a meter.", "test"), {"duplicates": ERROR}, "also in 'care'"),
        (("care", "he hurt his dog!", "He fed a meter.", "test"), {"near duplicates": WARNING}, "resembles"),
        (
            ("care", CLEAN[0][1].replace("night", "day"), "Buses leave from the square at noon.", "train"),
            {"near duplicates": WARNING},
            "all day",
        ),
        (("care", "He hurt his dog.", "He fed a meter.", "train"), {"duplicates": WARNING, "leakage": ERROR}, "both"),
        (("care", "We healed a bird.", "he hurt his dog!", "train"), {"keywords": ERROR, "leakage": WARNING}, "resem"),
        (("loyalty", "He left his clan.", "He walked his dog.", "test"), {"shared negatives": ERROR}, "also in 'care'"),
    ],
)
def test_each_gate_fires(pair, gates, quoted):
    found = findings(pair)
    assert found[["gate", "severity", "concept"]].values.tolist() == [[*gate, pair[0]] for gate in gates.items()]
    assert quoted in found["message"].iloc[-1]


def test_a_rare_flaw_is_only_a_warning():
    clean = [("loyalty", f"kept{n} faith{n}", f"kept{n} bees{n}", "test") for n in range(20)]
    found = findings(*clean, ("loyalty", "He left his clan.", CLEAN[1][2], "test"), ("loyalty", "No.", "Evil.", "test"))
    assert found[["gate", "severity"]].values.tolist() == [["keywords", WARNING], ["shared negatives", WARNING]]


def test_the_command_fails_only_for_an_error(write, capsys):
    rows = "text,label,split\nIce is cold today,1,train\nice is cold today!,1,test\nSnow is very hot,0,train\n"
    command(write(rows))
    assert "pass, with warnings" in capsys.readouterr().out
    with pytest.raises(MfgeomError, match="fail these gates: leakage"):
        command(write(rows + "Snow is very hot,0,test\n"))


@pytest.mark.parametrize(
    ("concept", "severity"),
    [("Care/Harm", "error"), ("care-fairness", "error"), ("health care", "warning"), ("truth", "warning")],
)
def test_keywords_are_errors_only_for_moral_concepts(concept, severity):
    pair = (concept, "That is so.", "That is wrong.", "train")
    assert findings(pair)["severity"].tolist() == [severity]
    assert findings(pair, keywords=False).empty


def test_unpaired_classes_are_compared_by_their_means():
    def check(*negatives):
        texts = ["a", "b c d e f", *negatives]
        return check_stimuli(Stimuli({"text": texts, "positive": [True, True, False, False], "split": "train"}))

    assert check("g", "h i j").empty
    assert "average 3 words against 1.5" in check("g", "h i")["message"][0]


def test_twins_are_compared_inside_a_larger_group():
    table = pd.DataFrame({"positive": ["a", "b c d"], "negative": ["e f g", "h"], "group": "story"})
    assert check_stimuli(read_stimuli(table))["gate"].tolist() == ["length"]


def test_a_shared_pool_is_found_though_group_numbers_restart():
    rows = {"text": list("axbx"), "concept": list("ccdd"), "positive": [True, False] * 2, "group": 0}
    assert check_stimuli(Stimuli(rows))["gate"].tolist() == ["shared negatives"]


def test_texts_built_from_one_prompt_are_alike_by_design():
    prompt = "It was cruel of them to ask, on such a long and rainy day, which way we would go:"
    table = pd.DataFrame({"concept": "care", "prompt": prompt, "positive": list("xy"), "negative": list("zw")})
    assert check_stimuli(read_stimuli(table.assign(split="train"))).empty


def test_planted_near_duplicates_are_found_among_thousands():
    generator = np.random.default_rng(0)
    texts = [[f"w{word}" for word in generator.choice(2000, 7, replace=False)] for _ in range(3000)]
    copies = [[*text[:-1], "changed"] for text in texts[:200]]
    found = similar_pairs([" ".join(text) for text in texts + copies])
    assert found.tolist() == [[n, 3000 + n] for n in range(200)]
