"""PEFT adapters: merged in float32, and otherwise kept as separate float32 terms.

Half precision loses most of a small update, whether it is added to rounded weights or, as PEFT's own layers do,
to a rounded output. `Adapted` layers add it inside the matrix product, before anything is rounded.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any
from unittest.mock import patch

import einops
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from mfgeom.core.errors import MfgeomError, one_line
from mfgeom.models.config import HookConfig
from mfgeom.models.identity.bases import ADAPTER_CONFIG
from mfgeom.models.identity.fingerprint import brought_to_memory
from mfgeom.models.identity.source import hub_commit
from mfgeom.models.loading.adapter_files import take_saved_settings
from mfgeom.models.loading.borrow import borrow

MERGE_IT = 'Load it with dtype = "float32", where it is merged; or merge it in float32 yourself.'


class Adapted(nn.Module):
    """A linear layer plus the low-rank term `update_up @ update_down`."""

    weight: Float[Tensor, "_rows _columns"]
    bias: Float[Tensor, " d_out"] | None
    update_down: Float[Tensor, "rank d_in"]
    update_up: Float[Tensor, "d_out rank"]

    def forward(self, x: Float[Tensor, "*batch d_in"]) -> Float[Tensor, "*batch d_out"]:
        rows, packing = einops.pack([x], "* d_in")
        down, up = (factor.to(x.device, torch.float32) for factor in (self.update_down, self.update_up))
        update = rows.float() @ down.T @ up.T
        matrix = self.weight if isinstance(self, Conv1D) else self.weight.T
        if self.bias is not None and x.dtype.itemsize < 4:
            rows, matrix = _with_bias_inside(rows, matrix, self.bias)
        elif self.bias is not None:
            update = update + self.bias
        output = torch.addmm(update.to(x.dtype), rows, matrix)
        return einops.unpack(output, packing, "* d_out")[0]


def _with_bias_inside(
    rows: Float[Tensor, "row d_in"], matrix: Float[Tensor, "d_in d_out"], bias: Float[Tensor, " d_out"]
) -> tuple[Float[Tensor, "row wider"], Float[Tensor, "wider d_out"]]:
    """Factors whose product includes the bias, so that the whole sum is rounded once.

    Added to the update, the bias would swamp it. Added to the rounded product, it would be off by the same amount at
    every token, and that can be as much as a small update.
    """
    extra = 8  # Kernels for half precision are quick only on widths that are multiples of this.
    first_only = torch.eye(1, extra, dtype=rows.dtype, device=rows.device).expand(len(rows), extra)
    return torch.cat([rows, first_only], dim=1), torch.cat([matrix, bias.to(matrix.dtype).expand(extra, -1)])


class AdaptedLinear(Adapted, nn.Linear):  # type: ignore[misc]
    pass


class AdaptedConv1D(Adapted, Conv1D):
    pass


_ADAPTED = {nn.Linear: AdaptedLinear, Conv1D: AdaptedConv1D}


def with_adapter(model: Any, tokenizer: Any, config: HookConfig, as_peft: bool = False) -> tuple[Any, Any]:
    """The Transformers model and its tokenizer, changed by the adapter that the config names.

    With `as_peft`, PEFT's own layers stay in the model, for `mfgeom check` to compare with.
    """
    import peft

    source = _adapter_source(config)
    tokenizer = take_saved_settings(model, tokenizer, config, source)
    is_offloaded = any(weight.is_meta for weight in model.parameters())
    try:
        with _seeming_in_memory(model):
            tuned = peft.PeftModel.from_pretrained(model, config.adapter, **source).eval()
        _require_layers(tuned)
        if is_offloaded:
            _require_plain_lora(tuned)
        elif as_peft:
            return tuned.get_base_model(), tokenizer
        elif config.dtype == "float32" and not getattr(model, "is_quantized", False):
            return _merged(tuned, config), tokenizer
    except MfgeomError:
        raise
    except (ValueError, RuntimeError) as error:
        cause = one_line(error)
        raise MfgeomError(f"The adapter {config.adapter!r} does not fit {config.model!r}: {cause}") from error
    return keep_apart(tuned), tokenizer


def _merged(tuned: Any, config: HookConfig) -> Any:
    """Merging writes into the weights. So a tied weight is first parted from its twin, and a missing bias is made."""
    tokens = torch.tensor([[1, 2, 3, 4]], device=tuned.device)
    with torch.no_grad():
        expected = tuned(tokens).logits
    uses = Counter(id(weight) for _, weight in tuned.named_parameters(remove_duplicate=False))
    for layer in (layer for layer in adapter_layers(tuned) if hasattr(type(layer), "get_base_layer")):
        base = layer.get_base_layer()
        if uses[id(getattr(base, "weight", None))] > 1:
            base.weight = nn.Parameter(base.weight.detach().clone(), base.weight.requires_grad)
            tuned.config.tie_word_embeddings = False
        if any(getattr(layer, "lora_bias", {}).values()) and getattr(base, "bias", True) is None:
            base.bias = nn.Parameter(base.weight.new_zeros(len(base.weight)), requires_grad=False)
    merged = tuned.merge_and_unload()
    with torch.no_grad():
        error = float((merged(tokens).logits - expected).norm() / expected.norm())
    if error > 1e-3:
        raise MfgeomError(
            f"Merging the adapter {config.adapter!r} changes what it computes (relative logit error {error:.2g}). "
            "Load it with PEFT yourself, and pass that model to `load_model`, which then leaves it unmerged."
        )
    return merged


def keep_apart(model: Any) -> Any:
    """The Transformers model within a PEFT one, with plain LoRA as `Adapted` layers. No weight is written to.

    Other layers, such as DoRA's or those on quantised weights, stay PEFT's own.
    """
    if hasattr(model, "get_base_model"):
        _require_layers(model)
        model = model.get_base_model()
    for name, layer in list(model.named_modules()):
        if type(layer).__name__ == "ModulesToSaveWrapper":
            trained = [layer.modules_to_save[key] for key in _active(layer) if key in layer.modules_to_save]
            model.set_submodule(name, (trained or [layer.original_module])[0])
        elif _is_plain_lora(layer):
            model.set_submodule(name, _from_lora(layer))
    return model


def adapter_layers(model: nn.Module) -> list[Any]:
    """Every layer that holds an unmerged update."""
    return [part for part in model.modules() if isinstance(part, Adapted) or hasattr(type(part), "adapter_layer_names")]


def adapt_split_layers(bridge: Any) -> list[Any]:
    """The bridge cuts fused projections apart by their weights alone. Give each piece its share of the update.

    Returns the fused layers that the pieces now stand for.
    """
    replaced = []
    for part in list(bridge.modules()):
        for splitter, names in (("split_qkv_matrix", ("q", "k", "v")), ("split_gate_up_matrix", ("gate", "in"))):
            if splitter not in vars(part):
                continue
            original, pieces = part.original_component, [getattr(part, name).original_component for name in names]
            size = sum(piece.weight.numel() for piece in pieces)
            for fused in adapter_layers(original):
                if isinstance(fused, Adapted) and fused.weight.numel() == size:
                    for piece, rows in zip(pieces, _rows_taken(vars(part)[splitter], original, fused), strict=True):
                        _adapt(piece, fused.update_down, fused.update_up[rows])
                    replaced.append(fused)
    return replaced


def _rows_taken(split: Any, original: nn.Module, fused: Adapted) -> list[Int[Tensor, " _row"]]:
    """Which outputs go to each piece. Split a weight whose rows hold their own numbers, and read those."""
    from accelerate.hooks import remove_hook_from_module

    stand_in = remove_hook_from_module(borrow(original), recurse=True) if fused.weight.is_meta else borrow(original)
    layer = list(stand_in.modules())[list(original.modules()).index(fused)]
    numbers = torch.arange(len(fused.update_up), dtype=torch.float32)
    pattern = "d_out -> d_in d_out" if isinstance(fused, Conv1D) else "d_out -> d_out d_in"
    layer.weight = nn.Parameter(einops.repeat(numbers, pattern, d_in=fused.update_down.shape[1]).contiguous())
    return [piece.weight.detach()[:, 0].long() for piece in split(stand_in)]


def _adapter_source(config: HookConfig) -> dict[str, Any]:
    """Where PEFT is to look. A hub adapter is pinned to the commit that is recorded."""
    from transformers.utils import cached_file

    assert config.adapter is not None
    commit = hub_commit(config.adapter, None, ADAPTER_CONFIG, config.download_folder)
    source = {"revision": commit, "cache_dir": config.download_folder} if commit else {}
    try:
        cached_file(config.adapter, "adapter_model.safetensors", **source)
    except OSError as error:
        if not config.allow_pickle:
            raise MfgeomError(
                f"The adapter {config.adapter!r} has no adapter_model.safetensors. If it has pickled (.bin) weights "
                "and you trust them, set `allow_pickle = true`."
            ) from error
    return source


@contextmanager
def _seeming_in_memory(model: Any) -> Iterator[None]:
    """PEFT discards the update of an offloaded weight, and then redoes the device map. So it is shown neither."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(model, "hf_device_map", None, create=True))
        for part in model.modules():
            blanks = {
                name: nn.Parameter(torch.zeros((), dtype=weight.dtype).expand(weight.shape))
                for name, weight in part.named_parameters(recurse=False)
                if weight.is_meta
            }
            if blanks:
                stack.enter_context(patch.dict(part._parameters, blanks))
        yield


