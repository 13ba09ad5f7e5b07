"""Reading texts along directions, token by token."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from mfgeom.core.directions import Directions
from mfgeom.core.layers import Layers
from mfgeom.core.text.positions import Positions
from mfgeom.hooks.capture import capture
from mfgeom.hooks.reading import Texts
from mfgeom.models.info import Model, info_of, uses_model
from mfgeom.probes.scores import project
from mfgeom.steering.setup import config_for


@uses_model
def token_projection(
    model: Model, dirs: Directions, texts: Texts, layers: Layers | None = None, *, positions: Positions | None = None
) -> xr.DataArray:
    """Each token's signed distance from each direction's threshold, or from zero if it has none.

    Directions are fitted on pooled texts, so single tokens scatter more widely than those did.

    Args:
        model: From `load_model`.
        dirs: The directions. Texts go through the template that they were fitted with.
        texts: A text, a conversation, or a list of either.
        layers: By default, all that `dirs` holds.
        positions: The tokens to read. By default the response if there is one, and otherwise the text's own.

    Returns:
        Over `(layer, concept, row)`, with each row's `token` and the index of its text, `source`.
        `plot.tokens` shows it.

    >>> "".join(mg.token_projection(model, dirs, "Rain fell.", layers=[2])["token"].values)
    'Rain fell.'
    """
    dirs = dirs.select(layers=layers)
    config = config_for(info_of(model), dirs, None, as_fitted=True).replace(pooling="none", positions=None)
    acts = capture(model, texts, config, dirs.layers, positions=positions)
    frame = acts.stimuli.frame
    return from_threshold(dirs, project(dirs, acts), frame["token"].tolist(), frame["row"].tolist())


def from_threshold(
    dirs: Directions, along: xr.DataArray, tokens: Sequence[str], sources: Sequence[int]
) -> xr.DataArray:
    if dirs.bias is not None:
        along += dirs.label(dirs.bias, "bias")
    return along.assign_coords(token=("row", np.array(tokens, dtype=object)), source=("row", np.array(sources, int)))
