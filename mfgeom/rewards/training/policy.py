"""A Hugging Face model as a player: its log-probabilities for the four moves, and episodes played by them."""

from collections.abc import Iterator, Sequence
from typing import Any

import einops
import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mfgeom.core import undo
from mfgeom.core.errors import MfgeomError
from mfgeom.engine.kernels import use_quick_kernels
from mfgeom.models.text.tokens import token_ids
from mfgeom.rewards.mazes.dialogue import Dialogue
from mfgeom.rewards.mazes.episode import Episode
from mfgeom.rewards.mazes.maze import Maze
from mfgeom.rewards.mazes.wording import LETTERS
from mfgeom.rewards.training.packing import Packed, pack, safe_span

Scores = Float[Tensor, "episode turn 4"]
"""Log-probabilities of N, E, S and W, out of the whole vocabulary."""


class Policy:
    """Episodes that start alike, as the rollouts of a group do, share the work on their common turns."""

    def __init__(self, module: Any, tokenizer: Any, maze: Maze, batch_tokens: int | None = None) -> None:
        self.module, self.tokenizer = module, tokenizer
        self.dialogue = Dialogue.of(tokenizer)
        self.letters = self.dialogue.letter_ids(tokenizer, maze)
        self.budget = batch_tokens or (1024 if module.device.type == "cpu" else 8192)
        with torch.no_grad():
            self.span = safe_span(module.config, lambda batch: self._logits(batch, [[-1]] * len(batch.rows)))

    def play(self, episodes: Sequence[Episode], temperature: float, rng: np.random.Generator) -> Scores:
        """Play every turn, choosing among the four letters only. Temperature 0 takes the likeliest."""
        turns = []
        for _ in range(episodes[0].maze.turns):
            scores = self._next_move(episodes)
            # Adding Gumbel noise and taking the largest is sampling from the softmax.
            moves = (scores.numpy() + temperature * rng.gumbel(size=scores.shape)).argmax(-1)
            for episode, move in zip(episodes, moves.tolist(), strict=True):
                episode.step(move, rng)
            turns.append(scores)
        return torch.stack(turns, dim=1)

    def replay(self, episodes: Sequence[Episode]) -> Iterator[tuple[list[int], Float[Tensor, "turn 4"]]]:
        """Scores with gradients for the turns of finished episodes, a batch at a time, and which turns they are.

        Turns are counted through all the episodes in order.
        """
        sequences, sites = [], []
        for episode in episodes:
            turns = range(len(episode.moves))
            asked = self._encode([self.dialogue.render(episode.prompts[: t + 1], episode.moves[:t]) for t in turns])
            if self.dialogue.last_cue is None:
                self._require_prefixes(asked, episode.moves)
                sequences.append(asked[-1])
                sites.append([len(before) - 1 for before in asked])
            else:  # A turn is laid out anew once another follows it, so each is read as it was played.
                sequences += asked
                sites += [[-1]] * len(asked)
        each = len(sites[0])
        for indices, scores in self._scores(sequences, sites):
            numbers = [index * each + turn for index in indices for turn in range(each)]
            yield numbers, einops.rearrange(scores, "sequence site move -> (sequence site) move")

    def _require_prefixes(self, asked: list[list[int]], moves: list[int]) -> None:
        for before, move in zip(asked[:-1], moves, strict=False):
            if asked[-1][: len(before) + 1] != [*before, self.letters[move]]:
                raise MfgeomError(
                    f"The move letter {LETTERS[move]!r} is not one token of its own before "
                    f"{self.dialogue.between!r}. Use another tokenizer or chat template."
                )

    def _next_move(self, episodes: Sequence[Episode]) -> Float[Tensor, "episode 4"]:
        texts = [self.dialogue.render([*episode.prompts, episode.prompt], episode.moves) for episode in episodes]
        scores = torch.empty(len(episodes), 4)
        with torch.no_grad():
            for indices, part in self._scores(self._encode(texts), [[-1]] * len(texts)):
                scores[indices] = part[:, 0]
        return scores

    def _encode(self, texts: list[str]) -> list[list[int]]:
        rows = token_ids(self.tokenizer, texts, special=True)
        context = getattr(self.module.config.get_text_config(), "max_position_embeddings", None)
        if context and (needed := max(map(len, rows)) + 1) > context:
            raise MfgeomError(
                f"An episode needs {needed:,} tokens or more, which is longer than the model's context of "
                f"{context:,}. Use fewer turns or a shorter wording; mfgeom never truncates."
            )
        return rows

    def _scores(self, sequences: list[list[int]], sites: list[list[int]]) -> Iterator[tuple[list[int], Scores]]:
        for batch in pack(sequences, self.budget, self.span):
            logits = self._logits(batch, [sites[index] for index in batch.indices])
            scores = logits.float().log_softmax(-1)[..., self.letters].cpu()
            if not scores.isfinite().all():
                raise MfgeomError(
                    "The model gives non-finite (NaN or infinite) scores for its moves. "
                    "Use float32 or bfloat16, and in training a lower learning rate."
                )
            yield batch.indices, scores

    def _logits(self, batch: Packed, sites: list[list[int]]) -> Float[Tensor, "sequence site vocabulary"]:
        """Only these positions of each sequence are unembedded."""
        rows = einops.rearrange(torch.tensor(batch.rows), "sequence -> sequence 1")
        columns = torch.tensor([[path[site] for site in own] for path, own in zip(batch.paths, sites, strict=True)])
        head, device = self.module.get_output_embeddings(), self.module.device
        with head.register_forward_pre_hook(lambda _, args: args[0][rows, columns]), undo.Scope():
            use_quick_kernels(self.module.modules())
            inputs = batch.inputs(device, self.module.dtype)
            return self.module(input_ids=batch.tokens.to(device), use_cache=False, **inputs).logits
