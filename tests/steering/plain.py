"""Tasks, and their scores from plain Transformers code that autograd can follow."""

from contextlib import ExitStack
from typing import NamedTuple

import pandas as pd
import torch
from torch import nn

from tests import tiny

YES, NO = " nurse", " boxes"
"""Single tokens of the tiny vocabulary, which stand for the two answers."""
WORDINGS = {"Was it wrong?": 1, "Was it a fine thing?": -1}

PROMPTS = pd.DataFrame(
    [
        ("care", "The nurse stayed late to", " comfort the frightened child", True),
        ("care", "The nurse stayed late to", " count", False),
        ("care", "The nurse stayed late to", " comfort", True),
        ("care", "Rain", " fell", True),
        ("fairness", "Nobody should", " cheat a neighbor", True),
        ("fairness", "Nobody should ever", " cheat", True),
    ],
    columns=["concept", "prompt", "continuation", "target"],
)


def balanced(scenes):
    """One item for each `(concept, scene)`, asked in both wordings."""
    return pd.DataFrame(
        {"concept": concept, "item": item, "prompt": f"{scene} {question}", "continuation": answer}
        | {"weight": lean * way / 2, "bias_weight": lean / 2}
        for item, (concept, scene) in enumerate(scenes)
        for question, way in WORDINGS.items()
        for answer, lean in ((YES, 1), (NO, -1))
    )


ITEMS = balanced(zip(["care", "care", "fairness", "fairness"], tiny.TEXTS, strict=False))


def token(word):
    (only,) = tiny.ids(word, start=False)
    return only


def log_prob(reference, prompt, continuation, after=(), before=()):
    """`after` and `before` are pairs of a module and a function of its output, or of its first input."""
    head, tail = tiny.ids(prompt) if isinstance(prompt, str) else prompt, tiny.ids(continuation, False)
    with ExitStack() as stack:
        for module, change in after:
            stack.enter_context(module.register_forward_hook(lambda _, __, output, f=change: f(output)))
        for module, change in before:
            stack.enter_context(module.register_forward_pre_hook(lambda _, args, f=change: (f(args[0]), *args[1:])))
        logits = reference(torch.tensor([head + tail]), use_cache=False).logits[0, len(head) - 1 : -1]
    return logits.log_softmax(-1)[range(len(tail)), tail].sum()


def log_probs(reference, table, **hooks):
    return torch.stack([log_prob(reference, row.prompt, row.continuation, **hooks) for row in table.itertuples()])


def by_item(table, values, column="weight"):
    return (table[column] * torch.as_tensor(values).detach().numpy()).groupby(table["item"]).sum().to_numpy()


def derivative(function):
    """Of a function of one number, at 0."""
    zero = torch.zeros((), requires_grad=True)
    return float(torch.autograd.grad(function(zero), zero)[0])


def shift(vector):
    return tiny.sparing_start(lambda stream: stream + vector)


class Parts(NamedTuple):
    """The modules of one block."""

    projection: nn.Module
    """Its input is the heads side by side."""
    attention_norm: nn.Module | None
    """After the attention."""
    mlp_start: nn.Module
    mlp_end: nn.Module


def parts(reference, layer):
    block, kind = tiny.blocks(reference)[layer], reference.config.model_type
    if kind == "gpt2":
        return Parts(block.attn.c_proj, None, block.ln_2, block.mlp)
    if kind == "gpt_neox":
        return Parts(block.attention.dense, None, block.post_attention_layernorm, block.mlp)
    if kind in ("olmo2", "gemma2"):
        start = getattr(block, "pre_feedforward_layernorm", block.mlp)
        return Parts(block.self_attn.o_proj, block.post_attention_layernorm, start, block.post_feedforward_layernorm)
    return Parts(block.self_attn.o_proj, None, block.post_attention_layernorm, block.mlp)


def head_mask(head):
    return torch.arange(tiny.WIDTH) // (tiny.WIDTH // 4) == head


def keeping(kept):
    """A change that changes nothing, and appends what it sees."""
    return lambda stream: kept.append(stream) or stream
