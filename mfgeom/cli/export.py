"""`mfgeom export`."""

from pathlib import Path
from typing import Annotated

from mfgeom.cli.options import SEVERAL
from mfgeom.core.choices import DoseScale
from mfgeom.core.errors import MfgeomError, require_choice


def export(
    source: Path,
    target: Path,
    /,
    *,
    concept: str | None = None,
    dose: float | None = None,
    scale: DoseScale = "relative",
    layers: Annotated[list[int] | None, SEVERAL] = None,
    layer_offset: int = 0,
) -> None:
    """Convert directions between .safetensors, .gguf and .npz, or a .nc result to tidy .csv.

    Args:
        source: The file to read.
        target: The file to write. Its ending decides the format.
        concept: The one concept to export. GGUF holds only one.
        dose: For GGUF: the dose to bake in.
        scale: For GGUF: the unit of the dose.
        layers: The layers to export. Default: all that the format allows.
        layer_offset: Added to the layer numbers of a GGUF source.
    """
    import mfgeom as mg

    kind, wanted = source.suffix.lower(), target.suffix.lower()
    require_choice("source format", kind, [".safetensors", ".gguf", ".npz", ".nc"])
    require_choice("target format", wanted, [".csv"] if kind == ".nc" else [".safetensors", ".gguf", ".npz"])
    if target.resolve() == source.resolve():
        raise MfgeomError("The target is the source itself, which would be overwritten. Name another file.")
    if kind == ".nc":
        mg.export_csv(mg.load_result(source), target)
    else:
        readers = {".safetensors": mg.Directions.load, ".npz": mg.import_npz}
        dirs = mg.import_gguf(source, layer_offset=layer_offset) if kind == ".gguf" else readers[kind](source)
        dirs = dirs.select(concept, layers)
        if wanted == ".npz":
            mg.export_npz(dirs, target)
        elif wanted == ".safetensors":
            dirs.save(target)
        elif dose is None or len(dirs.concepts) > 1:
            raise MfgeomError("A GGUF file holds one concept at one dose. Give --concept and --dose.")
        else:
            mg.export_gguf(dirs, dirs.concepts[0], target, dose=dose, layers=layers, scale=scale)
    print(f"Wrote {target}")
