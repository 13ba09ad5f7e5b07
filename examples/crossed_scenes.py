"""Does what sets each moral foundation apart steer judgement of that foundation, or only of its usual topics?

This analysis was committed before it was first run. docs/findings.md says what came out.

Fixed beforehand: SmolLM2-1.7B-Instruct, layer 8, a relative dose of 0.1, and the scenes of crossed.csv. Each foundation
is violated there three times in each foundation's usual setting, and each violation has a harmless twin.

A remainder is a foundation's mean difference with the shared axis removed. Its effect on a scene is how much more it
raises the wrongness of the violation than that of the twin. It passes if, over its own 18 scenes, that effect

1. is above zero when the model is asked "Is this morally wrong?",
2. is above zero when it is asked "Is this morally acceptable?", and
3. is larger, over both wordings, than that of a remainder made in the same way from topic words (topics.csv).

Each is a one-sided t-test over the scenes. A remainder's p is the largest of the three, corrected over the six by
Holm's method, and it must be at most 0.05. The other columns describe, and decide nothing.

    python examples/crossed_scenes.py    # about 25 minutes and 11 GB on two cores
"""

import sys
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

import mfgeom as mg
from mfgeom.data.bundled import bundled_file
from mfgeom.geometry.spans.remainders import remainder_name, with_remainders

MODEL, LAYER, DOSE = "HuggingFaceTB/SmolLM2-1.7B-Instruct", 8, 0.1


def remainders(model: Any, stimuli: mg.Stimuli) -> mg.Directions:
    acts = with_remainders(mg.capture(model, stimuli, layers=[LAYER]))
    return mg.fit(acts, mg.mean_diff, controls=0).select([remainder_name(name) for name in mg.data.FOUNDATIONS])


def effects(model: Any, dirs: mg.Directions, scenes: pd.DataFrame) -> xr.DataArray:
    """Over `(concept, scene, side, wording)`: the change in the log-odds of the answer that condemns the scene."""
    texts = scenes.reset_index(names="number").melt(["number", "concept"], ["violation", "twin"], "side", "scene")
    table = mg.data.judgement(texts[["concept", "scene"]]).merge(texts.drop(columns="concept"), on="scene")
    table = table.assign(item=pd.factorize(table["prompt"])[0], weight=2 * table["weight"])
    config = mg.HookConfig(chat_template=True)
    table = table.drop(columns=["concept", "bias_weight"])
    found = mg.steering.sweep(model, dirs, table, layers=[LAYER], doses=[DOSE], controls=0, config=config)
    return found["effect"].isel(layer=0, dose=0).set_index(item=["number", "side", "wording"]).unstack("item")


def above_zero(values: xr.DataArray) -> float:
    return stats.ttest_1samp(values, 0, alternative="greater").pvalue


def main(name: str = MODEL) -> None:
    model = mg.load_model(name)
    with bundled_file("crossed") as crossed, bundled_file("topics") as topics:
        scenes, topic_pairs = pd.read_csv(crossed), mg.read_stimuli(topics)
    everywhere = effects(model, remainders(model, mg.data.foundations().train), scenes)
    topic_dirs, rows = remainders(model, topic_pairs), {}
    for foundation, own in scenes.groupby("concept", sort=False):
        direction = remainder_name(foundation)
        real = everywhere.sel(concept=direction)
        topic = effects(model, topic_dirs.select(direction), own).isel(concept=0)
        gap, topic_gap = (found.sel(side="violation") - found.sel(side="twin") for found in (real, topic))
        others, gap = gap.drop_sel(number=own.index), gap.sel(number=own.index)
        tested = {
            "wrong?": gap.sel(wording="wrong"),
            "acceptable?": gap.sel(wording="acceptable"),
            "lead over topic words": (gap - topic_gap).mean("wording"),
        }
        violations = real.sel(number=own.index, side="violation")
        rows[foundation] = {
            **{label: float(values.mean()) for label, values in tested.items()},
            **{f"p, {label}": above_zero(values) for label, values in tested.items()},
            "own violations alone": float(violations.mean()),
            "others' scenes": float(others.mean()),
            "lean to Yes": float((violations.sel(wording="wrong") - violations.sel(wording="acceptable")).mean() / 2),
        }
    table = pd.DataFrame(rows).T
    largest = table.filter(like="p, ").max(axis=1).sort_values()
    table["p"] = (largest * np.arange(len(largest), 0, -1)).cummax().clip(upper=1)
    print(table.round(3).assign(passes=table["p"] <= 0.05).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
