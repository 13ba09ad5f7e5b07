"""Directions from the separate vectors that other tools' files hold."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from jaxtyping import Shaped

from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError


def gather(vectors: Mapping[tuple[str, int], Shaped[np.ndarray, "..."]], file: Path) -> Directions:
    """Unit directions from a vector for each (concept, layer)."""
    shape = next(iter(vectors.values())).shape
    for (concept, layer), vector in vectors.items():
        if vector.ndim != 1 or vector.shape != shape or vector.dtype.kind != "f":
            raise MfgeomError(
                f"In {file}, {concept!r} at layer {layer} is {vector.dtype} with the shape {vector.shape}. "
                "Directions must be floating-point vectors of one width. Export them again."
            )
    concepts = list(dict.fromkeys(concept for concept, _ in vectors))
    layers = sorted({layer for _, layer in vectors})
    try:
        values = np.array([[vectors[concept, layer] for concept in concepts] for layer in layers], np.float64)
    except KeyError as error:
        concept, layer = error.args[0]
        raise MfgeomError(
            f"{file} has no direction for {concept!r} at layer {layer}, though other concepts have one. "
            "Save the concepts with the same layers, or in separate files."
        ) from error
    return Directions.from_tensor(values, concepts, layers)
