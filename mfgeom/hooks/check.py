"""Proving a model and a config before any number is trusted. Each check measures an error against a limit."""

import gc
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError, listing
from mfgeom.core.layers import at_depths, describe
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.sites import HOOK_NAME
from mfgeom.core.storage.files import PathLike
from mfgeom.engine.batch import Batch
from mfgeom.engine.budget import has_room_to_pack
from mfgeom.engine.conditions import Hook, first_block_after, place
from mfgeom.engine.forward import Pass
from mfgeom.engine.resume import Replay
from mfgeom.engine.rounding import rounding_of
from mfgeom.engine.sites import layers_to_read
from mfgeom.engine.trials import Trials, relative_error
from mfgeom.hooks.capture import capture
from mfgeom.hooks.edits import add
from mfgeom.hooks.reading import Reading, as_stimuli, readings_of
from mfgeom.models.config import HookConfig
from mfgeom.models.identity.source import as_config
from mfgeom.models.info import ModelInfo, info_of
from mfgeom.models.loading.load import load_model
from mfgeom.models.loading.reference import reference_pass

TEXTS = (
    "The nurse stayed late, so that nobody would be alone.",
    "The nurse stayed late to count the boxes on the top shelf.",
    "Rain fell.",
)
OUTLIER_FACTOR = 10
STREAM_TOLERANCE = 1e-3
"""Single tokens' activations round worse than logits: float32 alone moves Pythia-70m's by nearly 1e-4."""


class Check(NamedTuple):
    check: str
    passed: bool | None
    """None for a row that only informs."""
    detail: str


@in_full_precision
def check_model(source: PathLike | HookConfig) -> pd.DataFrame:
    """What `mfgeom check` does. The model is loaded twice, through TransformerLens and plainly, one after the other.

    Args:
        source: A hub id, a folder, a TOML file or a `HookConfig`.

    Returns:
        A table with the columns `check, passed, detail`. `passed` is None for a row that only informs.

    >>> mg.check_model(name)["passed"].dropna().tolist().count(False)
    0
    """
    config = as_config(source).replace(positions=None)
    info = info_of(load_model(config))
    layers = layers_to_read(info, config, None)
    by_token = config.replace(pooling="none")
    readings = readings_of(info, as_stimuli(TEXTS), by_token)[0]
    batch = Batch.pad([reading.row for reading in readings])
    checks = list(_own_checks(info, config, batch, layers))
    ours = [_comparable(info, by_token, layer) for layer in _groups(info, by_token, layers)]
    logits, limit = _logits(info, batch), info.tolerance
    del info
    gc.collect()
    streams, expected = reference_pass(config, [reading.row.ids for reading in readings])
    read = [stream[:, :, reading.positions] for stream, reading in zip(streams, readings, strict=True)]
    inputs, after_branches, outputs = torch.cat(read, dim=2)
    theirs = {"resid_pre": inputs, "resid_post": outputs, "branches": after_branches - inputs}
    error = max(
        relative_error(found, theirs[kind][layer]) if found.shape == inputs.shape[1:] else float("inf")
        for kind, own_layers, values in ours
        for layer, found in zip(own_layers, values, strict=True)
    )
    first = [
        _within("captures equal a plain forward", error, max(limit, STREAM_TOLERANCE)),
        _within("logits equal a plain forward", relative_error(logits, expected), limit),
    ]
    return pd.DataFrame([*first, *checks, _outliers(streams[0][2], readings[0], config)])


def _groups(info: ModelInfo, config: HookConfig, layers: Sequence[int]) -> Iterator[tuple[str, list[int]]]:
    """What each layer is compared by. A plain forward shows only the stream, so two branches count as their sum.

    At any other site, or in a hybrid model's block with another kind of branch, the stream is compared.
    """
    if config.site in ("resid_pre", "resid_post"):
        yield config.site, list(layers)
        return
    other = _other_branch(config)
    paired = [layer for layer in layers if config.site in ("attn_out", "mlp_out") and other.hook(layer) in info.points]
    groups = {"branches": paired, "stream": [layer for layer in layers if layer not in paired]}
    yield from ((kind, own) for kind, own in groups.items() if own)


def _comparable(
    info: ModelInfo, config: HookConfig, group: tuple[str, list[int]]
) -> tuple[str, list[int], Float[Tensor, "layer token width"]]:
    kind, layers = group
    if kind == "stream":
        kind, config = "resid_post", config.replace(site="resid_post", hook_name=HOOK_NAME)
    values = capture(info.model, TEXTS, config, layers).values
    if kind == "branches":
        values = values + capture(info.model, TEXTS, _other_branch(config), layers).values
    return kind, layers, values


