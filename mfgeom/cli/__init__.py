"""The command line: parse, call, save. Commands import what they need when they run, so `--help` is quick."""

import atexit
import gc
import os
from collections.abc import Callable, Sequence

from cyclopts import App

from mfgeom.cli.check import check
from mfgeom.cli.export import export
from mfgeom.cli.flag import flag
from mfgeom.cli.rewards import rewards
from mfgeom.cli.run import run
from mfgeom.cli.steer import steer
from mfgeom.cli.stimuli import stimuli
from mfgeom.cli.sweep import compare, sweep
from mfgeom.core.errors import errors_without_traceback

app = App(
    name="mfgeom",
    help="Find concept directions in a language model, measure how they relate, and test whether it uses them.",
    help_format="plaintext",
)
COMMANDS: list[Callable[..., None]] = [steer, run, flag, stimuli, check, sweep, compare, export, rewards]
for order, command in enumerate(COMMANDS):
    app.command(command, sort_key=order)


def main(argv: Sequence[str] | None = None) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if argv is None:  # The process is ours. Sweeping the libraries' objects as they load and at exit takes a second.
        gc.set_threshold(100_000, 100)
        atexit.register(gc.freeze)
    with errors_without_traceback():
        app(argv)
