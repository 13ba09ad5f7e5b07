"""The paper's four rules for choosing a layer."""

import xarray as xr

from mfgeom.core.activations import Activations
from mfgeom.core.errors import Unsupported
from mfgeom.core.numerics import in_full_precision
from mfgeom.geometry.means.classes import class_means
from mfgeom.geometry.means.selection import depth_layer, layer_scores, readout_layer, steering_layer
from mfgeom.rewards.vectors.cosines import reward_vectors

LENS_DEPTH = (5, 6)
CENTRED_DEPTH = (2, 3)


@in_full_precision
def choose_layers(trained: Activations) -> xr.Dataset:
    """Choose layers by the paper's four rules, from how well the training split's vectors do on the other.

    Short trajectories recur, so held-out ones that also stand in the training split are not scored.

    Args:
        trained: The checkpoint's activations, from `extract`.

    Returns:
        The `layer_scores`, with a `steering_layer` for each concept, the `emotion_layer`, the `lens_layer` and the
        `centred_layer`.
    """
    frame = trained.stimuli.frame
    unseen = ~frame["text"].isin(frame["text"][frame["split"] == "train"])
    if not unseen.any():
        raise Unsupported("No held-out trajectory is left to choose layers on. Use more trajectories.")
    scores = layer_scores(reward_vectors(class_means(trained.train)).directions(), trained.select(unseen))
    return scores.assign(
        steering_layer=steering_layer(scores),
        emotion_layer=readout_layer(scores),
        lens_layer=depth_layer(trained.layers, *LENS_DEPTH),
        centred_layer=depth_layer(trained.layers, *CENTRED_DEPTH),
    ).assign_attrs(held_out=int(unseen.sum()))
