"""`sweep`: exactly what editing each direction does to each score.

1. List the conditions: every concept at every layer and dose, and the controls of two nulls.
2. Score the task under each (`scoring.measure`).
3. Keep every item's effect; `specificity` reduces them.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import einops
import numpy as np
import torch
import xarray as xr
from jaxtyping import Float, Shaped
from torch import Tensor

from mfgeom.core.choices import AblationTarget, DoseScale
from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError, require_choice
from mfgeom.core.layers import Layers, at_depths, describe
from mfgeom.core.storage.files import PathLike
from mfgeom.core.storage.tensors import unit
from mfgeom.core.text.positions import Positions
from mfgeom.core.vectors import Vectors
from mfgeom.engine.conditions import Hook
from mfgeom.hooks.edits import require_finite
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model, uses_model
from mfgeom.probes.fitting import CONTROLS
from mfgeom.probes.flips import CarriedFits
from mfgeom.steering.effects.experiment import Experiment, require_controls
from mfgeom.steering.effects.kinds import EditChoice, Kind
from mfgeom.steering.scores.scoring import Measured, measure
from mfgeom.steering.scores.task import Metric, Prompts
from mfgeom.steering.scores.units import Units

DEFAULT_DOSES = (0.1, 0.2)
NULLS = ["random", "flipped"]

_Cell = tuple[int, int, int | slice, int]
"""A variant (0 for the direction itself, then each null's controls), a layer, some concepts and a dose."""


@uses_model
def sweep(
    model: Model,
    dirs: Directions | Vectors,
    prompts: Prompts,
    edit: EditChoice = "add",
    layers: Layers | None = None,
    doses: Any = None,
    scale: DoseScale | None = None,
    controls: int = CONTROLS,
    config: HookConfig | None = None,
    *,
    positions: Positions = "all",
    band: bool = False,
    metric: Metric | None = None,
    topics: Mapping[str, str] | None = None,
    control_doses: Sequence[float] | None = None,
    to: AblationTarget | None = None,
    seed: int = 0,
    checkpoint: PathLike | None = None,
) -> xr.Dataset:
    """Add or ablate each concept's direction, one layer at a time, and score prompts exactly.

    Args:
        model: From `load_model`.
        dirs: The directions. Those from `fit` bring the controls of the label null.
        prompts: A prompt table, as from `read_prompts`.
        edit: `"add"`, `"ablate"`, or a function `(stream, direction, dose)` that treats each token alone. It gets a
            unit direction and each dose as it is given. Its controls are the same function of the null directions,
            and a random one is scaled to move each token as far as the real edit does.
        layers: By default, the middle one.
        doses: For all but ablation. By default 0.1 and 0.2.
        scale: The unit of a dose, as for `add`: by default `relative`, and for `Vectors` `fitted`.
        controls: Draws of each null: random directions, and each concept refitted on flipped labels. They are
            most of the cost; 0 skips them.
        config: The template and protocol. By default the model's, at the directions' site.
        positions: The tokens to edit.
        band: Edit all of `layers` at once. The result's one `layer` is then the first of them.
        metric: A score of your own, as for `score`.
        topics: For a direction whose name is not that of its prompts' concept, the concept whose prompts it owns.
        control_doses: Run the controls at these doses only.
        to: Where ablation goes, as for `ablate`.
        seed: For the random directions.
        checkpoint: A folder in which a killed sweep finds its progress. It is not used with hooks, a metric or an
            edit of your own.

    Returns:
        `effect`, the change in each score, over `(layer, concept[, dose], item)`; the unedited `baseline`; and
        `kl`, the divergence of the next-token distribution. A table without items gives the axis `row` instead,
        and `kl` over `prompt`. `null_effect` and `null_kl` hold the same for the controls, and `bias` the change
        in a balanced table's lean. Pass it all to `specificity`.

    >>> effects = mg.steering.sweep(model, dirs, mg.data.prompts()[:6], layers=[2], doses=[0.1], controls=0)
    >>> effects["effect"].dims
    ('layer', 'concept', 'dose', 'row')
    """
    layers = at_depths(dirs.layers, 0.5) if layers is None else layers
    options: dict[str, Any] = {"edit": edit, "scale": scale, "to": to, "positions": positions, "metric": metric}
    experiment = Experiment.of(model, dirs, prompts, layers, topics=topics, config=config, **options)
    dirs = experiment.dirs
    dirs.require_finite()
    require_controls(controls)
    chosen, tested = _doses(experiment.kind, doses, control_doses)
    places = list(range(len(dirs.layers)))
    bands = [places] if band else [[place] for place in places]
    flipped = _flipped(dirs, controls)
    cells, conditions = zip(*_conditions(experiment, bands, chosen, tested, flipped, seed), strict=True)
    vectors = dirs.layers, dirs.values, experiment.kind.constants, flipped
    inputs = experiment.blank.attrs, bands, *vectors, chosen, tested, seed
    title = f"Sweep ({experiment.kind.attrs['edit']})"
    checkpoint = None if callable(edit) else checkpoint  # What a function computes cannot be told from its name.
    found = measure(experiment.info, experiment.config, experiment.task, conditions, title, checkpoint, inputs)
    shape = 1 + len(NULLS) * controls, len(bands), len(dirs.concepts), len(chosen)
    result = experiment.blank.isel(layer=[own[0] for own in bands]).assign_coords(dose=list(chosen))
    result = result.assign(_variables(experiment.units, found, cells, shape)).assign_attrs(seed=seed)
    if controls:
        result = result.assign(null_weight=_null_weights(flipped, bands)).assign_coords(null=NULLS)
    if band:
        result = result.assign_attrs(band=describe(dirs.layers))
    return result if experiment.kind.has_dose else result.isel(dose=0, drop=True)


def _variables(units: Units, found: Measured, cells: Sequence[_Cell], shape: tuple[int, ...]) -> dict[str, Any]:
    """Each condition's results at its cell of a grid of this shape. What was not run is NaN."""

    def on_grid(values: Float[np.ndarray, "condition unit"]) -> Float[np.ndarray, "variant layer concept dose unit"]:
        grid = np.full((*shape, values.shape[-1]), np.nan)
        for cell, own in zip(cells, values, strict=True):
            grid[cell] = own
        return grid

    axes = ["layer", "concept", "dose"]
    variables: dict[str, Any] = {"baseline": (units.axis, units.total(found.baseline))}
    parts = {"effect": (units.axis, units.total(found.effect)), "kl": (units.prompt_axis, units.prompt_mean(found.kl))}
    for name, (axis, values) in parts.items():
        grid = on_grid(values)
        variables[name] = [*axes, axis], grid[0]
        if len(grid) > 1:
            by_null = einops.rearrange(grid[1:], "(null control) ... -> null control ...", null=len(NULLS))
            variables[f"null_{name}"] = ["null", "control", *axes, axis], by_null
    if units.has_bias:
        variables["bias"] = [*axes, units.axis], on_grid(units.total(found.effect, "bias_weight"))[0]
    return variables


def _null_weights(flipped: Float[Tensor, "layer control concept d_model"], bands: list[list[int]]) -> xr.DataArray:
    """A flipped control runs at unit length, and its effect then counts by its own length."""
    lengths = torch.linalg.vector_norm(flipped, dim=-1).double().numpy()
    by_band = np.stack([lengths[band].mean(0) for band in bands], axis=1)
    return xr.DataArray(np.stack([np.ones_like(by_band), by_band]), dims=["null", "control", "layer", "concept"])


def distinct(values: Sequence[float] | float | Shaped[np.ndarray, "..."] | Shaped[Tensor, "..."]) -> tuple[float, ...]:
    plain = values.detach().cpu().tolist() if isinstance(values, Tensor) else values
    numbers = np.asarray(plain, dtype=object).astype(float)
    return tuple(dict.fromkeys(numbers.ravel().tolist()))


def _doses(kind: Kind, doses: Any, control_doses: Any) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The doses, and those at which the controls run."""
    chosen = distinct(DEFAULT_DOSES if doses is None else doses) if kind.has_dose else (1.0,)
    if not chosen:
        raise MfgeomError("The list of doses is empty. Give at least one.")
    for dose in chosen:
        require_finite("dose", dose)
    tested = chosen if control_doses is None or not kind.has_dose else distinct(control_doses)
    for dose in tested:
        require_choice("control dose", dose, chosen)
    return chosen, tested


def _flipped(dirs: Directions, controls: int) -> Float[Tensor, "layer control concept d_model"]:
    """NaN for those that the directions do not carry."""
    layers, concepts, width = dirs.values.shape
    flipped = torch.full((layers, controls, concepts, width), torch.nan)
    carried = CarriedFits(dirs, controls)
    flipped[:, : carried.count] = carried.values
    return flipped


def _conditions(
    experiment: Experiment,
    bands: list[list[int]],
    doses: tuple[float, ...],
    control_doses: tuple[float, ...],
    flipped: Float[Tensor, "layer control concept d_model"],
    seed: int,
) -> Iterator[tuple[_Cell, list[Hook]]]:
    layers, controls, concepts, _ = flipped.shape
    random = [experiment.random_directions(layer, controls, seed) for layer in range(layers)]
    one_size = experiment.kind.shares_random_controls
    for (place, band), (step, dose), concept in product(enumerate(bands), enumerate(doses), range(concepts)):
        yield (0, place, concept, step), [experiment.hook(layer, concept, dose) for layer in band]
        for control in range(controls if dose in control_doses else 0):
            if concept == 0 or not one_size:
                hooks = [experiment.hook(layer, concept, dose, random=random[layer][control]) for layer in band]
                yield (1 + control, place, slice(None) if one_size else concept, step), hooks
            if flipped[band, control, concept].isfinite().all():
                vectors = unit(flipped[:, control, concept]).nan_to_num()
                hooks = [experiment.hook(layer, concept, dose, vectors[layer]) for layer in band]
                yield (1 + controls + control, place, concept, step), hooks
