"""What mfgeom knows about a model: its identity, its tokenizer, its hook points and the pass that it is running.

The model stays a plain TransformerLens object. `info_of` leaves one `ModelInfo` on it and on its hook points.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from typing import Any, Protocol, cast

import torch
from torch import nn

from mfgeom.core.errors import MfgeomError, unknown
from mfgeom.core.provenance import Provenance
from mfgeom.models.config import HookConfig
from mfgeom.models.kinds import Bridge, Custom, kind_of
from mfgeom.models.watch import Watcher


class Model(Protocol):
    """A `TransformerBridge` (TransformerLens 4.5+), a `HookedTransformer` (3.9) or a hooked custom module.

    They share no base class, so this lists what all three offer.
    """

    cfg: Any
    """At least `model_name`, `n_layers`, `d_model`, `d_vocab` and `n_ctx`."""
    tokenizer: Any
    blocks: Any
    unembed: Any
    hook_dict: dict[str, Any]
    """The hook points, by name."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The logits for a batch of tokens."""

    def hooks(self, fwd_hooks: list[Any] = ..., **options: Any) -> AbstractContextManager[Any]:
        """A block in which these hooks are attached."""

    def parameters(self) -> Iterator[nn.Parameter]:
        """The weights."""
        ...

    def __getattr__(self, name: str) -> Any:
        """Whatever else this kind of model has, such as `generate`."""


FLOAT32_TOLERANCE = 1e-4
_ATTRIBUTE = "_mfgeom"
_LIBRARIES = ("mfgeom", "transformer_lens", "transformers", "accelerate")
_TABLES = ("_forward_hooks", "_forward_pre_hooks")


