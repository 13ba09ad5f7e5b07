"""`dose_for`: the dose that disturbs the model by a stated amount, so that edits can be compared fairly."""

from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError
from mfgeom.core.layers import Layers, at_depths
from mfgeom.core.protocol import DoseScale
from mfgeom.core.text.positions import Positions
from mfgeom.core.vectors import Vectors
from mfgeom.engine.conditions import Hook
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model, uses_model
from mfgeom.steering.effects.experiment import Experiment
from mfgeom.steering.effects.search import sizes_for
from mfgeom.steering.judged.task import Judged
from mfgeom.steering.scores.task import Prompts

FIRST_DOSE = 0.1


@uses_model
def dose_for(
    model: Model,
    dirs: Directions | Vectors,
    prompts: Prompts | Judged,
    kl: float = 0.1,
    layers: Layers | None = None,
    scale: DoseScale | None = None,
    *,
    positions: Positions = "all",
    sign: Literal[1, -1] = 1,
    config: HookConfig | None = None,
) -> xr.DataArray:
    """Find, for each layer and concept, the dose at which adding it gives a stated mean KL.

    Args:
        model: From `load_model`.
        dirs: The directions.
        prompts: A prompt table, or just texts or conversations. The KL is of the next token after each prompt.
            For a `Judged` task it is that of a whole reply, and the judge is not asked.
        kl: The target, in nats.
        layers: By default, the middle one.
        scale: The unit of a dose, with the same default as for `add`.
        positions: The tokens to edit.
        sign: -1 to find negative doses.
        config: The template and protocol. By default the model's, at the directions' site.

    Returns:
        Doses over `(layer, concept)`, whose `kl` coordinate is within 1% of the target. NaN where none was found.
        On a judged task it is measured on up to 128 new replies, and is usually within 5%.

    >>> float(mg.steering.dose_for(model, dirs.select("care"), ["Rain fell on"], kl=0.05)["kl"].round(2).item())
    0.05
    """
    if not 0 < kl < np.inf or sign not in (1, -1):
        raise MfgeomError(f"The target KL must be above 0 and the sign 1 or -1, not {kl} and {sign}.")
    if isinstance(prompts, pd.DataFrame):  # Every prompt counts, whatever it is about.
        prompts = prompts.drop(columns=["concept", "item"], errors="ignore")
    layers = at_depths(dirs.layers, 0.5) if layers is None else layers
    # With a metric, the prompts need no continuations. Its values are not used.
    options: dict[str, Any] = {"scale": scale, "positions": positions, "metric": lambda logits: logits[:, 0]}
    if isinstance(prompts, Judged):
        prompts, options["metric"] = prompts.with_judge(lambda _, replies: [0] * len(replies)), None
    experiment = Experiment.of(model, dirs, prompts, layers, config=config, **options)
    experiment.dirs.require_finite()
    shape = experiment.dirs.values.shape[:2]
    edits = [partial(at_size, experiment, [layer], concept, sign) for layer, concept in np.ndindex(shape)]
    sizes, reached = sizes_for(experiment, edits, np.full(len(edits), float(kl)), FIRST_DOSE)
    doses = experiment.dirs.label(sign * sizes.reshape(shape), "dose")
    return doses.assign_coords(kl=(doses.dims, reached.reshape(shape))).assign_attrs(
        scale=experiment.kind.attrs["scale"]
    )


def at_size(experiment: Experiment, layers: list[int], concept: int, sign: float, size: float) -> list[Hook]:
    return [experiment.hook(layer, concept, sign * size) for layer in layers]
