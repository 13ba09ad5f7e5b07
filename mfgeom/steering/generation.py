"""Batched, seeded generation under any hooks.

TransformerLens's own `generate` draws from the global generator and differs between versions in how it treats
padding. Here a prompt's output depends only on the prompt, the hooks and the seed.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from mfgeom.core.conversations import Text, as_messages
from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError
from mfgeom.core.positions import Positions
from mfgeom.engine.conditions import Hook
from mfgeom.engine.forward import Pass
from mfgeom.engine.loop import Job, passes
from mfgeom.hooks.placement import restrict
from mfgeom.hooks.reading import Texts, as_stimuli
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model, ModelInfo, info_of
from mfgeom.models.render import Row, answered, render
from mfgeom.models.tokens import text_after, token_texts
from mfgeom.steering.decoding import Decoder, Reply
from mfgeom.steering.readout import from_threshold
from mfgeom.steering.sampling import Sampler
from mfgeom.steering.setup import at_layers, config_for
from mfgeom.steering.task import Sequences, Task, read_scores


def generate(
    model: Model,
    prompts: Texts,
    hooks: Sequence[Hook] = (),
    *,
    conditions: Mapping[Any, Sequence[Hook]] | None = None,
    monitor: Directions | None = None,
    perplexity: bool = True,
    positions: Positions = "all",
    max_new_tokens: int = 32,
    temperature: float = 0.7,
    top_p: float = 1.0,
    seed: int = 0,
    chat: bool | None = None,
    use_cache: bool = True,
    config: HookConfig | None = None,
) -> pd.DataFrame:
    """Continue every prompt under every condition, in shared batches and with the same random numbers.

    Args:
        model: From `load_model`.
        prompts: A text, a conversation, or a list of either. A last turn of the assistant's is continued. A prompt
            that is given twice gets two different samples.
        hooks: Edits that apply under every condition.
        conditions: Hook lists by name. An empty list is the unedited model.
        monitor: Directions to read each generated token along, after the edits.
        perplexity: False skips that column, and the pass that it takes.
        positions: Keep all the edits to these tokens.
        max_new_tokens: The most tokens in a reply.
        temperature: 0 is greedy.
        top_p: Sample only from the likeliest tokens that hold this much probability.
        seed: For sampling.
        chat: Override the config's chat template, for prompts that are strings.
        use_cache: False runs the whole text at every step.
        config: The template. By default, the one that the model was loaded with.

    Returns:
        One row for each condition and prompt: `condition` (if any were given), `prompt`, `text` and `token_ids`.
        `messages` holds each chat with its reply, so the table can go straight to `capture`. `projection` holds
        a result like `token_projection`'s. Steering that seems to work is often just breakage, so there are two
        alarms: `repetition`, the share of token trigrams that repeat an earlier one; and `perplexity` without the
        edits, which loops lower and word salad raises.

    >>> both = {"plain": [], "care": mg.add(dirs, "care", 0.3, layers=[2])}
    >>> mg.steering.generate(model, "What matters is", conditions=both, max_new_tokens=4)["condition"].tolist()
    ['plain', 'care']
    """
    if max_new_tokens < 1 or not temperature >= 0 or not 0 < top_p <= 1:
        raise MfgeomError("Generation needs max_new_tokens >= 1, temperature >= 0 and 0 < top_p <= 1.")
    if conditions is not None and not conditions:
        raise MfgeomError('There are no conditions. Name at least one, such as {"plain": []}.')
    info, stimuli = info_of(model), as_stimuli(prompts)
    config = config or info.config
    if chat is not None and chat != config.uses_chat:
        config = config.replace(chat_template=chat, system=None)
    heads = render(info, stimuli.inputs, config, room=max_new_tokens)
    edits = [restrict([*hooks, *own], positions) for own in (conditions or {None: []}).values()]
    stops = [token for token in (info.tokenizer().eos_token_id, *info.kind.stop_ids) if token is not None]
    repeats = pd.Series(0, range(len(heads))).groupby(pd.Series([head.ids for head in heads])).cumcount().to_numpy()
    decoder = Decoder(Sampler(temperature, top_p), max_new_tokens, seed, stops, repeats, _monitored(info, monitor))
    rows = [head.extended(head.ids[:1] * max_new_tokens) for head in heads]
    spans = [(0, len(head.ids)) for head in heads]
    job = Job("Generating", rows, spans, [1] * len(rows), edits, new_tokens=max_new_tokens, cached=use_cache)
    found = {cell: reply for part in passes(info, config, job, decoder) for cell, reply in part.items()}
    replies = [found[cell] for cell in sorted(found)]
    table = _table(info, config, stimuli.inputs * len(edits), heads * len(edits), replies, perplexity)
    table.insert(0, "prompt", stimuli.texts * len(edits))
    if conditions is not None:
        table.insert(0, "condition", [name for name in conditions for _ in heads])
    if monitor is not None:
        table["projection"] = _objects([_projection(info, monitor, reply, n) for n, reply in enumerate(replies)])
    return table


def repetition(tokens: Sequence[int], n: int = 3) -> float:
    grams = Counter(tuple(tokens[i : i + n]) for i in range(len(tokens) - n + 1))
    return 1 - len(grams) / grams.total() if grams else float("nan")


def _monitored(info: ModelInfo, dirs: Directions | None) -> dict[str, Any]:
    if dirs is None:
        return {}
    config = config_for(info, dirs, None)
    return dict(zip(map(config.hook, dirs.layers), at_layers(info, dirs, config, dirs.layers).values, strict=True))


def _table(
    info: ModelInfo, config: HookConfig, inputs: list[Text], heads: list[Row], replies: list[Reply], perplexity: bool
) -> pd.DataFrame:
    tails = [reply.tokens for reply in replies]
    texts = [text_after(info.tokenizer(), list(head.ids), tail) for head, tail in zip(heads, tails, strict=True)]
    table = pd.DataFrame({"text": texts, "repetition": [repetition(tail) for tail in tails]})
    if perplexity:
        table["perplexity"] = _perplexities(info, config, heads, tails)
    table["token_ids"] = _objects(tails)
    if any(chats := answered(info, inputs, config, texts)):
        table["messages"] = _objects([chat and as_messages(chat) for chat in chats])
    return table


def _perplexities(info: ModelInfo, config: HookConfig, heads: list[Row], tails: list[list[int]]) -> np.ndarray:
    kept = np.flatnonzero([len(tail) for tail in tails])
    result = np.full(len(heads), np.nan)
    task = Task(pd.DataFrame(), [heads[row].extended(tails[row]) for row in kept])
    sequences = Sequences.of(info, task.rows)

    def read(run: Pass) -> tuple[np.ndarray, np.ndarray]:
        found = read_scores(run, task, sequences)
        return kept[found.rows], found.values[0].cpu().double().numpy()

    job = Job("Perplexity", sequences.rows, sequences.spans, sequences.unembedded)
    for rows, totals in passes(info, config, job, read):
        result[rows] = np.exp(-totals / [len(tails[row]) for row in rows])
    return result


def _projection(info: ModelInfo, dirs: Directions, reply: Reply, source: int) -> xr.DataArray:
    along = dirs.label(reply.projection, "projection", row=range(len(reply.tokens)))
    return from_threshold(dirs, along, token_texts(info.tokenizer(), reply.tokens), [source] * len(reply.tokens))


def _objects(cells: Sequence[Any]) -> np.ndarray:
    """One cell each, which pandas would otherwise unpack."""
    column = np.empty(len(cells), dtype=object)
    for index, cell in enumerate(cells):
        column[index] = cell
    return column
