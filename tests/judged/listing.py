"""Exact answers, by listing every reply of a plain Transformers model."""

import torch

from tests import tiny

WORDS = [tiny.ids(word, start=False)[0] for word in (" the", " a", " and", " to")]
ALLOWED, STEPS = [1, *WORDS], 3


def count_the(prompts, replies):
    return [reply.split().count("the") for reply in replies]


def lengths(prompts, replies):
    return [len(reply) for reply in replies]


def chances(model, head, temperature, edits=None, reply=()):
    """The probability of each reply, as a tuple of ids with any stop token."""
    if len(reply) == STEPS or 1 in reply:
        return {reply: 1.0}
    logits = tiny.forward(model, [*head, *reply], edits)[0][-1, ALLOWED].double()
    return {
        whole: chance * rest
        for token, chance in zip(ALLOWED, (logits / temperature).softmax(-1).tolist(), strict=True)
        for whole, rest in chances(model, head, temperature, edits, (*reply, token)).items()
    }


def mean_rating(found):
    return sum(chance * reply.count(WORDS[0]) for reply, chance in found.items())


def kl(edited, unedited):
    p, q = (torch.tensor([found[reply] for reply in edited], dtype=torch.float64) for found in (edited, unedited))
    return float((p * (p / q).log()).sum())


def adding(vector, layer):
    return {layer: tiny.sparing_start(lambda stream: stream + vector)}
