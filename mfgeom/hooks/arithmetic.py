"""The pure tensor functions under the hooks. Each broadcasts, so a batch can hold many conditions."""

import einops
import torch
from jaxtyping import Float
from torch import Tensor

Stream = Float[Tensor, "batch position d_model"]


def added(stream: Stream, vector: Float[Tensor, "#batch d_model"], per_token: bool = False) -> Stream:
    """Add `vector`, first multiplied by each token's own norm if `per_token`."""
    scale = torch.linalg.vector_norm(stream, dim=-1, keepdim=True) if per_token else 1.0
    return stream + scale * vector[:, None]


def ablated(
    stream: Stream,
    basis: Float[Tensor, "#batch rank d_model"],
    centre: Float[Tensor, " d_model"] | None = None,
    instead: Float[Tensor, "#batch rank d_model"] | None = None,
) -> Stream:
    """Set the coordinates along orthonormal `basis` vectors to those of `centre`, or to zero.

    With `instead`, each token moves just as far, but along those vectors: a norm-matched control.
    """
    offset = stream if centre is None else stream - centre
    along = einops.einsum(offset, basis, "batch position d, batch rank d -> batch position rank")
    moved = basis if instead is None else instead
    return stream - einops.einsum(along, moved, "batch position rank, batch rank d -> batch position d")


def noised(stream: Stream, noise: Stream, sigma: float, rms: bool) -> Stream:
    """Add `sigma * noise`, first multiplied by each token's own root mean square if `rms`."""
    scale = stream.square().mean(-1, keepdim=True).sqrt() if rms else 1.0
    return stream + sigma * scale * noise
