"""`sweep`: exactly what editing each direction does to each score.

1. List the conditions: every concept at every layer and dose, and the controls of two nulls (`grid`).
2. Score the task under each. A judged task's replies are generated and rated again.
3. Keep every item's effect; `specificity` reduces them.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Shaped
from torch import Tensor

from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError, require_choice
from mfgeom.core.layers import Layers, at_depths, describe
from mfgeom.core.protocol import AblationTarget, DoseScale
from mfgeom.core.storage.files import PathLike
from mfgeom.core.text.positions import Positions
from mfgeom.core.vectors import Vectors
from mfgeom.hooks.edits import require_finite
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model, uses_model
from mfgeom.probes.fitting import CONTROLS
from mfgeom.steering.effects.experiment import Experiment, require_controls
from mfgeom.steering.effects.grid import Grid
from mfgeom.steering.effects.kinds import EditChoice
from mfgeom.steering.judged.results import described, variance, with_perplexity
from mfgeom.steering.judged.sampled import Sampled
from mfgeom.steering.judged.task import Judged
from mfgeom.steering.scores.scoring import measure
from mfgeom.steering.scores.task import Metric, Prompts

DEFAULT_DOSES = (0.1, 0.2)
DEFAULT_KL = (-2.0, -0.5, 0.0, 0.5, 2.0)


@uses_model
def sweep(
    model: Model,
    dirs: Directions | Vectors,
    prompts: Prompts | Judged,
    edit: EditChoice = "add",
    layers: Layers | None = None,
    doses: Any = None,
    scale: DoseScale | None = None,
    controls: int = CONTROLS,
    config: HookConfig | None = None,
    *,
    kl: Any = None,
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
        prompts: A prompt table, as from `read_prompts`, or a `Judged` task.
        edit: `"add"`, `"ablate"`, or a function `(stream, direction, dose)` that treats each token alone. It gets a
            unit direction and each dose as it is given. Its controls are the same function of the null directions,
            and a random one is scaled to move each token as far as the real edit does.
        layers: By default, the middle one.
        doses: For all but ablation. By default 0.1 and 0.2.
        scale: The unit of a dose, as for `add`: by default `relative`, and for `Vectors` `fitted`.
        controls: Draws of each null: random directions, and each concept refitted on flipped labels. They are
            most of the cost; 0 skips them.
        config: The template and protocol. By default the model's, at the directions' site.
        kl: Divergences in place of doses, with a minus sign to subtract. Each cell's dose is then found, and is kept as
            `size`; controls get the same KL. A judged task's default is 0.5 and 2 in both directions and 0, with
            controls at 2. On such a task they get the real edit's KL in any case.
        positions: The tokens to edit.
        band: Edit all of `layers` at once. The result's one `layer` is then the first of them.
        metric: A score of your own, as for `score`.
        topics: For a direction whose name is not that of its prompts' concept, the concept whose prompts it owns.
        control_doses: Run the controls at these doses only.
        to: Where ablation goes, as for `ablate`.
        seed: For the random directions.
        checkpoint: A folder in which a killed sweep finds its progress. It is not used with hooks, a metric or an
            edit of your own. For a judged task it keeps the ratings.

    Returns:
        `effect`, the change in each score, over `(layer, concept[, dose], item)`; the unedited `baseline`; and
        `kl`, the divergence of the next-token distribution. A table without items gives the axis `row` instead,
        and `kl` over `prompt`. `null_effect` and `null_kl` hold the same for the controls, and `bias` the change
        in a balanced table's lean. A judged task adds all that `score` gives for it. Pass it all to `specificity`.

    >>> effects = mg.steering.sweep(model, dirs, mg.data.prompts()[:6], layers=[2], doses=[0.1], controls=0)
    >>> effects["effect"].dims
    ('layer', 'concept', 'dose', 'row')
    """
    layers = at_depths(dirs.layers, 0.5) if layers is None else layers
    options: dict[str, Any] = {"edit": edit, "scale": scale, "to": to, "positions": positions, "metric": metric}
    if isinstance(prompts, Judged) and checkpoint is not None:
        prompts = copy.copy(prompts)
        prompts.checkpoint = checkpoint
    if isinstance(prompts, Judged) and doses is None and kl is None and edit != "ablate":
        kl, control_doses = DEFAULT_KL, control_doses or DEFAULT_KL[-1:]
    if kl is not None and (doses is not None or edit == "ablate"):
        raise MfgeomError("`kl` takes the place of `doses`, so it goes with neither those nor an ablation.")
    require_controls(controls)
    steps = _doses(edit != "ablate", doses if kl is None else kl, control_doses)
    experiment = Experiment.of(model, dirs, prompts, layers, topics=topics, config=config, **options)
    experiment.dirs.require_finite()
    places = list(range(len(experiment.dirs.layers)))
    bands = [places] if band else [[place] for place in places]
    grid = Grid(experiment, bands, steps[0], kl is not None, steps[1], controls, seed)
    result = experiment.blank.isel(layer=[own[0] for own in bands]).assign_coords(dose=list(grid.steps))
    if experiment.sampled is not None:
        result = result.assign(_generated(experiment.sampled, grid))
    else:  # What a function computes cannot be told from its name.
        result = result.assign(_scored(experiment, grid, None if callable(edit) else checkpoint))
    if controls:
        result["null_weight"] = grid.null_weights()
    if grid.by_kl:
        result["size"] = ("layer", "concept", "dose"), grid.sizes
    result = result.assign_attrs(seed=seed, **({"band": describe(experiment.dirs.layers)} if band else {}))
    return result if experiment.kind.has_dose else result.isel(dose=0, drop=True)


