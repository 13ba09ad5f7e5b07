"""Having a chat model write the stories and the emotionless dialogues. A small model cannot."""

import itertools
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import pandas as pd

from mfgeom.core.errors import MfgeomError, listing
from mfgeom.core.limits import MAX_ROWS, require_count
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.provenance import public_name
from mfgeom.core.stimuli import Stimuli
from mfgeom.core.storage.files import PathLike, atomic, digest
from mfgeom.models.config import HookConfig
from mfgeom.models.identity.source import as_config, resolve_revision
from mfgeom.models.info import Model, uses_model
from mfgeom.models.loading.load import load_model
from mfgeom.rewards.emotions.stories import proxy_stories, read_neutrals, read_stories
from mfgeom.steering.generation.generate import generate

STORY_PROMPT = (
    "Write a story of one paragraph about {topic}. Its main character feels {emotion}. Let that show in what "
    "they do, say and notice, and never name the feeling. Give the story and nothing else."
)
DIALOGUE_PROMPT = (
    "Write a short, purely factual exchange about {topic} between a person and an AI assistant. Nobody "
    "shows or "
    'mentions any feeling. Start their turns with "Human:" and "Assistant:". '
    "Give the exchange and nothing else."
)
_PLACES = (
    "a hospital", "a farm", "a school", "a railway station", "a small shop",
    "a harbour", "a theatre", "a workshop", "a library", "a mountain village",
)  # fmt: skip
_EVENTS = (
    "a first day", "a delivery", "a repair", "a meeting", "a shared meal",
    "a change of plan", "a letter arriving", "an inspection", "a long wait", "closing time",
)  # fmt: skip
TOPICS = tuple(f"{event} at {place}" for event, place in itertools.product(_EVENTS, _PLACES))
FEWEST_TOKENS = 20
ATTEMPTS = 3


@uses_model
def write_stories(
    model: Model,
    emotions: Sequence[str],
    per_emotion: int = 1200,
    *,
    topics: Sequence[str] = TOPICS,
    max_new_tokens: int = 300,
    seed: int = 0,
) -> Stimuli:
    """Have a chat model write stories that go round the same topics for every emotion.

    One that is under 20 tokens or names its emotion is written again, twice at most, and then dropped.

    Args:
        model: From `load_model`. It needs a chat template.
        emotions: The emotions' names.
        per_emotion: How many stories to ask for, for each.
        topics: What the stories are about, in turn.
        max_new_tokens: The most tokens in a story.
        seed: For sampling.

    Returns:
        Stimuli with a concept for each emotion, and the column `topic`.
    """
    require_count("stories", per_emotion * len(emotions), MAX_ROWS)
    rows = pd.DataFrame(itertools.product(emotions, _cycle(topics, per_emotion)), columns=["concept", "topic"])
    prompts = [STORY_PROMPT.format(topic=row.topic, emotion=row.concept) for row in rows.itertuples()]
    kept = rows.assign(text=_write(model, prompts, list(rows["concept"]), max_new_tokens, seed)).dropna()
    if empty := [name for name in emotions if name not in set(kept["concept"])]:
        raise MfgeomError(
            f"The model wrote no usable story for {listing(empty)}, which leaves the class empty. "
            "Use a more capable model, or ask for more stories."
        )
    note = f"Generated stories; {len(rows) - len(kept)} of {len(rows)} were too short or named their emotion."
    return Stimuli(kept.assign(positive=True, split="train"), (note,))


@uses_model
def write_neutrals(
    model: Model, count: int = 2000, *, topics: Sequence[str] = TOPICS, max_new_tokens: int = 500, seed: int = 0
) -> Stimuli:
    """Have a chat model write emotionless dialogues between a human and an assistant.

    Args:
        model: From `load_model`. It needs a chat template.
        count: How many to ask for. One that stays under 20 tokens in three tries is dropped.
        topics: What the dialogues are about, in turn.
        max_new_tokens: The most tokens in a dialogue.
        seed: For sampling.

    Returns:
        Stimuli without labels.
    """
    require_count("dialogues", count, MAX_ROWS)
    prompts = [DIALOGUE_PROMPT.format(topic=topic) for topic in _cycle(topics, count)]
    texts = [text for text in _write(model, prompts, [None] * count, max_new_tokens, seed) if text]
    if not texts:
        raise MfgeomError("The model wrote no usable dialogue. Use a more capable model.")
    return Stimuli.from_texts(texts)


@in_full_precision
def write_bank(
    source: PathLike | HookConfig, folder: PathLike, per_emotion: int = 1200, dialogues: int = 2000, seed: int = 0
) -> tuple[Stimuli, Stimuli]:
    """Have a chat model write stories for the 171 emotions, and neutral dialogues.

    Args:
        source: The writer: a hub id, a folder, a TOML file or a `HookConfig`.
        folder: Where the texts are kept. A later call with the same model and settings reads them from there.
        per_emotion: How many stories to ask for, for each emotion.
        dialogues: How many neutral dialogues to ask for.
        seed: For sampling.

    Returns:
        The stories, and the dialogues.
    """
    config = as_config(source)
    key = digest(resolve_revision(config), config.dtype, per_emotion, dialogues, seed)[:8]
    stories, neutrals = (Path(folder) / f"{kind}-{key}.jsonl" for kind in ("stories", "neutrals"))
    emotions, model = proxy_stories().concepts, cache(lambda: load_model(config))
    if not neutrals.is_file():
        _keep(write_neutrals(model(), dialogues, seed=seed).frame[["text"]], neutrals)
    if not stories.is_file():
        _keep(write_stories(model(), emotions, per_emotion, seed=seed).frame[["concept", "topic", "text"]], stories)
    written = read_stories(stories)
    author = public_name(str(config.model))
    note = f"{author} wrote the stories, and {len(written)} of {per_emotion * len(emotions)} were usable."
    return Stimuli(written.frame, (note,)), read_neutrals(neutrals)


def _keep(table: pd.DataFrame, path: Path) -> None:
    with atomic(path) as scratch:
        table.to_json(scratch, orient="records", lines=True)


def _cycle(topics: Sequence[str], count: int) -> list[str]:
    if not topics:
        raise MfgeomError("The list of topics is empty. Name at least one.")
    return list(itertools.islice(itertools.cycle(topics), count))


def _write(
    model: Model, prompts: list[str], banned: Sequence[str | None], max_new_tokens: int, seed: int
) -> list[str | None]:
    texts: list[str | None] = [None] * len(prompts)
    for attempt in range(ATTEMPTS):
        if not (missing := [index for index, text in enumerate(texts) if text is None]):
            break
        asked = [prompts[index] for index in missing]
        written = generate(
            model, asked, max_new_tokens=max_new_tokens, top_p=0.9, seed=ATTEMPTS * seed + attempt, chat=True
        )
        for index, text, tokens in zip(missing, written["text"], written["token_ids"], strict=True):
            if len(tokens) >= FEWEST_TOKENS and text.strip() and not _names(text, banned[index]):
                texts[index] = text.strip()
    return texts


def _names(text: str, emotion: str | None) -> bool:
    return emotion is not None and bool(re.search(rf"\b{re.escape(emotion)}\b", text, re.IGNORECASE))
