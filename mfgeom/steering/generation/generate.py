"""Batched, seeded generation under any hooks.

TransformerLens's own `generate` draws from the global generator and differs between versions in how it treats
padding. Here a prompt's random numbers depend only on the prompt and the seed.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError
from mfgeom.core.text.positions import Positions
from mfgeom.engine.conditions import Hook, fired
from mfgeom.hooks.placement import restrict
from mfgeom.hooks.reading import Texts, as_stimuli
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model, ModelInfo, info_of, uses_model
from mfgeom.models.text.render import render
from mfgeom.models.text.rows import numbered
from mfgeom.steering.generation.decoding import Decoder, random_keys
from mfgeom.steering.generation.replies import reply_table
from mfgeom.steering.generation.sampling import Sampler
from mfgeom.steering.setup import at_layers, config_for


@uses_model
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

    Of the model's generation settings, it follows `eos_token_id` and `suppress_tokens`. It follows no others: no
    temperature, `top_k`, `top_p` or penalty applies but those given here. In float32, a reply does not depend on the
    rest of the batch. In half precision, another batch rounds differently, and that can change a token.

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
        `messages` holds each chat with its reply. Given either the table or those, `capture` reads the very tokens
        that were generated. `projection` holds a result like `token_projection`'s, and `fired` says whether a gate
        from `when` opened. Steering that seems to work is often just breakage, so there are two alarms:
        `repetition`, the share of token trigrams that repeat an earlier one; and `perplexity` without the edits,
        which loops lower and word salad raises.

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
    heads = numbered(heads, range(len(heads)))
    lists = [[]] if conditions is None else conditions.values()
    edits = [restrict([*hooks, *own], positions) for own in lists]
    sampler = Sampler(temperature, top_p, tuple(info.kind.suppressed_ids))
    decoder = Decoder(sampler, max_new_tokens, random_keys(heads, seed), _monitored(info, monitor))
    found = {cell: reply for part in decoder.run(info, config, heads, edits, use_cache) for cell, reply in part.items()}
    replies = [found[cell] for cell in sorted(found)]
    table = reply_table(info, config, stimuli.inputs * len(edits), heads * len(edits), replies, perplexity, monitor)
    gated = [fired(info, hooks, heads) for hooks in edits]
    if any(own is not None for own in gated):
        table["fired"] = np.concatenate([np.zeros(len(heads), dtype=bool) if own is None else own for own in gated])
    table.insert(0, "prompt", stimuli.texts * len(edits))
    if conditions is not None:
        table.insert(0, "condition", [name for name in conditions for _ in heads])
    return table


def _monitored(info: ModelInfo, dirs: Directions | None) -> dict[str, Any]:
    if dirs is None:
        return {}
    config = config_for(info, dirs, None)
    dirs = at_layers(info, dirs, config, dirs.layers)
    return {config.hook(layer): values for layer, values in zip(dirs.layers, dirs.values, strict=True)}
