import pytest

import mfgeom as mg


@pytest.fixture(scope="module")
def few(acts):
    frame = acts.stimuli.frame
    return acts.select((frame["concept"].isin(["care", "fairness"]) & (frame.index % 80 < 12)).to_numpy())


@pytest.fixture(scope="module")
def two(few):
    return mg.fit(few, mg.mean_diff)
