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
from mfgeom.core.fitted import row_hashes
from mfgeom.core.storage.tensors import unit
from mfgeom.probes.adam import adam_probe
from mfgeom.probes.design import Design, Draws, designs
from mfgeom.probes.device import fit_on
from mfgeom.probes.estimators import Estimator, mean_diff, paired_pca
from mfgeom.probes.scores import check_readable

_ESTIMATORS: dict[str, Estimator] = {"mean_diff": mean_diff, "adam_probe": adam_probe, "paired_pca": paired_pca}
SAME_DIRECTION = 0.98
"""The cosine above which a refit has found the given direction again."""
_PASS_THEM = "Pass the activations that `dirs` was fitted on, which are usually `acts.train`."


def label_null(acts: Activations | None, dirs: Directions, n: int, seed: int) -> "FlippedFits | CarriedFits | None":
    """`n` refits on `acts`, or else the few that the directions carry. None if there can be no label test.

    Directions that were made elsewhere, or changed after the fit, have no estimator that could be run again.
    """
    estimator = None if acts is None else _refitter(acts, dirs)
    if acts is not None and estimator is not None and n:
        return FlippedFits(acts, dirs, estimator, n, seed)
    carried = CarriedFits(dirs, n)
    return carried if carried.count else None


def _refitter(acts: Activations, dirs: Directions) -> Estimator | None:
    """The directions' estimator, once it is sure that these are the activations that it was given."""
    check_readable(dirs, acts)
    estimator, fitted = estimator_of(dirs), dirs.fitted
    if fitted is not None and not fitted.rows.keys() >= set(dirs.concepts):
        return None
    if fitted is None and estimator is None:
        return None
    lacking = list(set(dirs.concepts) - set(acts.stimuli.concepts))
    lacking += [f"layer {layer}" for layer in dirs.layers if layer not in acts.layers]
    if lacking:
        raise MfgeomError(f"`acts` lacks {listing(lacking)}. {_PASS_THEM}")
    hashes = row_hashes(acts.stimuli)
    if others := [name for name in dirs.concepts if fitted and fitted.rows[name] != hashes[name]]:
        raise MfgeomError(f"`acts` holds other texts or labels than {listing(others)} was fitted on. {_PASS_THEM}")
    acts.stimuli.select(acts.stimuli.of_concepts(*dirs.concepts)).require_both_classes()
    if estimator is None or not is_built_in(estimator) or is_refitted(acts, dirs, estimator):
        return estimator
    if fitted is None and dirs.provenance.data_hash == acts.stimuli.data_hash:
        return None
    raise MfgeomError(f"Fitting on `acts` again does not give these directions. {_PASS_THEM}")


def is_refitted(acts: Activations, dirs: Directions, estimator: Estimator, least: float = SAME_DIRECTION) -> bool:
    """Whether the estimator finds the directions of their last layer in these activations."""
    plans, values = (
        {design.concept: design for design in designs(acts)},
        acts.values[acts.layers.index(dirs.layers[-1])],
    )
    found = [_fitted(estimator, values, plans[name], plans[name].whole())[0] for name in dirs.concepts]
    return not ((torch.stack(found) * dirs.values[-1]).sum(-1) < least).any()


def _fitted(
    estimator: Estimator, values: Float[Tensor, "_row d_model"], design: Design, draws: Draws
) -> Float[Tensor, "draw d_model"]:
    labels, weights = map(torch.from_numpy, draws)
    rows = einops.rearrange(values[design.rows], "row d -> 1 row d")
    found = estimator(rows, labels, weights.float(), torch.from_numpy(design.groups))
    return unit((found[0] if isinstance(found, tuple) else found)[0]).float()


class FlippedFits:
    """Each vector is as long as its classes' mean difference, as a share of the real labels' one."""

    def __init__(self, acts: Activations, dirs: Directions, estimator: Estimator, n: int, seed: int) -> None:
        plans = {design.concept: design for design in designs(acts)}
        self.acts, self.plans, self.count = acts, [plans[name] for name in dirs.concepts], n
        self.estimator = None if estimator is mean_diff else estimator
        """None for the mean difference, whose refits are only mixtures of the rows."""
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
                values = self.acts.values[self.acts.layers.index(layer)]
                direction = _fitted(self.estimator, values, design, self.draws[place]).nan_to_num()
                gaps = direction * torch.linalg.vector_norm(gaps, dim=-1, keepdim=True)
            vectors.append(gaps)
        found = torch.stack(vectors, dim=1)
        if self.estimator is not None:  # A mean difference is quicker to compute again than to keep.
            self._refitted[layer] = found
        return found

    def along(
        self, layer: int, gradients: Float[Tensor, "cell term concept d_model"]
    ) -> Float[Tensor, "cell draw term concept"]:
        """The products of each concept's vectors with its summed gradients, without forming the mean differences."""
        if self.estimator is not None:
            vectors = self.at(layer)
            del self._refitted[layer]
            return _products(vectors, gradients)
        by_concept = [
            mixture @ (self._rows(layer, place) @ gradients[:, :, place].mT)
            for place, mixture in enumerate(self._mixtures)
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
        self, layer: int, gradients: Float[Tensor, "cell term concept d_model"]
    ) -> Float[Tensor, "cell draw term concept"]:
        return _products(self.at(layer), gradients)


def _products(
    vectors: Float[Tensor, "draw concept d_model"], gradients: Float[Tensor, "cell term concept d_model"]
) -> Float[Tensor, "cell draw term concept"]:
    return einops.einsum(vectors, gradients, "draw concept d, cell term concept d -> cell draw term concept")


def is_built_in(estimator: Estimator) -> bool:
    return any(getattr(estimator, "func", estimator) is own for own in _ESTIMATORS.values())


def recorded_name(estimator: Estimator, name: str) -> str:
    """A user's function that has the name of one of ours must not be refitted as ours."""
    return f"own {name}" if not is_built_in(estimator) and name.partition("(")[0] in _ESTIMATORS else name


def estimator_of(dirs: Directions) -> Estimator | None:
    """The user's own, or one of ours from its recorded name, such as `adam_probe(seed=42)`. None if it is unknown."""
    if dirs.fitted is not None and dirs.fitted.estimator is not None:
        return dirs.fitted.estimator
    name = dirs.provenance.estimator or ""
    base, _, settings = name.partition("(")
    if base not in _ESTIMATORS or " + " in name:
        return None
    try:
        call: Any = ast.parse(f"f({settings or ')'}", mode="eval").body
        options = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError) as error:
        raise MfgeomError(
            f"The label test refits with {name}, whose settings cannot be read back. Fit with plain numbers."
        ) from error
    return partial(_ESTIMATORS[base], **options) if options else _ESTIMATORS[base]
