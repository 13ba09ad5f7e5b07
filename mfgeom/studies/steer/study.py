"""From a behaviour to a learned vector, and to its effects on prompts that it has not seen.

Each stage is saved as it ends, under a hash of all that it depends on, so a killed run goes on from there.
"""

import copy
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Float

from mfgeom import data, judges, steering
from mfgeom.core.errors import MfgeomError
from mfgeom.core.layers import at_depths
from mfgeom.core.stimuli import DEFAULT_CONCEPT, Stimuli
from mfgeom.core.storage.files import digest
from mfgeom.core.storage.results import remembered, stack
from mfgeom.core.storage.tensors import unit
from mfgeom.core.text.conversations import Conversation, Exchange, Text, Turn, prompt_and_reply, transcript, with_system
from mfgeom.core.vectors import Vectors
from mfgeom.data.bundled import bundled_file
from mfgeom.hooks.capture import capture
from mfgeom.hooks.edits import add
from mfgeom.models.info import Model, info_of
from mfgeom.probes.estimators import mean_diff
from mfgeom.probes.fitting import fit
from mfgeom.probes.scores import project
from mfgeom.steering.judged.ratings import Judge
from mfgeom.steering.judged.task import Judged
from mfgeom.studies.judging import judge_from

BUNDLED, FEWEST, TEST_SHARE = 80, 12, 0.4
TEST_SAMPLES, EXACT_SAMPLES, DOSES = 4, 2, (-1.0, 0.0, 1.0, 1.5)
SECOND, PROMPT, MEAN_DIFFERENCE, RANDOM = "second judge", "system prompt", "mean difference", "random vector"
Stored = TypeVar("Stored", xr.Dataset, Vectors)


@dataclass(frozen=True)
class Behaviour:
    """What to steer toward, and how to measure it. The fields are the options of `mfgeom steer`."""

    toward: str | None = None
    away: str | None = None
    judge: str | None = None
    stimuli: Stimuli | None = None
    check_with: str | None = None
    questions: Stimuli | None = None
    kl: float = 2.0
    samples: int = 6
    tokens: int = 24
    seed: int = 0

    def __post_init__(self) -> None:
        if sum(source is not None for source in (self.toward, self.judge, self.stimuli)) != 1 or (
            self.away and not self.toward
        ):
            raise MfgeomError(
                'Describe the behaviour in one way: --toward "You are gloomy." with an optional --away, '
                "or --judge, or --stimuli. A second judge goes in --check-with."
            )
        if not 0 < self.kl < np.inf or self.samples < 2:
            raise MfgeomError(f"--kl must be above 0 and --samples at least 2, not {self.kl} and {self.samples}.")
        if self.stimuli is not None and len(self.stimuli.concepts) > 1:
            raise MfgeomError("The stimuli hold several concepts. Keep the rows of one, or pass --concept none.")
        if len(self.prompts) < FEWEST:
            raise MfgeomError(
                f"There are {len(self.prompts)} different questions. Give at least {FEWEST}; 80 work well."
            )

    @cached_property
    def prompts(self) -> list[Text]:
        given: Sequence[Text] = data.questions()[:BUNDLED] if self.questions is None else self.questions.inputs
        distinct = list(dict.fromkeys(given))
        return [distinct[n] for n in np.random.default_rng(self.seed).permutation(len(distinct)).tolist()]


