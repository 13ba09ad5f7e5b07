"""Building TransformerLens 3.9's `HookedTransformer` from a loaded Hugging Face model, with raw weights.

`HookedTransformer.from_pretrained` takes only listed names, picks an architecture from words in the name, and
ignores some config fields. So this goes through its converters, and then checks the logits.
"""

import tempfile
from typing import Any

import torch
from transformer_lens import HookedTransformer, HookedTransformerConfig
from transformer_lens import loading_from_pretrained as loading

from mfgeom.core.errors import MfgeomError
from mfgeom.models.config import HookConfig
from mfgeom.models.identity.source import resolve_device
from mfgeom.models.loading.adapters import MERGE_IT, adapter_layers

_UPGRADE = "Upgrade to transformer-lens 4.5 or later."
_NAMED_ONLY = ("gemma2", "olmo2")


def to_hooked_transformer(module: Any, tokenizer: Any, config: HookConfig) -> Any:
    if config.device_map is not None:
        raise MfgeomError(f"device_map is not supported with HookedTransformer. {_UPGRADE}")
    if adapter_layers(module):
        raise MfgeomError(f"HookedTransformer can take only a merged adapter. {MERGE_IT} {_UPGRADE}")
    if getattr(module, "is_quantized", False) or any(weight.is_meta for weight in module.parameters()):
        raise MfgeomError(f"HookedTransformer cannot take a quantised or offloaded model. {_UPGRADE}")
    device = resolve_device(config)
    try:
        with tempfile.TemporaryDirectory() as folder:
            module.config.n_ctx = module.config.max_position_embeddings  # Newer GPT-2 configs lack it.
            module.config.save_pretrained(folder)
            settings = _settings(module.config, folder)
            settings |= {"model_name": config.model, "dtype": module.dtype, "device": str(device)}
            cfg = HookedTransformerConfig.from_dict({**settings, "init_weights": False, "tokenizer_name": None})
            weights = loading.get_pretrained_state_dict(folder, cfg, module, dtype=module.dtype)
    except (NotImplementedError, ValueError, KeyError, AttributeError, RuntimeError) as error:
        raise MfgeomError(f"HookedTransformer cannot load {config.model!r} ({error}). {_UPGRADE}") from error
    model = HookedTransformer(cfg, move_to_device=False)
    for part in model.modules():
        if isinstance(part, torch.nn.Linear):  # Experts are built in float32, whatever the config says.
            part.to(module.dtype)
    model.load_state_dict(model.fill_missing_keys(weights), strict=False)
    model.tokenizer, model.generation_config = tokenizer, module.generation_config
    tokenizer.bos_token = tokenizer.bos_token or tokenizer.eos_token
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model.cfg.tokenizer_prepends_bos = len(tokenizer.encode("")) > 0
    model.to(device, print_details=False).eval()
    _require_same_logits(model, module, config)
    return model


def _settings(hf: Any, folder: str) -> dict[str, Any]:
    """Gemma 2 and OLMo 2 are known only by name, so their sizes are filled in from the real config."""
    if hf.model_type not in _NAMED_ONLY:
        return dict(loading.convert_hf_model_config(folder), n_ctx=hf.max_position_embeddings)
    settings = {
        "original_architecture": hf.architectures[0],
        "d_model": hf.hidden_size,
        "d_head": getattr(hf, "head_dim", hf.hidden_size // hf.num_attention_heads),
        "n_heads": hf.num_attention_heads,
        "d_mlp": hf.intermediate_size,
        "n_layers": hf.num_hidden_layers,
        "n_ctx": hf.max_position_embeddings,
        "eps": hf.rms_norm_eps,
        "d_vocab": hf.vocab_size,
        "rotary_base": hf.rope_parameters["rope_theta"],
        "positional_embedding_type": "rotary",
        "normalization_type": "RMS",
        "final_rms": True,
        "gated_mlp": True,
        "act_fn": "silu",
    }
    if hf.num_key_value_heads != hf.num_attention_heads or hf.model_type == "gemma2":
        settings["n_key_value_heads"] = hf.num_key_value_heads
    if hf.model_type == "gemma2":
        settings |= {
            "act_fn": "gelu_pytorch_tanh",
            "attn_scale": hf.query_pre_attn_scalar**0.5,
            "use_local_attn": True,
            "window_size": hf.sliding_window,
            "attn_types": ["local" if kind == "sliding_attention" else "global" for kind in hf.layer_types],
            "attn_scores_soft_cap": hf.attn_logit_softcapping or -1.0,
            "output_logits_soft_cap": hf.final_logit_softcapping or -1.0,
            "use_normalization_before_and_after": True,
        }
    return settings


def _require_same_logits(model: Any, module: Any, config: HookConfig) -> None:
    tokens = torch.tensor([list(range(1, min(17, model.cfg.n_ctx)))], device=module.device)
    with torch.no_grad():
        ours = model(tokens, attention_mask=torch.ones_like(tokens)).float()
        theirs = module(tokens).logits.float()
    if not (ours.isfinite().any() or theirs.isfinite().any()):
        return  # The weights are at fault, and the first capture names the layer.
    error = float((ours - theirs).norm() / theirs.norm())
    if not error < (1e-3 if module.dtype == torch.float32 else 0.1):
        raise MfgeomError(
            f"HookedTransformer's port of {config.model!r} does not match Hugging Face "
            f"(relative logit error {error:.2g}). {_UPGRADE}"
        )
