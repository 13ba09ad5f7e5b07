"""The paper's four rules for choosing a layer."""

import xarray as xr

from mfgeom.core.activations import Activations
from mfgeom.geometry.classes import class_means
from mfgeom.geometry.selection import depth_layer, layer_scores, readout_layer, steering_layer
from mfgeom.rewards.cosines import reward_vectors


def choose_layers(trained: Activations) -> xr.Dataset:
    """`layer_scores` of vectors from the training split on the held-out one, and the layers that follow:
    `steering_layer` for each concept, `emotion_layer`, `lens_layer` and `centred_layer`.

    Short trajectories recur, so held-out ones that also stand in the training split are not scored.
    """
    fitted, held_out = trained.train, trained.test
    unseen = ~held_out.stimuli.frame["text"].isin(fitted.stimuli.texts)
    scores = layer_scores(reward_vectors(class_means(fitted)).directions(), held_out.select(unseen))
    return scores.assign(
        steering_layer=steering_layer(scores),
        emotion_layer=readout_layer(scores),
        lens_layer=depth_layer(trained.layers, 5, 6),
        centred_layer=depth_layer(trained.layers, 2, 3),
    ).assign_attrs(held_out=int(unseen.sum()))