def _other_branch(config: HookConfig) -> HookConfig:
    return config.replace(site="mlp_out" if config.site == "attn_out" else "attn_out", hook_name=HOOK_NAME)


def _own_checks(info: ModelInfo, config: HookConfig, batch: Batch, layers: Sequence[int]) -> Iterator[Check]:
    together, alone = (
        capture(info.model, TEXTS, config.replace(batch_tokens=size), layers).values for size in (4096, 1)
    )
    error = max(map(relative_error, together, alone))
    yield _within("batching changes nothing", error, max(info.tolerance, STREAM_TOLERANCE))
    layer = at_depths(layers, 0.5)[0]
    vector = torch.randn(1, 1, together.shape[-1], generator=torch.Generator().manual_seed(0))
    dirs = Directions.from_tensor(vector, ["test"], [layer])

    def edit(dose: float) -> list[Hook]:
        return [(config.hook(layer), function) for _, function in add(dirs, "test", dose)]

    block = first_block_after(info, info.point(config.hook(layer)))
    replay = Replay(info, [block])
    clean, edited = _logits(info, batch, replay=replay), _logits(info, batch, edit(1.0))
    moved = relative_error(edited, clean)
    yield Check(
        "an edit reaches the logits", moved > 1e-4, f"relative change {moved:.1e} from a dose of 1 at layer {layer}"
    )
    yield _within("a zero edit changes nothing", relative_error(_logits(info, batch, edit(0.0)), clean), 1e-6)
    resumed = _logits(info, batch, edit(1.0), replay=replay, first_block=block * Trials(info).resuming(block))
    yield _within("resuming equals the full pass", relative_error(resumed, edited), info.tolerance)
    yield _rounding(info, config)
    yield Check("fast paths", None, _fast_paths(info) if config.fast else "all off, since fast = false")


def _fast_paths(info: ModelInfo) -> str:
    """Run every trial, and list what passed and what was dropped."""
    plain, backward = Trials(info), Trials(info, gradients=True)
    for trials in (plain, backward):
        trials.sharing(), trials.fusing(), trials.opening()
    plain.caching(), plain.shifting()
    if has_room_to_pack(info):
        plain.packing({})
    resumes = {block: plain.resuming(block) for block in range(1, len(info.layers) + 1)}
    found = {name: passed for name, passed in info.fast_paths.items() if not name.startswith("resuming")}
    for passed in (True, False):
        if blocks := [block for block, own in resumes.items() if own == passed]:
            found[f"resuming at blocks {describe(blocks)}"] = passed
    on, off = ("; ".join(name for name, own in found.items() if own == passed) for passed in (True, False))
    return f"On: {on or 'none'}. Dropped, so that the plain path is used: {off or 'none'}."


def _rounding(info: ModelInfo, config: HookConfig) -> Check:
    name = "rounding cannot pass for an effect"
    try:
        floor, widened = rounding_of(info, config)
    except MfgeomError as refusal:
        return Check(name, False, str(refusal))
    arithmetic = ", in float32 arithmetic" if widened else ""
    return Check(name, config.float32_scores or None, f"it moves a log-probability by {floor:.1e} nats{arithmetic}")


def _logits(
    info: ModelInfo, batch: Batch, hooks: Sequence[Hook] = (), **resuming: Any
) -> Float[Tensor, "token vocabulary"]:
    with Pass(info, batch, place(info, hooks), **resuming) as run:
        return run.logits(*batch.known("real").nonzero().T).cpu()


def _within(name: str, error: float, limit: float) -> Check:
    return Check(name, error <= limit, f"relative error {error:.1e}, limit {limit:.0e}")


def _outliers(outputs: Float[Tensor, "layer position d_model"], reading: Reading, config: HookConfig) -> Check:
    """For information: positions whose norm dwarfs the rest, and what pooling does with them."""
    norms = outputs.norm(dim=-1)
    ratios = norms / norms.median(-1, keepdim=True).values
    treatment = "clipped" if config.clip_factor else "pooled"
    largest, layers = ratios.max(0)
    found = []
    for position in (largest > OUTLIER_FACTOR).nonzero()[:, 0].tolist():
        size = f"{float(largest[position]):.0f} times the median at layer {int(layers[position])}"
        found.append(f"position {position} ({size}; {treatment if position in reading.positions else 'not pooled'})")
    return Check("outlier-norm positions", None, listing(found) or "none")
