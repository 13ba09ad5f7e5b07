"""How the reward vectors lie to other concepts' directions, such as the moral foundations."""

import xarray as xr

from mfgeom.core.activations import Activations
from mfgeom.core.numerics import in_full_precision
from mfgeom.geometry.cosines import cosine
from mfgeom.geometry.means.classes import bootstrap_means, class_means
from mfgeom.probes.estimators import mean_diff
from mfgeom.probes.fitting import bootstrap, fit, label_flips
from mfgeom.rewards.vectors.cosines import reward_vectors
from mfgeom.stats.intervals import interval
from mfgeom.stats.pvalues import corrected_p


@in_full_precision
def battery_alignment(
    trajectories: Activations, battery: Activations, layer: int, n: int = 500, seed: int = 0
) -> xr.Dataset:
    """Measure the cosines of a battery's mean-difference directions with the Mold and Gold vectors.

    Args:
        trajectories: From `extract`.
        battery: Labelled activations of other concepts, read at the same site: see `text_config`.
        layer: The layer to compare at.
        n: Draws of the bootstrap, and of the null.
        seed: For the random draws.

    Returns:
        The `cosine` over `(concept, axis)`. `low` and `high` come from a `bootstrap` of both the battery's pairs and
        the trajectories. `null` has the battery's labels flipped. `p` is two-sided, and corrected for all the cells.
    """
    battery.provenance.require_same_site(trajectories.provenance)
    trajectories, battery = trajectories.at([layer]), battery.at([layer])
    axes = reward_vectors(class_means(trajectories)).directions()
    redrawn = reward_vectors(bootstrap_means(trajectories, n, seed)).directions()
    estimate, draws, null = (
        cosine(concepts, against).isel(layer=0).rename(other="axis")
        for concepts, against in (
            (fit(battery, mean_diff, controls=0), axes),
            (bootstrap(battery, mean_diff, n, seed), redrawn),
            (label_flips(battery, mean_diff, n, seed), axes),
        )
    )
    p = corrected_p(abs(estimate), abs(null))
    result = interval(estimate, draws).rename(estimate="cosine")
    return result.assign(bootstrap=draws, null=null, p=p).assign_attrs(p_floor=1 / (n + 1))
