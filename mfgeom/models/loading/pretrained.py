"""Loading the Hugging Face model that a config names, with the checks that make it safe to trust."""

import gc
import os
import shutil
import uuid
import weakref
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import torch

from mfgeom.core.errors import MfgeomError, listing, one_line
from mfgeom.core.storage.files import cache_folder
from mfgeom.models.config import HookConfig
from mfgeom.models.identity.source import hub_commit, resolve_device
from mfgeom.models.info import is_legacy
from mfgeom.models.loading.borrow import borrow, warn_of_hooks


def load_pretrained(config: HookConfig, as_peft: bool = False) -> tuple[Any, Any]:
    """The model in evaluation mode on its device, with any adapter applied, and its tokenizer."""
    from safetensors import SafetensorError
    from transformers import AutoConfig, AutoTokenizer

    source = {
        # Given a branch, Transformers may take another branch's converted weights. Given a commit, it cannot.
        "revision": hub_commit(str(config.model), config.revision, "config.json", config.download_folder),
        "trust_remote_code": config.trust_remote_code,
        "cache_dir": config.download_folder,
    }
    dtype = getattr(torch, config.dtype)
    offloaded = cache_folder() / f"offload-{uuid.uuid4().hex}"
    try:
        architecture = AutoConfig.from_pretrained(config.model, **source)
        loader = _loader(architecture, config)
        _require_room(loader, architecture, config, dtype)
        tokenizer = AutoTokenizer.from_pretrained(config.model, **source)
        # Otherwise Transformers asks the hub to convert .bin weights, which opens a pull request there.
        with patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="1"):
            model, report = loader.from_pretrained(
                config.model,
                dtype=dtype,
                use_safetensors=None if config.allow_pickle else True,
                attn_implementation="eager",
                output_loading_info=True,
                **_placement(config, offloaded),
                **source,
            )
    except MfgeomError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise MfgeomError(f"The model {config.model!r} could not be loaded: {_explain(error)}") from error
    weakref.finalize(model, shutil.rmtree, offloaded, ignore_errors=True)
    if report["missing_keys"]:
        raise MfgeomError(
            f"The checkpoint {config.model!r} lacks weights that would be left random: "
            f"{listing(sorted(report['missing_keys']), 3)}. Use a complete causal language model."
        )
    if not tokenizer.encode("a", add_special_tokens=False):
        raise MfgeomError(f"The model {config.model!r} has no tokenizer files. Save its tokenizer beside it.")
    if config.adapter:
        from mfgeom.models.loading.adapters import with_adapter

        model, tokenizer = with_adapter(model, tokenizer, config, as_peft)
    model.config.architectures = [type(model).__name__]
    return model.eval(), tokenizer


def take_pretrained(given: Any, tokenizer: Any) -> Any:
    """As `load_pretrained`, from the user's own Transformers or PEFT model, which is left as it is."""
    from transformers import PreTrainedModel

    from mfgeom.models.loading.adapters import keep_apart

    given = getattr(given, "_orig_mod", given)  # What `torch.compile` wrapped.
    inner = given.get_base_model() if hasattr(given, "get_base_model") else given
    if not isinstance(inner, PreTrainedModel):
        raise MfgeomError(
            f"Expected a Transformers or TransformerLens model, not a {type(given).__name__}. "
            "Describe a module of your own with a [module] table; see hooks/README.md."
        )
    _loader(inner.config, HookConfig(model=type(inner).__name__, trust_remote_code=inner.is_remote_code()))
    if inner.get_output_embeddings() is None:
        raise MfgeomError(f"A {type(inner).__name__} gives no next-token logits. Load it with AutoModelForCausalLM.")
    if any(type(part).__module__.startswith("transformer_lens.") for part in inner.modules()):
        raise MfgeomError("TransformerLens has rewritten this model already. Pass its TransformerBridge instead.")
    if tokenizer is None:
        raise MfgeomError("A loaded Transformers model needs its tokenizer: `mg.load_model(model, tokenizer=...)`.")
    warn_of_hooks(given)
    model = keep_apart(borrow(given))
    model.config.architectures = [type(model).__name__]
    return model.eval()


def _placement(config: HookConfig, offloaded: Path) -> dict[str, Any]:
    if config.device_map is None:
        return {"device_map": {"": str(resolve_device(config))}}
    placement = {"device_map": config.device_map, "offload_folder": str(offloaded)}
    if isinstance(config.device_map, str) and torch.backends.mps.is_available() and config.device != "mps":
        return {**placement, "max_memory": {"cpu": psutil.virtual_memory().available}}  # Or it would pick MPS.
    return placement


def _explain(error: Exception) -> str:
    text = one_line(error, most=None)
    if "trust_remote_code" in text:
        return "it needs its own remote code. If you trust that code, set `trust_remote_code = true`."
    if "model.safetensors" in text and isinstance(error, OSError):
        return f"{text} If it has only pickled (.bin) weights and you trust them, set `allow_pickle = true`."
    return text


def _loader(architecture: Any, config: HookConfig) -> Any:
    """The class that loads this architecture with a next-token head. A text-and-vision model is loaded whole."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
    from transformers.models.auto import modeling_auto as known

    kind = architecture.model_type
    is_encoder = kind in known.MODEL_FOR_MASKED_LM_MAPPING_NAMES or getattr(architecture, "is_encoder_decoder", False)
    if not is_encoder:
        if kind in known.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            return AutoModelForCausalLM
        if kind in known.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
            return AutoModelForImageTextToText
        if config.trust_remote_code:
            return AutoModelForCausalLM
    raise MfgeomError(
        f"The model {config.model!r} ({kind}) is not a causal language model. mfgeom needs a decoder-only "
        "model; encoder-only and encoder-decoder models are not supported."
    )


def _require_room(loader: Any, architecture: Any, config: HookConfig, dtype: torch.dtype) -> None:
    """Refuse before downloading anything large. With a device map, placement is accelerate's to decide."""
    device = resolve_device(config)
    if config.device_map is not None or getattr(architecture, "quantization_config", None):
        return
    with torch.device("meta"):
        shell = loader.from_config(architecture, trust_remote_code=config.trust_remote_code)
    needed = sum(weight.numel() for weight in shell.parameters()) * dtype.itemsize
    if needed > free_bytes(device):
        gc.collect()  # A model that is no longer used holds reference cycles, and so its memory.
    free = free_bytes(device)
    if needed > free:
        halve = 'dtype = "bfloat16" halves that. ' if dtype.itemsize > 2 else ""
        spread = "" if is_legacy() else 'device_map = "auto" offloads what does not fit, and is slower. '
        raise MfgeomError(
            f"The model {config.model!r} is too large for memory: it needs {needed / 1e9:.1f} GB in "
            f"{config.dtype}, and {free / 1e9:.1f} GB is free on {device}. {halve}{spread}Or use a smaller model."
        )


def free_bytes(device: torch.device) -> int:
    """The memory that is left. The blocks that PyTorch keeps for reuse count as free, though CUDA calls them used."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
