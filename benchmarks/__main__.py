"""`python -m benchmarks [SUITE ...]`: run suites, each in a fresh process, and rewrite their tables in the docs."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.common import Row, flops_per_second
from mfgeom.core.files import atomic

SUITES = ["main_job", "sweeps", "model_features", "array_features", "interfaces", "rewards"]
PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
HEADER = [
    "| Job | mfgeom | Peer | Times faster | Share of the matmul limit | Peak memory | Note |",
    "|---|--:|---|--:|--:|--:|---|",
]


def line(row: Row) -> str:
    peer = f"{row.peer}, {duration(row.peer_seconds)}" if row.peer_seconds else ""
    ratio = row.peer_seconds / row.seconds if row.peer_seconds else None
    cells = [
        row.job,
        duration(row.seconds),
        peer,
        "" if ratio is None else f"**{ratio:,.{0 if ratio >= 100 else 1 if ratio >= 10 else 2}f}x**",
        f"{row.limit_seconds / row.seconds:.0%}" if row.limit_seconds else "",
        f"{row.peak_mb:,.0f} MB",
        row.note,
    ]
    return f"| {' | '.join(cells)} |"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    return f"{seconds:,.0f} s" if seconds >= 100 else f"{seconds:.3g} s"


def run(suite: str) -> None:
    print(f"{suite}: this machine multiplies matrices at {flops_per_second() / 1e9:.0f} GFLOPS", flush=True)
    lines = []
    for row in importlib.import_module(f"benchmarks.{suite}").rows():
        lines.append(line(row))
        print(lines[-1], flush=True)
    table = "\n".join([f"<!-- {suite} -->", *HEADER, *lines, "<!-- end -->"])
    page = re.sub(rf"<!-- {suite} -->.*?<!-- end -->", lambda _: table, PAGE.read_text(encoding="utf-8"), flags=re.S)
    with atomic(PAGE) as scratch:
        scratch.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    chosen = sys.argv[1:] or SUITES
    if not set(chosen) <= set(SUITES):
        sys.exit(f"Choose suites from: {' '.join(SUITES)}")
    if len(chosen) == 1 and os.environ.get("TQDM_DISABLE"):
        run(chosen[0])
    else:
        for name in chosen:
            subprocess.run(
                [sys.executable, "-m", "benchmarks", name], env={**os.environ, "TQDM_DISABLE": "1"}, check=True
            )
