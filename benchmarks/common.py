"""Timing, memory and the machine's limit. A suite is a module whose `rows()` yields `Row`s."""

import ctypes
import gc
import platform
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from functools import cache, partial
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import psutil
import torch
from scipy import stats

import mfgeom as mg
from mfgeom.core.matmul import linear, onednn_is_quicker

MODEL = "HuggingFaceTB/SmolLM2-135M"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
GPT2 = "openai-community/gpt2"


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
    target: float | None = None
    """The ratio that the job must reach, or without a peer the seconds that it may take."""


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


def machine() -> str:
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "transformer-lens", "nnsight"))
    kernel = "oneDNN" if onednn_is_quicker() else "PyTorch's default kernel"
    return (
        f"{torch.get_num_threads()} threads on {platform.machine()} ({torch.backends.cpu.get_cpu_capability()}), "
        f"{flops_per_second() / 1e9:.0f} GFLOPS with {kernel}; {versions}."
    )


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    return f"{seconds:,.0f} s" if seconds >= 100 else f"{seconds:.3g} s"


@cache
def fitted(name: str) -> tuple[Any, mg.Activations, mg.Directions]:
    """A model, its activations on 192 training sentences, and the six foundations' directions at every layer."""
    model, train = mg.load_model(name, device="cpu"), mg.data.foundations().train
    place = train.frame.groupby(["concept", "positive"]).cumcount().to_numpy()
    acts = mg.capture(model, train.select(place < 16))
    return model, acts, mg.fit(acts, mg.mean_diff)


@cache
def optimism() -> mg.Stimuli:
    return mg.read_stimuli("examples/optimism/pairs.csv", positive="hopeful", negative="gloomy").train


def coin_flipped(stimuli: mg.Stimuli, seed: int) -> mg.Stimuli:
    frame = stimuli.frame
    pair = frame.groupby(["concept", "group"]).ngroup().to_numpy()
    flips = np.random.default_rng(seed).random(pair.max() + 1) < 0.5
    return mg.Stimuli(frame.assign(positive=frame["positive"].to_numpy() ^ flips[pair]))


def share_of(runs: Iterable[Any]) -> str:
    """How many runs are true, with the exact 95% interval."""
    runs = list(runs)
    low, high = stats.binomtest(int(sum(runs)), len(runs)).proportion_ci()
    return f"{sum(runs)} of {len(runs)} [{low:.1%}, {high:.1%}]"


def per_dose(dirs: mg.Directions) -> Any:
    """What a dose of 1 adds to the stream, over (layer, concept, d_model)."""
    return dirs.values * dirs.dose_units("relative")[0].unsqueeze(-1)


def some_prompts() -> pd.DataFrame:
    """24 of the bundled prompts, four for each foundation, with all their continuations."""
    table = mg.data.prompts()
    own = table.groupby("concept")["prompt"].transform(lambda prompts: prompts.isin(prompts.unique()[:16:4]))
    return table[own].reset_index(drop=True)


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


def relative_error(found: Any, expected: Any) -> float:
    found, expected = torch.as_tensor(found), torch.as_tensor(expected)
    return float((found - expected).norm() / expected.norm())


def require_close(what: str, error: float, limit: float) -> str:
    """A benchmark of two things that disagree would mean nothing."""
    if not error <= limit:
        raise AssertionError(f"{what} is {error:.2g}, over the limit of {limit:.2g}")
    return f"{what} {error:.1e}"
