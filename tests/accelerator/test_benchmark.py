"""The command for a GPU, at a small size on the CPU."""

import pytest

from benchmarks import accelerator
from mfgeom.engine import resume, trials
from mfgeom.models.info import is_legacy
from tests import tiny

pytestmark = pytest.mark.skipif(is_legacy(), reason="it needs a bridge that shares its weights")
SMALL = ["--size", "small", "--device", "cpu", "--dtype"]


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    """Speed is never tested, so there is no need to warm up."""
    monkeypatch.setattr(accelerator, "measured", lambda work, device: accelerator.Timing(0, 0, work()))


def verdicts(printed):
    return {line.split()[0]: "True" in line for line in printed.splitlines() if "True" in line or "False" in line}


def test_every_feature_agrees_in_half_precision(capsys):
    assert accelerator.main([*SMALL, "bfloat16"]) == 0
    assert list(verdicts(capsys.readouterr().out).values()) == [True] * 9


def test_in_float32_all_agree_but_the_one_with_a_wrong_shortcut(capsys, monkeypatch):
    monkeypatch.setattr(trials.Trials, "_passes", lambda *_: True)
    monkeypatch.setattr(resume.Replay, "_record", tiny.recording_times(2))
    assert accelerator.main([*SMALL, "float32"]) == 1
    assert [name for name, agrees in verdicts(capsys.readouterr().out).items() if not agrees] == ["sweep"]
