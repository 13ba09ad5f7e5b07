"""TransformerLens hook points for a causal `nn.Module` that TransformerLens does not know."""

import runpy
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor, nn
from transformer_lens import HookedRootModule
from transformer_lens.hook_points import HookPoint

from mfgeom.core.errors import MfgeomError, require_choice
from mfgeom.models.config import HookConfig, ModulePaths
from mfgeom.models.identity.source import resolve_device


def build_module(config: HookConfig) -> tuple[nn.Module, Any]:
    """Run the factory that the config names. This executes the user's own file, as they asked."""
    assert config.module is not None
    file, _, function = config.module.factory.rpartition(":")
    names = runpy.run_path(file)
    require_choice(f"function in {file}:", function, [name for name in names if not name.startswith("_")])
    module, tokenizer = names[function](config.model)
    return module.to(resolve_device(config), getattr(torch, config.dtype)).eval(), tokenizer


class HookedModule(HookedRootModule):
    """Calls `module(tokens)` for logits, and fires the usual `blocks.N.hook_...` points on the way."""

    def __init__(self, module: nn.Module, tokenizer: Any, paths: ModulePaths) -> None:
        super().__init__()
        blocks, head = _submodule(module, paths.blocks), _submodule(module, paths.unembed)
        if not isinstance(blocks, nn.ModuleList | nn.Sequential):
            raise MfgeomError(f"blocks = {paths.blocks!r} names a {type(blocks).__name__}, not a ModuleList.")
        for index, block in enumerate(blocks):
            blocks[index] = _Block(block, paths)
        self.blocks = blocks
        self.unembed = _Unembed(head)
        module.set_submodule(paths.unembed, self.unembed)
        self.module = module
        self.tokenizer = tokenizer
        self.cfg = SimpleNamespace(
            model_name=type(module).__name__,
            n_layers=len(blocks),
            d_model=head.weight.shape[1],
            d_vocab=head.weight.shape[0],
            n_ctx=paths.context_length,
        )
        self.setup()
        self.eval()

    def forward(
        self, tokens: Int[Tensor, "batch position"], attention_mask: Shaped[Tensor, "batch position"] | None = None
    ) -> Float[Tensor, "row column vocabulary"]:
        """The module is not told of padding, so any padding must be on the right."""
        if attention_mask is not None and not attention_mask[:, 0].all():
            raise MfgeomError("A custom module takes no attention mask. Pad on the right.")
        return logits_of(self.module(tokens))


def logits_of(output: Any) -> Float[Tensor, "row column vocabulary"]:
    return output[0] if isinstance(output, tuple) else getattr(output, "logits", output)


class _Wrapper(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("inner"), name)


class _Block(_Wrapper):
    def __init__(self, inner: nn.Module, paths: ModulePaths) -> None:
        super().__init__(inner)
        self.hook_resid_pre, self.hook_resid_post = HookPoint(), HookPoint()
        for name, path in (("hook_attn_out", paths.attn), ("hook_mlp_out", paths.mlp)):
            if path is not None:
                self.add_module(name, HookPoint())
                _submodule(inner, path).register_forward_hook(partial(_after, getattr(self, name)))

    def forward(self, stream: Float[Tensor, "batch position d_model"], *args: Any, **kwargs: Any) -> Any:
        return _through(self.hook_resid_post, self.inner(self.hook_resid_pre(stream), *args, **kwargs))


class _Unembed(_Wrapper):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__(inner)
        self.hook_in = HookPoint()

    def forward(self, stream: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocabulary"]:
        return self.inner(self.hook_in(stream))


def _through(point: nn.Module, output: Any) -> Any:
    return (point(output[0]), *output[1:]) if isinstance(output, tuple) else point(output)


def _after(point: nn.Module, module: nn.Module, args: Any, output: Any) -> Any:
    return _through(point, output)


def _submodule(module: nn.Module, path: str) -> Any:
    require_choice("module path", path, [name for name, _ in module.named_modules() if name])
    return module.get_submodule(path)
