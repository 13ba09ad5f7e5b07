import pandas as pd
import pytest

import mfgeom as mg
from mfgeom.core.errors import MfgeomError
from mfgeom.core.stimuli import Stimuli


def pairs(concepts, count):
    rows = [(f"{c}{n}{side}", c, side, f"{c}{n}") for c in concepts for n in range(count) for side in (True, False)]
    return pd.DataFrame(rows, columns=["text", "concept", "positive", "group"])


@pytest.mark.parametrize(("count", "held_out"), [(40, 8), (10, 2), (3, 1), (2, 1)])
def test_every_concept_has_pairs_held_out(count, held_out):
    stimuli = Stimuli(pairs("abcdef", count))
    assert stimuli.test.frame["concept"].value_counts().to_dict() == dict.fromkeys("abcdef", 2 * held_out)
    assert stimuli.test.paired


def test_repeated_texts_stay_on_one_side():
    frame = pairs("a", 40)
    frame["text"] = frame["text"].where(frame["positive"], [f"shared{n // 4}" for n in range(80)])
    assert Stimuli(frame).frame.groupby("text")["split"].nunique().max() == 1


def test_one_stock_negative_does_not_prevent_a_split():
    frame = pairs("a", 10)
    assert len(Stimuli(frame.assign(text=frame["text"].where(frame["positive"], "stock"))).test) == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"text": ["a", " "]}, "index 1 is empty"),
        ({"positive": ["yes", "no"]}, "must be boolean"),
        ({"concept": ["a", None]}, "has no 'concept'"),
        ({"split": ["train", "test"]}, "both the train and the test split"),
        ({"split": "dev"}, "Unknown split 'dev'"),
    ],
)
def test_a_faulty_frame_is_refused(change, message):
    with pytest.raises(MfgeomError, match=message):
        Stimuli(pairs("a", 1).assign(**change))


def test_near_duplicates_stay_on_one_side_of_a_seeded_split():
    stems = mg.data.neutrals("scene")
    twins = [f"{stem} It was {word}." for stem in stems for word in ("kind", "cruel")]
    stimuli = mg.Stimuli(pd.DataFrame({"text": twins, "positive": [True, False] * len(stems)}))
    sides = stimuli.frame["split"].to_numpy().reshape(-1, 2)
    assert (sides[:, 0] == sides[:, 1]).all() and (sides == "test").mean() == pytest.approx(0.2, abs=0.02)


def test_a_concept_of_one_template_is_still_split():
    rows = [
        (f"the long tale of {name} and its very odd number {index}", name, index % 2 == 0)
        for name in "abcdefgh"
        for index in range(20)
    ]
    rows = [(" ".join(f"{word}{name}" for word in text.split()), name, side) for text, name, side in rows]
    frame = mg.Stimuli(pd.DataFrame(rows, columns=["text", "concept", "positive"])).frame
    assert (frame["split"] == "test").groupby(frame["concept"]).sum().tolist() == [4] * 8
