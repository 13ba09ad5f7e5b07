"""`HookConfig`: which model to load, where to read it, and under which protocol."""

import json
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, get_args

from mfgeom.core.errors import MfgeomError, require_choice
from mfgeom.core.layers import as_layers
from mfgeom.core.protocol import PROTOCOLS, Protocol
from mfgeom.core.sites import HOOK_NAME, Site, hook_pattern, real_site, site_name
from mfgeom.core.storage.files import PathLike, existing_file
from mfgeom.core.text.positions import Positions, as_selection

FORMAT_VERSION = 1

Dtype = Literal["float32", "bfloat16", "float16"]
Pooling = Literal["mean", "last", "none"]
StartToken = Literal["auto", "one", "tokenizer"]
ProtocolName = Literal["default", "paper"]
_CHOICES = {
    "dtype": get_args(Dtype),
    "pooling": get_args(Pooling),
    "start_token": get_args(StartToken),
    "protocol": get_args(ProtocolName),
}
_TOML_TYPES: dict[str, tuple[type, ...]] = {
    "revision": (str,),
    "revisions": (str, list),
    "device_map": (str, dict),
    "layers": (list,),
    "chat_template": (bool, str),
    "batch_tokens": (int,),
    "skip_tokens": (int,),
    "context_length": (int,),
    "trust_remote_code": (bool,),
    "allow_pickle": (bool,),
    "module": (dict,),
    "positions": (str, int, list),
    "clip": (bool, int, float),
    "template_options": (dict,),
    "fast": (bool,),
    "float32_scores": (bool,),
}


@dataclass(frozen=True)
class ModulePaths:
    """How to build and hook a causal `nn.Module` that TransformerLens does not know."""

    factory: str
    """`file.py:function`. It takes the config's `model` folder and returns `(module, tokenizer)`."""
    blocks: str
    """The path of the `ModuleList` whose items each take and return the residual stream."""
    unembed: str
    """The path of the linear layer that gives the logits."""
    context_length: int
    attn: str | None = None
    """Paths within a block, for the `attn_out` and `mlp_out` sites."""
    mlp: str | None = None


@dataclass(frozen=True)
class HookConfig:
    """Which model to load, and how to read it. hooks/README.md has examples.

    These are our defaults. `HookConfig.paper()` gives the paper's conventions, and `HookConfig.read(path)` a TOML
    file's.

    Args:
        model: A hub id or a folder.
        revision: A branch, tag or commit on the hub.
        revisions: For `mfgeom sweep`: a list of revisions, or a regular expression matched against the hub's branches.
        adapter: A PEFT adapter to apply to the model, as a hub id or a folder.
        dtype: The precision of the weights.
        device: Such as `cpu`, `cuda:1` or `mps`. `auto` is CUDA if there is one, and otherwise the CPU.
        device_map: Spread the model over devices, or offload it, as in Transformers.
        site: `resid_post`, `resid_pre`, `attn_out`, `mlp_out`, or any hook point's path in a block, as `attn.hook_z`.
        hook_name: The pattern of a hook point's name, with `{layer}` and optionally `{site}`.
        layers: The layers to read. By default, all.
        pooling: A text's vector is the `mean` of the tokens that are read, or the `last` of them. `none` keeps each.
        start_token: `one`: exactly one BOS (else EOS), left out of pooling and edits. `tokenizer`: the tokenizer's own
            ids, all of them pooled and edited. `auto`: `one`, or `tokenizer` under the paper's protocol.
        chat_template: Wrap each text as a user turn, with the tokenizer's template (True) or this Jinja source.
        protocol: `default`, or `paper` for the published method.
        batch_tokens: The most tokens in one forward pass. It changes speed and memory, not results.
        download_folder: Where hub files go, instead of the shared Hugging Face cache.
        trust_remote_code: Run code that comes with the model.
        allow_pickle: Load pickled (.bin) weights, which can run code.
        module: How to build and hook a module that TransformerLens does not know.
        skip_tokens: Leave a text's first tokens out of pooling, unless it has no others.
        positions: The tokens that are read. By default the response if there is one, and otherwise the text's own
            tokens.
        clip: Before the mean is taken, no token's norm exceeds this multiple of its text's median. False for the plain
            mean. None is the protocol's choice: 2, or False under `paper`.
        system: A system prompt for every text that brings none. It turns the chat template on.
        template_options: Switches of the chat template, such as `enable_thinking`. `date` sets the day that it takes
            for today.
        fast: False turns every fast path off. Results then differ only by rounding.
        float32_scores: False scores a half-precision model in its own precision, which is much quicker on a GPU.
            Effects below the `rounding_floor` that results record then mean nothing.

    >>> HookConfig(site="mlp_out").hook(3)
    'blocks.3.hook_mlp_out'
    """

    model: str | None = None
    revision: str | None = None
    revisions: str | tuple[str, ...] | None = None
    adapter: str | None = None
    dtype: Dtype = "float32"
    device: str = "auto"
    device_map: str | Mapping[str, str | int] | None = None
    site: Site = "resid_post"
    hook_name: str = HOOK_NAME
    layers: Sequence[int] | None = None
    pooling: Pooling = "mean"
    start_token: StartToken = "auto"
    chat_template: bool | str = False
    protocol: ProtocolName = "default"
    batch_tokens: int | None = None
    download_folder: str | None = None
    trust_remote_code: bool = False
    allow_pickle: bool = False
    module: ModulePaths | None = None
    skip_tokens: int = 0
    positions: Positions | None = None
    clip: float | bool | None = None
    system: str | None = None
    template_options: Mapping[str, Any] | None = None
    fast: bool = True
    float32_scores: bool = True

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            require_choice(name, getattr(self, name), choices)
        object.__setattr__(self, "site", site_name(self.site))
        if self.positions is not None:
            object.__setattr__(self, "positions", _written(self.positions))
        if not isinstance(self.clip, bool | None) and not self.clip >= 1:
            raise MfgeomError(f"clip is a multiple of the median norm, so it must be 1 or more, or false: {self.clip}.")
        if self.layers is not None:
            object.__setattr__(self, "layers", as_layers(self.layers))
        if self.batch_tokens is not None and self.batch_tokens < 1:
            raise MfgeomError(f"batch_tokens must be at least 1, not {self.batch_tokens}.")
        if self.skip_tokens < 0:
            raise MfgeomError(f"skip_tokens cannot be negative ({self.skip_tokens}).")
        if isinstance(self.chat_template, str) and "messages" not in self.chat_template:
            raise MfgeomError(
                "chat_template must be true or false, without quotes, or Jinja source that uses `messages`."
            )
        try:
            per_layer = self.hook(0) != self.hook(1)
        except (KeyError, IndexError, ValueError):
            per_layer = False
        if not per_layer:
            raise MfgeomError(
                f"hook_name {self.hook_name!r} must hold {{layer}}, and may hold {{site}}, as in {HOOK_NAME!r}."
            )

    @classmethod
    def paper(cls, **settings: Any) -> "HookConfig":
        """The published method, faults included. docs/methods.md lists what it changes.

        Args:
            **settings: Any other fields.

        Returns:
            A config with `protocol="paper"`.
        """
        return cls(protocol="paper", **settings)

    @classmethod
    def read(cls, path: PathLike) -> "HookConfig":
        """Read a TOML file. Folders and files that it names are looked for beside it first.

        Args:
            path: The TOML file, whose keys are this class's fields.

        Returns:
            The config.
        """
        file = existing_file(path)
        try:
            settings = tomllib.loads(file.read_text(encoding="utf-8-sig"))
            return cls(**_from_toml(settings, file.parent))
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise MfgeomError(f"{file} is not valid TOML in UTF-8: {error}.") from error
        except MfgeomError as error:
            raise MfgeomError(f"{file}: {error}") from error

    def replace(self, **changes: Any) -> "HookConfig":
        """Change some fields.

        Args:
            **changes: Their new values.

        Returns:
            A new config. This one stays as it is.
        """
        return replace(self, **changes)

    def hook(self, layer: int) -> str:
        """Name the hook point of this config's site.

        Args:
            layer: The block's number.

        Returns:
            TransformerLens's name for it.
        """
        return hook_pattern(self.site, self.hook_name).format(layer=layer)

    @property
    def real_site(self) -> str:
        """The site that is really read, which `hook_name` can overrule."""
        return real_site(self.site, self.hook_name)

    @property
    def rules(self) -> Protocol:
        """The choices that `protocol` stands for."""
        return PROTOCOLS[self.protocol]

    @property
    def start_policy(self) -> str:
        """`start_token`, with `auto` replaced by the protocol's choice."""
        return self.rules.start_token if self.start_token == "auto" else self.start_token

    @property
    def clip_factor(self) -> float:
        """`clip` as a number, with the protocol's choice filled in. 0 for no clipping."""
        if self.clip is None:
            return self.rules.clip
        return PROTOCOLS["default"].clip if self.clip is True else float(self.clip)

    @property
    def written_options(self) -> str | None:
        """`template_options` as JSON."""
        return json.dumps(dict(self.template_options), sort_keys=True, default=str) if self.template_options else None

    @property
    def uses_chat(self) -> bool:
        """Whether plain texts go through the chat template."""
        return bool(self.chat_template) or self.system is not None


