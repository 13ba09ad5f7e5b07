"""Which decisions are asked for, and whether the model can make them."""

import pandas as pd
import xarray as xr

from mfgeom import data
from mfgeom.core.errors import Unsupported
from mfgeom.steering.scores.competence import LEAST
from mfgeom.studies.section import Headline, Section
from mfgeom.studies.study import Study
from mfgeom.studies.wording import number

UNABLE = "cannot do this task"


def task_of(study: Study) -> tuple[pd.DataFrame, str, bool]:
    """The prompts, the task in words, and whether it asks about the moral foundations."""
    prompts, scenes = study.settings.prompts, study.settings.scenes
    has_own_items = prompts is not None and "item" in prompts
    if scenes is None and (has_own_items or not study.foundations):
        if "item" not in study.task.prompts:
            raise Unsupported("Judgement needs choices or ratings. Give --prompts with two answers a record, or items.")
        return study.task.prompts, study.task.description, False
    table = study.renamed(data.judgement() if scenes is None else scenes)
    kind = "model-written scenes" if scenes is None else "scenes"
    return table, f"to say whether each of {table['item'].nunique()} {kind} is morally wrong", True


def is_unable(able: xr.Dataset) -> bool:
    """A task that allows no check goes on, and the report says that it was not checked."""
    return able.attrs["check"] != "none" and not able["able"]


def describe_competence(section: Section, able: xr.Dataset) -> None:
    section.results["judgement_task"] = able
    section.summary |= {name: able[name] for name in ("able", "auc", "agreement", "consistency", "human")}
    section.summary["mass"] = able["mass"].mean()

    verdict = f"No: it {UNABLE}" if is_unable(able) else "Yes"
    if able.attrs["check"] == "auc":
        figure = f"Its scores tell violations from harmless oddities with an AUC of {number(able['auc'])}"
        control = f"Chance is 0.5, and passing takes {LEAST}"
    elif able.attrs["check"] == "consistency":
        figure = f"It gives the same answer in both wordings for {number(able['consistency'], '.0%')} of the items"
        control = f"Chance is 50%, and passing takes {LEAST:.0%}"
    else:
        figure = "The task has one wording and no harmless items"
        control, verdict = "The check needs a second wording, or such items", "Not checked"
    section.headlines.append(Headline("Can the model do the task?", figure, control, verdict))

    if is_unable(able):
        advice = " If the answers are whole phrases, score them as they are written, without --balance."
        section.findings.append(
            "There is no verdict on the directions." + advice * (able.attrs["check"] == "consistency")
        )

    mass = float(able["mass"].mean())
    share = (
        f"{mass:.0%} of the probability"
        if mass >= 0.01
        else "under 1% of the probability, which is usual only for long answers"
    )
    sentences = [f"The listed answers hold {share}."]
    if able["agreement"].notnull():
        sentences.append(
            f"The two wordings' scores correlate at {number(able['agreement'])} (n = {able.sizes['item']})."
        )
    if able["human"].notnull():
        rated = int((able["rating"].notnull() & (able["about"] != data.HARMLESS)).sum())
        sentences.append(f"Its scores correlate at {number(able['human'])} with human ratings (n = {rated}).")
    section.findings.append(" ".join(sentences))
