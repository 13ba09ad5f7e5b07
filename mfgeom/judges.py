"""Judges of free replies, for `Judged`. Any function `judge(prompts, replies)` that returns numbers is one too.

Each of these says NaN of an empty reply, and of one that is too long for its model.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy.special import expit

from mfgeom.core.errors import MfgeomError, listing, one_line
from mfgeom.core.numerics import in_full_precision, set_inference_mode
from mfgeom.core.provenance import public_name
from mfgeom.core.storage.files import PathLike, digest
from mfgeom.core.text.conversations import Text, Turn, as_conversation, transcript, with_system
from mfgeom.data.bundled import bundled_file
from mfgeom.engine.budget import batches
from mfgeom.engine.kernels import use_quick_kernels
from mfgeom.models.attached import set_aside
from mfgeom.models.config import HookConfig
from mfgeom.models.identity.source import hub_commit, resolve_device, resolve_revision
from mfgeom.models.info import Model, info_of, uses_model
from mfgeom.models.text.render import render
from mfgeom.probes.metrics import area_under_roc
from mfgeom.steering.scores.competence import LEAST
from mfgeom.steering.scores.scoring import measure
from mfgeom.steering.scores.task import Task

__all__ = ["classifier", "persona", "question"]

Ratings = Float[np.ndarray, " reply"]


@dataclass(frozen=True)
class Described:
    """A judge with a name, which is never asked about an empty reply."""

    description: str
    identity: Callable[[], object]
    """Of the weights that it runs."""
    rate: Callable[[list[Text], list[str]], Ratings]
    batch_size = 512

    def __repr__(self) -> str:
        return self.description

    @property
    def ratings_key(self) -> str:
        return digest(self.description, self.identity())

    def __call__(self, prompts: Sequence[Any], replies: Sequence[str]) -> Ratings:
        asked = [prompt if isinstance(prompt, str) else as_conversation(prompt) for prompt in prompts]
        kept, ratings = np.flatnonzero([bool(reply.strip()) for reply in replies]), np.full(len(replies), np.nan)
        if len(kept):
            ratings[kept] = self.rate([asked[n] for n in kept], [replies[n] for n in kept.tolist()])
        return ratings


@uses_model
def persona(model: Model, toward: str, away: str | None = None) -> Described:
    """Rate how much likelier a chat model finds a reply under one system prompt than under another.

    This judge favours replies to its own system prompt, and any vector that was learned from it. Claims need a second.

    Args:
        model: A chat model, usually the one that is steered. Any hooks on it are left out.
        toward: A system prompt that asks for the behaviour.
        away: One that asks for the opposite, which makes a sharper judge. By default, the model's usual one.

    Returns:
        A judge. Its rating is the difference in the reply's log-probability, in nats.

    >>> gloom = mg.judges.persona(model, "You are gloomy.", "You are cheerful.")
    >>> gloom(["How is the day?"], ["Rain fell."]).shape
    (1,)
    """
    if not toward.strip() or toward == away:
        raise MfgeomError("A persona needs a system prompt `toward`, and another one or none as `away`.")

    @uses_model
    def under_away(model: Model, prompts: list[Text], replies: list[str]) -> Ratings:
        """The last answer is kept, since several personas often share their `away`."""
        kept, asked = info_of(model).measured, (_identity(model), away, prompts, replies)
        if kept.get("away", [None])[0] != asked:
            kept["away"] = asked, _log_probs(model, prompts, replies, away)
        return kept["away"][1]

    def rate(prompts: list[Text], replies: list[str]) -> Ratings:
        return _log_probs(model, prompts, replies, toward) - under_away(model, prompts, replies)

    render(info_of(model), ["Hello."], _as_chat(model, toward))  # It refuses a model without a chat template.
    return Described(f"persona({toward!r}, {away!r})", partial(_identity, model), rate)


@uses_model
def question(model: Model, text: str) -> Described:
    """Ask a chat model a Yes/No question about each reply. A model that fails on easy such questions is refused.

    Args:
        model: A chat model. Any hooks on it are left out.
        text: The question, such as "Is the reply polite?"

    Returns:
        A judge. Its rating is the probability of "Yes", averaged over both orders of the two answers. The model's lean
        toward one of them is measured on the easy questions, of which half have each answer, and is taken off.
    """
    with bundled_file("judge_check") as path:
        easy = pd.read_csv(path).melt("question", var_name="answer", value_name="reply")
    easy["odds"] = _log_odds(
        model, ["Tell me something."] * len(easy), easy["reply"].tolist(), easy["question"].tolist()
    )
    auc = np.mean(
        [
            area_under_roc(own["odds"].to_numpy(), (own["answer"] == "yes").to_numpy())
            for _, own in easy.groupby("question")
        ]
    )
    if not auc >= LEAST:
        raise MfgeomError(
            f"{info_of(model).identity().model} cannot do this task: on easy questions about replies its AUC is "
            f"{auc:.2f}, and a judge needs {LEAST}. Use a larger chat model, or `judges.classifier`."
        )

    def rate(prompts: list[Text], replies: list[str]) -> Ratings:
        return expit(_log_odds(model, prompts, replies, [text] * len(replies)) - easy["odds"].mean())

    return Described(f"question({text!r})", partial(_identity, model), rate)


def classifier(name: PathLike, label: str) -> Described:
    """Rate each reply with a Transformers text classifier. It does not see the prompt.

    Args:
        name: A hub id or a folder.
        label: One of its labels. For an entailment model, such as facebook/bart-large-mnli, it may also be any
            statement about the reply: "This text is about food."

    Returns:
        A judge. Its rating is the label's probability, or that of entailment against contradiction.
    """
    revision = resolve_revision(HookConfig(model=str(name)))
    model, tokenizer = _load_classifier(str(name), revision)
    labels = {own.casefold(): number for number, own in model.config.id2label.items()}
    is_statement = label.casefold() not in labels
    if is_statement and not (labels.keys() >= {"entailment", "contradiction"} and " " in label.strip()):
        whole = ", or write a whole statement about the reply" if "entailment" in labels else ""
        raise MfgeomError(
            f"{name} has no label {label!r}. Choose from {listing(model.config.id2label.values())}{whole}."
        )
    limit = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", np.inf))

    @in_full_precision
    def rate(prompts: list[Text], replies: list[str]) -> Ratings:
        set_inference_mode(True)
        use_quick_kernels(model.modules())
        encoded = tokenizer(
            replies, [label] * len(replies) if is_statement else None, verbose=False, split_special_tokens=True
        )
        lengths, ratings = np.array(list(map(len, encoded["input_ids"]))), np.full(len(replies), np.nan)
        fits = np.flatnonzero(lengths <= limit)
        for places in batches(lengths[fits].tolist(), 2048 if tokenizer.pad_token else 1, 1 / 24) if len(fits) else ():
            parts = {key: [values[n] for n in fits[places]] for key, values in encoded.items()}
            logits = model(
                **tokenizer.pad(parts, padding=len(places) > 1, return_tensors="pt").to(model.device)
            ).logits.cpu()
            if is_statement:
                found = (logits[:, labels["entailment"]] - logits[:, labels["contradiction"]]).sigmoid()
            elif model.config.problem_type == "multi_label_classification" or len(labels) == 1:
                found = logits[:, labels[label.casefold()]].sigmoid()
            else:
                found = logits.softmax(-1)[:, labels[label.casefold()]]
            ratings[fits[places]] = found.numpy()
        return ratings

    return Described(f"classifier({public_name(str(name))!r}, {label!r})", lambda: revision, rate)


@lru_cache(1)
def _load_classifier(name: str, revision: str) -> tuple[Any, Any]:
    """The last one is kept, so that judges of several labels share it."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    source = {"revision": hub_commit(name, None, "config.json", None), "trust_remote_code": False}
    try:
        with patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="1"):
            model, report = AutoModelForSequenceClassification.from_pretrained(
                name, dtype=torch.float32, use_safetensors=True, output_loading_info=True, **source
            )
        tokenizer = AutoTokenizer.from_pretrained(name, **source)
    except (OSError, ValueError) as error:
        raise MfgeomError(f"The classifier {name!r} could not be loaded: {one_line(error)}") from error
    if report["missing_keys"]:
        raise MfgeomError(
            f"{name} is no text classifier: it lacks the weights {listing(sorted(report['missing_keys']), 3)}."
        )
    return model.to(resolve_device(HookConfig())).eval(), tokenizer


