"""Whole commands and scripts, imports and model loading included. Memory is the process's whole peak."""

import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

import mfgeom as mg
from benchmarks.common import MODEL, Row, timed_command

ROOT = Path(__file__).parents[1]
CACHED = "corrected power controls affect estimators transfer taxonomy dilemmas replication"
SECOND = "--replication second.csv"
COMMANDS = [
    ("mfgeom --help", ""),
    ("mfgeom stimuli", ""),
    ("mfgeom stimuli x100.csv", "48,000 rows"),
    (f"mfgeom check --model {MODEL}", ""),
    ("mfgeom run --out a", "empty cache; the weights are 538 MB"),
    ("mfgeom run --out a", "again, with activations from the cache"),
    (f"mfgeom run --analyses {CACHED} {SECOND}", "captures the other bundled sets"),
    (f"mfgeom run --analyses {CACHED} {SECOND}", "again, from the cache"),
    ("mfgeom run --analyses fragility causal", ""),
    ("mfgeom export a/directions.safetensors a.gguf --concept care --dose 0.1", ""),
    ("mfgeom run --model tiny/step16", "a tiny model"),
    ("mfgeom run --model tiny/step16 --stimuli x10.csv", "4,800 rows"),
    ("mfgeom run --model tiny/step16 --stimuli x100.csv", "48,000 rows"),
    ("mfgeom run --model tiny/step16 --stimuli many.csv", "200 concepts, 16,000 rows"),
    ("mfgeom sweep --models tiny/step0 tiny/step4 tiny/step16", ""),
    ("mfgeom rewards", "training included"),
    ("python steering/ablation.py", ""),
    ("python steering/dose_response.py", ""),
    ("python steering/in_pass_noise.py", ""),
    ("python steering/generate.py", ""),
    ("python steering/slopes.py", ""),
    ("python steering/components.py", ""),
]


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        options = {"cwd": scratch, "env": {**os.environ, "MFGEOM_CACHE": str(Path(scratch, "cache"))}}
        write_inputs(Path(scratch))
        timed_command(arguments("python examples/train_checkpoints.py tiny --steps 16"), **options)
        for command, note in COMMANDS:
            timing = timed_command(arguments(command), **options)
            shown = command.replace(f"{CACHED} {SECOND}", "corrected ... replication")
            yield Row(f"`{shown}`", *timing[:2], note=note)


def arguments(command: str) -> list[str]:
    program, first, *rest = command.split()
    return [sys.executable, *(["-m", "mfgeom", first] if program == "mfgeom" else [str(ROOT / first)]), *rest]


def write_inputs(folder: Path) -> None:
    """Larger sets are shuffles of the bundled words, so that every text is new to the cache and passes the gates."""
    frame = mg.data.foundations().frame
    words = pd.Series(" ".join(frame["text"][~frame["positive"]]).split()).drop_duplicates()
    for name, copies, concepts in (("x10", 10, 6), ("x100", 100, 6), ("many", 100 / 3, 200), ("second", 0.5, 6)):
        pairs = round(240 * copies)
        drawn = words.sample(pairs * 28, replace=True, random_state=0).to_numpy().reshape(pairs, 2, 14)
        names = mg.data.FOUNDATIONS if name == "second" else [f"concept {index}" for index in range(concepts)]
        table = [(names[index % concepts], *map(" ".join, pair)) for index, pair in enumerate(drawn)]
        pd.DataFrame(table, columns=["concept", "positive", "negative"]).to_csv(folder / f"{name}.csv", index=False)
