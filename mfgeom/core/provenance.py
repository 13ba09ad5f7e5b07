"""Where a tensor came from. It travels with activations and directions into every result."""

import re
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib.metadata import version
from pathlib import PurePath, PureWindowsPath
from typing import Any

from mfgeom.core.errors import MfgeomError
from mfgeom.core.sites import HOOK_NAME, real_site


@cache
def versions() -> str:
    packages = ("mfgeom", "transformer-lens", "transformers", "torch")
    return ", ".join(f"{name} {version(name)}" for name in packages)


def public_name(model: str) -> str:
    """A hub id as it is, and a local folder without the path to it. The same for each part of `base + adapter`.

    >>> public_name("/home/me/tuned + someone/adapter")
    'tuned + someone/adapter'
    """
    # A Windows path understands both kinds of slash.
    names = [
        part if re.fullmatch(r"\w[\w.-]*/[\w.-]+", part) else PureWindowsPath(part).name for part in model.split(" + ")
    ]
    return " + ".join(names) or model


@dataclass(frozen=True)
class Provenance:
    """A field is None when it is unknown, as for tensors made by hand. Unknown fields are never checked."""

    model: str | None = None
    """A hub id, or only the name of a local folder."""
    revision: str | None = None
    """The hub commit, or a hash of a local folder's contents."""
    dtype: str | None = None
    weights: str | None = None
    """`raw`, or `processed` when TransformerLens has folded or centred them."""
    site: str | None = None
    hook_name: str | None = None
    pooling: str | None = None
    skip_tokens: int | None = None
    start_token: str | None = None
    chat_template: str | None = None
    protocol: str | None = None
    data_hash: str | None = None
    estimator: str | None = None
    versions: str = field(default_factory=versions)
    positions: str | None = None
    """The tokens that were read, where they were not the default ones."""
    clip: float | None = None
    """0 for the plain mean."""
    system: str | None = None
    template_options: str | None = None

    def __post_init__(self) -> None:
        if self.model:
            object.__setattr__(self, "model", public_name(str(self.model)))

    def attrs(self) -> dict[str, Any]:
        """The known fields, as xarray attributes."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def require_same_weights(self, other: "Provenance") -> None:
        if self.weights and other.weights and self.weights != other.weights:
            raise MfgeomError(
                f"One side comes from a model with {self.weights} weights and the other from one with "
                f"{other.weights} weights. TransformerLens's weight processing changes the residual stream, "
                "so the two cannot be mixed. Capture both from a model loaded the same way."
            )

    @property
    def real_site(self) -> str | None:
        """Version 1 files record a site that their `hook_name` may overrule."""
        return self.site and real_site(self.site, self.hook_name or HOOK_NAME)

    def require_same_pooling(self, other: "Provenance") -> None:
        """Single tokens may be read along any directions."""
        poolings = {self.pooling, other.pooling}
        if poolings == {"mean", "last"}:
            raise MfgeomError(
                f"These directions were fitted with {self.pooling} pooling, and the activations have {other.pooling} "
                "pooling. Use one for both, or call `dirs.transferable()` if the transfer is intended."
            )

    def require_same_site(self, other: "Provenance") -> None:
        if self.site and other.site and self.real_site != other.real_site:
            raise MfgeomError(
                f"These directions were fitted at the site {self.real_site}, not {other.real_site}. "
                "Use one site for both, or call `dirs.transferable()` if the transfer is intended."
            )

    def require_same_model(self, other: "Provenance") -> None:
        """Revisions decide when both are known, since a folder can move. Otherwise names do."""
        self.require_same_weights(other)
        if not (self.model and other.model):
            return
        if self.revision and other.revision:
            same = self.revision == other.revision
        else:
            same = PurePath(self.model).name.casefold() == PurePath(other.model).name.casefold()
        if not same:
            raise MfgeomError(
                f"These directions were made for another model: {self.describe()}, not {other.describe()}. "
                "Fit them on this model, or call `dirs.transferable()` if the transfer is intended."
            )

    def describe(self) -> str:
        revision = f" (revision {self.revision[:10]})" if self.revision else ""
        return f"{self.model or 'an unknown model'}{revision}"
