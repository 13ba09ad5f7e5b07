"""`mfgeom export`."""

from pathlib import Path
from typing import Annotated

from mfgeom.cli.options import SEVERAL, model_for
from mfgeom.core.errors import MfgeomError, require_choice
from mfgeom.core.protocol import DoseScale


def export(
    source: Path,
    target: Path,
    /,
    *,
    concept: str | None = None,
    dose: float | None = None,
    scale: DoseScale | None = None,
    model: str | None = None,
    layers: Annotated[list[int] | None, SEVERAL] = None,
    layer_offset: int = 0,
) -> None:
    """Convert directions or learned vectors to .safetensors, .gguf, .npz or a model; or a .nc result to tidy .csv.

    Args:
        source: The file to read.
        target: The file to write. Its ending decides the format. Without an ending, it is a folder for a steered model.
        concept: The one concept to export. GGUF holds only one.
        dose: For GGUF and models: the dose to bake in. Default for vectors: 1.
        scale: The unit of that dose. Default: relative for directions, and fitted for vectors.
        model: For a steered model: its base, if that is not the hub model that the source names.
        layers: The layers to export. Default: all that the format allows.
        layer_offset: Added to the layer numbers of a GGUF source.
    """
    import mfgeom as mg
    from mfgeom.core.storage.tensors import kind_of_file

    kind, wanted = source.suffix.lower(), target.suffix.lower()
    require_choice("source format", kind, [".safetensors", ".gguf", ".npz", ".nc"])
    require_choice(
        "target format",
        wanted or "a folder",
        [".csv"] if kind == ".nc" else [".safetensors", ".gguf", ".npz", "a folder"],
    )
    if target.resolve() == source.resolve():
        raise MfgeomError("The target is the source itself, which would be overwritten. Name another file.")
    if kind == ".nc":
        mg.export_csv(mg.load_result(source), target)
    else:
        are_vectors = kind == ".safetensors" and kind_of_file(source) == "vectors"
        readers = {".safetensors": (mg.Vectors if are_vectors else mg.Directions).load, ".npz": mg.import_npz}
        dirs = mg.import_gguf(source, layer_offset=layer_offset) if kind == ".gguf" else readers[kind](source)
        dirs, dose = dirs.select(concept, layers), 1.0 if dose is None and are_vectors else dose
        if wanted == ".npz":
            mg.export_npz(dirs.directions() if isinstance(dirs, mg.Vectors) else dirs, target)
        elif wanted == ".safetensors":
            dirs.save(target)
        elif dose is None or len(dirs.concepts) > 1:
            raise MfgeomError("A GGUF file or a model holds one concept at one dose. Give --concept and --dose.")
        elif wanted == ".gguf":
            mg.export_gguf(dirs, dirs.concepts[0], target, dose=dose, layers=layers, scale=scale)
        else:
            hooks = mg.add(dirs, dirs.concepts[0], dose, scale=scale)
            mg.export_model(model_for(dirs.provenance, model), hooks, target)
    print(f"Wrote {target}")
