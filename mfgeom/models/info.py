"""What mfgeom knows about a model: its identity, its tokenizer and the pass that it is running.

The model stays a plain TransformerLens object. `info_of` leaves one `ModelInfo` on it and on its hook points,
and watches its inputs, so that edits are right in the user's own calls to `model(...)` and `model.generate`.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor, nn

from mfgeom.core.errors import MfgeomError
from mfgeom.core.provenance import Provenance
from mfgeom.engine.batch import Layout
from mfgeom.models.config import HookConfig

Model = Any
"""A `TransformerBridge` (TransformerLens 4.5+), a `HookedTransformer` (3.9) or a hooked custom module."""

_ATTRIBUTE = "_mfgeom"


@dataclass(eq=False, repr=False)
class ModelInfo:
    model: Model
    config: HookConfig
    revision: str | None = None
    native_tokenizer: Any = None
    """The tokenizer as published. TransformerLens makes its own copy add a BOS token."""
    layout: Layout | None = None
    """The latest pass."""
    pinned: bool = False
    """True while mfgeom runs a pass whose layout it has set itself."""
    shortcuts: dict[str, bool] = field(default_factory=dict)
    """Which fast paths have proved sound on this model."""
    _pending: Tensor | None = field(default=None)

    @property
    def is_bridge(self) -> bool:
        return hasattr(type(self.model), "boot_transformers")

    @property
    def is_hooked_transformer(self) -> bool:
        return hasattr(type(self.model), "input_to_embed") and not self.is_bridge

    @property
    def device(self) -> torch.device:
        """Where tokens go. Read from the weights, since the user may have moved the model."""
        weights = self.model.original_model.get_input_embeddings() if self.is_bridge else self.model
        return torch.device(next(weights.parameters()).device)

    @property
    def layers(self) -> range:
        return range(self.model.cfg.n_layers)

    @cached_property
    def leaves(self) -> list[Any]:
        """The modules that compute something, and hold no others."""
        root = self.model.original_model if self.is_bridge else self.model
        return [module for module in root.modules() if not module._modules and type(module).__name__ != "HookPoint"]

    def batch_tokens(self, config: HookConfig) -> int:
        return config.batch_tokens or (2048 if self.device.type == "cpu" else 16384)

    @property
    def tolerance(self) -> float:
        """The relative error in logits that rounding can explain."""
        return 1e-4 if next(self.model.parameters()).dtype.itemsize >= 4 else 0.05

    def trusts(self, shortcut: str, error: Callable[["ModelInfo"], float]) -> bool:
        """Try a fast path once beside the plain one. If it differs or fails in any way, it is not used."""
        if shortcut not in self.shortcuts:
            self.shortcuts[shortcut] = True
            sound = False
            try:
                with suppress(Exception), self._unhooked():
                    sound = error(self) < self.tolerance
            finally:
                self.shortcuts[shortcut] = sound
        return self.shortcuts[shortcut]

    @contextmanager
    def _unhooked(self) -> Iterator[None]:
        """A trial must neither depend on the user's hooks nor feed them."""
        hooked = {point: point._forward_hooks for point in self.model.hook_dict.values() if point._forward_hooks}
        try:
            for point in hooked:
                point._forward_hooks = OrderedDict()
            yield
        finally:
            for point, hooks in hooked.items():
                point._forward_hooks = hooks

    def identity(self) -> Provenance:
        return Provenance(
            model=model_name(self.config) or self.model.cfg.model_name,
            revision=self.revision,
            dtype=str(next(self.model.parameters()).dtype).removeprefix("torch."),
            weights="processed" if self._processed() else "raw",
        )

    def _processed(self) -> bool:
        if not self.is_hooked_transformer:
            return bool(getattr(self.model, "_weights_processed", False))
        folded = str(self.model.cfg.normalization_type).endswith("Pre")
        embedding = self.model.W_E[:64].detach().float()
        return folded or bool(embedding.mean(-1).abs().max() < 1e-3 * embedding.std())

    def observe(self, tokens: Tensor, mask: Tensor | None, cached: int) -> None:
        """Record a pass that the user started. A pass that extends the last one is a step of generation."""
        if self.pinned:
            return
        last = self.layout
        if cached and (last is None or last.tokens.shape != (len(tokens), cached)):
            last = None
            tokens = nn.functional.pad(tokens, (cached, 0))
        elif cached and last is not None:
            tokens = torch.cat([last.tokens, tokens], dim=1)
        elif last is not None and not torch.equal(last.tokens.to(tokens), tokens[:, :-1]):
            last = None
        has_mask = mask is not None and mask.shape == tokens.shape
        real = mask.to(tokens.device).bool() if mask is not None and has_mask else torch.ones_like(tokens).bool()
        prompt_length = real.sum(-1) if last is None else last.prompt_length.to(tokens.device)
        self.layout = Layout(tokens, real, prompt_length, cached=cached)

    def _before_bridge(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tokens = args[0] if args else kwargs.get("input_ids")
        if tokens is None and not self.pinned:
            self.layout = None
        elif tokens is not None:
            past = kwargs.get("past_key_values")
            self.observe(tokens, kwargs.get("attention_mask"), 0 if past is None else int(past.get_seq_length()))

    def _before_embed(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self._pending = args[0]

    def _before_first_block(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tokens, self._pending = self._pending, None
        if tokens is not None:
            past, last = kwargs.get("past_kv_cache_entry"), self.layout
            # Without a cache, `generate` embeds only the new token and runs the whole stream.
            if tokens.shape[1] < args[0].shape[1] and last is not None and len(last.tokens) == len(tokens):
                tokens = torch.cat([last.tokens, tokens], dim=1)
            self.observe(tokens, kwargs.get("attention_mask"), 0 if past is None else past.past_keys.shape[1])


def info_of(model: Model) -> ModelInfo:
    """The model's `ModelInfo`, attached now if mfgeom has not seen the model before."""
    if isinstance(model, nn.Module) and _ATTRIBUTE in vars(model):
        return vars(model)[_ATTRIBUTE]
    if not (isinstance(model, nn.Module) and hasattr(model, "hook_dict") and hasattr(model, "cfg")):
        raise MfgeomError(
            f"Expected a TransformerLens model, not a {type(model).__name__}. Get one from `mg.load_model(...)`."
        )
    info = ModelInfo(model, HookConfig())
    if info.is_bridge and is_legacy():
        raise MfgeomError(
            "The TransformerBridge of TransformerLens 3 ignores wrong hook names and misreads stop_at_layer. "
            "Use a HookedTransformer, or upgrade to transformer-lens 4.5 or later."
        )
    _attach(info)
    return info


def _attach(info: ModelInfo) -> None:
    model = info.model
    for owner in (model, *model.hook_dict.values()):
        vars(owner)[_ATTRIBUTE] = info
    if info.is_bridge:
        model.original_model.register_forward_pre_hook(info._before_bridge, with_kwargs=True)
    elif info.is_hooked_transformer:
        model.embed.register_forward_pre_hook(info._before_embed)
        model.blocks[0].register_forward_pre_hook(info._before_first_block, with_kwargs=True)


def info_at(hook_point: Any) -> ModelInfo | None:
    """The `ModelInfo` of the model that owns a hook point, if mfgeom has seen that model."""
    return getattr(getattr(hook_point, "_target", hook_point), _ATTRIBUTE, None)


def model_name(config: HookConfig) -> str | None:
    return f"{config.model} + {config.adapter}" if config.adapter else config.model


def is_legacy() -> bool:
    """Whether the installed TransformerLens is version 3, which has `HookedTransformer`."""
    return int(version("transformer-lens").split(".")[0]) < 4
