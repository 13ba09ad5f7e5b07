"""What is saved beside an adapter: its tokenizer, chat template, stop tokens and added tokens."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoTokenizer, GenerationConfig
from transformers.utils import cached_file

from mfgeom.models.config import HookConfig


def take_saved_settings(model: Any, tokenizer: Any, config: HookConfig, source: dict[str, Any]) -> Any:
    """Give the base model the adapter's generation settings and vocabulary. Returns the tokenizer to use."""

    def saved(name: str) -> str | None:
        return cached_file(config.adapter, name, _raise_exceptions_for_missing_entries=False, **source)

    if saved("tokenizer_config.json") and any(map(saved, ("tokenizer.json", "tokenizer.model", "vocab.json"))):
        tokenizer = AutoTokenizer.from_pretrained(config.adapter, trust_remote_code=config.trust_remote_code, **source)
    elif template := saved("chat_template.jinja"):
        tokenizer.chat_template = Path(template).read_text(encoding="utf-8")
    if saved("generation_config.json"):
        model.generation_config = GenerationConfig.from_pretrained(config.adapter, **source)
    rows = len(model.get_input_embeddings().weight)
    wanted = _saved_rows(model, saved("adapter_model.safetensors")) or max(rows, len(tokenizer))
    if wanted != rows:
        model.resize_token_embeddings(wanted, mean_resizing=False)
        # Transformers draws new rows from a tiny spread around the mean. The mean itself is the same on every load.
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            with torch.no_grad():
                layer.weight[rows:] = layer.weight[:rows].float().mean(0)
    return tokenizer


def _saved_rows(model: Any, file: str | None) -> int | None:
    """The vocabulary's size in the adapter's own copy of the embedding or unembedding, which may be padded."""
    if file is None:
        return None
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    paths = [name for name, module in model.named_modules() if module in ends]
    endings = tuple(f"{path}.{name}" for path in paths for name in ("weight", "base_layer.weight", "lora_B.weight"))
    with safe_open(file, framework="pt") as opened:
        names = opened.keys()
        return next((opened.get_slice(name).get_shape()[0] for name in names if name.endswith(endings)), None)
