"""`python -m benchmarks [SUITE ...]`. With no suite, the headline: every job that has a target."""

import importlib
import os
import re
import sys
from pathlib import Path

os.environ["TQDM_DISABLE"] = "1"  # tqdm reads it on import.
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

from benchmarks.common import Row, duration, machine
from mfgeom.core.storage.files import atomic

HEADLINE = ["capture", "effects", "generation", "judged", "components", "paper", "commands"]
OTHERS = ["more_generation", "large_inputs", "model_features", "array_features", "interfaces", "sweeps", "rewards"]
PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
HEADER = [
    "| Job | mfgeom | Peer | Times faster | Target | Met | Share of the matmul limit | Peak memory | Note |",
    "|---|--:|---|--:|--:|---|--:|--:|---|",
]


def line(row: Row) -> str:
    ratio = row.peer_seconds / row.seconds if row.peer_seconds else None
    target, met = "", ""
    if row.target is not None:
        target = f"{row.target:g} s" if ratio is None else f"{row.target:g}x"
        met = "yes" if (row.seconds <= row.target if ratio is None else ratio >= row.target) else "**no**"
    cells = [
        row.job,
        duration(row.seconds),
        f"{row.peer}, {duration(row.peer_seconds)}" if row.peer_seconds else "",
        "" if ratio is None else f"**{ratio:,.{0 if ratio >= 100 else 1 if ratio >= 10 else 2}f}x**",
        target,
        met,
        f"{row.limit_seconds / row.seconds:.0%}" if row.limit_seconds else "",
        f"{row.peak_mb:,.0f} MB",
        row.note,
    ]
    return f"| {' | '.join(cells)} |"


def run(suites: list[str]) -> list[str]:
    """Print the table as it grows, and return its lines."""
    lines = [machine(), "", *HEADER]
    print(*lines, sep="\n", flush=True)
    for suite in suites:
        for row in importlib.import_module(f"benchmarks.{suite}").rows():
            lines.append(line(row))
            print(lines[-1], flush=True)
    return lines


def rewrite_page(lines: list[str]) -> None:
    table = "\n".join(["<!-- headline -->", *lines, "<!-- end -->"])
    page = re.sub(r"<!-- headline -->.*?<!-- end -->", lambda _: table, PAGE.read_text(encoding="utf-8"), flags=re.S)
    with atomic(PAGE) as scratch:
        scratch.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    chosen = sys.argv[1:]
    if not set(chosen) <= {*HEADLINE, *OTHERS}:
        sys.exit(f"Choose suites from: {' '.join(HEADLINE + OTHERS)}")
    if chosen:
        run(chosen)
    else:
        rewrite_page(run(HEADLINE))
