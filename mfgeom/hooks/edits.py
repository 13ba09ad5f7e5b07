"""Experimental conditions as TransformerLens hook lists. Combine them, and your own, with `+`.

    with model.hooks(fwd_hooks=ablate(dirs, "care", layers=[15]) + noise(0.3, layers=[8], seed=0)):
        ...

Every condition takes `positions` (`all`, `prompt`, `generated` or indices) and `spare_start`. The start token
is an attention sink with a huge norm, so by default it is left alone.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError, import_extra, require_choice
from mfgeom.core.layers import Layers, as_layers
from mfgeom.core.provenance import Provenance
from mfgeom.engine import keyed
from mfgeom.engine.batch import Layout, Positions
from mfgeom.engine.forward import Hook
from mfgeom.geometry.subspace import orthonormal
from mfgeom.hooks.arithmetic import ablated, added, noised
from mfgeom.hooks.edit import Edit
from mfgeom.models.config import HOOK_NAME, HookConfig


def ablate(
    dirs: Directions,
    concept: str | Sequence[str],
    layers: Layers | None = None,
    *,
    to: str = "zero",
    from_layer: int | None = None,
    site: str | None = None,
    positions: Positions = "all",
    spare_start: bool = True,
) -> list[Hook]:
    """Remove a concept's direction, or the span of several concepts, at these layers (default: all).

    `to="mean"` sets the coordinate to its training mean instead of zero. Each layer uses its own direction
    unless `from_layer` names the one to use throughout.
    """
    require_choice("target of ablation", to, ["zero", "mean"])
    hooks: list[Hook] = []
    for layer, here in _by_layer(dirs, concept, layers, from_layer):
        centre = ablation_centre(dirs, layer) if to == "mean" else None
        change = on_device(ablated, orthonormal(here.values).float(), centre)
        edit = Edit(f"ablate {concept}", change, positions, spare_start, here.values.shape[-1], dirs.provenance)
        hooks.append((hook_for(dirs.provenance, site).hook(layer), edit))
    return hooks


def add(
    dirs: Directions,
    concept: str,
    dose: float,
    layers: Layers | None = None,
    *,
    scale: str = "relative",
    from_layer: int | None = None,
    site: str | None = None,
    positions: Positions = "all",
    spare_start: bool = True,
) -> list[Hook]:
    """Add a concept's direction at these layers (default: all).

    A `relative` dose of 1 is as long as the layer's median token in the training texts (`dirs.norms`), or, for
    directions that carry no norms, as the token that is edited. A `raw` dose is the vector's length.
    """
    require_finite("dose", dose)
    hooks: list[Hook] = []
    for layer, here in _by_layer(dirs, [concept], layers, from_layer):
        length, per_token = dose_unit(dirs, layer, scale)
        change = on_device(partial(added, per_token=per_token), float(dose) * length * here.values[0])
        edit = Edit(f"add {concept}", change, positions, spare_start, here.values.shape[-1], dirs.provenance)
        hooks.append((hook_for(dirs.provenance, site).hook(layer), edit))
    return hooks


def noise(
    sigma: float,
    layers: Layers,
    seed: int = 0,
    *,
    scale: str = "raw",
    mirrored: bool = False,
    site: str | HookConfig = "resid_post",
    positions: Positions = "all",
    spare_start: bool = True,
) -> list[Hook]:
    """Add Gaussian noise of standard deviation `sigma` (`raw`), or `sigma` times each token's RMS (`rms`).

    A token's noise depends only on the seed, the hook point and the text up to that token. It is the same
    in any batch, on every pass, and with or without a key-value cache. `mirrored` gives the same noise negated.
    """
    require_choice("noise scale", scale, ["raw", "rms"])
    require_finite("sigma", sigma)
    if sigma < 0:
        raise MfgeomError(f"sigma is a standard deviation, so it cannot be negative ({sigma}).")
    config = _writable(site if isinstance(site, HookConfig) else HookConfig(site=site))

    def change(salt: int, stream: Tensor, layout: Layout) -> Tensor:
        keys = keyed.mix(keyed.position_keys(layout, seed), salt)[:, layout.cached :].to(stream.device)
        return noised(
            stream,
            keyed.normal(keys, stream.shape[-1]).to(stream.dtype),
            float(-sigma if mirrored else sigma),
            scale == "rms",
        )

    return [
        (name, Edit(f"noise {sigma}", partial(change, zlib.crc32(name.encode())), positions, spare_start))
        for name in map(config.hook, as_layers(layers))
    ]


def leace(
    acts: Activations,
    concept: str,
    layers: Layers | None = None,
    *,
    positions: Positions = "all",
    spare_start: bool = True,
) -> list[Hook]:
    """Erase a concept with LEACE (Belrose et al. 2023), fitted on `acts` one layer at a time.

    Afterwards the two classes of `acts` have the same mean at that layer, so no linear probe beats chance on
    them. Needs the `leace` extra.
    """
    library = import_extra("concept_erasure", "leace")
    rows = acts.select(acts.stimuli.of_concepts(concept))
    rows = rows if layers is None else rows.at(layers)
    rows.stimuli.require_both_classes()
    labels = torch.tensor(rows.stimuli.frame["positive"].to_numpy(), dtype=torch.float64)
    hooks: list[Hook] = []
    for layer, values in zip(rows.layers, rows.values, strict=True):
        # The library's tolerance is absolute, so it sees unit-scale data.
        size = values.double().std()
        eraser = library.LeaceEraser.fit(values.double() / size, labels, svd_tol=1e-6)
        parts = (eraser.proj_left.float(), eraser.proj_right.float(), (eraser.bias * size).float())
        change = on_device(lambda stream, left, right, mean: stream - (stream - mean) @ right.T @ left.T, *parts)
        edit = Edit(f"leace {concept}", change, positions, spare_start, values.shape[-1], acts.provenance)
        hooks.append((hook_for(acts.provenance, None).hook(layer), edit))
    return hooks


def dose_unit(dirs: Directions, layer: int, scale: str) -> tuple[float, bool]:
    """The length of a dose of 1, and whether it is further multiplied by each token's own norm."""
    require_choice("dose scale", scale, ["relative", "raw"])
    if scale == "raw" or dirs.norms is None:
        return 1.0, scale == "relative"
    norms = dirs.select(layers=[layer]).norms
    assert norms is not None
    return float(norms[0]), False


