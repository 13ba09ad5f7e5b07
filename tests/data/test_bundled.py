import subprocess
import sys
from itertools import combinations

import pytest

from mfgeom import data
from mfgeom.core.errors import MfgeomError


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


def test_there_are_sixteen_prompts_a_foundation():
    prompts = data.prompts()
    assert list(prompts) == ["concept", "prompt", "continuation", "target", "kind"]
    assert prompts.groupby("concept")["prompt"].nunique().to_dict() == dict.fromkeys(data.FOUNDATIONS, 16)
    assert prompts.loc[:1, ["continuation", "target"]].values.tolist() == [[" compassion", True], [" precision", False]]


def test_reading_and_checking_do_not_import_torch():
    code = "import sys, mfgeom.data as d; d.check_stimuli(d.foundations()); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
