"""The label null of a causal test: every concept refitted on coin-flipped labels, one layer at a time."""

import ast
from functools import partial
from typing import Any

import einops
import torch
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError, listing
from mfgeom.core.storage.tensors import unit
from mfgeom.probes.adam import adam_probe
from mfgeom.probes.design import designs
from mfgeom.probes.device import fit_on
from mfgeom.probes.estimators import Estimator, mean_diff, paired_pca
from mfgeom.probes.scores import check_readable

_ESTIMATORS: dict[str, Estimator] = {"adam_probe": adam_probe, "paired_pca": paired_pca}


class FlippedFits:
    """Each vector is as long as its classes' mean difference, as a share of the real labels' one.

    Directions from one of mfgeom's estimators are refitted by it. Any others are judged by mean differences.
    """

    def __init__(self, acts: Activations, dirs: Directions, n: int, seed: int) -> None:
        check_readable(dirs, acts)
        plans = {design.concept: design for design in designs(acts)}
        lacking = list(set(dirs.concepts) - set(plans))
        lacking += [f"layer {layer}" for layer in dirs.layers if layer not in acts.layers]
        if lacking:
            raise MfgeomError(f"`acts` lacks {listing(lacking)}. Pass the activations that `dirs` was fitted on.")
        acts.stimuli.select(acts.stimuli.of_concepts(*dirs.concepts)).require_both_classes()
        self.acts, self.plans = acts, [plans[name] for name in dirs.concepts]
        self.estimator, self.count = estimator_of(dirs), n
        self.draws = [design.flipped(n, seed) for design in self.plans]
        self._mixtures = [torch.from_numpy(draws.signed).float() for draws in self.draws]
        self._refitted: dict[int, Float[Tensor, "draw concept d_model"]] = {}

    def at(self, layer: int) -> Float[Tensor, "draw concept d_model"]:
        if layer in self._refitted:
            return self._refitted[layer]
        fit_on(self.acts.device)
        vectors = []
        for place, design in enumerate(self.plans):
            gaps = self._mixtures[place] @ self._rows(layer, place)
            if self.estimator is not None:
                labels, weights = map(torch.from_numpy, self.draws[place])
                rows = self.acts.values[self.acts.layers.index(layer), design.rows]
                x = einops.rearrange(rows, "row d -> 1 row d")
                fitted = self.estimator(x, labels, weights.float(), torch.from_numpy(design.groups))
                without_bias = fitted[0] if isinstance(fitted, tuple) else fitted
                direction = unit(without_bias[0]).nan_to_num()
                gaps = direction * torch.linalg.vector_norm(gaps, dim=-1, keepdim=True)
            vectors.append(gaps)
        found = torch.stack(vectors, dim=1)
        if self.estimator is not None:  # A mean difference is quicker to compute again than to keep.
            self._refitted[layer] = found
        return found

    def along(
        self, layer: int, pulls: Float[Tensor, "cell term concept d_model"]
    ) -> Float[Tensor, "cell draw term concept"]:
        """The products of each concept's vectors with its pulls. For mean differences each row is then one number."""
        if self.estimator is not None:
            vectors = self.at(layer)
            del self._refitted[layer]
            return _products(vectors, pulls)
        by_concept = [
            mixture @ (self._rows(layer, place) @ pulls[:, :, place].mT) for place, mixture in enumerate(self._mixtures)
        ]
        return torch.stack(by_concept, dim=-1)

    def _rows(self, layer: int, place: int) -> Float[Tensor, "row d_model"]:
        """A concept's rows, less the first, in units of their mean difference's length."""
        design = self.plans[place]
        rows = self.acts.values[self.acts.layers.index(layer), design.rows]
        labels, weights = map(torch.from_numpy, design.whole())
        return (rows - rows[0]) / torch.linalg.vector_norm(mean_diff(rows, labels, weights.float()))


class CarriedFits:
    """The few refits that `fit` left in the directions, for when the activations are not at hand."""

    def __init__(self, dirs: Directions, n: int) -> None:
        carried = dirs.controls
        if carried is None:
            carried = dirs.values.new_empty(len(dirs.layers), 0, *dirs.values.shape[1:])
        elif carried.ndim == 3:  # Controls from a version 1 file serve every concept.
            carried = einops.repeat(carried, "layer draw d -> layer draw concept d", concept=len(dirs.concepts))
        self.layers, self.values = dirs.layers, carried[:, :n]
        self.count = self.values.shape[1]

    def at(self, layer: int) -> Float[Tensor, "draw concept d_model"]:
        return self.values[self.layers.index(layer)]

    def along(
        self, layer: int, pulls: Float[Tensor, "cell term concept d_model"]
    ) -> Float[Tensor, "cell draw term concept"]:
        return _products(self.at(layer), pulls)


def _products(
    vectors: Float[Tensor, "draw concept d_model"], pulls: Float[Tensor, "cell term concept d_model"]
) -> Float[Tensor, "cell draw term concept"]:
    return einops.einsum(vectors, pulls, "draw concept d, cell term concept d -> cell draw term concept")


def estimator_of(dirs: Directions) -> Estimator | None:
    """From a recorded name such as `adam_probe(seed=42)`. None stands for the mean difference."""
    name = dirs.provenance.estimator or ""
    base, _, settings = name.partition("(")
    if base not in _ESTIMATORS:
        return None
    try:
        call: Any = ast.parse(f"f({settings or ')'}", mode="eval").body
        options = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError) as error:
        raise MfgeomError(
            f"The label test refits with {name}, whose settings cannot be read back. Fit with plain numbers."
        ) from error
    return partial(_ESTIMATORS[base], **options)
