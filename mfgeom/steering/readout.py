"""Reading texts along directions, token by token."""

from collections.abc import Iterable

import xarray as xr

from mfgeom.core.directions import Directions
from mfgeom.core.layers import Layers
from mfgeom.hooks.capture import capture
from mfgeom.models.info import Model, info_of
from mfgeom.probes.scores import project
from mfgeom.steering.setup import config_for


def token_projection(
    model: Model, dirs: Directions, texts: str | Iterable[str], layers: Layers | None = None
) -> xr.DataArray:
    """Each token's signed distance from each direction's threshold (or from zero, if it has none).

    Over `(layer, concept, row)`, with each row's `token` and the index of its text, `source`. `plot.tokens`
    shows it. Directions are fitted on pooled texts, so single tokens scatter more widely than those did.
    """
    dirs = dirs.select(layers=layers)
    config = config_for(info_of(model), dirs, None).replace(pooling="none")
    acts = capture(model, texts, config, dirs.layers)
    frame, projection = acts.stimuli.frame, project(dirs, acts)
    if dirs.bias is not None:
        projection += dirs.label(dirs.bias, "bias")
    return projection.assign_coords(
        token=("row", frame["token"].to_numpy(dtype=object)), source=("row", frame["row"].to_numpy())
    )
