"""Labelled results: stacking them by name, and storing them as netCDF files that carry a format version."""

import io
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xarray as xr

from mfgeom.core.errors import MfgeomError
from mfgeom.core.storage.files import PathLike, atomic, existing_file

FORMAT_VERSION = 1

Result = TypeVar("Result", xr.DataArray, xr.Dataset)
Kept = TypeVar("Kept")


def stack(dim: str, parts: Mapping[Any, Result], join: Any = "outer") -> Result:
    """Named results as one, along a new axis. Attributes on which they differ are dropped."""
    labels = xr.DataArray(list(parts), dims=dim)
    return xr.concat(list(parts.values()), labels, data_vars="all", join=join, combine_attrs="drop_conflicts")


def save_result(result: xr.Dataset | xr.DataArray, path: PathLike) -> None:
    """Write a netCDF file, which `load_result` and `xarray.open_dataset` read.

    Args:
        result: Any labelled result. An array is stored as a dataset with one variable.
        path: The file to write.

    >>> mg.save_result(mg.cosine(dirs), "cosines.nc")
    >>> mg.load_result("cosines.nc")["cosine"].dims
    ('layer', 'concept', 'other')
    """
    if isinstance(result, xr.DataArray):
        result = result.to_dataset(name=result.name or "value", promote_attrs=True)
    for name in [name for name, own in result.data_vars.items() if own.dtype == object and own.size]:
        result = result.assign({name: result[name].copy(data=_without_nulls(result[name].to_numpy()))})
    # HDF5 crashes the process if a write to the disk fails, so it writes to memory.
    contents, dask = io.BytesIO(), sys.modules.get("dask")
    # With a dask cluster at hand, xarray would ask that for a lock on the file, which fails for one in memory.
    with dask.config.set(scheduler="synchronous") if dask else nullcontext():
        result.assign_attrs(format_version=FORMAT_VERSION).to_netcdf(contents, engine="h5netcdf")
    with atomic(path) as scratch:
        scratch.write_bytes(contents.getbuffer())


@partial(np.vectorize, otypes=[object])
def _without_nulls(text: Any) -> Any:
    """A model may write the null character, which HDF5 cannot hold."""
    return text.replace("\0", "\N{SYMBOL FOR NULL}") if isinstance(text, str) else text


def load_result(path: PathLike) -> xr.Dataset:
    """Read a netCDF result into memory.

    Args:
        path: A file from `save_result`, or one of a run's `.nc` files.

    Returns:
        The dataset, with its provenance as attributes.
    """
    file = existing_file(path)
    try:
        result = xr.load_dataset(file, engine="h5netcdf")
    except (OSError, ValueError) as error:
        raise MfgeomError(f"{file} is truncated, damaged or not a netCDF result ({error}).") from error
    if result.attrs.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise MfgeomError(f"{file} has a newer format version than this mfgeom reads. Upgrade mfgeom.")
    return result


def remembered(
    file: Path,
    compute: Callable[[], Kept],
    load: Callable[[Path], Any] = load_result,
    save: Callable[[Any, Path], None] = save_result,
) -> Kept:
    """What a file of the cache holds. If it is missing or damaged, that is computed and saved.

    A full or read-only cache costs only the time to compute it again.
    """
    with suppress(MfgeomError):
        return load(file)
    found = compute()
    with suppress(OSError):
        save(found, file)
    return found
