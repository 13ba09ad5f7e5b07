"""The paper's linear probe, thousands at a time.

1. Draws are row weights, so all of a layer's probes share one activation matrix.
2. The logistic loss has a closed-form gradient: two batched matrix products a step, and no autograd.
3. One fused Adam kernel updates a chunk of probes that is small enough to stay in the CPU's cache.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import einops
import torch
from jaxtyping import Float
from torch import Tensor
from torch.optim.adam import adam

from mfgeom.core.matmul import in_threads, packed_linear, suits_onednn
from mfgeom.core.storage.tensors import chunks
from mfgeom.probes.device import on_accelerator
from mfgeom.probes.estimators import Groups, Labels, Rows, Vectors, Weights

ADAM_DEFAULTS = {"beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "eps": 1e-8, "amsgrad": False, "maximize": False}
CHUNK_PARAMETERS = 250_000
ACCELERATOR_PARAMETERS = 16_000_000
ONEDNN_PRODUCT = 2_500_000
"""Under this many multiplications a step, training slices one at a time with oneDNN costs more than it saves."""
SATURATED_LOGIT = 40.0
"""Logits are kept above minus this. Lower ones give denormal numbers, which are slow, and gradients under 1e-17,
which are nothing beside Adam's epsilon of 1e-8."""


@on_accelerator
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
    """A logistic probe trained by full-batch Adam.

    Args:
        x: Activations. Each leading slice, such as a layer, is fitted separately.
        labels: Which rows are positive, in each draw.
        weights: Each row's weight in each draw. Each class's weights sum to one half.
        groups: Not used.
        seed: By default, probes start from zero. With a seed, all start from the weights that
            `torch.manual_seed(seed); nn.Linear(d, 1)` gives, as in the paper; that shared start adds a shared
            component to all directions.
        steps: How many steps of Adam to take.
        lr: The learning rate.

    Returns:
        The weights and the bias, for each slice and draw.
    """
    inputs, packing = einops.pack([torch.nn.functional.pad(x, (0, 1), value=1.0)], "* row d")
    n_slices, _, width = inputs.shape
    start = _start(width - 1, seed).to(x)
    fitted = x.new_empty(n_slices, len(labels), width)

    def train(part: tuple[slice, slice]) -> None:
        fitted[part] = _train(inputs[part[0]], labels[part[1]], weights[part[1]], start, steps, lr)

    if not x.is_cpu:
        for draws in chunks(len(labels), n_slices * width, ACCELERATOR_PARAMETERS):
            train((slice(None), draws))
    elif suits_onednn(x) and labels.numel() * width >= ONEDNN_PRODUCT:
        # oneDNN has no batched product, so slices go one at a time, each in a thread.
        parts = itertools.product(chunks(n_slices, 1, 1), chunks(len(labels), width, CHUNK_PARAMETERS))
        in_threads(train, list(parts))
    else:
        for part in _batches(n_slices, len(labels), labels.shape[1], width):
            train(part)
    (fitted,) = einops.unpack(fitted, packing, "* draw d")
    return fitted[..., :-1], fitted[..., -1]


def _batches(n_slices: int, n_draws: int, n_rows: int, width: int) -> Iterator[tuple[slice, slice]]:
    """Slices and draws that fit the cache together. A batched product gives each thread its own slices."""
    threads = torch.get_num_threads()
    for draws in chunks(n_draws, width * min(threads, n_slices), CHUNK_PARAMETERS * max(1, threads // 2)):
        cost = (draws.stop - draws.start + n_rows // 5) * width
        step = max(threads, CHUNK_PARAMETERS // cost // threads * threads)
        yield from ((slice(first, first + step), draws) for first in range(0, n_slices, step))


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
    to_logits, to_gradient = _multiplier(inputs.mT, len(labels)), _multiplier(inputs, len(labels))
    targets, count = labels.to(inputs), inputs.new_zeros((), dtype=torch.float32)
    settings: dict[str, Any] = {"lr": lr, **ADAM_DEFAULTS}
    for _ in range(steps):
        error = to_logits(probes).clamp_(min=-SATURATED_LOGIT).sigmoid_().sub_(targets).mul_(weights)
        state = [probes], [to_gradient(error)], [mean], [square]
        # The kernel is private, but its public wrapper makes a fit 10% to 20% slower.
        if hasattr(torch, "_fused_adam_"):
            torch._fused_adam_(*state, [], [count.add_(1)], **settings)
        else:
            adam(*state, [], [count], foreach=False, **settings)
    return probes


def _multiplier(
    matrices: Float[Tensor, "slice k n"], n_draws: int
) -> Callable[[Float[Tensor, "slice draw k"]], Float[Tensor, "slice draw n"]]:
    """The quickest way to multiply `[slice, draw, k]` by the same matrices many times."""
    if len(matrices) == 1 and suits_onednn(matrices) and n_draws * matrices.numel() >= ONEDNN_PRODUCT // 2:
        return packed_linear(matrices[0].T, None, n_draws)
    matrices = matrices.contiguous() if n_draws > 16 else matrices  # A few draws do not repay the copy.
    return lambda left: torch.bmm(left, matrices)
