"""What a summary adds for a judged task: how efficient an edit is, what else it changes, and when it has no verdict."""

import numpy as np
import xarray as xr

from mfgeom.steering.evidence.terms import Terms

MOST_UNRATED = 0.2
"""If the judge cannot rate more of a cell's replies than this, those that it can may not be typical."""
MOST_BROKEN = 0.25
"""A cell is damaged if its share of broken replies is this much higher than the unedited model's."""
MOST_EMPTY = 0.5
MEANS = ("perplexity", "repetition", "length", "length_change", "broken", "empty")


def about_replies(effects: xr.Dataset, terms: Terms, on_target: xr.DataArray) -> xr.Dataset:
    """Means over the prompts, and `efficiency`: the effect as a share of the most that its KL allows."""
    effects = effects.reset_coords(drop=True)
    own = (terms.own & terms.counted).rename(prompt="item")

    def mean(name: str) -> xr.DataArray:
        return effects[name].where(own).mean("item")

    found = xr.Dataset({name: effects[name].mean("item") for name in MEANS if name in effects})
    found = found.assign({name: mean(name) for name in ("score", "baseline", "unrated", "variance") if name in effects})
    found["baseline_length"] = effects["baseline_length"].mean("item")
    # To first order, effect = efficiency * sqrt(2 * variance * KL), and the KL of a dose of 1 is fisher / 2.
    most = (found["variance"] * (mean("fisher") if "fisher" in effects else 2 * mean("kl"))) ** 0.5
    found["efficiency"] = on_target / most.where(most > 0)
    if "fisher" in effects:
        found["fisher"] = mean("fisher")
    if "dose" in effects.coords:
        found["efficiency"] = found["efficiency"] * np.sign(effects["dose"])
    return found


def is_damaged(effects: xr.Dataset) -> xr.DataArray:
    """For each cell of a sweep."""
    effects = effects.reset_coords(drop=True)
    more_broken = (effects["broken"] - effects["baseline_broken"]).mean("item") > MOST_BROKEN
    return more_broken | (effects["empty"].mean("item") > MOST_EMPTY)


def doubts(effects: xr.Dataset, terms: Terms) -> dict[str, xr.DataArray]:
    """For each reason, the cells that can have no verdict."""
    names = {"unrated", "baseline_unrated", "empty", "variance", "pooled_variance"} & set(effects)
    own = effects[list(names)].reset_coords(drop=True).where((terms.own & terms.counted).rename(prompt="item"))
    unrated = xr.ufuncs.fmax(own["unrated"].mean("item"), own.get("baseline_unrated", own["unrated"]).mean("item"))
    return {
        "most of the replies are empty, or never leave their thoughts": own["empty"].mean("item") > MOST_EMPTY,
        f"the judge could not rate over {MOST_UNRATED:.0%} of the replies": unrated > MOST_UNRATED,
        "the judge gave all replies to a prompt the same rating": own.get("pooled_variance", own["variance"]).max(
            "item"
        )
        == 0,
    }
