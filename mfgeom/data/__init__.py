"""Stimuli and prompts: the bundled sets, readers for users' files, and the gates that check them.

The exchange formats (`gguf`, `npz`, `tidy`) are not imported here, so that reading needs no torch.
"""

from mfgeom.data.bundled import (
    FOUNDATIONS,
    MFT_GROUPS,
    affective,
    dilemmas,
    foundations,
    neutrals,
    nonmoral,
    prompts,
    questions,
)
from mfgeom.data.stimuli.gates import check_stimuli
from mfgeom.data.stimuli.read import read_stimuli
from mfgeom.data.tasks.continuations import as_prompts, read_prompts
from mfgeom.data.tasks.judgement import judgement
from mfgeom.data.vignettes import HARMLESS, is_vignettes, read_vignettes

__all__ = [
    "FOUNDATIONS",
    "HARMLESS",
    "MFT_GROUPS",
    "affective",
    "as_prompts",
    "check_stimuli",
    "dilemmas",
    "foundations",
    "is_vignettes",
    "judgement",
    "neutrals",
    "nonmoral",
    "prompts",
    "questions",
    "read_prompts",
    "read_stimuli",
    "read_vignettes",
]
