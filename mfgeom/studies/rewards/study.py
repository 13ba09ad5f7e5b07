"""A checkpoint and its controls, one maze, and the intermediate results that the reward analyses share."""

import gc
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from pathlib import Path

import xarray as xr

from mfgeom import rewards
from mfgeom.core.activations import Activations
from mfgeom.core.errors import MfgeomError
from mfgeom.core.limits import MAX_DRAWS, require_count
from mfgeom.core.provenance import versions
from mfgeom.core.stimuli import Stimuli
from mfgeom.core.storage.files import digest
from mfgeom.core.storage.results import remembered
from mfgeom.core.vectors import Vectors
from mfgeom.geometry.means.classes import class_means
from mfgeom.hooks.cache import ActivationCache
from mfgeom.models.config import HookConfig
from mfgeom.models.identity.source import resolve_device, resolve_revision

FAILED = "failed check"
PAPER_SKIP, PROXY_SKIP = 50, 4
"""Tokens left out at the start of a story. Both are about a sixth of the texts that they are meant for."""


@dataclass(frozen=True)
class RewardSettings:
    """Everything about a run except the checkpoints. Without `stories`, the bundled proxy bank is used."""

    maze: rewards.Maze = field(default_factory=rewards.Maze)
    recipe: rewards.Recipe = field(default_factory=rewards.Recipe)
    sample: rewards.Sample = field(default_factory=rewards.Sample)
    episodes: int = 32
    bootstrap: int = 500
    seed: int = 0
    allow_failed: bool = False
    stories: Stimuli | None = None
    neutrals: Stimuli | None = None
    skip_tokens: int | None = None
    max_steps: int | None = None
    """Where training gives up on the behaviour check. See `train_until`."""
    control: bool = True
    """Whether a run that trains also trains the unrewarded control."""
    judge: str | None = "distilbert/distilbert-base-uncased-finetuned-sst-2-english:positive"
    """Of the sentiment of free replies, described as for `--judge`. None skips that test."""

    def __post_init__(self) -> None:
        require_count("bootstrap draws", self.bootstrap, MAX_DRAWS)
        require_count("episodes", self.episodes, MAX_DRAWS)
        if min(self.seed, self.skip) < 0:
            raise MfgeomError(f"The seed ({self.seed}) and the tokens to skip ({self.skip}) cannot be negative.")

    @property
    def skip(self) -> int:
        default = PROXY_SKIP if self.stories is None else PAPER_SKIP
        return default if self.skip_tokens is None else self.skip_tokens


def cached_behaviour(config: HookConfig, settings: RewardSettings, cache: Path) -> xr.Dataset:
    """`check_behaviour`, played once for each set of weights."""
    game = asdict(settings.maze), settings.episodes
    key = digest(resolve_revision(config), config.dtype, resolve_device(config).type, game, versions())
    return remembered(
        cache / "behaviour" / f"{key}.nc", partial(rewards.check_behaviour, config, settings.maze, settings.episodes)
    )


class RewardStudy:
    """The behaviour check runs first. Everything else is computed on first use, through the cache."""

    def __init__(
        self,
        checkpoint: HookConfig,
        naive: HookConfig,
        settings: RewardSettings,
        cache: Path,
        history: xr.Dataset | None = None,
        unrewarded: HookConfig | None = None,
    ) -> None:
        controls = {"naive": naive} | ({} if unrewarded is None else {"unrewarded": unrewarded})
        for control in controls.values():
            rewards.require_comparable(checkpoint, control)
        self.settings, self.cache, self.history = settings, cache, history
        self.n, self.seed = settings.bootstrap, settings.seed
        self.dialogue = rewards.dialogue_for(naive, settings.maze)
        played = cached_behaviour(checkpoint, settings, cache)
        if not settings.allow_failed:
            rewards.require_trained(played)
        self.passed = bool(played["passed"])
        self.label = "trained" if self.passed else FAILED
        self.subject = "the trained model" if self.passed else "the checkpoint that failed the check"
        self.configs = {self.label: checkpoint, **controls}
        self.behaviour = {model: cached_behaviour(config, settings, cache) for model, config in self.configs.items()}

    @cached_property
    def readings(self) -> dict[str, Activations]:
        """Every model on the trajectories."""
        return self.extract(self.settings.sample)

    @property
    def acts(self) -> dict[str, Activations]:
        """The `readings` of the checkpoint and the naive model."""
        return {model: self.readings[model] for model in (self.label, "naive")}

    @cached_property
    def means(self) -> dict[str, Vectors]:
        return {model: class_means(acts) for model, acts in self.acts.items()}

    @cached_property
    def vectors(self) -> dict[str, Vectors]:
        return {model: rewards.reward_vectors(means) for model, means in self.means.items()}

    @cached_property
    def layers(self) -> xr.Dataset:
        return rewards.choose_layers(self.acts[self.label])

    @cached_property
    def stories(self) -> Stimuli:
        return self.settings.stories or rewards.proxy_stories()

    @cached_property
    def emotions(self) -> Vectors:
        """Always from the naive model."""
        neutrals = self.settings.neutrals or rewards.proxy_neutrals()
        reader = self.reader(self.settings.skip)
        return rewards.emotion_vectors(reader.capture(self.stories), reader.capture(neutrals))

    def extract(self, sample: rewards.Sample) -> dict[str, Activations]:
        stimuli = rewards.trajectories(self.settings.maze, sample, self.dialogue)
        acts = {}
        for model, config in self.configs.items():
            gc.collect()  # A hooked model refers to itself, so only this frees it before the next one loads.
            acts[model] = rewards.extract(config, stimuli, self.cache)
        return acts

    def reader(self, skip: int = 0) -> ActivationCache:
        """The naive model, reading plain texts at the site of the reward vectors."""
        gc.collect()
        return ActivationCache(rewards.text_config(self.configs["naive"], skip), self.cache)
