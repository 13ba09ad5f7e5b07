"""One forward pass, the same way on every kind of model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mfgeom.core.errors import MfgeomError, unknown
from mfgeom.hooks.config import HookConfig
from mfgeom.hooks.info import ModelInfo
from mfgeom.hooks.layout import Layout

Hook = tuple[str | Callable[[str], bool], Callable[..., Tensor | None]]
"""TransformerLens's own pair of a hook name and a function."""


class _Finished(Exception):
    """Ends a pass once the last wanted activation has been read."""


def read(info: ModelInfo, layout: Layout, hooks: Sequence[Hook], last_layer: int, last_hook: str) -> None:
    """Run only as far as the hook point `last_hook`, in `last_layer`. No logits are computed."""

    def finish(stream: Tensor, hook: Any) -> None:
        raise _Finished

    known = info.is_bridge or info.is_hooked_transformer
    with _running(info, layout, [*hooks, (last_hook, finish)]), suppress(_Finished):
        _call(info, layout, None, **({"stop_at_layer": last_layer + 1} if known else {}))


def logits_at(
    info: ModelInfo,
    layout: Layout,
    rows: Int[Tensor, " site"],
    columns: Int[Tensor, " site"],
    hooks: Sequence[Hook] = (),
    cache: Any = None,
) -> Float[Tensor, "site vocabulary"]:
    """Logits at these positions only; the rest are never unembedded. Soft caps still apply."""

    def gather(stream: Tensor, hook: Any) -> Tensor:
        return stream[rows.to(stream.device), columns.to(stream.device)][None]

    with _running(info, layout, [*hooks, ("unembed.hook_in", gather)]):
        return _call(info, layout, cache)[0].float().to(rows.device)


def new_cache(info: ModelInfo, batch: int) -> Any:
    """An empty key-value cache, or None for a model that takes none."""
    if info.is_bridge:
        from transformers import DynamicCache

        return DynamicCache(config=info.model.original_model.config)
    if info.is_hooked_transformer:
        from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache

        return TransformerLensKeyValueCache.init_cache(info.model.cfg, info.device, batch)
    return None


def require_hook_points(info: ModelInfo, config: HookConfig, layers: Sequence[int]) -> None:
    points = info.model.hook_dict
    for layer in layers:
        if config.hook(layer) not in points:
            nearby = [name for name in points if name.startswith(f"blocks.{layer}.hook_")]
            raise unknown("hook name", config.hook(layer), nearby or points)


def _call(info: ModelInfo, layout: Layout, cache: Any, **options: Any) -> Tensor:
    mask = layout.real.long()
    if info.is_bridge:
        options |= {"use_cache": False} if cache is None else {"past_key_values": cache}
    elif cache is not None:
        options, mask = {**options, "past_kv_cache": cache}, mask[:, layout.cached :]
    return info.model(layout.tokens[:, layout.cached :], attention_mask=mask, **options)


@contextmanager
def _running(info: ModelInfo, layout: Layout, hooks: Sequence[Hook]) -> Iterator[None]:
    """Our hooks come after the user's, and only ours are removed. Dropout is off for the pass."""
    root = info.model.original_model if info.is_bridge else info.model
    training = [module for module in root.modules() if module.training] if root.training else []
    outer = info.layout, info.pinned
    try:
        info.layout, info.pinned = layout, True
        for module in training:
            module.training = False
        with torch.inference_mode(), info.model.hooks(fwd_hooks=list(hooks)):
            yield
    except torch.OutOfMemoryError as error:
        raise MfgeomError(
            f"The device ran out of memory on a batch of {layout.tokens.numel():,} tokens. "
            'Lower batch_tokens, or set dtype = "bfloat16".'
        ) from error
    finally:
        info.layout, info.pinned = outer
        for module in training:
            module.training = True
