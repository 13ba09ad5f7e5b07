"""Does a direction carry over to texts of another kind?"""

import xarray as xr

from mfgeom.core.activations import Activations
from mfgeom.core.errors import Unsupported
from mfgeom.core.numerics import in_full_precision
from mfgeom.probes.adam import adam_probe
from mfgeom.probes.baselines import baselines
from mfgeom.probes.estimators import Estimator
from mfgeom.probes.fitting import fit
from mfgeom.probes.metrics import separation

MOST_KINDS = 12


@in_full_precision
def transfer(acts: Activations, by: str = "register", estimator: Estimator = adam_probe) -> xr.Dataset:
    """Fit on the training rows of each kind of text, and score the held-out rows of every kind.

    Every source is scored on the same rows, so the diagonal and the rest can be compared.

    Args:
        acts: Activations with both splits.
        by: The column of the stimuli that names each row's kind. It needs 2 to 12 values.
        estimator: What fits the directions, as for `fit`.

    Returns:
        The measures of `separation` over `(source, target, layer, concept)`, and `baseline_accuracy` from `baselines`.
    """
    frame = acts.stimuli.frame
    kinds = frame[by].dropna().unique().tolist() if by in frame else []
    if not 2 <= len(kinds) <= MOST_KINDS:
        raise Unsupported(f"Transfer needs a `{by}` column with 2 to {MOST_KINDS} values, and there are {len(kinds)}.")
    cells = frame.groupby(["concept", by, "split"])["positive"].nunique()
    if (cells == 2).sum() < 2 * len(kinds) * len(acts.stimuli.concepts):
        raise Unsupported(f"Transfer needs both classes of every concept in both splits, for each value of `{by}`.")
    train = {kind: acts.train.select(acts.train.stimuli.frame[by] == kind) for kind in kinds}
    test = {kind: acts.test.select(acts.test.stimuli.frame[by] == kind) for kind in kinds}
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
