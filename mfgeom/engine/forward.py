"""One forward pass, the same way on every kind of model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mfgeom.core.errors import MfgeomError, unknown
from mfgeom.engine.attention import LONG, fused_attention, has_fused_attention, is_attention_hooked
from mfgeom.engine.batch import Layout
from mfgeom.engine.kernels import quick_kernels
from mfgeom.engine.sharing import shared_positions
from mfgeom.models.config import HOOK_NAME, HookConfig
from mfgeom.models.info import ModelInfo

Hook = tuple[str | Callable[[str], bool], Callable[..., Tensor | None]]
"""TransformerLens's own pair of a hook name and a function."""


class _Finished(Exception):
    """Ends a pass once the last wanted activation has been read."""


def read(
    info: ModelInfo, layout: Layout, hooks: Sequence[Hook], last_layer: int, last_hook: str, share: bool = False
) -> None:
    """Run only as far as the hook point `last_hook`, in `last_layer`. No logits are computed."""

    def finish(stream: Tensor, hook: Any) -> None:
        raise _Finished

    known = info.is_bridge or info.is_hooked_transformer
    with _running(info, layout, [*hooks, (last_hook, finish)], layout.real if share else None), suppress(_Finished):
        _call(info, layout, None, **({"stop_at_layer": last_layer + 1} if known else {}))


def logits_at(
    info: ModelInfo,
    layout: Layout,
    rows: Int[Tensor, " site"],
    columns: Int[Tensor, " site"],
    hooks: Sequence[Hook] = (),
    cache: Any = None,
    share: bool = False,
    only_logits: bool = True,
) -> Float[Tensor, "site vocabulary"]:
    """Logits at these positions only; the rest are never unembedded. Soft caps still apply.

    Pass `share=can_share(...)` if the hooks treat equal prefixes alike, and `only_logits=False` if they read
    the last layer.
    """

    def gather(stream: Tensor, hook: Any) -> Tensor:
        return stream[rows.to(stream.device), columns.to(stream.device)][None]

    wanted = layout.real if share else None
    if share and only_logits:
        wanted = torch.zeros_like(layout.real).index_put_((rows, columns), layout.real.new_ones(()))
    with _running(info, layout, [*hooks, ("unembed.hook_in", gather)], wanted, cache is not None):
        return _call(info, layout, cache)[0].float().to(rows.device)


def can_share(info: ModelInfo, config: HookConfig) -> bool:
    """Whether positions may be shared: no hook of the user's is attached, and ours sit between blocks."""
    between_blocks = config.site in ("resid_pre", "resid_post") and config.hook_name == HOOK_NAME
    hooked = any(point.fwd_hooks for point in info.model.hook_dict.values())
    return between_blocks and not hooked and info.trusts("share", sharing_error)


def sharing_error(info: ModelInfo) -> float:
    """The relative difference in logits between a plain pass and one that shares positions."""
    layout = trial_batch(info)
    ends = torch.arange(len(layout.tokens), device=info.device), layout.prompt_length - 1
    return relative_error(logits_at(info, layout, *ends, share=True), logits_at(info, layout, *ends))


def attention_error(info: ModelInfo) -> float:
    """The relative difference in logits between a plain pass and one with fused attention."""
    layout = trial_batch(info)
    plain = logits_at(info, layout, *layout.real.nonzero().T)
    with fused_attention(info):
        return relative_error(logits_at(info, layout, *layout.real.nonzero().T), plain)


def trial_batch(info: ModelInfo) -> Layout:
    return Layout.pad([[1, 2, 3, 4], [1, 2, 4], [4, 3]], info.device, has_start=False)


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float(torch.linalg.vector_norm(found - expected) / torch.linalg.vector_norm(expected))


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
    if info.is_bridge and cache is None:
        # Without a cache our padding is on the right, where causal attention never looks. With no mask,
        # the fused kernel can skip the upper triangle.
        return info.model(layout.tokens, use_cache=False, **options)
    if info.is_bridge:
        options["past_key_values"] = cache
    elif cache is not None:
        options, mask = {**options, "past_kv_cache": cache}, mask[:, layout.cached :]
    return info.model(layout.tokens[:, layout.cached :], attention_mask=mask, **options)


@contextmanager
def _running(
    info: ModelInfo,
    layout: Layout,
    hooks: Sequence[Hook],
    share_for: Bool[Tensor, "batch position"] | None,
    has_cache: bool = False,
) -> Iterator[None]:
    """Our hooks come after the user's, and only ours are removed. Dropout is off for the pass."""
    root = info.model.original_model if info.is_bridge else info.model
    training = [module for module in root.modules() if module.training] if root.training else []
    is_long = not has_cache and layout.tokens.shape[1] >= LONG
    fuse = is_long and has_fused_attention(info) and info.trusts("fused attention", attention_error)
    outer = info.layout, info.pinned
    try:
        info.layout, info.pinned = layout, True
        for module in training:
            module.training = False
        with ExitStack() as stack, torch.inference_mode(), info.model.hooks(fwd_hooks=list(hooks)):
            stack.enter_context(quick_kernels(info.leaves))
            if share_for is not None:
                stack.enter_context(shared_positions(info, layout, share_for))
            if fuse and not is_attention_hooked(info):
                stack.enter_context(fused_attention(info))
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
