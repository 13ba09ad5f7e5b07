"""The protocol: every choice in which the defaults depart from the first paper. docs/methods.md gives the reasons."""

from dataclasses import dataclass
from typing import Literal

# The choices that several packages offer. At run time, `require_choice(kind, value, get_args(Choice))` checks one.
DoseScale = Literal["relative", "fitted", "raw"]
NoiseScale = Literal["raw", "rms"]
AblationTarget = Literal["zero", "mean"]
EditName = Literal["add", "ablate"]
TermName = Literal["specificity", "contrast", "on_target", "off_target"]


@dataclass(frozen=True)
class Protocol:
    start_token: str
    clip: float
    """The most that a pooled token's norm may be, as a multiple of its text's median. 0 for no limit."""
    pools_special_tokens: bool
    first_token_only: bool
    """Whether a continuation is scored by its first token, tokenized alone."""
    ablate_to: AblationTarget
    probe_seed: int | None
    absolute_cosines: bool
    ward_on_cosines: bool
    fragility_on_grid: bool
    dose_scale: DoseScale
    doses: tuple[float, ...]
    """For `mfgeom run`. Controls are most of the cost, so they run at the first dose only."""


PROTOCOLS = {
    "default": Protocol(
        start_token="one",
        clip=2.0,
        pools_special_tokens=False,
        first_token_only=False,
        ablate_to="mean",
        probe_seed=None,
        absolute_cosines=False,
        ward_on_cosines=False,
        fragility_on_grid=False,
        dose_scale="relative",
        doses=(0.1, 0.05, 0.2, 0.4),
    ),
    "paper": Protocol(
        start_token="tokenizer",
        clip=0.0,
        pools_special_tokens=True,
        first_token_only=True,
        ablate_to="zero",
        probe_seed=42,
        absolute_cosines=True,
        ward_on_cosines=True,
        fragility_on_grid=True,
        dose_scale="raw",
        doses=(5.0, 1.0, 2.0, 10.0, 20.0),
    ),
}
