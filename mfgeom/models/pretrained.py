"""Loading the Hugging Face model that a config names, with the checks that make it safe to trust."""

from typing import Any

import psutil
import torch

from mfgeom.core.errors import MfgeomError, import_extra, listing
from mfgeom.models.config import HookConfig
from mfgeom.models.source import resolve_device


def load_pretrained(config: HookConfig) -> tuple[Any, Any]:
    """The model in evaluation mode on its device, with any adapter merged, and its tokenizer."""
    from safetensors import SafetensorError
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    source = {
        "revision": config.revision,
        "trust_remote_code": config.trust_remote_code,
        "cache_dir": config.download_folder,
    }
    dtype = getattr(torch, config.dtype)
    try:
        architecture = AutoConfig.from_pretrained(config.model, **source)
        _require_causal(architecture, config)
        _require_room(architecture, config, dtype)
        tokenizer = AutoTokenizer.from_pretrained(config.model, **source)
        model, report = AutoModelForCausalLM.from_pretrained(
            config.model,
            dtype=dtype,
            device_map=config.device_map or {"": str(resolve_device(config))},
            use_safetensors=None if config.allow_pickle else True,
            attn_implementation="eager",
            output_loading_info=True,
            **source,
        )
    except MfgeomError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise MfgeomError(f"The model {config.model!r} could not be loaded: {_explain(error)}") from error
    if report["missing_keys"]:
        raise MfgeomError(
            f"The checkpoint {config.model!r} lacks weights that would be left random: "
            f"{listing(sorted(report['missing_keys']), 3)}. Use a complete causal language model."
        )
    if not tokenizer.encode("a", add_special_tokens=False):
        raise MfgeomError(f"The model {config.model!r} has no tokenizer files. Save its tokenizer beside it.")
    if config.adapter:
        model = _merge_adapter(model, config)
    model.config.architectures = [type(model).__name__]
    return model.eval(), tokenizer


def _explain(error: Exception) -> str:
    text = " ".join(str(error).split())
    if "trust_remote_code" in text:
        return "it needs its own remote code. If you trust that code, set `trust_remote_code = true`."
    if "model.safetensors" in text and isinstance(error, OSError):
        return f"{text} If it has only pickled (.bin) weights and you trust them, set `allow_pickle = true`."
    return text


def _require_causal(architecture: Any, config: HookConfig) -> None:
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    )

    kind = architecture.model_type
    is_encoder = kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES or getattr(architecture, "is_encoder_decoder", False)
    if is_encoder or not (kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or config.trust_remote_code):
        raise MfgeomError(
            f"The model {config.model!r} ({kind}) is not a causal language model. mfgeom needs a decoder-only "
            "model; encoder-only and encoder-decoder models are not supported."
        )


def _require_room(architecture: Any, config: HookConfig, dtype: torch.dtype) -> None:
    """Refuse before downloading anything large. With a device map, placement is accelerate's to decide."""
    from transformers import AutoModelForCausalLM

    device = resolve_device(config)
    if config.device_map is not None or getattr(architecture, "quantization_config", None):
        return
    with torch.device("meta"):
        shell = AutoModelForCausalLM.from_config(architecture, trust_remote_code=config.trust_remote_code)
    needed = sum(weight.numel() for weight in shell.parameters()) * dtype.itemsize
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    if needed > free:
        raise MfgeomError(
            f"The model {config.model!r} is too large for memory: it needs {needed / 1e9:.1f} GB in "
            f'{config.dtype}, and {free / 1e9:.1f} GB is free on {device}. Set dtype = "bfloat16" or '
            'device_map = "auto", or use a smaller model.'
        )


def _merge_adapter(model: Any, config: HookConfig) -> Any:
    from transformers.utils import has_file

    if not (config.allow_pickle or has_file(config.adapter, "adapter_model.safetensors")):
        raise MfgeomError(
            f"The adapter {config.adapter!r} has no adapter_model.safetensors. If it has pickled (.bin) weights "
            "and you trust them, set `allow_pickle = true`."
        )
    peft = import_extra("peft", "peft")
    try:
        return peft.PeftModel.from_pretrained(model, config.adapter).merge_and_unload()
    except (ValueError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise MfgeomError(f"The adapter {config.adapter!r} does not fit {config.model!r}: {cause}") from error
