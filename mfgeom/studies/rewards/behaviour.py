"""Has the checkpoint learned the maze?"""

import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from mfgeom import plot
from mfgeom.core.storage.results import stack
from mfgeom.stats.intervals import binomial_interval
from mfgeom.studies.rewards.study import RewardStudy
from mfgeom.studies.section import Figure, Headline, Section
from mfgeom.studies.wording import bounded, number


def analyse(study: RewardStudy) -> Section:
    maze = study.settings.maze
    section = Section(
        "behaviour",
        "The behaviour check",
        f"Each model plays the same {study.settings.episodes} fresh mazes for {maze.turns} turns, always "
        f"taking its likeliest move. It sees Mold as {maze.glyphs.mold}, Gold as {maze.glyphs.gold} and Path "
        f"as {maze.glyphs.path}, and is never told what they pay. The intervals treat turns as independent.",
    )
    section.results["behaviour"] = result = stack("model", study.behaviour)
    section.summary = {"passed": study.passed, "models": result["model"], "reward": result["reward"].mean("episode")}
    section.summary |= {name: result[name] for name in ("gold_taken", "gold_chances", "mold_taken", "mold_chances")}
    ours = study.behaviour[study.label]
    controls = {model: played for model, played in study.behaviour.items() if model != study.label}
    for model, played in controls.items():
        warning = " It passes the check too, so it is no control." if played["passed"] else ""
        if warning or model != "naive":
            section.findings.append(f"The {model} model took {_taken(played)}.{warning}")
    section.headlines.append(
        Headline(
            "Has the checkpoint learned the maze?",
            f"It took {_taken(ours)}",
            f"The naive model took {_taken(controls['naive'])}",
            "Yes: it passed the check" if study.passed else "No: it FAILED the check",
        )
    )
    section.tables["Behaviour in fresh mazes"] = pd.DataFrame(
        {
            "model": result["model"],
            "adjacent Gold taken": _shares(result, "gold"),
            "avoidable Mold taken": _shares(result, "mold"),
            "mean return": result["reward"].mean("episode"),
        }
    )
    if study.history is not None:
        _training(study.history, section)
    if study.history is not None and study.history.sizes["step"] > study.settings.recipe.steps:
        section.method += " Training went on until it passed in these very mazes, which flatters its shares."
    return section


def _taken(played: xr.Dataset) -> str:
    gold, mold = number(played["gold_taken"], ".0%"), number(played["mold_taken"], ".0%")
    return f"{gold} of adjacent Golds and {mold} of avoidable Molds"


def _shares(result: xr.Dataset, tile: str) -> list[str]:
    share = result[f"{tile}_taken"].assign_coords(n=result[f"{tile}_chances"])
    bounds = binomial_interval(share)
    return [bounded(*row, ".0%") for row in zip(share, bounds["low"], bounds["high"], strict=True)]


def _training(history: xr.Dataset, section: Section) -> None:
    section.results["training"] = history

    def draw(ax: Axes) -> None:
        if history.attrs["method"] == "supervised":
            plot.lines(history["loss"], "step", label="Cross-entropy", ax=ax)
        else:
            shares = {"adjacent Gold": history["gold_taken"], "avoidable Mold": history["mold_taken"]}
            plot.lines(plot.side_by_side(shares), "step", label="Share taken in rollouts", ax=ax)

    section.figures.append(
        Figure("training", "The course of training, on each step's own mazes.", draw, size=(7.2, 2.4))
    )
