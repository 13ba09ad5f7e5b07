"""Printing findings in a terminal."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

MOST_FINDINGS = 20


def show(report: Any, out: Path) -> None:
    """A report's notes, then its findings: all of them if they are few, else its headlines."""
    is_short = sum(len(section.findings) for section in report.sections) <= MOST_FINDINGS
    rows = [("note", note) for note in report.notes]
    for section in report.sections:
        headlines = [
            f"{line.question}\n  Found: {line.number}\n  Control: {line.control}\n  Verdict: {line.verdict}"
            for line in section.headlines
        ]
        lines = section.findings if is_short else headlines or section.findings[:1]
        rows += [("" if index else section.name, text) for index, text in enumerate(lines)]
    rows += [(name, f"Skipped. {reason}") for name, reason in report.skipped.items()]
    print(f"{report.title}: {report.subtitle}")
    table(["analysis", "finding"], rows)
    print(f"Report: {out / 'report.html'}")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    drawn = Table(*(Column(name, overflow="fold") for name in header), box=box.SIMPLE_HEAD)
    for row in rows:
        drawn.add_row(*map(str, row))
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 400
    with console.capture() as captured:
        console.print(drawn)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
