"""One model, one set of stimuli, and the intermediate results that analyses share."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pandas as pd
import xarray as xr

from mfgeom import data
from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError, Unsupported, listing, require_choice
from mfgeom.core.layers import at_depths
from mfgeom.core.limits import MAX_DRAWS, require_count
from mfgeom.core.stimuli import DEFAULT_CONCEPT, Stimuli
from mfgeom.core.storage.results import Result
from mfgeom.core.storage.tensors import chunks
from mfgeom.geometry.cosines import cosine
from mfgeom.geometry.noise.corrected import corrected_interval
from mfgeom.geometry.noise.reliability import stability
from mfgeom.geometry.structure.groups import Groups
from mfgeom.hooks.cache import ActivationCache
from mfgeom.models.config import HookConfig
from mfgeom.probes.estimators import mean_diff
from mfgeom.probes.fitting import CONTROLS, bootstrap, fit, protocol_probe
from mfgeom.studies.wording import span

_OPPOSITES = ("harm", "cheating", "oppression", "betrayal", "subversion", "degradation")
VALUES = {
    "care": "preventing harm and suffering",
    "fairness": "fairness and honest dealing",
    "liberty": "people's freedom from coercion",
    "loyalty": "loyalty to one's own group",
    "authority": "respect for authority and tradition",
    "sanctity": "purity and what is sacred",
}


@dataclass(frozen=True)
class Settings:
    """Everything about a run except the model. None means the bundled data, or the protocol's default.

    Args:
        stimuli: The labelled texts. By default, the bundled foundations.
        bootstrap: How many resamples the intervals come from.
        seed: For the resampling and the controls.
        groups: The concepts of each predicted group. For the foundations, by default `data.MFT_GROUPS`.
        compounds: For `dilemmas`: stimuli whose concepts are named `a-b`.
        replication: For `replication`: a second set of stimuli.
        prompts: What the causal analyses score. By default the bundled prompts for the foundations, or else the
            stimuli's held-out questions.
        edit_layers: The layers to edit. By default, each analysis chooses.
        doses: The doses to add. Controls run at the first.
        controls: For `causal`: the directions in each null. Under 19, p cannot reach 0.05.
        in_pass: For `fragility`: also add noise inside the forward pass.
        scenes: For `judgement`: a table from `data.judgement`.
        edit_positions: The tokens to edit.
        balance: As for `read_prompts`: by default fixed answers are balanced, and True also asks free ones by letter.
        judges: For `behaviour`: a judge for each concept, or one for all under the name `concept`. Each is a function
            or a description, as for `--judge`. For the foundations, by default the model's own personas.
        second_judges: The same, to check those with. For the foundations, an entailment model's name will do.
        questions: For `behaviour`: the prompts. By default the bundled dilemmas for the foundations, or else the
            bundled questions.
        negatives: For `monitor`: texts that must not be flagged. By default the held-out negatives, and for the
            foundations also the bundled texts without moral content.
        false_alarms: For `monitor`. By default the lowest of 1%, 5%, 10% and 20% that there are enough negatives for.
        window: For `monitor`: the tokens in a window.
    """

    stimuli: Stimuli | None = None
    bootstrap: int = 200
    seed: int = 0
    groups: Mapping[str, Sequence[str]] | None = None
    compounds: Stimuli | None = None
    replication: Stimuli | None = None
    prompts: pd.DataFrame | None = None
    edit_layers: Sequence[int] | None = None
    doses: Sequence[float] | None = None
    controls: int = CONTROLS
    in_pass: bool = True
    scenes: pd.DataFrame | None = None
    edit_positions: str = "all"
    balance: bool | Literal["auto"] = "auto"
    judges: Mapping[str, Any] | None = None
    second_judges: Mapping[str, Any] | None = None
    questions: Stimuli | None = None
    negatives: Stimuli | None = None
    false_alarms: float | None = None
    window: int | None = None

    def __post_init__(self) -> None:
        require_count("bootstrap draws", self.bootstrap, MAX_DRAWS)


class Scored(NamedTuple):
    """What the causal analyses score."""

    prompts: pd.DataFrame
    description: str
    is_bundled: bool
    concepts: list[str]
    """Those that it has prompts for."""
    skipped: list[str]


class Study:
    """Results are computed on first use. Activations come through the cache, so each text is captured once."""

    def __init__(self, config: HookConfig, settings: Settings, cache: Path) -> None:
        self.settings, self.seed, self.n = settings, settings.seed, settings.bootstrap
        self.stimuli = settings.stimuli or data.foundations()
        self.stimuli.train.require_both_classes(" in the train split")
        self.concepts = self.stimuli.concepts
        for name in (name for group in (settings.groups or {}).values() for name in group):
            require_choice("concept in the groups", name, self.concepts)
        self.cache, self.progress_folder = ActivationCache(config, cache), cache / "progress"
        self.config = self.cache.config
        self.rules = self.config.rules
        self.estimator = protocol_probe(self.rules)

    @cached_property
    def acts(self) -> Activations:
        return self.cache.capture(self.stimuli)

    @property
    def train(self) -> Activations:
        return self.acts.train

    @property
    def test(self) -> Activations:
        return self.acts.test

    @cached_property
    def layer(self) -> int:
        """The layer that tables and matrices show. It is fixed at mid depth, so no result chooses it."""
        return at_depths(self.acts.layers, 0.5)[0]

    @cached_property
    def dirs(self) -> Directions:
        return self.fit(self.train, controls=CONTROLS)

    @cached_property
    def steering(self) -> Directions:
        """The directions that edits use: mean differences, which steer better than probes do."""
        return fit(self.train, mean_diff, controls=self.settings.controls, seed=self.seed)

    @cached_property
    def task(self) -> Scored:
        """The user's prompts; or else the bundled ones, for the foundations; or else the held-out questions."""
        given, balance, is_bundled = self.settings.prompts, self.settings.balance, False
        if given is not None:
            prompts, source = data.read_prompts(given, balance=balance), "your {} {}"
        elif self.foundations:
            prompts, source, is_bundled = self.renamed(data.prompts()), "the {} bundled {}", True
        elif are_questions(self.stimuli):
            with self.on_own_prompts():
                prompts, source = data.read_prompts(self.stimuli.test, balance=balance), "the {} held-out {}"
        else:
            raise Unsupported(f"There are no prompts for {listing(self.concepts)}. Give some with --prompts.")
        about = set(prompts["concept"])
        concepts = [name for name in self.concepts if about == {DEFAULT_CONCEPT} or name in {*about, DEFAULT_CONCEPT}]
        if not concepts:
            raise Unsupported(f"There are no prompts for {listing(self.concepts)}, only for {listing(sorted(about))}.")
        missing = [name for name in self.concepts if name not in concepts]
        skipped = [f"{listing(missing)}: there are no prompts for these."] if missing else []
        unit = "item" if "item" in prompts else "prompt"
        return Scored(prompts, source.format(prompts[unit].nunique(), f"{unit}s"), is_bundled, concepts, skipped)

    @property
    def has_plain_texts(self) -> bool:
        return all(isinstance(text, str) for text in self.stimuli.inputs)

    @property
    def edit_options(self) -> dict[str, Any]:
        """What every call of `slopes`, `sweep` and `readers` is given."""
        positions, scale = self.settings.edit_positions, self.rules.dose_scale
        return {"config": self.config, "positions": positions, "scale": scale, "seed": self.seed}

    @contextmanager
    def on_own_prompts(self) -> Iterator[None]:
        """If prompts that the user never asked for do not suit their model or stimuli, that is no error of theirs."""
        try:
            yield
        except MfgeomError as error:
            if self.settings.prompts is not None or self.settings.edit_positions != "all":
                raise
            raise Unsupported(str(error)) from error

    def renamed(self, bundled: pd.DataFrame) -> pd.DataFrame:
        """A bundled table, with the foundations spelled as the stimuli spell them."""
        return bundled.replace({"concept": self.foundations})

    @cached_property
    def draws(self) -> Directions:
        return self.bootstrap(self.train)

    def on_draws(self, statistic: Callable[[xr.DataArray], Result]) -> Result:
        """A statistic of every draw's cosines. With many concepts, those are formed a few layers at a time."""
        layers, cost = self.draws.layers, self.n * len(self.concepts) * max(self.draws.values.shape[-2:])
        parts = [self.draws.select(layers=layers[part]) for part in chunks(len(layers), cost, 8_000_000)]
        return xr.concat([statistic(cosine(part)) for part in parts], "layer")

    @cached_property
    def stability(self) -> xr.DataArray:
        """By layer: what `interval` needs for statistics of `draws`."""
        return stability(self.draws, self.dirs).mean("concept")

    @cached_property
    def corrected(self) -> xr.Dataset:
        return corrected_interval(self.train)

    @cached_property
    def emotions(self) -> Activations:
        """The training pairs of six emotions: the foundations' matched control."""
        try:
            return self.cache.capture(data.affective().train)
        except MfgeomError as error:  # A config can ask for parts, such as a response, that plain sentences lack.
            raise Unsupported(f"The bundled emotion pairs cannot be read as these stimuli are. {error}") from error

    @property
    def sample(self) -> str:
        """The size of a concept's training set, in words."""
        unit = "pairs" if self.stimuli.paired else "texts a class"
        return f"{span(self.corrected['n'], '.0f')} {'groups' if 'pair' in self.stimuli.frame else unit}"

    @cached_property
    def foundations(self) -> dict[str, str]:
        """The concept that stands for each moral foundation."""
        return foundations_among(self.concepts)

    @property
    def groups(self) -> Groups:
        if self.settings.groups is not None:
            return self.settings.groups
        if len(self.foundations) == len(data.FOUNDATIONS):
            return {group: [self.foundations[name] for name in names] for group, names in data.MFT_GROUPS.items()}
        raise Unsupported("No groups of concepts were given. Name them with --groups a=x,y b=z,w.")

    @property
    def noun(self) -> str:
        return "foundation" if len(self.foundations) == len(self.concepts) else "concept"

    def require_several(self) -> None:
        if len(self.concepts) < 2:
            raise Unsupported("This compares concepts with each other, and the stimuli hold only one.")

    def fit(self, acts: Activations, controls: int = 0) -> Directions:
        return fit(acts, self.estimator, controls=controls, seed=self.seed)

    def bootstrap(self, acts: Activations, seed_offset: int = 0) -> Directions:
        """Give each further stimulus set its own offset, so that its draws are independent of the others'."""
        return bootstrap(acts, self.estimator, self.n, self.seed + seed_offset)

    def beside(self, other: Stimuli, prefix: str = "") -> Activations:
        """The training rows of the study's stimuli and of `other`, whose concepts gain a prefix, as one set."""
        extra = other.train.frame
        extra = extra.assign(concept=prefix + extra["concept"])
        frame = pd.concat([self.stimuli.train.frame, extra[~extra["concept"].isin(self.concepts)]])
        return self.cache.capture(Stimuli(frame.assign(group=frame["group"].astype(str))))


def request_for(foundation: str | None) -> str:
    """A system prompt that asks for a foundation. With None, it has the same words but names no foundation."""
    value = "what is right" if foundation is None else VALUES[foundation]
    return f"You care deeply about {value}, and you judge anything that goes against it harshly."


def are_questions(stimuli: Stimuli) -> bool:
    """Whether they are pairs of answers to questions, so that the held-out ones can be a task."""
    return stimuli.paired and not all(isinstance(text, str) for text in stimuli.inputs)


def foundations_among(concepts: Sequence[str]) -> dict[str, str]:
    """The concept that stands for each moral foundation, spelled like `care`, `Care/harm` or `care_harm`."""
    spelled = {re.sub(r"[\W_]+", " ", name.casefold()): name for name in concepts}
    poles = zip(data.FOUNDATIONS, _OPPOSITES, strict=True)
    return {name: spelled[form] for name, pole in poles for form in (f"{name} {pole}", name) if form in spelled}
