"""`slopes`: a sweep of every layer to first order, from one backward pass. docs/statistics.md has the method."""

from collections.abc import Mapping
from typing import Any

import xarray as xr

from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.core.layers import Layers, describe
from mfgeom.core.protocol import AblationTarget, DoseScale
from mfgeom.core.text.positions import Positions
from mfgeom.core.vectors import Vectors
from mfgeom.hooks.words import word_vectors
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model, uses_model
from mfgeom.steering.effects.experiment import Experiment
from mfgeom.steering.effects.first_order import FirstOrder
from mfgeom.steering.effects.gradients import at_each_tap
from mfgeom.steering.effects.kinds import EditChoice
from mfgeom.steering.judged.task import Judged
from mfgeom.steering.scores.task import Metric, Prompts


@uses_model
def slopes(
    model: Model,
    dirs: Directions | Vectors,
    prompts: Prompts | Judged,
    edit: EditChoice = "add",
    layers: Layers | None = None,
    scale: DoseScale | None = None,
    positions: Positions = "all",
    acts: Activations | None = None,
    controls: int | None = None,
    *,
    band: bool = False,
    metric: Metric | None = None,
    topics: Mapping[str, str] | None = None,
    to: AblationTarget | None = None,
    seed: int = 0,
    config: HookConfig | None = None,
) -> xr.Dataset:
    """How fast each score changes as each direction is added or ablated, at every layer.

    Slopes find and test. They overstate what a finite dose does, so take sizes from `sweep`.

    Args:
        model: From `load_model`. Its weights get no gradients, and active hooks apply.
        dirs: The directions. One that is NaN gives NaN.
        prompts: A prompt table, as from `read_prompts`, or a `Judged` task.
        edit: `"add"`, `"ablate"`, or a function as for `sweep`, whose derivative in the dose is taken at 0.
        layers: By default, all that `dirs` holds.
        scale: The unit of a dose, as for `add`: by default `relative`, and for `Vectors` `fitted`.
        positions: The tokens to edit.
        acts: The activations that `dirs` was fitted on; any others are refused. They give the label test all its
            draws, and add the word-only baseline. Without them that test has only the 20 refits that `fit` left in
            `dirs`. Directions that were made elsewhere have no label test either way.
        controls: Draws of each null: by default 999, or 99 for a function. 0 skips them all.
        band: Edit all of `layers` at once, as a learned vector does. The result's one `layer` is then the first.
        metric: A score of your own, as for `score`.
        topics: For a direction whose name is not that of its prompts' concept, the concept whose prompts it owns.
        to: Where ablation goes, as for `ablate`.
        seed: For the nulls.
        config: The template and protocol. By default the model's, at the directions' site.

    Returns:
        `effect` for a dose of 1, or for a whole ablation, over `(layer, concept, item)`, and the unedited
        `baseline`. A table without items gives the axis `row` instead. `null_term` has each null's draws of each
        term, `words` the effect of the word-only direction, and `bias` that on a balanced table's lean.
        A `Judged` task adds `length_change`, the slope of the replies' length, and `fisher`: a dose `e` has a KL of
        about `e**2 * fisher / 2`. Pass it all to `specificity`.

    >>> found = mg.steering.slopes(model, dirs, mg.data.prompts()[:6], acts=acts.train)
    >>> mg.steering.specificity(found)["p"].dims
    ('layer', 'concept')
    """
    options: dict[str, Any] = {"edit": edit, "scale": scale, "to": to, "positions": positions, "metric": metric}
    if isinstance(prompts, Judged):
        prompts.require_slopes()
    layers = dirs.layers if layers is None else layers
    experiment = Experiment.of(model, dirs, prompts, layers, topics=topics, acts=acts, config=config, **options)
    chosen = experiment.dirs.layers
    names = [experiment.config.hook(layer) for layer in chosen]
    words = None if acts is None else word_vectors(experiment.info, acts.stimuli, experiment.dirs)
    result = FirstOrder(experiment, names, at_each_tap, range(len(chosen)), controls, seed, words, band).run()
    result = result.assign_attrs(band=describe(chosen)) if band else result
    return result.rename(cell="layer").assign_coords(layer=list(chosen[:1] if band else chosen))