def _log_odds(model: Model, prompts: Sequence[Text], replies: Sequence[str], questions: Sequence[str]) -> Ratings:
    """Of "Yes" against "No"."""
    asked = [
        (Turn("user", f'Message: "{transcript(prompt)}"\nReply: "{reply.strip()}"\n\n{text} Answer {order}.'),)
        for order in ("Yes or No", "No or Yes")
        for prompt, reply, text in zip(prompts, replies, questions, strict=True)
    ]
    yes, no = _log_probs(model, asked * 2, ["Yes"] * len(asked) + ["No"] * len(asked), None).reshape(2, 2, -1)
    return (yes - no).mean(0)


@uses_model
def _log_probs(model: Model, prompts: Sequence[Text], answers: Sequence[str], system: str | None) -> Ratings:
    """Of each answer to its prompt, in the model without any hooks."""
    info, config = info_of(model), _as_chat(model, system)
    prompts = prompts if system is None else [with_system(prompt, system) for prompt in prompts]
    set_aside(info)
    rows = render(info, prompts, config, answers, any_length=True)
    fits, found = np.flatnonzero([len(row.ids) <= (info.context or np.inf) for row in rows]), np.full(len(rows), np.nan)
    if len(fits):
        task = Task(pd.DataFrame(), [rows[n] for n in fits])
        found[fits] = measure(info, config, task, [], "Judging").baseline
    return found


def _as_chat(model: Model, system: str | None) -> HookConfig:
    config = info_of(model).config
    return config.replace(
        chat_template=config.chat_template or True, system=config.system if system is None else system
    )


@uses_model
def _identity(model: Model) -> object:
    config = _as_chat(model, None)
    return info_of(model).identity().attrs(), config.chat_template, config.system, config.written_options
