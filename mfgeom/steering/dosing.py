"""`dose_for`: the dose that disturbs the model by a stated amount, so that edits can be compared fairly."""

import numpy as np
import xarray as xr

from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError
from mfgeom.core.layers import Layers, at_depths
from mfgeom.core.positions import Positions
from mfgeom.core.vectors import Vectors
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model
from mfgeom.steering.experiment import Experiment
from mfgeom.steering.scoring import measure
from mfgeom.steering.task import Prompts

MOST_STEPS = 16
TOLERANCE = 0.01


def dose_for(
    model: Model,
    dirs: Directions | Vectors,
    prompts: Prompts,
    kl: float = 0.1,
    layers: Layers | None = None,
    scale: str = "relative",
    *,
    positions: Positions = "all",
    sign: int = 1,
    config: HookConfig | None = None,
) -> xr.DataArray:
    """Find, for each layer and concept, the dose at which adding it gives a stated mean KL.

    Args:
        model: From `load_model`.
        dirs: The directions.
        prompts: A prompt table, or just texts or conversations. The KL is of the next token after each prompt.
        kl: The target, in nats.
        layers: By default, the middle one.
        scale: The unit of a dose, as for `add`.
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
    if hasattr(prompts, "drop"):  # Every prompt counts, whatever it is about.
        prompts = prompts.drop(columns=["concept", "item"], errors="ignore")
    layers = at_depths(dirs.layers, 0.5) if layers is None else layers
    experiment = Experiment.of(
        model,
        dirs,
        prompts,
        layers,
        scale=scale,
        positions=positions,
        config=config,
        metric=lambda logits: logits[:, 0],
    )
    experiment.dirs.require_finite()
    shape = experiment.dirs.values.shape[:2]
    # All in logarithms, in which KL rises with the dose along a line of slope 2 at first.
    guess, low, high = np.full(shape, np.log(0.1)), np.full(shape, -np.inf), np.full(shape, np.inf)
    miss, slope, before = np.full(shape, np.inf), np.full(shape, 2.0), np.full(shape, np.nan)
    for _ in range(MOST_STEPS):
        todo = abs(miss) > np.log1p(TOLERANCE)
        if not todo.any():
            break
        conditions = [[experiment.hook(i, k, sign * np.exp(guess[i, k]))] for i, k in np.argwhere(todo).tolist()]
        found = measure(experiment.info, experiment.config, experiment.task, conditions, "Finding doses").kl.mean(-1)
        now = np.log(found.clip(1e-12) / kl)
        with np.errstate(invalid="ignore", divide="ignore"):
            slope[todo] = np.nan_to_num((now - miss[todo]) / (guess - before)[todo], nan=2.0).clip(0.2, 4)
        miss[todo], before = now, guess.copy()
        low, high = np.where(miss < 0, guess, low), np.where(miss > 0, guess, high)
        step = guess - (miss / slope).clip(-3, 3)
        with np.errstate(invalid="ignore"):
            step = np.where((low < step) & (step < high), step, (low + high) / 2)
        guess = np.where(abs(miss) > np.log1p(TOLERANCE), step, guess)
    reached = abs(miss) <= np.log1p(TOLERANCE)
    doses = experiment.dirs.label(np.where(reached, sign * np.exp(guess), np.nan), "dose")
    return doses.assign_coords(kl=(doses.dims, kl * np.exp(miss))).assign_attrs(scale=scale)
