"""Does the model use a direction? Sweeps with nulls, noise in the forward pass, and generation."""

from mfgeom.steering.fragility import in_pass_fragility
from mfgeom.steering.generation import generate
from mfgeom.steering.summary import specificity
from mfgeom.steering.sweeps import sweep

__all__ = ["generate", "in_pass_fragility", "specificity", "sweep"]
