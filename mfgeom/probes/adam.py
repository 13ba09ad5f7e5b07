"""The paper's linear probe, thousands at a time.

1. Draws are row weights, so all of a layer's probes share one activation matrix.
2. The logistic loss has a closed-form gradient: two batched matrix products a step, and no autograd.
3. One fused Adam kernel updates a chunk of probes that is small enough to stay in the CPU's cache.
"""

import math

import einops
import torch
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.matmul import linear, suits_onednn
from mfgeom.core.tensors import chunks
from mfgeom.probes.estimators import Groups, Labels, Rows, Vectors, Weights

CHUNK_PARAMETERS = 250_000
ONEDNN_PRODUCT = 4_000_000
"""Under this many multiplications, a call to oneDNN costs more than it saves."""
SATURATED_LOGIT = 40.0
"""Past this a row's gradient is under 1e-17, nothing beside Adam's 1e-8; unclamped, it goes denormal and slow."""


def adam_probe(
    x: Rows,
    labels: Labels,
    weights: Weights,
    groups: Groups | None = None,
    *,
    seed: int | None = None,
    steps: int = 50,
    lr: float = 0.01,
) -> tuple[Vectors, Float[Tensor, "*batch draw"]]:
    """A logistic probe trained by full-batch Adam. Returns its weights and bias.

    It starts from zero. With a `seed`, every probe starts from the weights that `torch.manual_seed(seed);
    nn.Linear(d, 1)` gives, as in the paper; that shared start adds a shared component to all directions.
    """
    inputs, packing = einops.pack([torch.nn.functional.pad(x, (0, 1), value=1.0)], "* row d")
    n_slices, _, width = inputs.shape
    start = _start(width - 1, seed).to(x)
    fitted = x.new_empty(n_slices, len(labels), width)
    # A batched product gives each thread its own slices. oneDNN takes one slice, and splits that.
    alone, threads = suits_onednn(x) and labels.numel() * width >= ONEDNN_PRODUCT, torch.get_num_threads()
    budget = CHUNK_PARAMETERS * (threads if alone else max(1, threads // 2))
    for draws in chunks(len(labels), width * (1 if alone else min(threads, n_slices)), budget):
        cost = (draws.stop - draws.start) * width
        step = 1 if alone else max(threads, CHUNK_PARAMETERS // cost // threads * threads)
        for first in range(0, n_slices, step):
            part = slice(first, first + step)
            fitted[part, draws] = _train(inputs[part], labels[draws], weights[draws], start, steps, lr)
    (fitted,) = einops.unpack(fitted, packing, "* draw d")
    return fitted[..., :-1], fitted[..., -1]


def _start(d_model: int, seed: int | None) -> Float[Tensor, " width"]:
    if seed is None:
        return torch.zeros(d_model + 1)
    generator, bound = torch.Generator().manual_seed(seed), 1 / math.sqrt(d_model)
    return torch.cat([torch.empty(size).uniform_(-bound, bound, generator=generator) for size in (d_model, 1)])


def _train(
    inputs: Float[Tensor, "slice row width"],
    labels: Labels,
    weights: Weights,
    start: Float[Tensor, " width"],
    steps: int,
    lr: float,
) -> Float[Tensor, "slice draw width"]:
    probes = start.repeat(len(inputs), len(labels), 1)
    mean, square = torch.zeros_like(probes), torch.zeros_like(probes)
    columns, targets, count = (inputs.mT.contiguous(), labels.to(inputs), inputs.new_zeros((), dtype=torch.float32))
    for _ in range(steps):
        error = _product(probes, columns).clamp_(min=-SATURATED_LOGIT).sigmoid_().sub_(targets).mul_(weights)
        gradient = _product(error, inputs)
        torch._fused_adam_(
            [probes], [gradient], [mean], [square], [], [count.add_(1)],
            lr=lr, beta1=0.9, beta2=0.999, weight_decay=0.0, eps=1e-8, amsgrad=False, maximize=False,
        )  # fmt: skip
    return probes


def _product(a: Float[Tensor, "slice m k"], b: Float[Tensor, "slice k n"]) -> Float[Tensor, "slice m n"]:
    return linear(a, b[0].T) if len(b) == 1 and a.shape[1] * b.numel() >= ONEDNN_PRODUCT // 2 else torch.bmm(a, b)
