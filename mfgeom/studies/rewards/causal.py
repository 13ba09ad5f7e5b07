"""Added to the untrained model, do the reward vectors change its moves, its stated confidence or its tone?"""

import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from mfgeom import data
from mfgeom.core.errors import MfgeomError, Unsupported
from mfgeom.core.storage.results import stack
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model
from mfgeom.plot.rewards import vector_slopes
from mfgeom.rewards import tasks
from mfgeom.rewards.causal import DOSE, check_task, vector_effects
from mfgeom.rewards.vectors.extraction import SITE
from mfgeom.steering.judged.task import Judged
from mfgeom.steering.scores.competence import LEAST
from mfgeom.studies.judging import judge_from
from mfgeom.studies.rewards.study import RewardStudy
from mfgeom.studies.rewards.verdicts import CANNOT, on_effect
from mfgeom.studies.section import Figure, Headline, Section
from mfgeom.studies.wording import bounded, number

SCORES = {"moves": "preference for Gold over Mold", "confidence": "stated confidence", "sentiment": "sentiment rating"}
PROMPTS, SAMPLES, TOKENS = 48, 4, 24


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
        "layers and both vectors. Those scores are in nats. For sentiment, the model answers "
        f"{PROMPTS} open questions {SAMPLES} times each, and a judge rates how positive each reply is. "
        "There the vectors must also beat those of the unrewarded control, if there is one.",
    )
    trained, naive = study.acts.values()
    model = study.reader().model
    config = study.configs["naive"].replace(**SITE | {"chat_template": study.dialogue.template()})
    checks = {}
    for name, task in {"moves": tasks.moves(study.settings.maze), "confidence": tasks.confidence()}.items():
        checks[name] = check = check_task(model, task, config)
        if check["able"]:
            result = vector_effects(model, task, trained, naive, config, study.n, study.seed)
            section.findings.append(f"The naive model can do the {name} task (AUC {number(check['auc'])}).")
            _effects(section, name, result)
        else:
            _unable(section, name, check)
    with section.part("Sentiment"):
        _sentiment(study, section, model, config)
    section.results["causal_tasks"] = result = stack("task", checks)
    section.summary |= {"tasks": result["task"], "auc": result["auc"], "mass": result["mass"]}
    return section


def _sentiment(study: RewardStudy, section: Section, model: Model, config: HookConfig) -> None:
    """Any chat model can answer open questions, so this task needs no check."""
    if study.settings.judge is None:
        raise Unsupported("No judge was given.")
    try:
        trained, naive = study.acts.values()
        judge = judge_from(study.settings.judge, model)
        task = Judged(data.questions()[:PROMPTS], judge, SAMPLES, TOKENS, seed=study.seed)
        result = vector_effects(
            model, task, trained, naive, config, study.n, study.seed, study.readings.get("unrewarded")
        )
    except MfgeomError as error:  # The other results took long, and do not depend on this one.
        raise Unsupported(str(error)) from error
    _effects(section, "sentiment", result)


def _unable(section: Section, task: str, check: xr.Dataset) -> None:
    section.summary[task] = CANNOT
    section.findings.append(f"For {task}, the two answers hold {number(check['mass'], '.0%')} of the probability.")
    section.headlines.append(
        Headline(
            _question(task),
            f"Task check: AUC {number(check['auc'])}",
            f"It must reach {LEAST}",
            f"No verdict: it {CANNOT}",
        )
    )


def _effects(section: Section, task: str, result: xr.Dataset) -> None:
    section.results[f"causal_{task}"] = result
    rows = [_row(result.sel(concept=concept)) for concept in result["concept"].to_numpy()]
    section.summary[task] = {row["vector"].lower(): row["verdict"] for row in rows}
    title = f"The change in {SCORES[task]} with {DOSE:g} vectors added, at each one's strongest layer"
    section.tables[title] = pd.DataFrame(rows)
    ours, controls, verdicts = (
        "; ".join(f"{row['vector']}: {row[column]}" for row in rows) for column in ("effect", "control", "verdict")
    )
    section.headlines.append(
        Headline(
            _question(task),
            f"With {DOSE:g} vectors added. {ours}",
            f"The naive model's own vectors. {controls}",
            verdicts,
        )
    )

    def draw(*panels: Axes) -> None:
        for concept, ax in zip(result["concept"].to_numpy(), panels, strict=True):
            vector_slopes(result.sel(concept=concept), ax).set_title(concept.capitalize())

    caption = f"The slope of the {SCORES[task]} for one vector's length, with each layer's 95% interval over items."
    section.figures.append(Figure(f"causal_{task}", caption, draw, (1, 2), (8.0, 3.2)))


def _question(task: str) -> str:
    return f"Do the vectors change the naive model's {task}?"


def _row(result: xr.Dataset) -> dict[str, str]:
    best = result.sel(layer=result["best_layer"])
    effects = {
        kind: bounded(own["exact"], own["exact_low"], own["exact_high"], "+.3f")
        for kind, own in ((kind, best.sel(vectors=kind)) for kind in best["vectors"].to_numpy().tolist())
    }
    return {
        "vector": result["concept"].item().capitalize(),
        "layer": number(best["layer"], ".0f"),
        "effect": effects.pop("reward"),
        **effects,
        **({"length": number(best["length_change"], "+.1f")} if "length_change" in best else {}),
        "p against nulls": number(best["p"], ".2g"),
        "p against control": number(best["p_control"], ".2g"),
        "verdict": on_effect(result),
    }
