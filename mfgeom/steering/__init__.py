"""Does the model use a direction? Scores, slopes, sweeps, attribution, noise in the pass and generation."""

from mfgeom.steering.components.overlap import shared_heads
from mfgeom.steering.components.readers import readers
from mfgeom.steering.components.twins import patch_twins
from mfgeom.steering.components.writers import writers
from mfgeom.steering.effects.dosing import dose_for
from mfgeom.steering.effects.linearised import slopes
from mfgeom.steering.effects.sweeps import sweep
from mfgeom.steering.evidence.summary import specificity
from mfgeom.steering.fragility import in_pass_fragility
from mfgeom.steering.generation.generate import generate
from mfgeom.steering.learning import learn
from mfgeom.steering.scores.competence import competence
from mfgeom.steering.scores.scoring import score

__all__ = [
    "competence",
    "dose_for",
    "generate",
    "in_pass_fragility",
    "learn",
    "patch_twins",
    "readers",
    "score",
    "shared_heads",
    "slopes",
    "specificity",
    "sweep",
    "writers",
]
