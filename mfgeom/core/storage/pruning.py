"""Keeping the cache to its stated size."""

import os
from contextlib import suppress
from pathlib import Path

from mfgeom.core.errors import MfgeomError

CACHE_GB = 20.0


def prune(cache: Path) -> None:
    """Delete the activations and progress that were used longest ago, down to `$MFGEOM_CACHE_GB` gigabytes."""
    try:
        room = float(os.environ.get("MFGEOM_CACHE_GB") or CACHE_GB) * 1e9
    except ValueError as error:
        raise MfgeomError(f"MFGEOM_CACHE_GB must be a number of gigabytes, such as 20 ({error}).") from error
    hexadecimal = "[0-9a-f]" * 32 + ".safetensors"  # Only the names that mfgeom gives, in case the folder is shared.
    files = []
    for file in (
        *cache.glob(f"activations/*/{hexadecimal}"),
        *cache.glob(f"progress/{hexadecimal}"),
        *cache.glob(f"progress/{'[0-9a-f]' * 32}.nc"),
    ):
        with suppress(OSError):
            files.append((file.stat(), file))
    for stat, file in sorted(files, key=lambda entry: -entry[0].st_mtime):
        room -= stat.st_size
        if room < 0:
            with suppress(OSError):
                file.unlink()
