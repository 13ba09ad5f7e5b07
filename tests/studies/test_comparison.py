import pytest

import mfgeom as mg
from mfgeom.core.storage.results import stack
from mfgeom.studies.comparison import Run, across_models


def run(scale, broken):
    acts = mg.planted(0.3, 2, layers=3, d_model=16, noise=0.1)[0]
    acts.values.mul_(scale)
    acts.values[0] *= 0.1
    if broken:
        acts.values[0, acts.stimuli.in_split("test").copy()] *= -1
    sigmas = {name: mg.pooled_fragility(acts, mg.mean_diff, scale=name, n=5) for name in ("raw", "rms")}
    return Run(mg.fit(acts.train, mg.mean_diff), {"pooled_fragility": stack("scale", sigmas)}, 3)


@pytest.mark.parametrize(("broken", "average"), [(False, "mean"), (True, "median")])
def test_a_failed_layer_moves_the_comparison_to_medians(broken, average):
    section = across_models({"small": run(1, False), "large": run(10, broken)})
    assert f"{average} critical sigmas differ by a factor of 10.0 in raw units" in section.findings[-1]
