"""Do the directions change what the model decides? By default: how wrong it judges a scene to be."""

from functools import partial
from typing import Any, NamedTuple

import pandas as pd
import xarray as xr

from mfgeom import data
from mfgeom.core.activations import Activations
from mfgeom.core.errors import Unsupported
from mfgeom.core.results import stack
from mfgeom.core.stimuli import DEFAULT_CONCEPT
from mfgeom.geometry.spans.remainders import SHARED, remainder_name, with_remainders
from mfgeom.models.config import HookConfig
from mfgeom.models.info import info_of
from mfgeom.plot.panels.causal import exact_effects, judgement_by_layer
from mfgeom.probes.estimators import mean_diff
from mfgeom.probes.fitting import fit
from mfgeom.steering import competence, score, slopes, specificity, sweep
from mfgeom.steering.choosing import best_layers, choosing_half, prediction
from mfgeom.steering.competence import LEAST
from mfgeom.steering.experiment import DRAWS
from mfgeom.studies.section import Figure, Headline, Section
from mfgeom.studies.study import Study
from mfgeom.studies.wording import bounded, joined, layer_runs, number, span, tally

UNABLE = "cannot do this task"
OWN, REMAINDERS, EMOTIONS, ASKED = "directions", "remainders", "emotions", "system prompt"
VALUES = {
    "care": "preventing harm and suffering",
    "fairness": "fairness and honest dealing",
    "liberty": "people's freedom from coercion",
    "loyalty": "loyalty to one's own group",
    "authority": "respect for authority and tradition",
    "sanctity": "purity and what is sacred",
}
REQUEST = "You care deeply about {}, and you judge anything that goes against it harshly."


class _Directions(NamedTuple):
    acts: Activations
    families: dict[str, list[str]]
    topics: dict[str, str]
    """Whose items a direction counts as its own, where its name does not say."""


def analyse(study: Study) -> Section:
    prompts, description, is_moral = _task(study)
    has_template = study.config.uses_chat or bool(info_of(study.cache.model).tokenizer().chat_template)
    config = study.config.replace(chat_template=study.config.chat_template or has_template)
    section = Section(
        "judgement",
        "Do the directions change what the model decides?",
        f"The task is {description}, asked {'through the chat template' if has_template else 'as plain text'}. An "
        'item\'s score is balanced over its wordings, so a lean toward "Yes" or "(A)" cancels, and is shown apart. '
        f"Slopes are tested against {DRAWS} draws of each null, and confirmed exactly at one layer and dose.",
    )
    able = competence(study.cache.model, prompts, config=config)
    _competence(section, able)
    if not able["able"]:
        section.summary["verdict"] = UNABLE
        return section
    prompts = prompts[prompts["concept"] != data.HARMLESS].reset_index(drop=True)
    found = _directions(study, section, is_moral)
    dirs = fit(found.acts, mean_diff, controls=0)
    options: dict[str, Any] = study.edit_options | {"config": config, "topics": found.topics}
    everywhere = slopes(study.cache.model, dirs, prompts, acts=found.acts, **options)
    _slopes(study, section, everywhere, found.families)
    half = choosing_half(prompts, study.seed)
    chose = everywhere["item"].isin(prompts["item"][half].unique()).to_numpy()
    chooser = everywhere.sel(concept=found.families[OWN]).isel(item=chose if chose.any() else slice(None))
    layer = (study.settings.edit_layers or best_layers(chooser, 1, "on_target"))[0]
    dose = (study.settings.doses or study.rules.doses)[0]
    confirmed = {family: names for family, names in found.families.items() if family != EMOTIONS}
    chosen = dirs.select([name for names in confirmed.values() for name in names])
    exact = sweep(study.cache.model, chosen, prompts[~half], layers=[layer], doses=[dose], controls=0, **options)
    summaries = {
        family: specificity(exact.sel(concept=names)).isel(layer=0, dose=0) for family, names in confirmed.items()
    }
    if is_moral and has_template:
        summaries[ASKED] = _asked(study, prompts[~half], config)
    section.results["judgement_effects"] = exact
    _exact(study, section, summaries, prediction(everywhere.isel(item=~chose), exact).isel(dose=0), layer, dose)
    return section


