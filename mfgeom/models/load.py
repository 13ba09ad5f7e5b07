"""`load_model`: from a name, a folder or a config to a plain TransformerLens model with raw weights."""

import copy
from typing import Any

from torch import nn

from mfgeom.core.errors import MfgeomError
from mfgeom.core.files import PathLike
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model, info_of, is_legacy
from mfgeom.models.pretrained import load_pretrained
from mfgeom.models.source import as_config, resolve_revision


def load_model(source: PathLike | HookConfig | nn.Module, **settings: Any) -> Model:
    """Load a hub id, a folder (a PEFT adapter's too), a TOML file or a `HookConfig`.

    `settings` override the config's fields, as in `load_model(name, dtype="bfloat16")`. The model remembers
    its config, and `capture` and `steering` use it unless given another. Given a TransformerLens model of
    your own, this returns the same object, ready for mfgeom's hooks.
    """
    if isinstance(source, nn.Module):
        info = info_of(source)
        info.config = info.config.replace(**settings)
        return source
    config = as_config(as_config(source).replace(**settings))
    revision = resolve_revision(config)
    if config.module is not None:
        from mfgeom.models.custom import HookedModule, build_module

        module, tokenizer = build_module(config)
        model = HookedModule(module, tokenizer, config.module)
    else:
        module, tokenizer = load_pretrained(config)
        model = wrap(module, tokenizer, config)
    info = info_of(model)
    info.config, info.revision, info.native_tokenizer = config, revision, tokenizer
    return model


def wrap(module: Any, tokenizer: Any, config: HookConfig) -> Model:
    """Hand a Hugging Face model to TransformerLens, which rewrites it in place."""
    if is_legacy():
        from mfgeom.models.legacy import to_hooked_transformer

        return to_hooked_transformer(module, copy.deepcopy(tokenizer), config)
    from transformer_lens.model_bridge import TransformerBridge

    # With no source to reload from, TransformerLens keeps this tokenizer, and so its revision and template.
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.name_or_path = tokenizer.init_kwargs["name_or_path"] = ""
    try:
        bridge = TransformerBridge.boot_transformers(str(module.name_or_path), hf_model=module, tokenizer=tokenizer)
    except ValueError as error:
        raise MfgeomError(
            f"TransformerLens does not know the architecture of {config.model!r} ({str(error)[:200]}). "
            "Describe it with a [module] table; see hooks/README.md."
        ) from error
    return bridge.eval()
