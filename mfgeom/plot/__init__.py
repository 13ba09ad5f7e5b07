"""Results in, matplotlib Axes out. Nothing here computes a result."""

from mfgeom.plot.causal import against_controls, dose_response, effect_matrix
from mfgeom.plot.curves import against_null, lines, side_by_side
from mfgeom.plot.dots import dots
from mfgeom.plot.maps import head_map, slope_map
from mfgeom.plot.matrices import cosine_matrix, fragility_map, matrix
from mfgeom.plot.rewards import bank_scatter, reward_cosine
from mfgeom.plot.style import save, style
from mfgeom.plot.text import generations, tokens
from mfgeom.plot.trees import dendrogram

__all__ = [
    "against_controls",
    "against_null",
    "bank_scatter",
    "cosine_matrix",
    "dendrogram",
    "dose_response",
    "dots",
    "effect_matrix",
    "fragility_map",
    "generations",
    "head_map",
    "lines",
    "matrix",
    "reward_cosine",
    "save",
    "side_by_side",
    "slope_map",
    "style",
    "tokens",
]