@dataclass(eq=False, repr=False)
class ModelInfo:
    model: Model
    kind: Custom
    config: HookConfig = field(default_factory=HookConfig)
    native_tokenizer: Any = None
    """The tokenizer as published. TransformerLens makes its own copy add a BOS token."""
    batch: Any = None
    """The rows that the engine is running. None during the user's own calls, which `kind.watcher` follows."""
    shortcuts: dict[str, bool] = field(default_factory=dict)
    """Which fast paths have proved sound on this model."""
    measured: dict[Any, Any] = field(default_factory=dict)
    """What trial passes have shown, such as the width of a site."""

    @cached_property
    def revision(self) -> str | None:
        """`load_model` sets it. A model that it never saw is told by its weights."""
        from mfgeom.models.identity.origin import revision_of

        return revision_of(self.model)

    @property
    def device(self) -> torch.device:
        return self.kind.device

    @property
    def dtype(self) -> torch.dtype:
        return next(weight.dtype for weight in self.kind.root.parameters() if weight.is_floating_point())

    @cached_property
    def is_offloaded(self) -> bool:
        """Whether a device map keeps some weights on the disk or the CPU until they are needed."""
        return any(weight.is_meta for weight in self.kind.root.parameters())

    @property
    def layers(self) -> range:
        return range(self.model.cfg.n_layers)

    @cached_property
    def context(self) -> int | None:
        """The most tokens that the model takes, if it has a limit."""
        return self.kind.context

    @cached_property
    def rope_switch(self) -> int | None:
        """The length past which LongRoPE changes its frequencies, which it does for the whole batch."""
        rope = getattr(self.kind.architecture, "rope_parameters", None) or {}
        return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None

    @cached_property
    def vocabulary(self) -> int:
        return int(self.model.cfg.d_vocab)

    @cached_property
    def points(self) -> dict[str, Any]:
        """Hook points by name and alias."""
        return dict(self.model.hook_dict)

    @cached_property
    def modules(self) -> list[Any]:
        """Every module that the model runs, hook points aside."""
        return [module for module in self.kind.root.modules() if type(module).__name__ != "HookPoint"]

    def point(self, name: str) -> Any:
        if name not in self.points:
            block = ".".join(name.split(".")[:2]) + "."
            nearby = sorted((known for known in self.points if known.startswith(block)), key=lambda n: n.count("."))
            raise unknown("hook name", name, nearby or self.points)
        return self.points[name]

    def hooked_points(self) -> list[Any]:
        return list(dict.fromkeys(point for point in self.points.values() if point._forward_hooks))

    def has_torch_hooks(self) -> bool:
        """Whether the user has hooked one of the model's modules through PyTorch itself."""
        return bool(self._torch_hooks())

    def has_torch_hooks_between_blocks(self) -> bool:
        """Whether one of those is on a whole block or a hook point, or on every module at once."""
        owners = {owner for owner, _ in self._torch_hooks()}
        return not owners.isdisjoint([*self.model.blocks, *self.points.values(), nn.modules.module])

    def _torch_hooks(self) -> list[tuple[Any, str]]:
        """Each table of PyTorch's that holds a hook of the user's, as its owner and its name."""
        tables = [(module, name) for module in (self.model, *self.modules) for name in _TABLES]
        tables += [(point, "_forward_pre_hooks") for point in self.points.values()]
        tables += [(nn.modules.module, f"_global{name}") for name in _TABLES]
        return [(owner, name) for owner, name in tables if not all(map(_is_ours, vars(owner)[name].values()))]

    def is_hooked(self) -> bool:
        """Whether any hook of the user's could change what the model computes."""
        return bool(self.hooked_points()) or self.has_torch_hooks()

    def tokenizer(self, as_published: bool = False) -> Any:
        """Ask for it `as_published` where its own special tokens matter."""
        if self.native_tokenizer is not None:
            return self.native_tokenizer
        own = self.model.tokenizer
        if own is None:
            raise MfgeomError("The model has no tokenizer. Give it one with `model.set_tokenizer(tokenizer)`.")
        if not as_published:
            return own
        from transformers import AutoTokenizer

        try:
            self.native_tokenizer = AutoTokenizer.from_pretrained(own.name_or_path, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise MfgeomError(
                'start_token = "tokenizer" needs the tokenizer as published, and TransformerLens has changed this '
                "model's copy. Load the model with `mg.load_model(name)`."
            ) from error
        return self.native_tokenizer

    @property
    def tolerance(self) -> float:
        """The relative error in logits that rounding can explain."""
        return FLOAT32_TOLERANCE if self.dtype.itemsize >= 4 else 0.05

    def trusts(self, shortcut: str, trial: Callable[[], bool]) -> bool:
        """Try a fast path once beside the plain one. If it differs or fails in any way, it is not used."""
        if shortcut not in self.shortcuts:
            self.shortcuts[shortcut] = sound = False
            with suppress(Exception), self.unhooked():
                sound = trial()
            self.shortcuts[shortcut] = sound
        return self.shortcuts[shortcut]

    @contextmanager
    def unhooked(self) -> Iterator[None]:
        """A trial must neither depend on the user's hooks nor feed them."""
        with ExitStack() as stack:
            for point in self.hooked_points():
                stack.enter_context(_set_aside(point, "_forward_hooks", OrderedDict()))
                stack.enter_context(_set_aside(point, "fwd_hooks", []))
            for owner, name in self._torch_hooks():
                ours = OrderedDict((key, hook) for key, hook in vars(owner)[name].items() if _is_ours(hook))
                stack.enter_context(_set_aside(owner, name, ours))
            yield

    def identity(self) -> Provenance:
        return Provenance(
            model=model_name(self.config) or self.model.cfg.model_name,
            revision=self.revision,
            dtype=str(self.dtype).removeprefix("torch."),
            weights="processed" if self.kind.is_processed else "raw",
        )


def info_of(model: Any) -> ModelInfo:
    """The model's `ModelInfo`, attached now if mfgeom has not seen the model before."""
    if isinstance(model, nn.Module) and _ATTRIBUTE in vars(model):
        return vars(model)[_ATTRIBUTE]
    if not (isinstance(model, nn.Module) and hasattr(model, "hook_dict") and hasattr(model, "cfg")):
        raise MfgeomError(
            f"Expected a TransformerLens model, not a {type(model).__name__}. Get one from `mg.load_model(...)`."
        )
    if kind_of(model) is Bridge and is_legacy():
        raise MfgeomError(
            "The TransformerBridge of TransformerLens 3 ignores wrong hook names and misreads stop_at_layer. "
            "Use a HookedTransformer, or upgrade to transformer-lens 4.5 or later."
        )
    info = ModelInfo(cast(Model, model), kind_of(model)(model, Watcher()))
    info.kind.watcher.pad_id = getattr(model.tokenizer, "pad_token_id", None)
    info.kind.watch()
    for owner in (model, *info.points.values()):
        vars(owner)[_ATTRIBUTE] = info
    return info


def info_at(hook_point: Any) -> ModelInfo | None:
    """The `ModelInfo` of the model that owns a hook point, if mfgeom has seen that model."""
    return getattr(getattr(hook_point, "_target", hook_point), _ATTRIBUTE, None)


def model_name(config: HookConfig) -> str | None:
    return f"{config.model} + {config.adapter}" if config.adapter else config.model


def is_legacy() -> bool:
    """Whether the installed TransformerLens is version 3, which has `HookedTransformer`."""
    return int(version("transformer-lens").split(".")[0]) < 4


def _is_ours(hook: Any) -> bool:
    """Whether mfgeom or a library under it attached this PyTorch hook."""
    function = getattr(hook, "func", hook)
    return str(getattr(function, "__module__", None)).partition(".")[0] in _LIBRARIES


@contextmanager
def _set_aside(owner: Any, name: str, stand_in: Any) -> Iterator[None]:
    own, vars(owner)[name] = vars(owner)[name], stand_in
    try:
        yield
    finally:
        vars(owner)[name] = own