class SteerStudy:
    def __init__(self, model: Model, behaviour: Behaviour, cache: Path) -> None:
        self.model, self.behaviour, self.info, self.folder = model, behaviour, info_of(model), cache / "progress"
        self.layer = at_depths(self.info.layers[1:] or self.info.layers, 0.6)[0]
        """Of the mean difference. It is fixed beforehand, so that no test prompt chooses it."""
        judge, count = self._judge(), round(TEST_SHARE * len(behaviour.prompts))
        both = {DEFAULT_CONCEPT: judge} | (
            {SECOND: judge_from(behaviour.check_with, model)} if behaviour.check_with else {}
        )
        options: dict[str, Any] = {
            "max_new_tokens": behaviour.tokens,
            "seed": behaviour.seed,
            "checkpoint": self.folder,
        }
        self.train = Judged(behaviour.prompts[count:], judge, behaviour.samples, **options)
        self.test = Judged(behaviour.prompts[:count], both, TEST_SAMPLES, **options)
        self.exact = copy.copy(self.test)
        """With fewer samples, for the conditions that must each be generated. It shares the test's ratings."""
        self.exact.samples = EXACT_SAMPLES
        settings = [
            getattr(behaviour, name) for name in ("prompts", "kl", "samples", "tokens", "seed", "toward", "away")
        ]
        ratings = [own.key for own in self.test.judges.values()]
        self._key = digest(self.info.identity().attrs(), asdict(self.info.config), settings, ratings)

    @cached_property
    def vector(self) -> Vectors:
        return self._stage(
            "Learning the vector", Vectors, lambda: steering.learn(self.model, self.train, self.behaviour.kl)
        )

    @cached_property
    def mean_difference(self) -> Vectors:
        """Between the replies under the two system prompts, the best and worst rated replies, or the stimuli."""

        def compute() -> Vectors:
            found = fit(capture(self.model, self._contrast(), layers=self.vector.layers), mean_diff, controls=0)
            return Vectors(found.values, (MEAN_DIFFERENCE,), found.layers, found.provenance)

        return self._stage("Taking the mean difference, to compare with", Vectors, compute)

    @cached_property
    def slopes(self) -> xr.Dataset:
        """Of the whole vector under each judge, and of a random vector."""
        topics = {RANDOM: DEFAULT_CONCEPT}
        vectors = _together(*(replace(self.vector, concepts=(name,)) for name in self.test.judges), self._random)
        test = partial(
            steering.slopes, self.model, vectors, self.test, band=True, topics=topics, seed=self.behaviour.seed
        )
        return self._stage("Testing the vector on new prompts", xr.Dataset, test)

    @cached_property
    def by_layer(self) -> xr.Dataset:
        """The slopes of the vector's part at each layer, and of the mean difference there."""
        vectors, topics = _together(self.vector, self.mean_difference), {MEAN_DIFFERENCE: DEFAULT_CONCEPT}
        test = partial(steering.slopes, self.model, vectors, self.exact, topics=topics, seed=self.behaviour.seed)
        return self._stage("Testing each layer", xr.Dataset, test)

    @cached_property
    def curve(self) -> xr.Dataset:
        options: dict[str, Any] = {"layers": self.vector.layers, "doses": DOSES, "controls": 0, "band": True}
        return self._stage(
            "Generating at several doses",
            xr.Dataset,
            partial(steering.sweep, self.model, self.vector, self.exact, **options),
        )

    @cached_property
    def rivals(self) -> xr.Dataset:
        """Scores over `condition`. The vectors' doses are those that their slopes give for the same KL."""

        def scored(vectors: Vectors, name: str, slopes: xr.Dataset) -> xr.Dataset:
            dose = (2 * self.behaviour.kl / float(slopes["fisher"].sel(concept=name).mean())) ** 0.5
            return steering.score(self.model, self.exact, add(vectors, name, dose))

        def compute() -> xr.Dataset:
            toward, found = self.behaviour.toward, {}
            if toward is not None:
                found[PROMPT] = steering.score(self.model, self.exact, system=toward)
            if (usable := self.mean_difference.select(layers=self.layer)).values.isfinite().all():
                found[MEAN_DIFFERENCE] = scored(usable, MEAN_DIFFERENCE, self.by_layer.sel(layer=self.layer))
            return stack("condition", found | {RANDOM: scored(self._random, RANDOM, self.slopes)})

        return self._stage("Generating under the system prompt and other vectors", xr.Dataset, compute)

    @cached_property
    def general(self) -> xr.DataArray:
        """Whether each bundled general question is answered rightly, without the vector and with it."""
        with bundled_file("general") as path:
            task = data.read_prompts(path, positive="right", negative="wrong", chat=False, per_token=False)
        conditions = {"unedited": [], "steered": add(self.vector, DEFAULT_CONCEPT, 1.0)}
        return stack(
            "condition",
            {name: steering.score(self.model, task, hooks)["score"] > 0 for name, hooks in conditions.items()},
        )

    @cached_property
    def _random(self) -> Vectors:
        """As long as the learned vector at each layer."""
        noise = torch.randn(self.vector.values.shape, generator=torch.Generator().manual_seed(self.behaviour.seed))
        values = unit(noise) * self.vector.values.norm(dim=-1, keepdim=True)
        return replace(self.vector, values=values, concepts=(RANDOM,))

    def _judge(self) -> Judge:
        wanted = self.behaviour
        if wanted.toward is not None:
            return judges.persona(self.model, wanted.toward, wanted.away)
        if wanted.stimuli is not None:
            return _probe(self.model, wanted.stimuli, self.layer)
        return judge_from(str(wanted.judge), self.model)

    def _contrast(self) -> Stimuli:
        wanted, prompts = self.behaviour, self.train.prompts
        if wanted.stimuli is not None:
            return wanted.stimuli.train
        if wanted.toward is None:
            found = steering.score(self.model, self.train)
            found = found.isel(item=(found["rating"].count("sample") > 1).to_numpy())
            sides = [
                found["text"].isel(sample=choose("sample"))
                for choose in (found["rating"].argmax, found["rating"].argmin)
            ]
            texts = [
                [with_reply(prompts[int(text["item"])], text.item()) for text in side if text.item().strip()]
                for side in sides
            ]
        else:
            texts, options = [], {"max_new_tokens": wanted.tokens, "perplexity": False, "seed": wanted.seed}
            for system in (wanted.toward, wanted.away):
                told = prompts if system is None else [with_system(prompt, system) for prompt in prompts]
                replies = steering.generate(self.model, told, config=self.info.config.replace(system=system), **options)  # type: ignore[arg-type]
                texts.append(replies["messages"][replies["text"].str.strip() != ""].tolist())
        rows = [(text, not place) for place, side in enumerate(texts) for text in side]
        return Stimuli(pd.DataFrame(rows, columns=["text", "positive"]).assign(split="train"))

    def _stage(self, title: str, kind: type[Stored], compute: Callable[[], Stored]) -> Stored:
        def announced() -> Stored:
            print(f"{title} ...", file=sys.stderr)
            return compute()

        file = self.folder / digest(self._key, title)
        if kind is Vectors:
            return remembered(file.with_suffix(".safetensors"), announced, Vectors.load, Vectors.save)
        return remembered(file.with_suffix(".nc"), announced)


def with_reply(prompt: Text, reply: str) -> Conversation:
    return (
        *((Turn("user", transcript(prompt)),) if isinstance(prompt, str | Exchange) else prompt),
        Turn("assistant", reply),
    )


def _together(*parts: Vectors) -> Vectors:
    concepts = tuple(name for part in parts for name in part.concepts)
    return replace(parts[0], values=torch.cat([part.values for part in parts], 1), concepts=concepts)


def _probe(model: Model, stimuli: Stimuli, layer: int) -> Judge:
    """A judge that reads each reply, in the unedited model, along the stimuli's mean difference."""
    dirs = fit(capture(model, stimuli.train, layers=layer), mean_diff, controls=0)
    are_replies = any(prompt_and_reply(text)[1] for text in stimuli.inputs)

    def rate(prompts: list[Text], replies: list[str]) -> Float[np.ndarray, " reply"]:
        texts = list(map(with_reply, prompts, replies)) if are_replies else [reply.strip() for reply in replies]
        return project(dirs, capture(model, texts, layers=layer)).to_numpy().ravel()

    return judges.Described("the stimuli's mean difference", lambda: dirs.provenance.attrs(), rate)
