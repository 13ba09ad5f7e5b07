"""Control vectors for llama.cpp, which adds the tensor `direction.N` to the output of block N."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Shaped

from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError, import_extra, listing
from mfgeom.core.layers import Layers
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.protocol import DoseScale
from mfgeom.core.provenance import Provenance
from mfgeom.core.storage.files import PathLike, atomic, existing_file
from mfgeom.core.vectors import Vectors
from mfgeom.data.exchange.vectors import gather

_TENSOR = re.compile(r"direction\.(0|[1-9][0-9]*)")
_RECORDED = ("model", "revision")


@in_full_precision
def export_gguf(
    dirs: Directions | Vectors,
    concept: str,
    path: PathLike,
    *,
    dose: float,
    layers: Layers | None = None,
    scale: DoseScale | None = None,
) -> None:
    """Write a control vector for llama.cpp: what `add(dirs, concept, dose, layers, scale=scale)` adds.

    llama.cpp adds it at every position, as `add` does with `spare_start=False`. Needs the `gguf` extra.

    Args:
        dirs: Directions or vectors that were made at `resid_post`.
        concept: The one to write.
        path: The file to write.
        dose: How much, in the unit that `scale` names.
        layers: By default, all that `dirs` holds but layer 0, which llama.cpp cannot edit.
        scale: The unit of a dose, as for `add`.

    >>> mg.export_gguf(dirs, "care", "care.gguf", dose=0.2, layers=[1, 2])
    >>> mg.import_gguf("care.gguf").layers
    (1, 2)
    """
    scale = scale or ("fitted" if isinstance(dirs, Vectors) else "relative")
    dirs = dirs.directions() if isinstance(dirs, Vectors) else dirs
    chosen = _exportable(dirs.select(concept, _layers(dirs, layers)))
    vectors = _dosed(chosen, dose, scale)
    gguf = import_extra("gguf", "gguf")
    with atomic(path) as scratch:
        writer = gguf.GGUFWriter(scratch, "controlvector")
        writer.add_string("controlvector.model_hint", dirs.provenance.model or "unknown")
        writer.add_uint32("controlvector.layer_count", len(vectors))
        record = {**chosen.provenance.attrs(), "concept": concept, "dose": str(dose), "scale": scale}
        for name, value in record.items():
            writer.add_string(f"mfgeom.{name}", str(value))
        for layer, vector in zip(chosen.layers, vectors, strict=True):
            writer.add_tensor(f"direction.{layer}", vector)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


@in_full_precision
def import_gguf(path: PathLike, *, concept: str | None = None, layer_offset: int = 0) -> Directions:
    """Read one of llama.cpp's control vectors. Needs the `gguf` extra.

    Args:
        path: The GGUF file.
        concept: Its name. By default the one that the file records, or else the file's own.
        layer_offset: The tensor `direction.N` becomes layer `N + layer_offset`.

    Returns:
        Unit directions whose `norms` are the vectors' lengths, so a relative dose of 1 adds what the file holds. A
        zero vector adds nothing, so its layer is left out.
    """
    file = existing_file(path)
    tensors, record = _read(file)
    name = concept or record.get("concept") or file.stem
    vectors = {layer + layer_offset: vector for layer, vector in sorted(tensors.items()) if vector.any()}
    if not vectors:
        raise MfgeomError(f"Every vector in {file} is zero, so it holds no direction. Export it again.")
    if min(vectors) < 0:
        raise MfgeomError(f"`layer_offset={layer_offset}` moves a vector of {file} below layer 0. Raise it.")
    dirs = gather({(name, layer): vector for layer, vector in vectors.items()}, file)
    norms = torch.tensor([np.linalg.norm(vector.astype(np.float64)) for vector in vectors.values()]).float()
    source = {field: record[field] for field in _RECORDED if field in record}
    return replace(dirs, norms=norms, provenance=Provenance(site="resid_post", **source))


def _layers(dirs: Directions, layers: Layers | None) -> Layers:
    if layers is not None:
        return layers
    return [layer for layer in dirs.layers if layer != 0] or dirs.layers


def _exportable(dirs: Directions) -> Directions:
    dirs.require_single()
    if min(dirs.layers) < 1:
        raise MfgeomError("llama.cpp rejects a control vector for layer 0. Choose layers from 1 on.")
    if dirs.provenance.real_site not in (None, "resid_post"):
        raise MfgeomError(
            f"These directions were fitted at the site {dirs.provenance.site}, but llama.cpp adds a control "
            "vector at resid_post. Fit them there."
        )
    if dirs.provenance.weights == "processed":
        raise MfgeomError(
            "These directions come from a model with processed weights, whose residual stream differs from "
            "llama.cpp's. Fit them on the model with its raw weights."
        )
    dirs.require_finite()
    return dirs


def _dosed(dirs: Directions, dose: float, scale: DoseScale) -> Float[np.ndarray, "layer d_model"]:
    lengths, per_token = dirs.dose_units(scale)
    if per_token:
        raise MfgeomError(
            "These directions hold no norms to measure a relative dose against. "
            'Fit them on captured activations, or pass `scale="raw"`.'
        )
    vectors = (dirs.values[:, 0] * lengths).detach().cpu().float()
    if not math.isfinite(dose) or dose == 0 or not (dose * vectors).isfinite().all():
        raise MfgeomError(f"A dose of {dose} gives zero or non-finite vectors. Check the dose and the norms.")
    return (dose * vectors).numpy()


def _read(file: Path) -> tuple[dict[int, Shaped[np.ndarray, "..."]], dict[str, Any]]:
    """The vectors by their number, and what `export_gguf` recorded."""
    gguf = import_extra("gguf", "gguf")
    try:
        reader = gguf.GGUFReader(file)
        ours = {name: field for name, field in reader.fields.items() if name.startswith("mfgeom.")}
        record = {name.removeprefix("mfgeom."): str(field.contents()) for name, field in ours.items()}
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise MfgeomError(f"{file} is truncated, damaged or not a GGUF file ({error}). Copy it again.") from error
    foreign = [tensor.name for tensor in reader.tensors if not _TENSOR.fullmatch(tensor.name)]
    if foreign or not reader.tensors:
        raise MfgeomError(
            f"{file} is a GGUF file but not a control vector: it holds {listing(foreign, 3) or 'nothing'}. "
            "Give a file whose tensors are named direction.1, direction.2 and so on."
        )
    return {int(tensor.name.partition(".")[2]): np.array(tensor.data) for tensor in reader.tensors}, record
