"""`dose_for`: the dose that disturbs the model by a stated amount, so that edits can be compared fairly."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float, Int

from mfgeom.core.choices import DoseScale
from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError
from mfgeom.core.layers import Layers, at_depths
from mfgeom.core.text.positions import Positions
from mfgeom.core.vectors import Vectors
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model, uses_model
from mfgeom.steering.effects.experiment import Experiment
from mfgeom.steering.scores.scoring import measure
from mfgeom.steering.scores.task import Prompts

MOST_STEPS = 16
TOLERANCE = 0.01
FIRST_DOSE = 0.1
LARGEST_DOSE = 1e8
"""KL levels off, so some targets are out of reach. The search gives up before a norm overflows."""


@uses_model
def dose_for(
    model: Model,
    dirs: Directions | Vectors,
    prompts: Prompts,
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
        kl: The target, in nats.
        layers: By default, the middle one.
        scale: The unit of a dose, with the same default as for `add`.
        positions: The tokens to edit.
        sign: -1 to find negative doses.
        config: The template and protocol. By default the model's, at the directions' site.

    Returns:
        Doses over `(layer, concept)`, whose `kl` coordinate is within 1% of the target. NaN where none was found.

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
    experiment = Experiment.of(model, dirs, prompts, layers, config=config, **options)
    experiment.dirs.require_finite()

    def kl_at(cells: Int[np.ndarray, "cell 2"], doses: Float[np.ndarray, " cell"]) -> Float[np.ndarray, " cell"]:
        edits = zip(cells.tolist(), doses.tolist(), strict=True)
        conditions = [[experiment.hook(layer, concept, sign * dose)] for (layer, concept), dose in edits]
        return measure(experiment.info, experiment.config, experiment.task, conditions, "Finding doses").kl.mean(-1)

    sizes, reached = _search(kl_at, kl, tuple(experiment.dirs.values.shape[:2]))
    doses = experiment.dirs.label(sign * sizes, "dose")
    return doses.assign_coords(kl=(doses.dims, reached)).assign_attrs(scale=experiment.kind.attrs["scale"])


def _search(
    kl_at: Callable[[Int[np.ndarray, "cell 2"], Float[np.ndarray, " cell"]], Float[np.ndarray, " cell"]],
    target: float,
    shape: tuple[int, ...],
) -> tuple[Float[np.ndarray, "layer concept"], Float[np.ndarray, "layer concept"]]:
    """The secant method for all cells at once, and the KL that each has reached.

    It works in logarithms, in which KL rises with the dose along a line of slope 2 at first.
    """
    guess, before = np.full(shape, np.log(FIRST_DOSE)), np.full(shape, np.nan)
    low, high = np.full(shape, -np.inf), np.full(shape, np.inf)
    miss, todo = np.full(shape, np.nan), np.ones(shape, dtype=bool)
    for _ in range(MOST_STEPS):
        missed_before = miss.copy()
        miss[todo] = np.log(kl_at(np.argwhere(todo), np.exp(guess[todo])).clip(1e-12) / target)
        todo = abs(miss) > np.log1p(TOLERANCE)
        if not todo.any():
            break
        low, high = np.where(miss < 0, guess, low), np.where(miss > 0, guess, high)
        with np.errstate(invalid="ignore", divide="ignore"):
            slope = np.nan_to_num((miss - missed_before) / (guess - before), nan=2.0).clip(0.2, 4)
            secant = guess - (miss / slope).clip(-3, 3)
            # A step that leaves the doses known to lie on either side gives way to bisection.
            step = np.where((low < secant) & (secant < high), secant, (low + high) / 2)
        before, guess = guess, np.where(todo, step.clip(max=np.log(LARGEST_DOSE)), guess)
    return np.where(todo, np.nan, np.exp(guess)), target * np.exp(miss)
