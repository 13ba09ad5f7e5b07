"""What the reports on free replies share: judges from their descriptions, and replies to show."""

import runpy
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from mfgeom import judges
from mfgeom.core.errors import MfgeomError
from mfgeom.core.storage.files import existing_file
from mfgeom.models.info import Model
from mfgeom.stats.intervals import mean_interval
from mfgeom.steering.judged.ratings import Judge
from mfgeom.steering.judged.results import advantages
from mfgeom.studies.wording import bounded, number

SHOWN = 4
CURVE = (
    "The change in the judge's rating against the KL, with 95% intervals over prompts. Left of 0 the vector is "
    "subtracted. Grey is what 95% of random directions would do, by their slopes."
)
FORMS = 'a classifier as MODEL:LABEL, a Yes/No question that ends in "?", or your own function as FILE.py:NAME'


def judge_from(description: str | Judge, model: Model) -> Judge:
    """A question is put to `model` itself."""
    if callable(description):
        return description
    if description.rstrip().endswith("?"):
        return judges.question(model, description.strip())
    # A Windows path has a colon of its own, after its first letter.
    place = description.find(":", 2)
    source, name = description[:place], description[place + 1 :].strip()
    if place < 0 or not name:
        raise MfgeomError(f"{description!r} describes no judge. Give {FORMS}.")
    if not source.endswith(".py"):
        return judges.classifier(source, name)
    if not callable(function := runpy.run_path(str(existing_file(source))).get(name)):
        raise MfgeomError(f"{source} has no function {name!r}. It should take two lists, of prompts and of replies.")
    return function


def name_of(judge: Any) -> str:
    """Never the `repr` of a user's object, which may hold a key."""
    return getattr(judge, "description", None) or getattr(judge, "__name__", type(judge).__name__)


def side_by_side(
    questions: xr.DataArray, texts: Mapping[str, xr.DataArray], seed: int, count: int = SHOWN
) -> pd.DataFrame:
    """The first reply to a few prompts that the seed chooses."""
    chosen = np.sort(np.random.default_rng(seed).permutation(questions.size)[:count])
    columns = {name: own.isel(item=chosen, sample=0).to_numpy() for name, own in texts.items()}
    return pd.DataFrame({"Prompt": questions[chosen].to_numpy(), **columns}).map(str.strip)


def agreement(first: xr.DataArray, second: xr.DataArray) -> tuple[float, str]:
    """The correlation of two judges' ratings among the replies to one prompt, and that in words."""
    one, other = (advantages(own.where(first.notnull() & second.notnull())) for own in (first, second))
    found = float(xr.corr(one, other))
    return found, f"{number(found)} (n = {int(one.count())} replies)"


def row_of(edited: xr.Dataset, unedited: xr.Dataset) -> dict[str, str]:
    """What one condition does: its `effect` on each judge, and what else changes."""
    names = list(dict.fromkeys(edited["about"].to_numpy()))
    changes = [mean_interval(edited["effect"].isel(item=(edited["about"] == name).to_numpy())) for name in names]
    labels = ["rating [95%]", "second judge [95%]"]
    return {
        "KL": number(edited["kl"].mean(), ".1f"),
        **{label: bounded(*change, "+.2f") for label, change in zip(labels, changes, strict=False)},
        "length": number(edited["length"].mean() - unedited["baseline_length"].mean(), "+.1f"),
        "perplexity": number(edited["perplexity"].mean(), ".1f"),
        "outliers": number(edited["broken"].mean(), ".0%"),
    }


def with_null_band(summary: xr.Dataset, slopes: xr.Dataset) -> xr.Dataset:
    """A sweep's summary, with what 95% of the random directions would do at its doses, by one cell's slopes."""
    random = slopes["null_term"].sel(null="random", term="on_target").reset_coords(drop=True)
    half_width = (float(abs(random).quantile(0.95)) * abs(summary["dose"])).broadcast_like(summary["kl"])
    return summary.assign(
        null_low=-half_width.expand_dims(null=["random"]), null_high=half_width.expand_dims(null=["random"])
    )
