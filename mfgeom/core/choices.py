"""Choices that several packages offer. At run time, check one with `require_choice(kind, value, get_args(Choice))`."""

from typing import Literal

DoseScale = Literal["relative", "fitted", "raw"]
NoiseScale = Literal["raw", "rms"]
AblationTarget = Literal["zero", "mean"]
EditName = Literal["add", "ablate"]
TermName = Literal["specificity", "contrast", "on_target", "off_target"]
