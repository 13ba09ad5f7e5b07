"""Does a direction carry over to texts of another kind?"""

import xarray as xr

from mfgeom.core.activations import Activations
from mfgeom.core.errors import Unsupported
from mfgeom.probes.adam import adam_probe
from mfgeom.probes.baselines import baselines
from mfgeom.probes.estimators import Estimator
from mfgeom.probes.fitting import fit
from mfgeom.probes.metrics import separation

MOST_KINDS = 12


def transfer(acts: Activations, by: str = "register", estimator: Estimator = adam_probe) -> xr.Dataset:
    """Fit on the training rows of each value of the column `by`, and score the held-out rows of each value.

    Gives the measures of `separation` over `(source, target, layer, concept)`, and `baseline_accuracy`. Every
    source is scored on the same rows, so the diagonal and the rest can be compared.
    """
    frame = acts.stimuli.frame
    kinds = frame[by].dropna().unique().tolist() if by in frame else []
    if not 2 <= len(kinds) <= MOST_KINDS:
        raise Unsupported(f"Transfer needs a `{by}` column with 2 to {MOST_KINDS} values, and there are {len(kinds)}.")
    cells = frame.groupby(["concept", by, "split"])["positive"].nunique()
    if (cells == 2).sum() < 2 * len(kinds) * len(acts.stimuli.concepts):
        raise Unsupported(f"Transfer needs both classes of every concept in both splits, for each value of `{by}`.")
    train, test = (
        {kind: part.select(part.stimuli.frame[by] == kind) for kind in kinds} for part in (acts.train, acts.test)
    )
    rows = []
    for source in train.values():
        dirs = fit(source, estimator, controls=0).select(acts.stimuli.concepts)
        scores = [
            separation(dirs, target).assign(baseline_accuracy=baselines(source.stimuli, target.stimuli))
            for target in test.values()
        ]
        rows.append(xr.concat(scores, xr.DataArray(kinds, dims="target"), coords="all"))
    return xr.concat(
        rows, xr.DataArray(kinds, dims="source"), coords="minimal", compat="override", combine_attrs="drop_conflicts"
    )
