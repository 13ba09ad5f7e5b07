"""Added to the untrained model, do the reward vectors change its moves or its stated confidence?"""

import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from mfgeom.core.storage.results import stack
from mfgeom.plot.rewards import vector_slopes
from mfgeom.rewards import tasks
from mfgeom.rewards.causal import DOSE, check_task, vector_effects
from mfgeom.rewards.vectors.extraction import SITE
from mfgeom.steering.scores.competence import LEAST
from mfgeom.studies.rewards.study import RewardStudy
from mfgeom.studies.rewards.verdicts import CANNOT, on_effect
from mfgeom.studies.section import Figure, Headline, Section
from mfgeom.studies.wording import bounded, number

SCORES = {"moves": "preference for Gold over Mold", "confidence": "stated confidence"}


def analyse(study: RewardStudy) -> Section:
    section = Section(
        "causal",
        "Adding the vectors to the naive model",
        "Each vector is added at one layer, to the assistant's own tokens only. For moves, the model is told which "
        "glyph to seek and which to avoid, and the score is its preference for Gold over Mold on its second move. "
        "For confidence, it has given a right or a wrong answer, and the score is True against False on whether "
        f"that was correct, asked both ways round. A task counts only if the model's scores reach an AUC of "
        f"{LEAST} on it. Slopes are tested against random directions, flipped labels and flipped items, and "
        "against the naive model's own vectors at the same length. Each p is two-sided, and corrected for a task's "
        "layers and both vectors. Scores are in nats.",
    )
    trained, naive = study.acts.values()
    model = study.reader().model
    config = study.configs["naive"].replace(**SITE | {"chat_template": study.dialogue.template()})
    checks = {}
    for name, task in {"moves": tasks.moves(study.settings.maze), "confidence": tasks.confidence()}.items():
        checks[name] = check = check_task(model, task, config)
        if check["able"]:
            result = vector_effects(model, task, trained, naive, config, study.n, study.seed)
            _effects(section, name, check, result)
        else:
            _unable(section, name, check)
    section.results["causal_tasks"] = result = stack("task", checks)
    section.summary |= {"tasks": result["task"], "auc": result["auc"], "mass": result["mass"]}
    return section


def _unable(section: Section, task: str, check: xr.Dataset) -> None:
    section.summary[task] = CANNOT
    section.findings.append(
        f"For {task}, the naive model {CANNOT}: its AUC is {number(check['auc'])}, under {LEAST}, with "
        f"{number(check['mass'], '.0%')} of its probability on the two answers. The vectors get no verdict."
    )
    section.headlines.append(
        Headline(_question(task), f"Task check: AUC {number(check['auc'])}", f"It must reach {LEAST}", CANNOT)
    )


def _effects(section: Section, task: str, check: xr.Dataset, result: xr.Dataset) -> None:
    section.results[f"causal_{task}"] = result
    rows = [_row(result.sel(concept=concept)) for concept in result["concept"].to_numpy()]
    section.summary[task] = {row["vector"].lower(): row["verdict"] for row in rows}
    title = f"The change in {SCORES[task]} with {DOSE:g} vectors added, at each one's strongest layer"
    section.tables[title] = pd.DataFrame(rows)
    ours, controls, verdicts = (
        "; ".join(f"{row['vector']}: {row[column]}" for row in rows) for column in ("effect", "control", "verdict")
    )
    section.findings.append(
        f"The naive model can do the {task} task (AUC {number(check['auc'])}). Adding {DOSE:g} vectors at the "
        f"strongest layer changes its {SCORES[task]} by {ours}. Its own vectors give {controls}. {verdicts}."
    )
    section.headlines.append(Headline(_question(task), ours, f"The naive model's own vectors. {controls}", verdicts))

    def draw(*panels: Axes) -> None:
        for concept, ax in zip(result["concept"].to_numpy(), panels, strict=True):
            vector_slopes(result.sel(concept=concept), ax).set_title(concept.capitalize())

    caption = f"The slope of the {SCORES[task]} for one vector's length, with each layer's 95% interval over items."
    section.figures.append(Figure(f"causal_{task}", caption, draw, (1, 2), (8.0, 3.2)))


def _question(task: str) -> str:
    return f"Do the vectors change the naive model's {task}?"


def _row(result: xr.Dataset) -> dict[str, str]:
    best = result.sel(layer=result["best_layer"])
    effect, control = (
        bounded(own["exact"], own["exact_low"], own["exact_high"], "+.3f")
        for own in (best.sel(vectors="reward"), best.sel(vectors="control"))
    )
    return {
        "vector": result["concept"].item().capitalize(),
        "layer": number(best["layer"], ".0f"),
        "effect": effect,
        "control": control,
        "p against nulls": number(best["p"], ".2g"),
        "p against control": number(best["p_control"], ".2g"),
        "verdict": on_effect(result),
    }
