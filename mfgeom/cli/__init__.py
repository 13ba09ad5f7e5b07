"""The command line: parse, call, save. Commands import what they need when they run, so `--help` is quick."""

import os
import sys
from collections.abc import Sequence

from cyclopts import App

from mfgeom.cli.check import check
from mfgeom.cli.export import export
from mfgeom.cli.rewards import rewards
from mfgeom.cli.run import run
from mfgeom.cli.stimuli import stimuli
from mfgeom.cli.sweep import compare, sweep
from mfgeom.core.errors import MfgeomError

app = App(
    name="mfgeom",
    help="Find concept directions in a language model, measure how they relate, and test whether it uses them.",
    help_format="plaintext",
)
for order, command in enumerate((run, stimuli, check, sweep, compare, export, rewards)):
    app.command(command, sort_key=order)


def main(argv: Sequence[str] | None = None) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        app(argv)
    except (MfgeomError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
