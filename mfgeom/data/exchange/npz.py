"""deepsteer's direction files: NumPy archives with the keys `{concept}_layer{i}`."""

import re
import zipfile
import zlib
from pathlib import Path

import numpy as np
from jaxtyping import Shaped

from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError, listing
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.storage.files import PathLike, atomic, existing_file
from mfgeom.data.exchange.vectors import gather
from mfgeom.data.tables.grids import require_unpacked_size

_KEY = re.compile(r"(?P<concept>.+)_layer(?P<layer>[0-9]+)")


@in_full_precision
def export_npz(dirs: Directions, path: PathLike) -> None:
    """Write the unit directions as deepsteer does. The format has no room for norms, biases or provenance.

    Args:
        dirs: The directions.
        path: The file to write, with an array `{concept}_layer{i}` for each.
    """
    dirs.require_single()
    dirs.require_finite()
    for concept in dirs.concepts:
        if re.search(r"[\0\n\\]", concept) or not concept:
            raise MfgeomError(f"The concept {concept!r} cannot be a name inside an archive. Rename it.")
    values = dirs.values.detach().cpu().float().numpy()
    arrays = {
        f"{concept}_layer{layer}": values[row, column]
        for column, concept in enumerate(dirs.concepts)
        for row, layer in enumerate(dirs.layers)
    }
    with atomic(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **arrays)


@in_full_precision
def import_npz(path: PathLike) -> Directions:
    """Read deepsteer's directions.

    Args:
        path: An archive of arrays named `{concept}_layer{i}`. Arrays with other names are ignored, as deepsteer does.

    Returns:
        Unit directions with no thresholds. `calibrate` adds those.
    """
    file = existing_file(path)
    try:
        return gather(_vectors(file), file)
    except MfgeomError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise MfgeomError(
            f"{file} is truncated, damaged or not an .npz file of plain arrays ({error}). Save it again."
        ) from error


def _vectors(file: Path) -> dict[tuple[str, int], Shaped[np.ndarray, "..."]]:
    require_unpacked_size(file)
    with np.load(file, allow_pickle=False) as archive:
        keys = [match for name in archive.files if (match := _KEY.fullmatch(name))]
        if not keys:
            raise MfgeomError(
                f"{file} holds no directions, only: {listing(archive.files) or 'nothing'}. "
                "Name the arrays like care_layer0."
            )
        return {(match["concept"], int(match["layer"])): np.asarray(archive[match[0]]) for match in keys}
