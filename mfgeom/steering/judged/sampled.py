"""A judged task on one model: sampling its replies under any conditions, and having them rated."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import einops
import numpy as np
import torch
from jaxtyping import Float

from mfgeom.core.errors import MfgeomError
from mfgeom.core.text.conversations import with_system
from mfgeom.engine.conditions import Hook, are_known, place, users_hooks
from mfgeom.engine.trials import relative_error
from mfgeom.models.attached import is_hooked
from mfgeom.models.config import HookConfig
from mfgeom.models.info import ModelInfo
from mfgeom.models.text.render import render, template_of, with_reply
from mfgeom.models.text.rows import Row, numbered
from mfgeom.models.text.tokens import text_after
from mfgeom.steering.generation.decoding import Decoder, Reply, random_keys
from mfgeom.steering.generation.sampling import Sampler
from mfgeom.steering.generation.states import States, compared, final_states
from mfgeom.steering.judged.task import Judged

SEARCH_REPLIES = 128
"""A search for a dose measures the KL on about this many replies."""


class Sample(NamedTuple):
    row: Row
    """The prompt, the reply and its stop token."""
    tokens: list[int]
    text: str
    """The answer, without any thoughts before it."""
    kl: float = 0.0
    perplexity: float = np.nan


@dataclass(eq=False)
class Sampled:
    """Lists of replies run prompt by prompt, and within a prompt sample by sample."""

    info: ModelInfo
    config: HookConfig
    task: Judged
    searched: Sequence[int] | None = None
    """The prompts on which a dose is searched for. By default, all."""

    @cached_property
    def sampler(self) -> Sampler:
        return Sampler(self.task.temperature, 1.0, tuple(self.info.kind.suppressed_ids))

    @cached_property
    def heads(self) -> list[Row]:
        """The prompt of each reply."""
        return self.heads_under(None)

    @cached_property
    def unedited(self) -> list[Sample]:
        """The task keeps them, unless hooks on the model may have had a part in them."""
        kept = {} if is_hooked(self.info) else self.task.kept.setdefault(self.info, {})
        key = self.info.identity(), self.sampler, self.task.max_new_tokens, self.task.seed, tuple(self.heads)
        if key not in kept:
            kept[key] = self._unedited()
        return kept[key]

    @cached_property
    def few(self) -> list[int]:
        """The replies that a search uses: the first samples of every prompt, or of evenly spaced prompts."""
        prompts, samples = self.searched or range(len(self.task.prompts)), self.task.samples
        chosen = [prompts[n] for n in np.unique(np.linspace(0, len(prompts) - 1, SEARCH_REPLIES).astype(int)).tolist()]
        return [prompt * samples + n for prompt in chosen for n in range(min(samples, SEARCH_REPLIES // len(chosen)))]

    def under(
        self, conditions: Sequence[Sequence[Hook]], system: str | None = None, only: Sequence[int] | None = None
    ) -> list[list[Sample]]:
        """New replies under each condition, with their KL from the unedited model and their perplexity under it."""
        info, config = self.info, self.config
        for hook in place(info, (hook for hooks in conditions for hook in hooks)):
            if "unembed" in hook.point.name:
                raise MfgeomError(f"The KL of a judged task would miss an edit at {hook.point.name}. Edit a block.")
        places = list(range(len(self.heads)) if only is None else only)
        heads = self.heads_under(system) if system is not None else self.heads
        decoder = Decoder(self.sampler, self.task.max_new_tokens, self._keys[places], keeps_states=True)
        found = {}
        for part in decoder.run(info, self._config(system), [heads[n] for n in places], conditions, True):
            samples = [self._sample(places[row], reply, heads) for (_, row), reply in part.items()]
            rows, edited = [sample.row for sample in samples], [reply.states for reply in part.values()]
            kl, log_probs = compared(info, config, self.sampler, rows, edited, self._states(rows))  # type: ignore[arg-type]
            for cell, sample, own, each in zip(part, samples, kl.tolist(), log_probs, strict=True):
                perplexity = float(np.exp(-each[: len(sample.tokens)].mean())) if sample.tokens else np.nan
                found[cell] = sample._replace(kl=own, perplexity=perplexity)
        return [[found[condition, row] for row in range(len(places))] for condition in range(len(conditions))]

    def kl_on_unedited(self, conditions: Sequence[Sequence[Hook]]) -> Float[np.ndarray, " condition"]:
        """The mean KL along a few of the unedited replies, which takes no generation."""
        rows, total = [self.unedited[n].row for n in self.few], np.zeros(len(conditions))
        for part in filter(None, final_states(self.info, self.config, rows, conditions)):
            own, plain = [rows[row] for _, row in part], [self._few_states[row] for _, row in part]
            kl = compared(self.info, self.config, self.sampler, own, list(part.values()), plain)[0]
            np.add.at(total, [condition for condition, _ in part], kl)
        return total / len(rows)

    def rated(self, replies: Sequence[Sequence[Sample]]) -> Float[np.ndarray, "condition judge prompt sample"]:
        task = self.task
        prompts = [prompt for prompt in task.prompts for _ in range(task.samples)] * len(replies)
        texts = [sample.text for own in replies for sample in own]
        found = self.info.kind.watcher.out_of_turn(
            lambda: [ratings(prompts, texts, task.checkpoint) for ratings in task.judges.values()]
        )
        pattern = "judge (condition prompt sample) -> condition judge prompt sample"
        return einops.rearrange(np.array(found), pattern, condition=len(replies), sample=task.samples)

    def _unedited(self) -> list[Sample]:
        must_check = not are_known(users_hooks(self.info))
        decoder = Decoder(self.sampler, self.task.max_new_tokens, self._keys, keeps_states=must_check)
        found = {}
        for part in decoder.run(self.info, self.config, self.heads, [[]], True):
            for (_, row), reply in part.items():
                found[row] = self._sample(row, reply, self.heads)
                if reply.states is not None:
                    self._require_same_states(found[row].row, reply.states)
        return [found[row] for row in sorted(found)]

    def _require_same_states(self, row: Row, generated: States) -> None:
        if relative_error(self._states([row])[0].float(), generated.float()) > 30 * self.info.tolerance:
            raise MfgeomError(
                "A hook on the model acts differently on a whole reply than on one token a step, so the replies' "
                "slopes and KL would be wrong. Write it with `mg.edit`, or pass it to `score` as `hooks`."
            )

    def _sample(self, place: int, reply: Reply, heads: Sequence[Row]) -> Sample:
        """Its row has the unedited prompt, whichever one the reply was written after."""
        head = heads[place]
        text = text_after(self.info.tokenizer(), list(head.ids), reply.tokens)
        if head.cue is not None:
            text = template_of(self.info, self.config).thoughts.answer(head.cue, text)
        row = with_reply(self.info, self.config, self.heads[place], reply.tokens).extended(reply.stop)
        return Sample(row, reply.tokens, text)

    def _states(self, rows: Sequence[Row]) -> list[States]:
        found = {row: own for part in final_states(self.info, self.config, rows) for (_, row), own in part.items()}
        return [found[row] for row in range(len(rows))]

    def _config(self, system: str | None) -> HookConfig:
        return self.config if system is None else self.config.replace(system=system)

    def heads_under(self, system: str | None) -> list[Row]:
        prompts = self.task.prompts if system is None else [with_system(own, system) for own in self.task.prompts]
        rows = render(self.info, prompts, self._config(system), room=self.task.max_new_tokens)
        return [row for row in numbered(rows, range(len(rows))) for _ in range(self.task.samples)]

    @cached_property
    def _keys(self) -> torch.Tensor:
        return random_keys(self.heads, self.task.seed)

    @cached_property
    def _few_states(self) -> list[States]:
        return self._states([self.unedited[n].row for n in self.few])