def _require_plain_lora(tuned: Any) -> None:
    """Other kinds read or copy the base weights, of which PEFT saw only blanks."""
    from_scratch = getattr(tuned.active_peft_config, "init_lora_weights", None) in (True, False, "gaussian")
    if not (from_scratch and all(map(_is_plain_lora, adapter_layers(tuned)))):
        raise MfgeomError(
            "An offloaded model takes only plain LoRA on its linear layers. Load it without a device map, or merge "
            "the adapter in float32 yourself."
        )


def _require_layers(tuned: Any) -> None:
    settings = tuned.active_peft_config
    if settings.is_prompt_learning or getattr(settings, "alora_invocation_tokens", None):
        raise MfgeomError(
            "This adapter adds to the prompt or waits for a trigger in it. mfgeom needs one that changes the "
            "model's layers, such as LoRA."
        )


def _active(layer: Any) -> list[str]:
    return [] if layer.disable_adapters else list(layer.active_adapters)


def _is_plain_lora(layer: Any) -> bool:
    kind = f"{type(layer).__module__}.{type(layer).__name__}"
    if kind != "peft.tuners.lora.layer.Linear" or type(layer.base_layer) not in _ADAPTED:
        return False
    is_plain = not (layer.lora_variant or any(layer.lora_bias.values()) or (layer.merged and layer.disable_adapters))
    return is_plain and type(layer.base_layer.weight) is nn.Parameter


def _from_lora(layer: Any) -> nn.Module:
    downs, ups = [], []
    unmerged = [] if layer.merged else [name for name in _active(layer) if name in layer.lora_A]
    for name in unmerged:
        with brought_to_memory(layer.lora_A[name]), brought_to_memory(layer.lora_B[name]):
            downs.append(layer.lora_A[name].weight.detach().float())
            ups.append(layer.lora_B[name].weight.detach().float() * layer.scaling[name])
    return _adapt(layer.base_layer, torch.cat(downs), torch.cat(ups, dim=1)) if downs else layer.base_layer


def _adapt(layer: Any, down: Float[Tensor, "rank d_in"], up: Float[Tensor, "d_out rank"]) -> nn.Module:
    """The layer stays the same object, since tied weights, device maps and the bridge all point to it."""
    layer.__class__ = _ADAPTED[type(layer)]
    layer.register_buffer("update_down", down)
    layer.register_buffer("update_up", up)
    if "_old_forward" in vars(layer):  # What a device map's hook calls.
        layer._old_forward = MethodType(Adapted.forward, layer)
    return layer
