"""Whole commands, each in a process of its own: imports, loading the model, the work, figures and the page."""

import os
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.common import Row, Timing, timed_command


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:

        def run(*arguments: str) -> Timing:
            environment = {**os.environ, "MFGEOM_CACHE": f"{scratch}/cache"}
            return timed_command([sys.executable, "-m", "mfgeom", *arguments], cwd=scratch, env=environment)

        yield Row("`mfgeom run`, from an empty cache", *run("run")[:2], target=30)
        yield Row("`mfgeom run`, a second time", *run("run")[:2], target=15)
        steered = run("steer", "--toward", "You are gloomy.", "--away", "You are cheerful.")
        yield Row("`mfgeom steer`, from an empty cache", *steered[:2], target=240)
