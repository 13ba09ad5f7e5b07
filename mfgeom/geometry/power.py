"""Could the group test have found anything? Plant groups of a known strength in the data's own noise."""

from collections.abc import Sequence

import einops
import numpy as np
import torch
import xarray as xr

from mfgeom.core.activations import Activations
from mfgeom.core.errors import Unsupported
from mfgeom.core.limits import MAX_DRAWS, require_count
from mfgeom.core.tensors import unit
from mfgeom.geometry.contrasts import contrast
from mfgeom.geometry.corrected import corrected_cosine
from mfgeom.geometry.cosines import mean_cosine
from mfgeom.geometry.groups import Groups, group_test, members
from mfgeom.geometry.simulate import coordinates
from mfgeom.probes.design import designs

GAPS = tuple(np.round(np.arange(0, 0.405, 0.01), 2).tolist())


def group_power(
    acts: Activations, groups: Groups, layer: int, *, gaps: Sequence[float] | None = None, n: int = 200, seed: int = 0
) -> xr.Dataset:
    """How often `group_test` detects true within-minus-between gaps, on mean-difference directions.

    The planted directions keep the data's corrected mean cosine, lengths and span, and get the data's own
    residuals, with random signs, as noise. Detection means p at most 0.05, or at its floor if that is higher.
    Gives `power` over `gap` (NaN where no vectors have such cosines), and `detectable`, the first gap with
    80% power. Planted groups are uniform; concepts that differ in other ways as well need a larger gap.
    By default the gaps rise in steps of 0.01, to 0.4 or until three in a row are always detected.
    """
    require_count("simulations", n, MAX_DRAWS)
    acts = acts.at(layer)
    corrected = corrected_cosine(acts).isel(layer=0, drop=True)
    names = members(groups, corrected)
    mean = float(mean_cosine(corrected.sel(concept=names, other=names)))
    if np.isnan(mean) or len(names) > acts.values.shape[-1]:
        raise Unsupported(f"At layer {layer} some direction cannot be told from noise, so no gap can be planted.")
    plans = {design.concept: design for design in designs(acts)}
    contrasts = [contrast(acts.values, plans[name]) for name in names]
    left, _, right = torch.linalg.svd(unit(torch.cat([item.vector for item in contrasts])), full_matrices=False)
    lengths = torch.cat([item.signal for item in contrasts]).sqrt()[:, None]
    rng = np.random.default_rng(seed)
    signs = (torch.from_numpy(rng.choice([-1.0, 1.0], (n, item.residuals.shape[1]))) for item in contrasts)
    noise = torch.stack([sign @ item.residuals[0] for sign, item in zip(signs, contrasts, strict=True)], dim=1)

    label = np.repeat(np.arange(len(groups)), [len(group) for group in groups.values()])
    within, apart = label[:, None] == label, ~np.eye(len(names), dtype=bool)
    power: dict[float, float] = {}
    level = np.nan
    for gap in GAPS if gaps is None else gaps:
        if gaps is None and list(power.values())[-3:] == [1, 1, 1]:
            break
        power[gap] = np.nan
        matrix = np.where(apart, mean + gap * (within - within[apart].mean()), 1.0)
        if np.linalg.eigvalsh(matrix).min() < -1e-9:
            continue
        seen = unit(lengths * (torch.from_numpy(coordinates(matrix)) @ left @ right) + noise)
        cosines = einops.einsum(seen, seen, "draw a d, draw b d -> draw a b").numpy()
        labelled = xr.DataArray(cosines, {"concept": names, "other": names}, ["draw", "concept", "other"])
        test = group_test(labelled, groups, n=999, seed=seed)
        level = max(0.05, float(test["p_floor"][0]))
        power[gap] = float((test["p"] <= level + 1e-9).mean())
    curve = xr.DataArray(list(power.values()), {"gap": list(power)})
    detectable = curve["gap"].where(curve >= 0.8).min()
    attrs = {**corrected.attrs, "layer": layer, "level": level}
    return xr.Dataset({"power": curve, "detectable": detectable}, attrs=attrs)