def _scored(experiment: Experiment, grid: Grid, checkpoint: PathLike | None) -> dict[str, xr.DataArray]:
    (cells, conditions), units, dirs = grid.conditions(), experiment.units, experiment.dirs
    vectors = dirs.layers, dirs.values, experiment.kind.constants, grid.flipped
    inputs = experiment.blank.attrs, grid.bands, *vectors, grid.steps, grid.by_kl, grid.tested, grid.seed
    title = f"Sweep ({experiment.kind.attrs['edit']})"
    found = measure(experiment.info, experiment.config, experiment.task, conditions, title, checkpoint, inputs)
    parts = {"effect": (units.axis, units.total(found.effect)), "kl": (units.prompt_axis, units.prompt_mean(found.kl))}
    if units.has_bias:
        parts["bias"] = units.axis, units.total(found.effect, "bias_weight")
    variables = {"baseline": xr.DataArray(units.total(found.baseline), dims=units.axis)}
    for name, (axis, values) in parts.items():
        variables |= grid.variables(cells, name, xr.DataArray(values, dims=["condition", axis]), name != "bias")
    return variables


def _generated(sampled: Sampled, grid: Grid) -> dict[str, xr.DataArray]:
    """A dose of 0 has the unedited replies."""
    cells, conditions = grid.conditions()
    edited = [place for place, cell in enumerate(cells) if grid.steps[cell.step]]
    new = dict(zip(edited, sampled.under([conditions[place] for place in edited]) if edited else [], strict=True))
    unedited = with_perplexity(sampled)
    found = described(sampled, [unedited, *(new.get(place, unedited) for place in range(len(cells)))])
    variables = {f"baseline_{name}": found[name].isel(condition=0) for name in ("length", "broken", "unrated", "text")}
    is_real = [True, *(cell.variant == 0 for cell in cells)]
    variables["pooled_variance"] = variance(found["rating"].isel(condition=is_real), ["condition", "sample"])
    change = found[["score", "length"]] - found[["score", "length"]].isel(condition=0)
    found = found.assign(effect=change["score"], length_change=change["length"]).isel(condition=slice(1, None))
    for name, values in found.items():
        variables |= grid.variables(cells, str(name), values, name in ("effect", "kl"))
    return variables


def distinct(values: Sequence[float] | float | Shaped[np.ndarray, "..."] | Shaped[Tensor, "..."]) -> tuple[float, ...]:
    plain = values.detach().cpu().tolist() if isinstance(values, Tensor) else values
    numbers = np.asarray(plain, dtype=object).astype(float)
    return tuple(dict.fromkeys(numbers.ravel().tolist()))


def _doses(has_dose: bool, doses: Any, control_doses: Any) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The doses, and those at which the controls run."""
    chosen = distinct(DEFAULT_DOSES if doses is None else doses) if has_dose else (1.0,)
    if not chosen:
        raise MfgeomError("The list of doses is empty. Give at least one.")
    for dose in chosen:
        require_finite("dose", dose)
    tested = chosen if control_doses is None or not has_dose else distinct(control_doses)
    for dose in tested:
        require_choice("control dose", dose, chosen)
    return chosen, tested
