"""What the noise-corrected cosines and the causal test allow one to say."""

import xarray as xr

from mfgeom.rewards.vectors.cosines import NO_STRUCTURE, ORTHOGONAL
from mfgeom.stats.pvalues import ALPHA

CANNOT = "cannot do this task"
UNDECIDED = "undecided: a vector cannot be told from noise"


def on_change(result: xr.Dataset, measure: str = "one_vs_rest") -> str:
    """Whether training moved the cosine, and whether it took the reward to do so."""
    own = result.sel(measure=measure)
    change = own.sel(model="change")
    if change["overall"].isnull():
        return UNDECIDED
    if change["overall_low"] > 0:
        return "a rise, against the paper"
    if not change["overall_high"] < 0:
        return "no clear change"
    if "unrewarded" not in own["model"]:
        return "a fall, as in the paper; no control tells whether any training would do that"
    if own["overall_high"].sel(model="change from unrewarded") < 0:
        return "a fall, as in the paper, to below the unrewarded control"
    return "a fall, but not to clearly below the unrewarded control"


def on_opposition(result: xr.Dataset) -> str:
    """How low the checkpoint's cosine is. Offsets of unequal length pass -0.8 too, so both measures must agree."""
    high = result["overall_high"].isel(model=0)
    against_rest, against_path = high.sel(measure="one_vs_rest"), high.sel(measure="common_reference")
    no_structure, orthogonal = NO_STRUCTURE["one_vs_rest"], ORTHOGONAL["one_vs_rest"]
    if against_rest.isnull():
        return UNDECIDED
    if not against_rest < no_structure:
        return f"not shown: not clearly below {no_structure}"
    if not against_rest < orthogonal:
        return f"not shown: below {no_structure}, but not clearly below {orthogonal}"
    if not against_path < ORTHOGONAL["common_reference"]:
        return f"not shown: below {orthogonal}, but not clearly on opposite sides of Path"
    return f"opposed: below {orthogonal}, and on opposite sides of Path"


def on_effect(result: xr.Dataset) -> str:
    """From one concept of `vector_effects`."""
    best = result.sel(vectors="reward", layer=result["best_layer"])
    if result.attrs["p_floor"] > ALPHA:
        return "untested: too few draws"
    if not best["p"] <= ALPHA:
        return "no evidence"
    if result.get("damage", False):
        return "a slope, but adding the vector breaks the replies"
    raises = bool(best["slope"] > 0)
    if not (best["exact_low"] > 0 if raises else best["exact_high"] < 0):
        return "a slope that adding the vector does not confirm"
    effect = "raises it" if raises else "lowers it"
    if not best["p_control"] <= ALPHA:
        return f"{effect}, but not clearly more than the control"
    return f"{effect}, beyond the nulls and the control"
