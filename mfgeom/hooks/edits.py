"""Edits as TransformerLens hook lists. Combine them, and your own, with `+`.

    with model.hooks(fwd_hooks=ablate(dirs, "care", layers=[15]) + noise(0.3, layers=[8], seed=0)):
        ...

The start token is an attention sink with a huge norm, so by default every edit leaves it alone.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, get_args

import einops
import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError, excerpt, import_extra, require_choice
from mfgeom.core.layers import Layers, as_layers
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.protocol import AblationTarget, DoseScale, NoiseScale
from mfgeom.core.provenance import Provenance
from mfgeom.core.sites import HOOK_NAME, Site
from mfgeom.core.text.positions import Positions, as_selection
from mfgeom.core.vectors import Vectors
from mfgeom.engine import keyed
from mfgeom.engine.batch import Batch
from mfgeom.engine.conditions import Hook
from mfgeom.engine.sites import require_by_token
from mfgeom.geometry.spans.subspace import orthonormal
from mfgeom.hooks.arithmetic import Stream, ablated, added, clamped, noised
from mfgeom.hooks.placement import Change, Edit, checked, on_device
from mfgeom.models.config import HookConfig
from mfgeom.probes.scores import project


@in_full_precision
def add(
    dirs: Directions | Vectors,
    concept: str,
    dose: Any,
    layers: Layers | None = None,
    *,
    scale: DoseScale | None = None,
    from_layer: int | None = None,
    site: Site | None = None,
    positions: Positions = "all",
    spare_start: bool = True,
) -> list[Hook]:
    """Add a concept's direction to the stream.

    Args:
        dirs: `Directions`, or `Vectors`, whose lengths count.
        concept: The one to add.
        dose: How much, in the unit that `scale` names. Negative doses subtract. A list holds one dose for each
            prompt: each text given to `capture` or `generate`, each distinct prompt of a table, or each row of your
            own batch.
        layers: Where, each layer with its own direction. By default, all that `dirs` holds.
        scale: A dose of 1 is as long as the layer's median training token (`"relative"`, the default for
            directions), as the mean difference or the vector itself (`"fitted"`, the default for vectors), or 1
            (`"raw"`). For directions without `norms`, a relative dose goes by each edited token's own norm.
        from_layer: Use this layer's direction at every layer.
        site: For directions that record none. By default `resid_post`.
        positions: The tokens to edit.
        spare_start: Leave the start token alone.

    Returns:
        A hook list.

    >>> [name for name, _ in mg.add(dirs, "care", 0.2, layers=[1, 2], positions="generated")]
    ['blocks.1.hook_resid_post', 'blocks.2.hook_resid_post']
    """
    doses = torch.tensor(np.asarray(dose.tolist() if isinstance(dose, Tensor) else dose, dtype=float)).float()
    if doses.ndim > 1 or not doses.numel():
        raise MfgeomError(f"The dose must be a number, or a list of one for each prompt, not {excerpt(str(dose))}.")
    for each in doses.reshape(-1).tolist():
        require_finite("dose", each)
    scale = scale or default_scale(dirs)
    dirs = dirs.directions() if isinstance(dirs, Vectors) else dirs
    hooks = []
    for layer, here in _by_layer(dirs, [concept], layers, from_layer):
        # A relative dose goes by the layer that is edited, and a fitted one by the vector's own.
        measured_at = dirs.select(concept, [layer]) if scale == "relative" and dirs.norms is not None else here
        lengths, per_token = measured_at.dose_units(scale)
        step = lengths[0, 0] * here.values[0, 0]
        change = on_device(partial(added, per_token=per_token), step if doses.ndim else doses * step)
        if doses.ndim:
            change = partial(_by_prompt, on_device(lambda _, *parts: parts, step, doses), len(doses), per_token)
        more = {"by_prompt": doses.ndim > 0, "vector": None if doses.ndim or per_token else doses * step}
        hooks.append(edit_hook(f"add {concept}", change, dirs, layer, site, positions, spare_start, **more))
    return hooks


def edit(
    change: Callable[[Stream], Stream | None],
    layers: Layers,
    *,
    site: Site = "resid_post",
    positions: Positions = "all",
    spare_start: bool = True,
) -> list[Hook]:
    """Make an edit of your own, which is then as quick as the built-in ones and takes their `positions`.

    Args:
        change: From a float32 stream, `[batch, position, d_model]`, to the new one. You promise that each token's
            result depends on that token's vector alone, since the stream holds other texts and padding too.
            For anything else, write a plain TransformerLens hook.
        layers: Where.
        site: Where in a block.
        positions: The tokens to edit.
        spare_start: Leave the start token alone.

    Returns:
        A hook list.

    >>> with model.hooks(fwd_hooks=mg.edit(lambda stream: stream.clamp(-1, 1), layers=[1], positions=-1)):
    ...     clamped = mg.capture(model, "Rain fell.")
    """
    if not callable(change):
        raise MfgeomError(f"`change` must be a function of the stream, not a {type(change).__name__}.")
    function = Edit("edit", lambda stream, batch: checked(change, stream), as_selection(positions), spare_start)
    return [(name, function) for name in map(_writable(HookConfig(site=site)).hook, as_layers(layers))]


@in_full_precision
def ablate(
    dirs: Directions,
    concept: str | Sequence[str],
    layers: Layers | None = None,
    *,
    to: AblationTarget | None = None,
    from_layer: int | None = None,
    site: Site | None = None,
    positions: Positions = "all",
    spare_start: bool = True,
) -> list[Hook]:
    """Remove a concept's direction from the stream, or the span of several concepts.

    Args:
        dirs: The directions.
        concept: One name or several.
        layers: Where, each layer with its own direction. By default, all that `dirs` holds.
        to: Set the coordinate to its training `"mean"` or to `"zero"`. Zero is an arbitrary point, so going there
            also steers. The default is the mean, unless the directions carry none or follow the paper's protocol.
        from_layer: Use this layer's direction at every layer.
        site: For directions that record none. By default `resid_post`.
        positions: The tokens to edit.
        spare_start: Leave the start token alone.

    Returns:
        A hook list.

    >>> len(mg.ablate(dirs, ["care", "loyalty"], layers=[2]) + mg.noise(0.1, layers=[1]))
    2
    """
    hooks = []
    for layer, here in _by_layer(dirs, concept, layers, from_layer):
        centre = None if dirs.ablation_target(to) == "zero" else _centre_at(dirs, layer)
        change = on_device(ablated, orthonormal(here.values[0]).float(), centre)
        hooks.append(edit_hook(f"ablate {concept}", change, dirs, layer, site, positions, spare_start))
    return hooks


@in_full_precision
def clamp(
    dirs: Directions,
    concept: str,
    acts: Activations,
    layers: Layers | None = None,
    *,
    floor: float | None = None,
    cap: float | None = None,
    positions: Positions = "all",
    spare_start: bool = True,
) -> list[Hook]:
    """Keep a concept's coordinate within quantiles of its training values. Tokens inside them are not changed.

    Args:
        dirs: The directions.
        concept: The one to limit.
        acts: The training activations. Single tokens scatter more widely than pooled texts, so capture them
            with `pooling="none"` for quantiles of tokens. Where they hold this concept, only its rows count.
        layers: Where. By default, all that `dirs` holds.
        floor: The quantile, from 0 to 1, that lower values are raised to.
        cap: The quantile that higher values are lowered to.
        positions: The tokens to edit.
        spare_start: Leave the start token alone.

    Returns:
        A hook list.

    >>> len(mg.clamp(dirs, "care", acts.train, layers=[2], cap=0.25))
    1
    """
    if (floor is None and cap is None) or not 0 <= (floor or 0) <= (1 if cap is None else cap) <= 1:
        raise MfgeomError(f"Give a floor, a cap or both, as rising quantiles from 0 to 1, not {floor} and {cap}.")
    acts = acts.select(acts.stimuli.of_concepts(concept)) if concept in acts.stimuli.concepts else acts
    hooks = []
    for layer, here in _by_layer(dirs, [concept], layers, None):
        along = project(here, acts)
        low = -math.inf if floor is None else float(along.quantile(floor))
        high = math.inf if cap is None else float(along.quantile(cap))
        change = on_device(partial(clamped, low=low, high=high), here.values[0, 0])
        hooks.append(edit_hook(f"clamp {concept}", change, dirs, layer, None, positions, spare_start))
    return hooks


def noise(
    sigma: float,
    layers: Layers,
    seed: int = 0,
    *,
    scale: NoiseScale = "raw",
    mirrored: bool = False,
    site: Site | HookConfig = "resid_post",
    positions: Positions = "all",
    spare_start: bool = True,
) -> list[Hook]:
    """Add Gaussian noise. A token gets the same noise in any batch, on every pass, with or without a cache.

    Args:
        sigma: The standard deviation.
        layers: Where.
        seed: With the hook point and the text up to a token, it decides that token's noise.
        scale: `"raw"`, or `"rms"` to multiply sigma by each token's root mean square.
        mirrored: Negate the noise.
        site: A site, or a config that names one.
        positions: The tokens to edit.
        spare_start: Leave the start token alone.

    Returns:
        A hook list.

    >>> with model.hooks(fwd_hooks=mg.noise(0.3, layers=[1], seed=0)):
    ...     noisy = mg.capture(model, "Rain fell.")
    """
    require_choice("noise scale", scale, get_args(NoiseScale))
    require_finite("sigma", sigma)
    if sigma < 0:
        raise MfgeomError(f"sigma is a standard deviation, so it cannot be negative ({sigma}).")
    config = _writable(site if isinstance(site, HookConfig) else HookConfig(site=site))
    signed = float(-sigma if mirrored else sigma)

    def change(
        salt: int, stream: Float[Tensor, "batch position width"], batch: Batch
    ) -> Float[Tensor, "batch position width"]:
        texts = batch.on_device("keys", lambda whole: keyed.position_keys(whole)[:, whole.window], stream.device)
        keys = keyed.mix(keyed.mix(texts, seed), salt)
        return noised(stream, keyed.normal(keys, stream.shape[-1]).to(stream.dtype), signed, scale == "rms")

    selection = as_selection(positions)
    return [
        (name, Edit(f"noise {sigma}", partial(change, zlib.crc32(name.encode())), selection, spare_start))
        for name in map(config.hook, as_layers(layers))
    ]


@in_full_precision
def leace(
    acts: Activations,
    concept: str,
    layers: Layers | None = None,
    *,
    positions: Positions = "all",
    spare_start: bool = True,
) -> list[Hook]:
    """Erase a concept with LEACE (Belrose et al. 2023). Needs the `leace` extra.

    Args:
        acts: The rows to fit the eraser on, one layer at a time. Afterwards their classes have the same plain
            mean at that layer, so no linear probe beats chance on them. That is exact with `clip=False`.
        concept: The one to erase.
        layers: Where. By default, all that `acts` holds.
        positions: The tokens to edit.
        spare_start: Leave the start token alone.

    Returns:
        A hook list.
    """
    library = import_extra("concept_erasure", "leace")
    rows = acts.select(acts.stimuli.of_concepts(concept))
    rows = rows if layers is None else rows.at(layers)
    rows.stimuli.require_both_classes()
    labels = torch.tensor(rows.stimuli.frame["positive"].to_numpy(), dtype=torch.float64)
    hooks = []
    for layer, values in zip(rows.layers, rows.values, strict=True):
        # The library's tolerance is absolute, so it sees unit-scale data.
        size = values.double().std()
        eraser = library.LeaceEraser.fit(values.double() / size, labels, svd_tol=1e-6)
        parts = (eraser.proj_left.float(), eraser.proj_right.float(), (eraser.bias * size).float())
        change = on_device(lambda stream, left, right, mean: stream - (stream - mean) @ right.T @ left.T, *parts)
        hooks.append(edit_hook(f"leace {concept}", change, acts, layer, None, positions, spare_start))
    return hooks


def edit_hook(
    description: str,
    change: Change,
    source: Directions | Activations,
    layer: int,
    site: str | None,
    positions: Positions,
    spare_start: bool,
    **more: Any,
) -> Hook:
    """A change at one layer of the site, model and width that `source` was made for."""
    made_for = source.values.shape[-1], source.provenance
    function = Edit(description, change, as_selection(positions), spare_start, *made_for, **more)
    return hook_for(source.provenance, site).hook(layer), function


def hook_for(provenance: Provenance, site: str | None) -> HookConfig:
    """Where directions apply: at the site that they were fitted at."""
    provenance.require_same_site(Provenance(site=site))
    if provenance.site is None:
        return _writable(HookConfig(site=site or "resid_post"))
    return _writable(HookConfig(site=provenance.site, hook_name=provenance.hook_name or HOOK_NAME))


def default_scale(dirs: Directions | Vectors) -> DoseScale:
    return "fitted" if isinstance(dirs, Vectors) else "relative"


def require_finite(name: str, value: float) -> None:
    if not math.isfinite(value):
        raise MfgeomError(f"The {name} must be a finite number, not {value}.")


def _by_prompt(tensors: Callable[..., Any], count: int, per_token: bool, stream: Stream, batch: Batch) -> Stream:
    """Add a step times the dose of each row's prompt. In the user's own call, each row is a prompt."""
    step, doses = tensors(stream, batch)
    prompts = len(stream) if batch.place is None else int(batch.place[0, 1])
    if count != prompts:
        raise MfgeomError(f"There are {count} doses for {prompts} prompts. Give one dose, or one for each prompt.")
    if batch.place is not None:
        doses = doses[batch.on_device("prompt", lambda whole: whole.known("place")[:, 0], stream.device)]
    return added(stream, einops.einsum(doses, step, "batch, d -> batch d")[:, None], per_token)


def _centre_at(dirs: Directions, layer: int) -> Float[Tensor, " d_model"]:
    if dirs.centre is None or layer not in dirs.layers:
        raise MfgeomError(
            f"These directions carry no training mean at layer {layer}. Fit them there, or use to='zero'."
        )
    return dirs.centre[dirs.layers.index(layer)]


def _writable(config: HookConfig) -> HookConfig:
    if config.real_site == "resid_mid":
        raise MfgeomError("An edit at resid_mid would miss the skip connection. Use resid_post or attn_out.")
    require_by_token(config.hook(0))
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
