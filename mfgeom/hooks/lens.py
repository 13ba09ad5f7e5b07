"""The logit lens: the tokens that a direction promotes and suppresses at the unembedding."""

from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError
from mfgeom.core.storage.tensors import chunks
from mfgeom.models.identity.fingerprint import brought_to_memory
from mfgeom.models.info import Model, ModelInfo, info_of, uses_model
from mfgeom.models.kinds import Bridge, Hooked

ENDS = ["promoted", "suppressed"]


@uses_model
def logit_lens(model: Model, dirs: Directions, layer: int, k: int = 10, scaled: bool = False) -> xr.Dataset:
    """List the tokens that each direction promotes and suppresses at the unembedding.

    The raw score is the unembedding matrix times the unit direction: no norm, bias or softmax.

    Args:
        model: From `load_model`.
        dirs: The directions. They may come from another checkpoint of the same width.
        layer: The layer whose directions are read.
        k: How many tokens to list at each end.
        scaled: First pass each direction through the linear part of the final norm (its gain, and a LayerNorm's
            centring), as the model itself would.

    Returns:
        The `token`, `token_id` and `score`, over `(concept, end, rank)`.

    >>> mg.logit_lens(model, dirs, layer=2, k=3)["end"].values.tolist()
    ['promoted', 'suppressed']
    """
    info = info_of(model)
    dirs.require_single()
    dirs = dirs.select(layers=[layer])
    dirs.require_finite()
    weights = unembedding(info)
    dirs.require_width(weights.shape[1], "the model")
    identity = info.identity()
    if identity.weights == "processed" and not scaled:
        raise MfgeomError(
            "This model's weights are processed: TransformerLens has folded the final norm into its "
            "unembedding, so the raw lens is lost. Pass scaled=True, or load the model with "
            "`mg.load_model(name)`."
        )
    dirs.provenance.require_same_weights(identity)
    tokenizer = info.tokenizer()
    # Rows past the tokenizer's last id only pad the matrix, and were never trained.
    weights = weights[: len(tokenizer)]
    if not 1 <= k <= len(weights) // 2:
        raise MfgeomError(f"k must be from 1 to half the vocabulary ({len(weights) // 2:,}), not {k}.")
    vectors = through_norm(info, dirs.values[0]) if scaled else dirs.values[0]
    parts = chunks(len(weights), weights.shape[1], 16_000_000)
    scores = torch.cat([vectors @ weights[part].to("cpu", torch.float32).T for part in parts], dim=-1)
    ends = [scores.topk(k, largest=end == "promoted") for end in ENDS]
    ids = torch.stack([end.indices for end in ends], dim=1).numpy()
    axes = ("concept", "end", "rank")
    return xr.Dataset(
        {
            "token": (axes, np.vectorize(lambda token: _show(tokenizer, int(token)))(ids)),
            "token_id": (axes, ids),
            "score": (axes, torch.stack([end.values for end in ends], dim=1).double().numpy()),
        },
        {"concept": list(dirs.concepts), "end": ENDS, "rank": range(1, k + 1), "layer": layer},
        {**dirs.provenance.attrs(), "lens": "scaled" if scaled else "raw", "unembedding": identity.describe()},
    )


def lens_overlap(lens: xr.Dataset) -> xr.DataArray:
    """Compare the token lists of a lens by their Jaccard overlap.

    Opposite directions overlap fully between the one's `promoted` and the other's `suppressed` tokens.

    Args:
        lens: From `logit_lens`.

    Returns:
        The overlap, from 0 to 1, over `(concept, end, other, other_end)`.
    """
    ids = lens["token_id"]
    others = ids.rename(concept="other", end="other_end", rank="other_rank")
    common = (ids == others).sum(["rank", "other_rank"])
    return (common / (2 * lens.sizes["rank"] - common)).rename("lens_overlap").assign_attrs(lens.attrs)


def unembedding(info: ModelInfo) -> Float[Tensor, "vocabulary d_model"]:
    """The matrix itself, even if it is offloaded, with the update of an adapter that is not merged."""
    if isinstance(info.kind, Hooked):
        return info.model.unembed.W_U.T.detach()
    head = info.model.unembed.original_component if isinstance(info.kind, Bridge) else info.model.unembed
    if hasattr(head, "base_layer"):
        raise MfgeomError('The lens cannot read an unembedding under this kind of adapter. Use dtype = "float32".')
    with brought_to_memory(head):
        weights = head.weight.detach()
        return weights.float() + head.update_up @ head.update_down if hasattr(head, "update_up") else weights


def through_norm(info: ModelInfo, vectors: Float[Tensor, "concept d_model"]) -> Float[Tensor, "concept d_model"]:
    """Calls the norm rather than reading its weights, which architectures store in different ways.

    A norm is an odd function plus a bias, so half the gap between `v` and `-v` leaves the bias out. It
    divides by its input's root mean square, and multiplying that back leaves the linear part.
    """
    norm = getattr(info.model, "ln_final", None)
    if norm is None:
        raise MfgeomError("mfgeom cannot find this model's final norm. Use the raw lens (scaled=False).")
    like = next(norm.parameters(), next(info.model.parameters()))
    device = "cpu" if like.is_meta else like.device  # An offloaded norm moves its input itself.

    def odd(stream: Float[Tensor, "vector d_model"]) -> Float[Tensor, "vector d_model"]:
        # At this length the norm's epsilon does not count.
        both = 100 * stream.shape[-1] ** 0.5 * torch.stack([stream, -stream])
        with torch.no_grad():
            plus, minus = norm(both.to(device, like.dtype)).to("cpu", torch.float32)
        return (plus - minus) / 2

    # A LayerNorm centres its input, so it leaves nothing of a constant vector.
    centres = not odd(torch.ones(1, vectors.shape[-1]) / vectors.shape[-1] ** 0.5).abs().max() > 1e-3
    inputs = vectors - vectors.mean(-1, keepdim=True) if centres else vectors
    return odd(vectors) * inputs.square().mean(-1, keepdim=True).sqrt()


def _show(tokenizer: Any, token: int) -> str:
    """A token's text with its leading space, or the tokenizer's own name for a part of a character."""
    name = str(tokenizer.convert_ids_to_tokens(token))
    text = tokenizer.decode([token], clean_up_tokenization_spaces=False)
    if name.startswith("\u2581") and not text.startswith(" "):
        text = " " + text
    return name if not text or "\ufffd" in text or "\0" in text else text
