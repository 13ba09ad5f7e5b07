"""Does a monitor keep its rate of false alarms? docs/monitors.md has the tables.

    python -m benchmarks.monitors    # about five minutes

The monitor watches for the care foundation, at the middle layer of SmolLM2-135M.
"""

import os
import sys
import tempfile
from pathlib import Path

os.environ["TQDM_DISABLE"] = "1"

import numpy as np
import pandas as pd

import mfgeom as mg
from benchmarks.common import MODEL, share_of, timed_command

LAYER, CALIBRATIONS, NEGATIVES = 15, 200, 450
SENTENCES = mg.data.neutrals("scene") + mg.data.neutrals("fact")
RNG = np.random.default_rng(0)


def neutral(words: int) -> str:
    """The opening words of some neutral sentences, in a random order."""
    return " ".join(" ".join(RNG.permutation(SENTENCES)).split()[:words])


def population(size: int) -> list[str]:
    """Different texts of 3 to 60 words."""
    texts: dict[str, None] = {}
    while len(texts) < size:
        texts[neutral(int(np.exp(RNG.uniform(np.log(3), np.log(61)))))] = None
    return list(texts)


def rates(model: object, dirs: mg.Directions) -> None:
    """Each calibration draws its negatives from one population, and its true rate is measured on all of that."""
    acts, emotions = mg.capture(model, population(6000), layers=LAYER), mg.data.affective().frame.query("positive")
    other = mg.capture(model, emotions["text"].tolist(), layers=LAYER)
    for stated in (0.05, 0.01):
        found = []
        for _ in range(CALIBRATIONS):
            negatives = acts.select(RNG.permutation(len(acts.stimuli)) < NEGATIVES)
            monitor = mg.Monitor.fit(dirs, negatives, LAYER, "care", stated)
            flags = monitor.flags(acts).to_dataframe().sort_values("length", kind="stable")["flagged"]
            tenth = len(flags) // 10
            found.append(
                [flags.mean(), flags[:tenth].mean(), flags[-tenth:].mean(), float(monitor.flags(other).mean())]
            )
        table = pd.DataFrame(found, columns=["all", "shortest tenth", "longest tenth", "emotional sentences"])
        print(f"Stated {stated:.0%}. The true rate is higher in {share_of(table['all'] > stated)}. Mean rates:")
        print(table.mean().map("{:.1%}".format).to_string())


def planted(model: object, dirs: mg.Directions) -> None:
    """One held-out care sentence, somewhere in about 1,000 tokens."""
    sentences = mg.data.foundations().test.frame.query("concept == 'care' and positive")["text"].tolist() * 3
    places = RNG.integers(50, 800, len(sentences)).tolist()
    texts = [f"{neutral(place)}. {own} {neutral(850 - place)}" for own, place in zip(sentences, places, strict=True)]
    negatives, tested = (
        mg.capture(model, own, mg.HookConfig(pooling="none"), LAYER)
        for own in ([neutral(860) for _ in range(59)], texts)
    )
    for window in (None, 12):
        flags = mg.Monitor.fit(dirs, negatives, LAYER, "care", 0.05, window).flags(tested)
        print(f"Window {window}: found {share_of(flags.values)} in texts of {float(flags['length'].mean()):.0f} tokens")


def memory(model: object) -> None:
    """A monitor at the first layer, since the later blocks add only time."""
    dirs = mg.fit(mg.capture(model, mg.data.foundations().train, layers=0), mg.mean_diff)
    monitor = mg.Monitor.fit(dirs, mg.capture(model, population(NEGATIVES), layers=0), 0, "care")
    with tempfile.TemporaryDirectory() as scratch:
        monitor.save(Path(scratch, "monitor.safetensors"))
        for count in (2_000, 20_000):
            texts = (f"Note {number}: {neutral(12)}" for number in range(count))  # Equal texts would run only once.
            Path(scratch, "texts.txt").write_text("\n".join(texts), encoding="utf-8")
            took = timed_command(
                [sys.executable, "-m", "mfgeom", "flag", "monitor.safetensors", "texts.txt"], cwd=scratch
            )
            print(f"mfgeom flag on {count:,} texts: {took.seconds:.0f} s, and {took.peak_mb:,.0f} MB at its peak")


if __name__ == "__main__":
    model = mg.load_model(MODEL)
    dirs = mg.fit(mg.capture(model, mg.data.foundations().train, layers=LAYER), mg.mean_diff)
    rates(model, dirs)
    planted(model, dirs)
    memory(model)
