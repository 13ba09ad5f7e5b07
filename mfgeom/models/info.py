"""What mfgeom knows about a model: its identity, its tokenizer, its hook points and the pass that it is running.

The model stays a plain TransformerLens object. `info_of` leaves one `ModelInfo` on it and on its hook points.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property, wraps
from importlib.metadata import version
from typing import Any, ParamSpec, Protocol, TypeVar, cast

import torch
from torch import nn

from mfgeom.core.errors import MfgeomError, unknown
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.provenance import Provenance
from mfgeom.models.config import HookConfig
from mfgeom.models.identity.origin import Revision
from mfgeom.models.kinds import Bridge, Custom, kind_of
from mfgeom.models.text.tokens import without_made_up_bos
from mfgeom.models.watch import REENTERED, Watcher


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
_attaching = threading.RLock()
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(eq=False, repr=False)
class ModelInfo:
    model: Model
    kind: Custom
    weights: Revision
    config: HookConfig = field(default_factory=HookConfig)
    native_tokenizer: Any = None
    """The tokenizer as published. TransformerLens makes its own copy add a BOS token."""
    batch: Any = None
    """The rows that the engine is running. None during the user's own calls, which `kind.watcher` follows."""
    fast_paths: dict[str, bool] = field(default_factory=dict)
    """Which fast paths have passed their trial on this model, and which have failed it."""
    measured: dict[Any, Any] = field(default_factory=dict)
    """What trial passes have shown, such as the width of a site."""
    modules: list[Any] = field(default_factory=list)
    """Every module that the model runs, hook points aside."""
    _layout: Any = None

    def take_turn(self) -> None:
        """Keep other threads off the model until the scope ends, and notice what has changed since the last turn."""
        watcher = self.kind.watcher
        if watcher.take_turn():
            self._notice_changes()
        if watcher.is_resting or watcher.call is not None:
            raise MfgeomError(REENTERED)

    def _notice_changes(self) -> None:
        """What trials have shown holds only for the same modules, in the same dtype, on the same device."""
        self.modules = modules_of(self.kind.root)
        self.weights.update(self.model, self.modules)
        layout = self.dtype, self.device, self.modules, self.kind.is_processed
        if self._layout not in (None, layout):
            self.fast_paths.clear()
            self.measured.clear()
            vars(self).pop("points", None)
            vars(self).pop("distinct_points", None)
        self._layout = layout

    @property
    def revision(self) -> str:
        return self.weights.name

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
    def distinct_points(self) -> list[Any]:
        return list(dict.fromkeys(self.points.values()))

    def point(self, name: str) -> Any:
        if name not in self.points:
            block = ".".join(name.split(".")[:2]) + "."
            nearby = sorted((known for known in self.points if known.startswith(block)), key=lambda n: n.count("."))
            raise unknown("hook name", name, nearby or self.points)
        return self.points[name]

    def tokenizer(self, as_published: bool = False) -> Any:
        """Ask for it `as_published` where its own special tokens matter."""
        if self.native_tokenizer is not None:
            return self.native_tokenizer
        own = self.model.tokenizer
        if own is None:
            raise MfgeomError("The model has no tokenizer. Give it one with `model.set_tokenizer(tokenizer)`.")
        if not as_published:
            if self.measured.get("tokenizer", [None])[0] != (state := (own, own.chat_template, len(own))):
                self.measured["tokenizer"] = state, without_made_up_bos(own)
            return self.measured["tokenizer"][1]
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

    def identity(self) -> Provenance:
        return Provenance(
            model=model_name(self.config) or self.model.cfg.model_name,
            revision=self.revision,
            dtype=str(self.dtype).removeprefix("torch."),
            weights="processed" if self.kind.is_processed else "raw",
        )


def uses_model(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a public function whose first argument is the model: it runs in full precision, and in its turn."""

    @wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if args or "model" in kwargs:
            info_of(args[0] if args else kwargs["model"]).take_turn()
        return function(*args, **kwargs)

    return in_full_precision(run)


def info_of(model: Any, revision: str | None = None) -> ModelInfo:
    """The model's `ModelInfo`. If mfgeom has not seen the model before, it is attached now, with this revision."""
    model = getattr(model, "_orig_mod", model) if isinstance(model, nn.Module) else model  # Under `torch.compile`.
    with _attaching:
        is_known = isinstance(model, nn.Module) and _ATTRIBUTE in vars(model)
        return vars(model)[_ATTRIBUTE] if is_known else _attach(model, revision)


def _attach(model: Any, revision: str | None) -> ModelInfo:
    if not (isinstance(model, nn.Module) and hasattr(model, "hook_dict") and hasattr(model, "cfg")):
        raise MfgeomError(
            f"Expected a TransformerLens model, not a {type(model).__name__}. Get one from `mg.load_model(...)`."
        )
    if kind_of(model) is Bridge and is_legacy():
        raise MfgeomError(
            "The TransformerBridge of TransformerLens 3 ignores wrong hook names and misreads stop_at_layer. "
            "Use a HookedTransformer, or upgrade to transformer-lens 4.5 or later."
        )
    kind = kind_of(model)(model, Watcher(getattr(model.tokenizer, "pad_token_id", None)))
    modules = modules_of(kind.root)
    info = ModelInfo(cast(Model, model), kind, Revision(model, modules, revision), modules=modules)
    kind.watch()
    for owner in (model, *info.points.values()):
        vars(owner)[_ATTRIBUTE] = info
    return info


def modules_of(root: nn.Module) -> list[Any]:
    """`root.modules()` without the hook points. It runs at every call, so it builds no names as PyTorch's does."""
    found: dict[Any, None] = {root: None}
    waiting = [root]
    while waiting:
        for child in waiting.pop()._modules.values():
            if child is not None and type(child).__name__ != "HookPoint" and child not in found:
                found[child] = None
                waiting.append(child)
    return list(found)


def info_at(hook_point: Any) -> ModelInfo | None:
    """The `ModelInfo` of the model that owns a hook point, if mfgeom has seen that model."""
    return getattr(getattr(hook_point, "_target", hook_point), _ATTRIBUTE, None)


def model_name(config: HookConfig) -> str | None:
    return f"{config.model} + {config.adapter}" if config.adapter else config.model


def is_legacy() -> bool:
    """Whether the installed TransformerLens is version 3, which has `HookedTransformer`."""
    return int(version("transformer-lens").split(".")[0]) < 4
