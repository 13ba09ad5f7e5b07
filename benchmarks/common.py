"""Timing, memory and the machine's limit. A suite is a module whose `rows()` yields `Row`s."""

import ctypes
import gc
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, NamedTuple

import psutil
import torch

from mfgeom.core.matmul import linear

MODEL = "HuggingFaceTB/SmolLM2-135M"


class Timing(NamedTuple):
    seconds: float
    peak_mb: float
    """How far resident memory rose above its level at the start; for a subprocess, its whole peak."""
    value: Any


class Row(NamedTuple):
    job: str
    seconds: float
    peak_mb: float
    peer: str = ""
    peer_seconds: float | None = None
    limit_seconds: float | None = None
    """The job's matrix products alone, at the machine's best rate."""
    note: str = ""


def timed(work: Callable[[], Any], repeats: int = 1) -> Timing:
    """The fastest of `repeats` runs, and the highest peak."""
    gc.collect()
    if sys.platform == "linux":  # Memory that earlier work freed would otherwise hide this work's.
        ctypes.CDLL(None).malloc_trim(0)
    process, done = psutil.Process(), threading.Event()
    levels = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.05):
            levels.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        value = work()
        times.append(time.perf_counter() - start)
    done.set()
    return Timing(min(times), (max(*levels, process.memory_info().rss) - levels[0]) / 1e6, value)


def timed_command(command: list[str], **options: Any) -> Timing:
    start = time.perf_counter()
    child, peak = psutil.Popen(command, stdout=subprocess.DEVNULL, **options), 0
    while child.poll() is None:
        try:
            peak = max(peak, child.memory_info().rss)
        except psutil.NoSuchProcess:
            break
        time.sleep(0.02)
    if child.wait():
        raise RuntimeError(f"{' '.join(command)} failed")
    return Timing(time.perf_counter() - start, peak / 1e6, None)


@cache
def flops_per_second() -> float:
    """By the quicker of PyTorch's usual product and the one that mfgeom chooses."""
    x, weight = torch.randn(2048, 1024), torch.randn(2048, 1024)
    products = (torch.nn.functional.linear, linear)
    return 2 * 2048 * 1024 * 2048 / min(timed(partial(product, x, weight), 20).seconds for product in products)


def block_seconds(plain_model: Any, token_rows: Iterable[list[int]]) -> float:
    """The limit for running every block on these texts, counting a prefix that they share once."""
    tree: dict[int, Any] = {}
    distinct = 0
    for row in token_rows:
        node = tree
        for token in row:
            distinct += token not in node
            node = node.setdefault(token, {})
    weights = sum(weight.numel() for weight in plain_model.model.layers.parameters())
    return 2 * weights * distinct / flops_per_second()


def require_close(what: str, error: float, limit: float) -> str:
    """A benchmark of two things that disagree would mean nothing."""
    if not error <= limit:
        raise AssertionError(f"{what} is {error:.2g}, over the limit of {limit:.2g}")
    return f"{what} {error:.1e}"
