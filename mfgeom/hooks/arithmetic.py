"""The pure tensor functions under the edits."""

import einops
import torch
from jaxtyping import Float
from torch import Tensor

Stream = Float[Tensor, "batch position d_model"]


def added(stream: Stream, vector: Float[Tensor, "*rows d_model"], per_token: bool = False) -> Stream:
    """Add `vector`, first multiplied by each token's own norm if `per_token`."""
    return stream + (torch.linalg.vector_norm(stream, dim=-1, keepdim=True) * vector if per_token else vector)


def ablated(
    stream: Stream,
    basis: Float[Tensor, "rank d_model"],
    centre: Float[Tensor, " d_model"] | None = None,
    instead: Float[Tensor, "rank d_model"] | None = None,
) -> Stream:
    """Set the coordinates along orthonormal `basis` vectors to those of `centre`, or to zero.

    With `instead`, each token moves just as far, but along those vectors: a norm-matched control.
    """
    offset = stream if centre is None else stream - centre
    along = einops.einsum(offset, basis, "batch position d, rank d -> batch position rank")
    moved = basis if instead is None else instead
    return stream - einops.einsum(along, moved, "batch position rank, rank d -> batch position d")


def clamped(stream: Stream, direction: Float[Tensor, " d_model"], low: float, high: float) -> Stream:
    """Keep the coordinate along a unit `direction` between `low` and `high`."""
    along = stream @ direction
    return stream + einops.einsum(along.clamp(low, high) - along, direction, "batch position, d -> batch position d")


def noised(stream: Stream, noise: Stream, sigma: float, rms: bool) -> Stream:
    """Add `sigma * noise`, first multiplied by each token's own root mean square if `rms`."""
    scale = stream.square().mean(-1, keepdim=True).sqrt() if rms else 1.0
    return stream + sigma * scale * noise
