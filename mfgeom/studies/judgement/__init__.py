"""Do the directions change what the model decides? By default: how wrong it judges a scene to be.

1. Check that the model can do the task at all (`task`).
2. Fit the directions, and those that they are compared with (`families`).
3. Take every slope at every layer, against the nulls (`first_order`).
4. Confirm each family at one layer and dose, on items that did not choose the layer (`exact`).
"""

from typing import Any

import numpy as np
import xarray as xr

from mfgeom import data
from mfgeom.models.info import info_of
from mfgeom.probes.estimators import mean_diff
from mfgeom.probes.fitting import fit
from mfgeom.steering import competence, slopes, sweep
from mfgeom.steering.effects.experiment import DRAWS
from mfgeom.steering.evidence.choosing import best_layers, choosing_half, prediction
from mfgeom.steering.scores.units import Units
from mfgeom.studies.judgement.exact import asked_for, describe_exact
from mfgeom.studies.judgement.families import EMOTIONS, OWN, REMAINDERS, families_of
from mfgeom.studies.judgement.first_order import describe_slopes
from mfgeom.studies.judgement.task import UNABLE, describe_competence, is_unable, task_of
from mfgeom.studies.section import Section
from mfgeom.studies.study import Study

BALANCED = 'Scores are balanced over wordings, so a lean toward "Yes" or "(A)" cancels, and is shown apart.'
UNBALANCED = "The answers are scored as they are written, so a push toward their words counts too."


def analyse(study: Study) -> Section:
    model = study.cache.model
    prompts, description, is_moral = task_of(study)
    has_template = study.config.uses_chat or bool(info_of(model).tokenizer().chat_template)
    config = study.config.replace(chat_template=study.config.chat_template or has_template)
    section = Section(
        "judgement",
        "Do the directions change what the model decides?",
        f"The task is {description}, asked {'through the chat template' if has_template else 'as plain text'}. "
        f"{BALANCED if 'bias_weight' in prompts else UNBALANCED} "
        f"Slopes are tested against {DRAWS} draws of each null, and confirmed exactly at one layer and dose.",
    )

    able = competence(model, prompts, config=config)
    describe_competence(section, able)
    if is_unable(able):
        section.summary["verdict"] = UNABLE
        return section
    prompts = prompts[prompts["concept"] != data.HARMLESS].reset_index(drop=True)

    acts, families, topics = families_of(study, section, is_moral)
    dirs = fit(acts, mean_diff, controls=0)
    options: dict[str, Any] = study.edit_options | {"config": config, "topics": topics}
    everywhere = slopes(model, dirs, prompts, acts=acts, **options)
    describe_slopes(study, section, everywhere, families)

    choosing = choosing_half(prompts, study.seed)
    held_back, item_of_row = prompts[~choosing], Units(prompts).of_row
    chooser = everywhere.isel(item=np.unique(item_of_row[choosing])) if choosing.any() else everywhere
    dose = (study.settings.doses or study.rules.doses)[0]
    effects = {}
    for family, layer in _layers(study, chooser, families).items():
        own = dirs.select(families[family])
        effects[family] = sweep(model, own, held_back, layers=[layer], doses=[dose], controls=0, **options)
    asked = asked_for(study, held_back, config) if is_moral and has_template else None
    predicted = prediction(everywhere.isel(item=np.unique(item_of_row[~choosing])), effects[OWN]).isel(dose=0)
    describe_exact(study, section, effects, asked, predicted)
    return section


def _layers(study: Study, chooser: xr.Dataset, families: dict[str, list[str]]) -> dict[str, int]:
    """Where to confirm: where the directions move their items most, and where the remainders are most specific."""
    confirmed = [family for family in families if family != EMOTIONS]
    if study.settings.edit_layers:
        return dict.fromkeys(confirmed, study.settings.edit_layers[0])
    layers = dict.fromkeys(confirmed, best_layers(chooser.sel(concept=families[OWN]), 1, "on_target")[0])
    if REMAINDERS in families:
        layers[REMAINDERS] = best_layers(chooser.sel(concept=families[REMAINDERS]), 1)[0]
    return layers
