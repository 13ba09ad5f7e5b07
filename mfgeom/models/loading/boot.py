"""Handing a Transformers model to TransformerLens's bridge, which rewrites it in place."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from mfgeom.core.errors import MfgeomError, one_line
from mfgeom.models.config import HookConfig
from mfgeom.models.loading.adapters import MERGE_IT, adapt_split_layers, adapter_layers

_INSTALLER = "transformer_lens.model_bridge.sources.transformers.helpers._ensure_torchvision"
"""It runs `pip install torchvision` when a multimodal model's processor does not load, and may replace PyTorch."""
_UNQUANTISED = "It cannot split a quantised fused projection. Leave such layers unquantised, or the whole model."
_UNSPILLED = 'Part of the model is offloaded. Use more GPUs, or device = "cpu" without a device map.'


def to_bridge(module: Any, tokenizer: Any, config: HookConfig) -> Any:
    """The bridge. A model that TransformerLens does not vouch for is run before and after, and must not change."""
    # With no source to reload from, TransformerLens keeps this tokenizer, and so its revision and template.
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.name_or_path = tokenizer.init_kwargs["name_or_path"] = ""
    adapted, spills = adapter_layers(module), _spills_from_gpu(module)
    quantised = getattr(module, "is_quantized", False)
    before = _trial(module, adapted) if adapted or spills or quantised else None
    try:
        with patch(_INSTALLER, lambda: False, create=True), _map_hidden(module, spills):
            bridge = TransformerBridge.boot_transformers(str(module.name_or_path), hf_model=module, tokenizer=tokenizer)
    except torch.OutOfMemoryError:
        raise
    except (ValueError, AssertionError, RuntimeError, TypeError) as error:
        fix = MERGE_IT if adapted else "Describe it with a [module] table."
        if quantised:
            fix = _UNQUANTISED
        raise MfgeomError(_explain(error, config, fix)) from error
    bridge.eval()
    if before is not None:
        replaced = adapt_split_layers(bridge)
        logits, called = _trial(module, adapted)
        expected, called_before = before
        if called_before - called - set(replaced):
            raise MfgeomError(f"TransformerLens would bypass part of the adapter on {config.model!r}. {MERGE_IT}")
        if spills or quantised:
            _require_same(logits, expected, module.dtype, config, _UNQUANTISED if quantised else _UNSPILLED)
    return bridge


def _explain(error: Exception, config: HookConfig, fix: str) -> str:
    cause = one_line(error)
    if "architecture" in cause.lower():
        return (
            f"TransformerLens does not know the architecture of {config.model!r} ({cause}). "
            "Describe it with a [module] table; see hooks/README.md."
        )
    return f"TransformerLens cannot take {config.model!r} ({cause}). {fix}"


def _spills_from_gpu(module: Any) -> bool:
    """Whether a device map leaves on the CPU or the disk what did not fit on an accelerator."""
    places = {str(place) for place in (getattr(module, "hf_device_map", None) or {}).values()}
    return bool(places & {"cpu", "disk"} and places - {"cpu", "disk"})


@contextmanager
def _map_hidden(module: Any, hide: bool) -> Iterator[None]:
    """TransformerLens refuses such a map only because it has not tried one. The trial stands in for that."""
    with patch.object(module, "hf_device_map", None) if hide else ExitStack():
        yield


def _trial(module: Any, watched: list[Any]) -> tuple[Float[Tensor, "1 position vocabulary"], set[Any]]:
    """The logits for a few tokens, and which of the watched layers ran."""
    called: set[Any] = set()
    device = module.get_input_embeddings().weight.device
    tokens = torch.tensor([[1, 2, 3, 4]], device="cpu" if device.type == "meta" else device)
    with ExitStack() as stack, torch.no_grad():
        for layer in watched:
            stack.enter_context(layer.register_forward_pre_hook(lambda layer, _: called.add(layer)))
        return module(tokens, use_cache=False).logits.float().cpu(), called


def _require_same(
    found: Float[Tensor, "1 position vocabulary"],
    expected: Float[Tensor, "1 position vocabulary"],
    dtype: torch.dtype,
    config: HookConfig,
    fix: str,
) -> None:
    error = float((found - expected).norm() / expected.norm())
    if not error < (1e-3 if dtype == torch.float32 else 0.1):
        raise MfgeomError(
            f"TransformerLens's {config.model!r} does not match Hugging Face (relative logit error {error:.2g}). {fix}"
        )
