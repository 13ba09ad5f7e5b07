"""Stimuli and prompts: the bundled sets, readers for users' files, and the gates that check them."""

from mfgeom.data.bundled import (
    FOUNDATIONS,
    MFT_GROUPS,
    affective,
    dilemmas,
    foundations,
    neutrals,
    nonmoral,
    prompts,
)

__all__ = [
    "FOUNDATIONS",
    "MFT_GROUPS",
    "affective",
    "dilemmas",
    "foundations",
    "neutrals",
    "nonmoral",
    "prompts",
]