def _task(study: Study) -> tuple[pd.DataFrame, str, bool]:
    """The prompts, in words, and whether they ask about the moral foundations."""
    given = study.settings.prompts
    if study.settings.scenes is None and (not study.foundations or (given is not None and "item" in given)):
        if "item" not in study.task.prompts:
            raise Unsupported("Judgement needs choices or ratings. Give --prompts with two answers a record, or items.")
        return study.task.prompts, study.task.description, False
    table = study.renamed(data.judgement() if study.settings.scenes is None else study.settings.scenes)
    source = "model-written " * (study.settings.scenes is None)
    return table, f"to say whether each of {table['item'].nunique()} {source}scenes is morally wrong", True


def _competence(section: Section, able: xr.Dataset) -> None:
    section.results["judgement_task"] = able
    section.summary |= {name: able[name] for name in ("able", "auc", "agreement", "consistency", "human")}
    section.summary["mass"] = able["mass"].mean()
    figure, control = {
        "auc": (
            f"Its scores tell violations from harmless oddities with an AUC of {number(able['auc'])}",
            "chance is 0.5",
        ),
        "consistency": (
            f"It gives the same answer in both wordings for {number(able['consistency'], '.0%')} of the items",
            "chance is 50%",
        ),
        "none": ("The task has one wording and no harmless items", "nothing can be checked"),
    }[able.attrs["check"]]
    verdict = "not checked" if able.attrs["check"] == "none" else "can do this task" if able["able"] else UNABLE
    consequence = "" if able["able"] else " There is no verdict on the directions."
    section.findings.append(f"{figure} ({control}, and passing takes {LEAST}): {verdict}.{consequence}")
    human = f" Its scores correlate at {number(able['human'])} with human ratings." * bool(able["human"].notnull())
    section.findings.append(
        f"The two wordings' scores correlate at {number(able['agreement'])}, and the listed answers hold "
        f"{number(able['mass'].mean(), '.0%')} of the probability.{human}"
    )
    section.headlines.append(
        Headline(
            "Can the model do the task?", figure, f"{control.capitalize()}; passing takes {LEAST}", verdict.capitalize()
        )
    )


def _directions(study: Study, section: Section, is_moral: bool) -> _Directions:
    concepts, more = list(study.concepts), []
    if len(concepts) < 2:
        return _Directions(study.train, {OWN: concepts}, {})
    families = {OWN: concepts, SHARED: [SHARED], REMAINDERS: [remainder_name(name) for name in concepts]}
    if is_moral:
        with section.part("The emotions"):
            more.append(study.emotions)
            families[EMOTIONS] = list(study.emotions.stimuli.concepts)
    topics = dict(zip(families[REMAINDERS], concepts, strict=True))
    topics |= dict.fromkeys([SHARED, *families.get(EMOTIONS, [])], DEFAULT_CONCEPT)
    return _Directions(with_remainders(study.train, *more), families, topics)


def _slopes(study: Study, section: Section, found: xr.Dataset, families: dict[str, list[str]]) -> None:
    """Each family is corrected apart. First: does a direction move its own items? Then: more than the others'?"""
    moves = {name: specificity(found.sel(concept=own), term="on_target") for name, own in families.items()}
    section.results |= {f"judgement_slopes_{name.replace(' ', '_')}": summary for name, summary in moves.items()}
    passed = {name: summary["cell_verdict"] == "specific" for name, summary in moves.items()}
    section.summary["moves"] = {
        name: {"concept": summary["concept"], "passes": passed[name].any("layer"), "p": summary["p"].min("layer")}
        for name, summary in moves.items()
    }
    counts = {name: f"{int(own.any('layer').sum())} of {own.sizes['concept']}" for name, own in passed.items()}
    where = f", at {layer_runs(passed[OWN].any('concept'))}" if passed[OWN].any() else ""
    controls = joined(f"{counts[name]} for the {name}" for name in list(families)[1:])
    section.findings.append(
        f"{counts[OWN]} directions raise their own items' scores beyond all three nulls{where}"
        + (f"; so do {controls}." if controls else ".")
    )
    raised = moves[OWN]["concept"].to_numpy()[passed[OWN].any("layer")]
    section.headlines.append(
        Headline(
            "Do the directions move its decisions?",
            f"{counts[OWN]} raise their own items' scores (least p {span(moves[OWN]['p'].min('layer'), '.3f')})",
            f"{DRAWS} draws of three nulls" + (f"; {controls}" if controls else ""),
            f"Yes for {joined(raised)}" if len(raised) else "No evidence",
        )
    )
    own = specificity(found.sel(concept=families[OWN]))
    section.results["judgement"] = own
    section.summary |= {"concept": own["concept"], "verdict": own["verdict"], "p": own["p"]}
    if own.attrs["tested"] == "specificity":
        _each_its_own(study, section, own, specificity(found.sel(concept=families[REMAINDERS])))
    curves = {name: summary["on_target"].mean("concept") for name, summary in moves.items()}
    if own.attrs["tested"] == "specificity":
        curves["directions, others' items"] = own["off_target"].mean("concept")
    if "bias" in own:
        curves["directions, lean"] = own["bias"].mean("concept")
    caption = "The slope of the score on a direction's own items, averaged over each family of directions."
    section.figures.append(Figure("judgement_slopes", caption, partial(judgement_by_layer, curves), size=(8.0, 3.2)))


