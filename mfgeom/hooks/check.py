"""Proving a model and a config before any number is trusted. Each check measures an error against a limit."""

import gc
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from mfgeom.core.directions import Directions
from mfgeom.core.errors import listing
from mfgeom.core.files import PathLike
from mfgeom.core.layers import at_depths
from mfgeom.engine.batch import Layout
from mfgeom.engine.forward import Hook, logits_at, relative_error, sharing_error
from mfgeom.engine.resume import Replay, resume_error
from mfgeom.hooks.capture import capture, layers_to_read
from mfgeom.hooks.edits import add
from mfgeom.models.config import HOOK_NAME, HookConfig
from mfgeom.models.info import ModelInfo, info_of
from mfgeom.models.load import load_model
from mfgeom.models.reference import reference_pass
from mfgeom.models.source import as_config
from mfgeom.models.tokens import encode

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


def check_model(source: PathLike | HookConfig) -> pd.DataFrame:
    """What `mfgeom check` does: a table with the columns `check, passed, detail`; `passed` is None for information.

    The model is loaded twice, through TransformerLens and plainly, one after the other.
    """
    config = as_config(source)
    info = info_of(load_model(config))
    layers = layers_to_read(info, config, None)
    encoded = encode(info, TEXTS, config)
    rows, spans = [item.ids for item in encoded], [slice(item.start, item.stop) for item in encoded]
    layout = Layout.pad(rows, info.device, config.start_policy == "one")
    checks = list(_own_checks(info, config, layout, layers))
    ours = _comparable(info, config, layers)
    logits, limit = _logits(info, layout).cpu(), info.tolerance
    del info
    gc.collect()
    streams, expected = reference_pass(config, rows)
    inputs, outputs = (
        torch.cat([stream[side][:, span] for stream, span in zip(streams, spans, strict=True)], dim=1)
        for side in (0, 1)
    )
    theirs = {"resid_pre": inputs, "resid_post": outputs}.get(config.site, outputs - inputs)[list(layers)]
    error = max(map(relative_error, ours, theirs)) if ours.shape == theirs.shape else float("inf")
    first = [
        _within("captures equal a plain forward", error, max(limit, STREAM_TOLERANCE)),
        _within("logits equal a plain forward", relative_error(logits, expected), limit),
    ]
    return pd.DataFrame([*first, *checks, _outliers(streams[0][1], spans[0])])


def _comparable(info: ModelInfo, config: HookConfig, layers: Sequence[int]) -> Tensor:
    """Every token's activation. A plain forward shows only the stream, so the two branches are compared as a sum."""
    plain = config.replace(pooling="none")
    values = capture(info.model, TEXTS, plain, layers).values
    if config.site.startswith("resid"):
        return values
    other = plain.replace(site="mlp_out" if config.site == "attn_out" else "attn_out", hook_name=HOOK_NAME)
    return values + capture(info.model, TEXTS, other, layers).values


def _own_checks(info: ModelInfo, config: HookConfig, layout: Layout, layers: Sequence[int]) -> Iterator[Check]:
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

    replay = Replay(info, config, [layer])
    with replay.recording():
        clean = _logits(info, layout)
    edited = _logits(info, layout, edit(1.0))
    moved = relative_error(edited, clean)
    yield Check(
        "an edit reaches the logits", moved > 1e-4, f"relative change {moved:.1e} from a dose of 1 at layer {layer}"
    )
    yield _within("a zero edit changes nothing", relative_error(_logits(info, layout, edit(0.0)), clean), 1e-6)
    with replay.from_layer(layer):
        resumed = _logits(info, layout, edit(1.0))
    yield _within("resuming equals the full pass", relative_error(resumed, edited), info.tolerance)
    paths: dict[str, Callable[[ModelInfo], float]] = {"resume": resume_error, "share": sharing_error}
    used = (
        f"{name}: {'on' if info.trusts(name, test) else 'unsound here, so the plain path is used'}"
        for name, test in paths.items()
    )
    yield Check("fast paths", None, "; ".join(used))


def _logits(info: ModelInfo, layout: Layout, hooks: Sequence[Hook] = ()) -> Tensor:
    rows, columns = layout.real.nonzero().T
    return logits_at(info, layout, rows, columns, hooks)


def _within(name: str, error: float, limit: float) -> Check:
    return Check(name, error <= limit, f"relative error {error:.1e}, limit {limit:.0e}")


def _outliers(outputs: Tensor, pooled: slice) -> Check:
    """For information: positions whose norm dwarfs the rest, and whether they are pooled."""
    norms = outputs.norm(dim=-1)
    ratios = norms / norms.median(-1, keepdim=True).values
    found = [
        f"position {position} ({ratio:.0f} times the median at layer {layer}; "
        f"{'pooled' if pooled.start <= position < pooled.stop else 'not pooled'})"
        for position, (ratio, layer) in enumerate(zip(*(part.tolist() for part in ratios.max(0)), strict=True))
        if ratio > OUTLIER_FACTOR
    ]
    return Check("outlier-norm positions", None, listing(found) or "none")