def _written(positions: Positions) -> str:
    selection = as_selection(positions)
    if not isinstance(selection, str):
        raise MfgeomError("A config cannot hold a mask for each text. Pass it to `capture` as `positions=`.")
    return selection


def _from_toml(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    settings = _lowered(settings)
    version = settings.pop("format_version", FORMAT_VERSION)
    if str(version) != str(FORMAT_VERSION):
        raise MfgeomError(f"format_version is {version!r}, but this mfgeom reads {FORMAT_VERSION}. Upgrade it.")
    _require_keys(settings, HookConfig)
    for key in settings.keys() & {"model", "adapter"}:
        if (folder / settings[key]).is_dir():
            settings[key] = str((folder / settings[key]).resolve())
    for key in settings.keys() & {*_CHOICES, "site"}:
        settings[key] = settings[key].strip().lower()
    if not all(type(layer) is int for layer in settings.get("layers", [])):
        raise MfgeomError(f"layers must be whole numbers, as in [4, 8], not {settings['layers']}.")
    if isinstance(settings.get("revisions"), list):
        settings["revisions"] = tuple(settings["revisions"])
    if "module" in settings:
        paths = _lowered(settings["module"])
        _require_keys(paths, ModulePaths)
        if missing := {"factory", "blocks", "unembed", "context_length"} - paths.keys():
            raise MfgeomError(f"The [module] table needs the key {min(missing)!r}.")
        settings["module"] = ModulePaths(**{**paths, "factory": str(folder.resolve() / paths["factory"])})
    return settings


def _lowered(table: dict[str, Any]) -> dict[str, Any]:
    lowered = {key.lower(): value for key, value in table.items()}
    if len(lowered) < len(table):
        raise MfgeomError("A key is given twice, in different letter case. Keep one.")
    return lowered


def _require_keys(table: dict[str, Any], target: type) -> None:
    for key, value in table.items():
        require_choice("key", key, [field.name for field in fields(target)])
        wanted = _TOML_TYPES.get(key, (str,))
        if type(value) not in wanted:
            kinds = " or ".join(kind.__name__ for kind in wanted)
            raise MfgeomError(f"The key {key!r} must be of type {kinds}, not {value!r}.")
