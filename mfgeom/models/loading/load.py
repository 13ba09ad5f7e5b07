"""`load_model`: from a name, a folder, a config or a loaded model to a plain TransformerLens model."""

import copy
from typing import Any

import torch
from torch import nn

from mfgeom.core.errors import MfgeomError, listing
from mfgeom.core.numerics import in_full_precision, set_inference_mode
from mfgeom.core.storage.files import PathLike
from mfgeom.models.config import HookConfig
from mfgeom.models.identity.origin import revision_of
from mfgeom.models.identity.source import as_config, resolve_revision
from mfgeom.models.info import Model, info_of, is_legacy
from mfgeom.models.loading.pretrained import load_pretrained, take_pretrained

_FOR_LOADING = {"revision", "revisions", "adapter", "dtype", "device", "device_map", "download_folder", "module"}


@in_full_precision
def load_model(source: PathLike | HookConfig | nn.Module, *, tokenizer: Any = None, **settings: Any) -> Model:
    """Load a model, or prepare one that you have loaded, for mfgeom's hooks.

    The model remembers its config, and `capture` and `steering` use it unless given another.

    Args:
        source: A hub id, a folder (a PEFT adapter's too), a TOML file or a `HookConfig`. Or a Transformers or
            PEFT model, quantised or not, which stays as it is and shares its weights, but none of your hooks,
            with the result. Or a TransformerLens model, which is itself returned.
        tokenizer: The tokenizer of a loaded Transformers model.
        **settings: Overrides of the config's fields, as in `load_model(name, dtype="bfloat16")`.

    Returns:
        A `TransformerBridge`; or under TransformerLens 3.9, a `HookedTransformer` with raw weights.

    >>> mg.load_model(name, device="cpu").cfg.n_layers == model.cfg.n_layers
    True
    """
    if torch.is_inference_mode_enabled():
        set_inference_mode(False)  # Weights that are made in that mode can never take part in a backward pass.
    if isinstance(source, nn.Module) and not hasattr(source, "hook_dict"):
        return _from_transformers(source, tokenizer, settings)
    if tokenizer is not None:
        raise MfgeomError("`tokenizer` goes only with a loaded Transformers model. Others bring their own.")
    if isinstance(source, nn.Module):
        info = info_of(source)
        info.config = info.config.replace(**settings)
        return info.model
    config = as_config(as_config(source).replace(**settings))
    revision = resolve_revision(config)
    model: Model
    if config.module is not None:
        from mfgeom.models.loading.custom import HookedModule, build_module

        module, tokenizer = build_module(config)
        model = HookedModule(module, tokenizer, config.module)
    else:
        module, tokenizer = load_pretrained(config)
        model = wrap(module, tokenizer, config)
    return _described(model, config, revision, tokenizer)


def wrap(module: Any, tokenizer: Any, config: HookConfig) -> Model:
    """Hand a Hugging Face model to TransformerLens, which rewrites it in place."""
    if is_legacy():
        from mfgeom.models.loading.legacy import to_hooked_transformer

        return to_hooked_transformer(module, copy.deepcopy(tokenizer), config)
    from mfgeom.models.loading.boot import to_bridge

    return to_bridge(module, tokenizer, config)


def _from_transformers(source: Any, tokenizer: Any, settings: dict[str, Any]) -> Model:
    module = take_pretrained(source, tokenizer)
    actual = {"dtype": str(module.dtype).removeprefix("torch."), "device": str(module.device)}
    if fixed := [name for name in _FOR_LOADING & settings.keys() if settings[name] != actual.get(name)]:
        raise MfgeomError(
            f"The model is loaded already, so {listing(sorted(fixed))} cannot apply. Change the model itself, "
            "or pass its name instead."
        )
    config = HookConfig(model=str(module.name_or_path) or type(module).__name__).replace(**{**actual, **settings})
    revision = revision_of(module)
    return _described(wrap(module, tokenizer, config), config, revision, copy.deepcopy(tokenizer))


def _described(model: Model, config: HookConfig, revision: str, tokenizer: Any) -> Model:
    info = info_of(model, revision)
    info.config, info.native_tokenizer = config, tokenizer
    return model
