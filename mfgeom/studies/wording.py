"""Numbers in sentences and tables."""

import math
from collections.abc import Iterable
from typing import Any

import xarray as xr

from mfgeom.core.stimuli import DEFAULT_CONCEPT

PLAINLY = {
    "specific": "yes (specific)",
    "effective": "yes (effective)",
    "generic": "only along with the other concepts (generic)",
    "damage": "only by breaking the text (damage)",
    "untested": "could not be tested (untested)",
}
"""The verdicts of `specificity`, as answers to a question."""


def number(value: Any, form: str = ".2f") -> str:
    if math.isnan(float(value)):
        return "n/a"
    text = format(float(value), form)
    return text.lstrip("-+") if not text.strip("-+0.") else text


def bounded(value: Any, low: Any, high: Any, form: str = ".2f") -> str:
    """`0.42 [0.38, 0.45]`."""
    if math.isnan(float(low)) or math.isnan(float(value)):
        return number(value, form)
    return f"{number(value, form)} [{number(low, form)}, {number(high, form)}]"


def estimate(result: xr.Dataset, form: str = ".2f") -> str:
    """A scalar `estimate` with its `low` and `high`."""
    return bounded(result["estimate"], result["low"], result["high"], form)


def span(values: xr.DataArray, form: str = ".2f") -> str:
    low, high = number(values.min(), form), number(values.max(), form)
    return low if low == high else f"{low} to {high}"


def share_of_layers(holds: xr.DataArray) -> str:
    count, total = int(holds.sum()), holds.sizes["layer"]
    if total == 1:
        return "the one layer" if count else "no layer"
    return f"all {total} layers" if count == total else f"{count or 'none'} of the {total} layers"


def joined(names: Iterable[object], most: int = 8, last: str = "and") -> str:
    """`a, b and c`."""
    items = [str(name) for name in names]
    items = [*items[:most], f"{len(items) - most} more"] if len(items) > most else items
    return f" {last} ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def tally(labels: xr.DataArray) -> str:
    """`specific for care and liberty; no evidence for loyalty`, from labels over `concept`."""
    names = labels["concept"].to_numpy().tolist()
    if names == [DEFAULT_CONCEPT]:  # The one concept has no name of its own.
        return str(labels.item())
    by_label: dict[str, list[str]] = {}
    for label, name in zip(labels.to_numpy().tolist(), names, strict=True):
        by_label.setdefault(label, []).append(name)
    commonest_first = sorted(by_label, key=lambda label: (not label.startswith("yes"), -len(by_label[label]), label))
    return "; ".join(f"{label} for {joined(by_label[label])}" for label in commonest_first)


def explained(summary: xr.Dataset) -> str:
    """The verdicts of `specificity`, with the reason for each `untested`, and what `no evidence` could have found."""
    verdict, why = summary["verdict"], summary["why_untested"]
    sentences = [tally(verdict.copy(data=[PLAINLY.get(word, word) for word in verdict.to_numpy().tolist()]))]
    for reason in dict.fromkeys(why.to_numpy()[verdict == "untested"]):
        if reason:
            sentences.append(f"The reason{for_concepts((why == reason) & (verdict == 'untested'))}: {reason}")
    if (missed := verdict == "no evidence").any() and "detectable" in summary:
        size = number(summary["detectable"].sel(concept=missed).median(), ".2g")
        sentences.append(f"At a typical layer, this study could miss an effect smaller than {size}")
    return ". ".join(sentences)


def how_well_predicted(predicted: xr.Dataset) -> str:
    """From `prediction`."""
    return (
        f"Slopes predict the exact effects with a correlation of {number(predicted['correlation'])} "
        f"(n = {int(predicted['n'])}), and the exact ones are {number(predicted['ratio'])} times as large."
    )


def for_concepts(holds: xr.DataArray) -> str:
    """` for care and liberty`: the concepts for which something holds. Nothing if there is only one concept."""
    names = holds["concept"].to_numpy()
    return f" for {joined(names[holds.to_numpy()])}" if len(names) > 1 else ""


def layer_runs(holds: xr.DataArray) -> str:
    """`layers 3, 7 to 12 and 20`."""
    layers = holds["layer"].to_numpy()[holds.to_numpy()].tolist()
    runs: list[list[int]] = []
    for layer in layers:
        if runs and runs[-1][-1] == layer - 1:
            runs[-1].append(layer)
        else:
            runs.append([layer])
    listed = joined((str(run[0]) if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs), most=12)
    return f"layer{'s' * (len(layers) > 1)} {listed}"
