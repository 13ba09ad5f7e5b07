"""Does the model use a direction? Scores, slopes, sweeps, attribution, noise in the pass and generation."""

from mfgeom.steering.competence import competence
from mfgeom.steering.components.overlap import shared_heads
from mfgeom.steering.components.readers import readers
from mfgeom.steering.components.twins import patch_twins
from mfgeom.steering.components.writers import writers
from mfgeom.steering.dosing import dose_for
from mfgeom.steering.fragility import in_pass_fragility
from mfgeom.steering.generation import generate
from mfgeom.steering.linearised import slopes
from mfgeom.steering.scoring import score
from mfgeom.steering.summary import specificity
from mfgeom.steering.sweeps import sweep

__all__ = [
    "competence",
    "dose_for",
    "generate",
    "in_pass_fragility",
    "patch_twins",
    "readers",
    "score",
    "shared_heads",
    "slopes",
    "specificity",
    "sweep",
    "writers",
]
