"""A forward pass that involves neither TransformerLens nor our handling of adapters, for `mfgeom check`."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from mfgeom.core.errors import MfgeomError
from mfgeom.models.config import HookConfig
from mfgeom.models.loading.pretrained import load_pretrained


def reference_pass(
    config: HookConfig, rows: Sequence[Sequence[int]]
) -> tuple[list[Float[Tensor, "3 layer _position d_model"]], Float[Tensor, "token vocabulary"]]:
    """Each text alone: every block's input, its stream after attention and MLP, and its output; and all the logits."""
    from mfgeom.models.loading.custom import build_module, logits_of

    module: Any = (build_module(config) if config.module else load_pretrained(config, as_peft=True))[0]
    seen: list[Float[Tensor, "3 position d_model"]] = []
    before_third_term: list[Float[Tensor, "1 position d_model"]] = []

    def record(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        stream = args[0] if args else kwargs["hidden_states"]
        output = output[0] if isinstance(output, tuple) else output
        # After its MLP, a block of Gemma 4 may add a third term, and then scales the stream.
        after_mlp = before_third_term.pop() if before_third_term else output / getattr(block, "layer_scalar", 1)
        seen.append(torch.cat([stream.cpu(), after_mlp.cpu(), output.cpu()]).float())

    for block in module.get_submodule(config.module.blocks) if config.module else blocks_of(module):
        block.register_forward_hook(record, with_kwargs=True)
        if hasattr(block, "per_layer_input_gate"):
            gate = block.get_submodule("per_layer_input_gate")
            gate.register_forward_pre_hook(lambda _, args: before_third_term.append(args[0]))
    streams, logits, first = [], [], next(module.parameters())
    device = "cpu" if first.is_meta else first.device  # An offloaded layer moves its input itself.
    for ids in rows:
        with torch.no_grad():
            logits.append(logits_of(module(torch.tensor([ids], device=device)))[0])
        streams.append(torch.stack(seen, dim=1))
        seen.clear()
    return streams, torch.cat(logits).float().cpu()


def blocks_of(module: Any) -> nn.ModuleList:
    count = module.config.get_text_config().num_hidden_layers
    for candidate in module.get_decoder().modules():
        if isinstance(candidate, nn.ModuleList) and len(candidate) == count:
            return candidate
    raise MfgeomError(f"The list of {count} blocks was not found in {type(module).__name__}, so it cannot be checked.")
