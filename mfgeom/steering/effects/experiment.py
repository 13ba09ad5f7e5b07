"""What `sweep`, `slopes` and `readers` share: a kind of edit, where it goes, and the task that it is scored on."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError
from mfgeom.core.fitted import Fitted
from mfgeom.core.layers import Layers
from mfgeom.core.limits import MAX_DRAWS, require_count
from mfgeom.core.protocol import AblationTarget, DoseScale
from mfgeom.core.storage.tensors import unit
from mfgeom.core.text.positions import Positions, Selection, as_selection, describe_selection
from mfgeom.core.vectors import Vectors
from mfgeom.engine.batch import Batch
from mfgeom.engine.conditions import Hook
from mfgeom.engine.rounding import rounding_of
from mfgeom.hooks.arithmetic import Stream
from mfgeom.hooks.edits import default_scale
from mfgeom.hooks.placement import Change, Edit
from mfgeom.hooks.reading import selected_positions
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model, ModelInfo, info_of
from mfgeom.steering.effects.kinds import EditChoice, Kind, kind_for
from mfgeom.steering.evidence.confounds import confounds
from mfgeom.steering.evidence.terms import Terms
from mfgeom.steering.judged.results import as_table, blank, unedited_ratings, variance
from mfgeom.steering.judged.sampled import Sampled
from mfgeom.steering.judged.task import Judged
from mfgeom.steering.scores.scoring import where_fired
from mfgeom.steering.scores.task import Metric, Prompts, Task, require_no_metric
from mfgeom.steering.scores.units import Units
from mfgeom.steering.setup import at_layers, attrs_of, config_for

DRAWS = 999
"""For a null that costs only a matrix product."""


@dataclass(frozen=True)
class Experiment:
    info: ModelInfo
    config: HookConfig
    dirs: Directions
    """At the edited layers only."""
    task: Task
    kind: Kind
    selection: Selection
    topics: Mapping[str, str] | None = None
    acts: Activations | None = None
    """What the directions were fitted on."""
    sampled: Sampled | None = None
    """For a judged task, whose unedited replies are then the `task`."""

    @classmethod
    def of(
        cls,
        model: Model,
        dirs: Directions | Vectors,
        prompts: Prompts | Judged,
        layers: Layers,
        *,
        edit: EditChoice = "add",
        scale: DoseScale | None = None,
        to: AblationTarget | None = None,
        positions: Positions = "all",
        metric: Metric | None = None,
        topics: Mapping[str, str] | None = None,
        acts: Activations | None = None,
        config: HookConfig | None = None,
    ) -> "Experiment":
        info, usual_scale = info_of(model), default_scale(dirs)
        if isinstance(dirs, Vectors):
            dirs = dirs.directions()
        to = dirs.ablation_target(to, None if config is None else config.protocol)
        config = config_for(info, dirs, config)
        dirs = at_layers(info, dirs, config, layers)
        kind = kind_for(edit, dirs, scale, usual_scale, to)
        if isinstance(prompts, Judged):
            require_no_metric(metric)
            Terms(blank(prompts).assign_coords(_concepts(dirs, topics))).require_some()  # Before any is sampled.
            sampled = Sampled(info, config, prompts)
            task = as_table(sampled)
        else:
            sampled, task = None, Task.of(info, prompts, config, metric)
        experiment = cls(info, config, dirs, task, kind, as_selection(positions), topics, acts, sampled)
        experiment.terms.require_some()
        last_run = np.array([len(row.ids) - 2 for row in task.rows])
        first_edited = [int(own[0]) for own in selected_positions(task.rows, experiment.selection, spare_start=True)]
        if (first_edited > last_run).all():
            raise MfgeomError(
                f"No score depends on the positions {describe_selection(experiment.selection)!r}: they come after "
                'the last position that predicts an answer. Use "generated", which includes the prompt\'s last token.'
            )
        return experiment

    @cached_property
    def units(self) -> Units:
        return self.task.units

    @cached_property
    def blank(self) -> xr.Dataset:
        """A result with its coordinates and provenance, and nothing in it yet."""
        coords = {"layer": list(self.dirs.layers), **_concepts(self.dirs, self.topics)}
        fitted = self.dirs.fitted or (None if self.acts is None else Fitted.on(self.acts.stimuli))
        if self.sampled is None:
            result = xr.Dataset(coords=self.units.coords() | confounds(self.task.table, fitted))
        else:
            ratings = unedited_ratings(self.sampled)
            result = blank(self.sampled.task, fitted).assign(
                baseline=ratings.mean("sample"), variance=variance(ratings)
            )
        result = result.assign(where_fired(self.info, (), self.task.rows, self.units))
        floors = [fitted.label_floors.get(name, 0.0) if fitted else 0.0 for name in self.dirs.concepts]
        if max(floors) > 1 / MAX_DRAWS:
            coords["label_floor"] = ("concept", floors)
        attrs: dict[str, Any] = {
            **self.kind.attrs,
            "edited_positions": describe_selection(self.selection),
            "rounding_floor": rounding_of(self.info, self.config).floor,
        }
        return result.assign_coords(coords).assign_attrs(attrs_of(self.info, self.dirs, self.config) | attrs)

    @cached_property
    def terms(self) -> Terms:
        return Terms(self.blank)

    def hook(
        self,
        layer: int,
        concept: int,
        dose: float,
        vector: Float[Tensor, " d_model"] | None = None,
        random: Float[Tensor, " d_model"] | None = None,
        gain: float = 1.0,
    ) -> Hook:
        """The edit of one concept at one layer, both by their places in `dirs`.

        A control's `vector` takes the place of the concept's own. A `random` control moves each token as far as the
        concept's edit does: ablating a random direction, for one, would otherwise barely move the stream.
        Each token's move is then multiplied by `gain`.
        """
        vector = self.dirs.values[layer, concept] if vector is None else vector
        change = self.kind.change(layer, concept, dose, vector, random)
        change = change if gain == 1 else partial(_amplified, change, gain)
        return self.config.hook(self.dirs.layers[layer]), Edit(self.kind.attrs["edit"], change, self.selection)

    def random_directions(self, layer: int, count: int, seed: int) -> Float[Tensor, "control d_model"]:
        """They depend only on the seed and the layer's number."""
        generator = np.random.default_rng([seed, self.dirs.layers[layer]])
        return unit(torch.from_numpy(generator.standard_normal((count, self.dirs.values.shape[-1]), np.float32)))


def require_controls(controls: int) -> None:
    if controls:
        require_count("controls", controls, MAX_DRAWS)


def _concepts(dirs: Directions, topics: Mapping[str, str] | None) -> dict[str, Any]:
    owned = {"topic": ("concept", [topics.get(name, name) for name in dirs.concepts])} if topics else {}
    return {"concept": list(dirs.concepts), **owned}


def _amplified(change: Change, gain: float, stream: Stream, batch: Batch) -> Stream:
    return stream.lerp(change(stream, batch), gain)
