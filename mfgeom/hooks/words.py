"""The word-only direction: what a concept's direction would be if it were nothing but its training words.

Adding a word's unembedding row to the stream raises that word, whatever the model knows. A direction that does no
better than the mean of such rows shows control over words, and no more.
"""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.directions import Directions
from mfgeom.core.sites import STREAM_SITES
from mfgeom.core.stimuli import Stimuli
from mfgeom.core.storage.tensors import chunks, unit
from mfgeom.hooks.lens import through_norm, unembedding
from mfgeom.models.info import ModelInfo
from mfgeom.models.text.tokens import token_ids


def word_vectors(info: ModelInfo, stimuli: Stimuli, dirs: Directions) -> Float[Tensor, "layer concept d_model"] | None:
    """The positives' summed unembedding rows minus the negatives', as unit vectors for each of `dirs`.

    Words that twins share cancel. The result is NaN for a concept whose classes have the same words, as A/B
    answers do, and None at a site outside the residual stream.
    """
    if (dirs.provenance.real_site or "resid_post") not in STREAM_SITES:
        return None
    rows, frame = unembedding(info), stimuli.frame
    sizes = frame.groupby(["concept", "positive"])["text"].transform("size").to_numpy()
    weights = np.where(frame["positive"], 1, -1) / sizes
    counts = {name: np.zeros(len(rows)) for name in dirs.concepts}
    for concept, weight, ids in zip(frame["concept"], weights, token_ids(info.tokenizer(), stimuli.texts), strict=True):
        if concept in counts:
            np.add.at(counts[concept], ids, weight)
    table = torch.from_numpy(np.stack(list(counts.values())).round(12)).float()
    used = table.any(0).nonzero()[:, 0]
    # A softmax ignores what all rows share, so the mean row is taken off.
    parts = chunks(len(rows), rows.shape[1], 16_000_000)
    mean_row = sum(rows[part].sum(0, dtype=torch.float32).cpu() for part in parts) / len(rows)
    vectors = table[:, used] @ (rows[used.to(rows.device)].to("cpu", torch.float32) - mean_row)
    if hasattr(info.model, "ln_final"):
        vectors = through_norm(info, unit(vectors).nan_to_num())
    return unit(vectors).expand(len(dirs.layers), -1, -1)
