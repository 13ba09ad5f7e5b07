"""A whole command whose activations are in the cache: imports, probes, the bootstrap, figures and the page."""

import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import Row, duration, timed_command

COMMAND = "mfgeom run --analyses geometry"


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        options = {"cwd": scratch, "env": {**os.environ, "MFGEOM_CACHE": str(Path(scratch, "cache"))}}
        first, *later = (timed_command([sys.executable, "-m", *COMMAND.split()], **options) for _ in range(3))
    note = f"{duration(first.seconds)} with an empty cache"
    yield Row(f"`{COMMAND}`, from the cache", *min(later)[:2], note=note, target=8)
