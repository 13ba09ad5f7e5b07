"""Batched, seeded generation under any hooks.

TransformerLens's own `generate` draws from the global generator and differs between versions in how it treats
padding. Here a prompt's output depends only on the prompt, the hooks and the seed.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import einops
import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mfgeom.core.errors import MfgeomError
from mfgeom.core.progress import progress
from mfgeom.engine import keyed
from mfgeom.engine.batch import Layout, Positions, batches
from mfgeom.engine.forward import Hook, can_share, logits_at, new_cache
from mfgeom.hooks.capture import as_stimuli
from mfgeom.hooks.edit import restrict
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model, ModelInfo, info_of
from mfgeom.models.tokens import encode, text_after, tokenizer_of
from mfgeom.steering.continuations import Scored, log_probabilities, scoring_batches

_BLOCK = 256


def generate(
    model: Model,
    prompts: str | Iterable[str],
    hooks: Sequence[Hook] = (),
    *,
    positions: Positions = "all",
    max_new_tokens: int = 32,
    temperature: float = 0.7,
    top_p: float = 1.0,
    seed: int = 0,
    chat: bool | None = None,
    use_cache: bool = True,
    config: HookConfig | None = None,
) -> pd.DataFrame:
    """Continue each prompt with `hooks` applied at `positions`: `all`, `prompt`, `generated` or indices.

    `temperature=0` is greedy. A prompt that is given twice gets two different samples. `chat` overrides the
    config's chat template. Gives one row a prompt, with its `text`, its `token_ids` and two alarms, since
    steering that seems to work is often just breakage:

    - `repetition`: the share of the text's token trigrams that repeat an earlier one.
    - `perplexity`: of the text after its prompt, without `hooks`. Loops lower it and word salad raises it.
    """
    if max_new_tokens < 1 or not temperature >= 0 or not 0 < top_p <= 1:
        raise MfgeomError("Generation needs max_new_tokens >= 1, temperature >= 0 and 0 < top_p <= 1.")
    info = info_of(model)
    config = config or info.config
    if chat is not None and chat != bool(config.chat_template):
        config = config.replace(chat_template=chat)
    texts = as_stimuli(prompts).texts
    heads = [item.ids for item in encode(info, texts, config, room=max_new_tokens)]
    tokenizer = tokenizer_of(info, config)
    sampler = _Sampler(temperature, top_p, seed, _stop_ids(info, tokenizer.eos_token_id))
    repeats = pd.Series(texts).groupby(texts).cumcount().to_numpy()
    edits = restrict(hooks, positions)
    tails: list[list[int]] = [[] for _ in heads]
    with progress("Generating", len(heads), "prompt") as bar:
        for rows in batches([len(head) + max_new_tokens for head in heads], 2 * info.batch_tokens(config)):
            cache = new_cache(info, len(rows)) if use_cache else None
            layout = Layout.pad(
                [heads[row] for row in rows], info.device, config.start_policy == "one", cache is not None
            )
            new = _decode(info, layout, cache, edits, sampler, torch.tensor(repeats[rows]), max_new_tokens)
            for row, tokens in zip(rows, new.tolist(), strict=True):
                tails[row] = tokens[: next((i for i, token in enumerate(tokens) if token in sampler.stops), None)]
            bar.update(len(rows))
    return pd.DataFrame(
        {
            "prompt": texts,
            "text": [text_after(tokenizer, head, tail) for head, tail in zip(heads, tails, strict=True)],
            "repetition": [repetition(tail) for tail in tails],
            "perplexity": _perplexities(info, config, heads, tails),
            "token_ids": tails,
        }
    )


def repetition(tokens: Sequence[int], n: int = 3) -> float:
    grams = Counter(tuple(tokens[i : i + n]) for i in range(len(tokens) - n + 1))
    return 1 - len(grams) / grams.total() if grams else float("nan")


@dataclass(frozen=True)
class _Sampler:
    temperature: float
    top_p: float
    seed: int
    stops: tuple[int, ...]

    def __call__(self, logits: Float[Tensor, "batch vocabulary"], keys: Int[Tensor, " batch"]) -> Int[Tensor, " batch"]:
        if self.temperature == 0:
            return logits.argmax(-1)
        logits = logits / self.temperature
        if self.top_p < 1:
            ranked = logits.sort(-1, descending=True).values
            kept = (ranked.softmax(-1).cumsum(-1) < self.top_p).sum(-1, keepdim=True).clamp(max=ranked.shape[-1] - 1)
            logits = logits.masked_fill(logits < ranked.gather(-1, kept), -torch.inf)
        # A block of tokens first, and then one of them: the same distribution from far fewer random numbers.
        padded = torch.nn.functional.pad(logits, (0, -logits.shape[-1] % _BLOCK), value=-torch.inf)
        blocks = einops.rearrange(padded, "batch (block token) -> batch block token", token=_BLOCK)
        block = _draw(blocks.logsumexp(-1), keyed.mix(keys, 0))
        return _BLOCK * block + _draw(blocks[torch.arange(len(block), device=block.device), block], keyed.mix(keys, 1))


def _draw(logits: Float[Tensor, "batch option"], keys: Int[Tensor, " batch"]) -> Int[Tensor, " batch"]:
    """The Gumbel-max trick. Unlike a search of the cumulative sum, it is hardly ever swayed by rounding."""
    uniform = keyed.uniform(keyed.mix(keys[:, None], torch.arange(logits.shape[-1], device=keys.device)))
    return (logits - (-uniform.log()).log()).argmax(-1)


def _decode(
    info: ModelInfo, layout: Layout, cache: object, hooks: list[Hook], sampler: _Sampler, repeats: Tensor, steps: int
) -> Int[Tensor, "batch step"]:
    """With a cache the batch is padded on the left, and without one on the right, which any module can take."""
    rows = torch.arange(len(layout.tokens), device=info.device)
    stops, salts = torch.tensor(sampler.stops, device=info.device), -2 - repeats.to(info.device)
    chosen: list[Tensor] = []
    finished = torch.zeros_like(rows).bool()
    for step in range(steps):
        width = layout.tokens.shape[1]
        last = layout.prompt_length + step - 1 if cache is None else torch.full_like(rows, width - 1)
        logits = logits_at(info, layout, rows, last - layout.cached, hooks, cache)
        chosen.append(sampler(logits, keyed.mix(keyed.position_keys(layout, sampler.seed)[rows, last], salts)))
        finished |= torch.isin(chosen[-1], stops)
        broken, done = torch.stack([logits.isnan().any(), finished.all()]).tolist()
        if broken:
            raise MfgeomError("The model gave non-finite logits under these hooks. Lower the dose, or use float32.")
        if done:
            break
        tokens, real = (torch.nn.functional.pad(part, (0, 1)) for part in (layout.tokens, layout.real))
        tokens[rows, last + 1], real[rows, last + 1] = chosen[-1], True
        layout = replace(layout, tokens=tokens, real=real, cached=0 if cache is None else width)
    return torch.stack(chosen, dim=1)


def _stop_ids(info: ModelInfo, eos: int | None) -> tuple[int, ...]:
    listed = info.model.original_model.generation_config.eos_token_id if info.is_bridge else None
    return tuple({token for token in [eos, *(listed if isinstance(listed, list) else [listed])] if token is not None})


def _perplexities(info: ModelInfo, config: HookConfig, heads: list[list[int]], tails: list[list[int]]) -> np.ndarray:
    rows = np.flatnonzero([len(tail) for tail in tails])
    result = np.full(len(heads), np.nan)
    if not len(rows):
        return result
    # Nearly every position is unembedded here, so the logits set the size of a batch.
    config, share = config.replace(batch_tokens=min(info.batch_tokens(config), 1024)), can_share(info, config)
    for batch in scoring_batches(info, [Scored(heads[row], tails[row]) for row in rows], config, share):
        logits = logits_at(info, batch.layout, *batch.repeated_sites(1), share=share)
        totals, scored = batch.totals(log_probabilities(logits, 1))[0].cpu().double().numpy(), rows[batch.rows]
        result[scored] = np.exp(-totals / [len(tails[row]) for row in scored])
    return result