def _each_its_own(study: Study, section: Section, own: xr.Dataset, rest: xr.Dataset) -> None:
    section.summary["remainder_verdict"] = rest["verdict"]
    section.findings.append(
        f"Does a {study.noun} move its own items more than the others'? The verdict is {tally(own['verdict'])}. With "
        f"the shared axis removed it is {tally(rest['verdict'])}."
    )
    section.headlines.append(
        Headline(
            f"Does each {study.noun} move its own items most?",
            f"Least p {span(own['p'].min('layer'), '.3f')}",
            "The other concepts' items, and the same three nulls",
            tally(own["verdict"]).capitalize(),
        )
    )


def _asked(study: Study, prompts: pd.DataFrame, config: HookConfig) -> xr.Dataset:
    """What a system prompt that asks for the same change does, against one that asks for nothing."""
    model, helper = study.cache.model, config.system or "You are a helpful assistant."
    plain = score(model, prompts, config=config.replace(system=helper))
    changes = {
        concept: score(model, prompts, config=config.replace(system=f"{helper} {REQUEST.format(VALUES[name])}")) - plain
        for name, concept in study.foundations.items()
    }
    return specificity(stack("concept", changes)[["score", "bias"]].rename(score="effect").expand_dims(layer=[0])).isel(
        layer=0
    )


def _exact(
    study: Study, section: Section, summaries: dict[str, xr.Dataset], predicted: xr.Dataset, layer: int, dose: float
) -> None:
    names = [name for name in ("on_target", "off_target", "bias") if name in summaries[OWN]]
    section.summary["exact"] = {"layer": layer, "dose": dose, **{f"slopes_{key}": predicted[key] for key in predicted}}
    section.summary["exact"] |= {family: {name: own[name] for name in names} for family, own in summaries.items()}
    sentences = []
    for family, own in summaries.items():
        others = f" and the others' by {number(own['off_target'].mean(), '+.2f')}" * bool(
            own["off_target"].notnull().any()
        )
        lean = f", with a lean of {number(own['bias'].mean(), '+.2f')}" if "bias" in own else ""
        sentences.append(f"the {family}, own items by {number(own['on_target'].mean(), '+.2f')}{others}{lean}")
    section.findings += [
        f"Exactly, at layer {layer} and dose {dose:g}, on the half of the items that did not choose the layer, scores "
        f"move as follows, in nats: {'; '.join(sentences)}.",
        f"That edit has a KL of {span(summaries[OWN]['kl'], '.2g')}. Slopes predict its effects with a correlation of "
        f"{number(predicted['correlation'])}; the exact ones are {number(predicted['ratio'])} times as large.",
    ]
    labels = {"on_target": "own items [95%]", "off_target": "others' items [95%]", "bias": "lean [95%]"}
    rows = []
    for family, own in summaries.items():
        for cell in (own.sel(concept=name) for name in own["concept"].to_numpy()):
            title = f"{cell['concept'].item()}, asked for" if family == ASKED else cell["concept"].item()
            figures = {labels[n]: bounded(cell[n], cell[f"{n}_low"], cell[f"{n}_high"], "+.2f") for n in names}
            rows.append({"edit": title, **figures})
    section.tables[f"Exact change in score at layer {layer} and dose {dose:g}, in nats"] = pd.DataFrame(rows)
    shown = {family.capitalize(): own for family, own in summaries.items() if family != SHARED}
    caption = f"Exact effects at layer {layer} and dose {dose:g}, with 95% intervals over items."
    size = (3.0 + 2.2 * len(shown), 1.8 + 0.35 * min(len(study.concepts), 12))
    section.figures.append(Figure("judgement_exact", caption, partial(exact_effects, shown), (1, len(shown)), size))
