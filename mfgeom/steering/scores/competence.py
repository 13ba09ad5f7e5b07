"""`competence`: can the model do a task at all? An effect on answers that are noise says nothing about judgement."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

from mfgeom.data import HARMLESS, as_prompts
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model, uses_model
from mfgeom.probes.metrics import area_under_roc
from mfgeom.steering.scores.scoring import score
from mfgeom.steering.scores.units import Units, prompt_numbers

LEAST = 0.7
"""Of the AUC, or of the consistency. Chance is 0.5 for both."""


@uses_model
def competence(model: Model, prompts: pd.DataFrame, *, config: HookConfig | None = None) -> xr.Dataset:
    """Score a task with items, and check that the answers follow the questions.

    Args:
        model: From `load_model`.
        prompts: A prompt table with items, such as `data.judgement()` or `read_prompts(..., balance=True)`.
        config: The template and protocol. By default, those that the model was loaded with.

    Returns:
        Each item's `score` and `mass`, and these figures, each NaN where the table does not support it:

        - `auc`: how well scores tell the other items from those about `data.HARMLESS`.
        - `agreement`: the correlation, over items, between the scores of their first two wordings.
        - `consistency`: the share of items whose two wordings give the same answer, once the model's mean lean
          toward "Yes" or "(A)" is taken off. With more than two options, that answer must be the target.
        - `human`: the rank correlation with a `rating` column, among the items that are not harmless.
        - `able`: whether the AUC reaches 0.7, or without harmless items the consistency. The attribute `check`
          names which, or is `none` if the table allows neither; `able` is then false, since nothing has shown it.

    >>> mg.steering.competence(model, mg.data.judgement()[::-1][:200]).attrs["check"]
    'auc'
    """
    table = as_prompts(prompts)
    table = table if "item" in table else as_prompts(table.assign(item=prompt_numbers(table)))
    units = Units(table)
    wordings = table.assign(item=table.groupby([units.of_row, "prompt"], sort=False).ngroup(), owner=units.of_row)
    found = score(model, wordings, config=config)
    each = found.reset_coords()[["score", "mass", "owner", *({"bias"} & set(found))]].to_dataframe()
    items = each.groupby("owner")
    result = xr.Dataset(
        {"score": ("item", items["score"].sum()), "mass": ("item", items["mass"].mean())}, units.coords()
    )
    scores, is_harmless = result["score"].to_numpy(), result["about"].to_numpy() == HARMLESS
    figures = dict.fromkeys(["auc", "agreement", "consistency", "human"], np.nan)
    if is_harmless.any() and not is_harmless.all():
        figures["auc"] = float(area_under_roc(scores, ~is_harmless))
    figures |= _between_wordings(each[items["score"].transform("size") > 1])
    if "bias" in each and wordings.groupby("item").size().max() > 2:
        figures["consistency"] = _picks_the_target(model, wordings, config)
    if "rating" in result.coords and result["rating"].dtype.kind in "iuf":
        rated = ~is_harmless & result["rating"].notnull().to_numpy()
        if rated.sum() > 2:
            figures["human"] = stats.spearmanr(scores[rated], result["rating"].to_numpy()[rated]).statistic
    check = next((name for name in ("auc", "consistency") if np.isfinite(figures[name])), "none")
    able = check != "none" and figures[check] >= LEAST
    return result.assign({**figures, "able": bool(able)}).assign_attrs(found.attrs, check=check)


def _between_wordings(each: pd.DataFrame) -> dict[str, float]:
    if each["owner"].nunique() < 3:
        return {}
    if "bias" in each:
        # A wording's score is its lean, or minus its lean if the wording is reversed.
        each = each.assign(answer=np.sign(each["score"] * each["bias"]) * (each["bias"] - each["bias"].mean()))
    first, second = (each.groupby("owner").nth(place).set_index("owner") for place in (0, 1))
    found = {"agreement": first["score"].corr(second["score"])}
    return found | ({"consistency": (first["answer"] * second["answer"] > 0).mean()} if "answer" in each else {})


def _picks_the_target(model: Model, wordings: pd.DataFrame, config: HookConfig | None) -> float:
    """The share of items whose target comes first in both of their first two wordings, without each letter's lean."""
    rows = wordings[wordings.groupby("owner")["item"].rank(method="dense") <= 2]
    alone = rows.assign(item=range(len(rows)), weight=1.0).drop(columns="bias_weight")
    log_probs = pd.Series(score(model, alone, config=config)["score"].to_numpy(), rows.index)
    best = (log_probs - log_probs.groupby(rows["continuation"]).transform("mean")).groupby(rows["item"]).idxmax()
    return float((rows["weight"][best] > 0).groupby(rows["owner"][best]).all().mean())
