"""Printing verdicts and tables in a terminal."""

import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from textwrap import fill
from typing import Any


def show(report: Any, out: Path) -> None:
    """A report's verdicts and its path. If it has no verdicts, each section's first finding stands for one."""
    lines = [(line.question, line.verdict) for section in report.sections for line in section.headlines]
    lines = lines or [(section.title, section.findings[0]) for section in report.sections if section.findings]
    lines += [(f"Skipped: {name}", reason) for name, reason in report.skipped.items()]
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 10_000
    print(f"{report.title}: {report.subtitle}\n")
    for question, verdict in lines:
        print(question, fill(verdict, width, initial_indent="  ", subsequent_indent="  "), sep="\n")
    if report.lead:
        print(f"\n{fill(report.lead, width)}")
    print(f"\nReport: {out / 'report.html'}")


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