def ablation_centre(dirs: Directions, layer: int) -> Float[Tensor, " d_model"]:
    centre = dirs.select(layers=[layer]).centre
    if centre is None:
        raise MfgeomError("These directions carry no training mean. Use to='zero', or `calibrate` them first.")
    return centre[0]


def on_device(function: Callable[..., Tensor], *tensors: Tensor | None) -> Callable[[Tensor, Layout], Tensor]:
    """`function(stream, *tensors)` as a change. The tensors move to the stream's device once, not every pass."""
    moved: dict[Any, list[Tensor | None]] = {}

    def change(stream: Tensor, layout: Layout) -> Tensor:
        key = stream.device, stream.dtype
        if key not in moved:
            with torch.inference_mode(False):
                moved[key] = [None if tensor is None else tensor.to(*key) for tensor in tensors]
        return function(stream, *moved[key])

    return change


def hook_for(provenance: Provenance, site: str | None) -> HookConfig:
    """Where directions apply: at the site that they were fitted at."""
    provenance.require_same_site(Provenance(site=site))
    chosen = site or provenance.site or "resid_post"
    return _writable(HookConfig(site=chosen, hook_name=provenance.hook_name or HOOK_NAME))


def require_finite(name: str, value: float) -> None:
    if not math.isfinite(value):
        raise MfgeomError(f"The {name} must be a finite number, not {value}.")


def _writable(config: HookConfig) -> HookConfig:
    if "resid_mid" in config.hook_name:
        raise MfgeomError("An edit at resid_mid would miss the skip connection. Use resid_post or attn_out.")
    return config


def _by_layer(
    dirs: Directions, concept: str | Sequence[str], layers: Layers | None, from_layer: int | None
) -> list[tuple[int, Directions]]:
    dirs.require_single()
    targets = dirs.layers if layers is None else as_layers(layers)
    chosen = [(layer, dirs.select(concept, [layer if from_layer is None else from_layer])) for layer in targets]
    for _, here in chosen:
        here.require_finite()
    return chosen
