"""One model's geometry along its training."""

from collections.abc import Mapping
from functools import partial

import pandas as pd
import xarray as xr

from mfgeom.core.layers import describe
from mfgeom.core.storage.results import stack
from mfgeom.geometry.cosines import matched_cosine
from mfgeom.plot.panels import runs as panels
from mfgeom.stats.intervals import central, interval, pooled_share
from mfgeom.studies.comparison import Run
from mfgeom.studies.section import Figure, Section
from mfgeom.studies.wording import estimate, number

LABELS = {
    "accuracy": "Held-out accuracy",
    "mean_cosine": "Mean cosine",
    "participation_ratio": "Participation ratio",
    "effective_dim": "Effective dimension",
    "drift": "Cosine with the final step",
}


def trajectory(runs: Mapping[int, Run], names: Mapping[int, str] | None = None) -> Section:
    """`runs` are keyed by training step; or, with the checkpoints' `names`, only by their order."""
    steps = sorted(runs)
    at = names or {step: f"step {step}" for step in steps}
    axis = "checkpoint" if names else "step"
    last = runs[steps[-1]]
    band = list(last.dirs.layers[3 * len(last.dirs.layers) // 8 :])
    section = Section(
        "trajectory",
        "Training trajectory",
        f"Every quantity is averaged over the same band of layers, {describe(band)}. Intervals are exact binomial "
        "ones for accuracy, and come from resampling the pairs for the rest. Drift is the cosine between a concept's "
        "direction at a step and at the final one; its band is the range over concepts.",
    )
    result = stack("step", {step: _at_step(section, runs[step], last, band) for step in steps})
    section.skipped = list(dict.fromkeys(section.skipped))
    shown_result = result.rename(step=axis).assign_coords(name=(axis, [at[s] for s in steps])) if names else result
    section.results["trajectory"] = shown_result
    quantities = result["quantity"].to_numpy().tolist()
    section.summary = {
        f"{axis}s": [at[step] for step in steps] if names else steps,
        "layers": band,
        **{name: result["estimate"].sel(quantity=name) for name in quantities},
    }

    def change(name: str, form: str = ".2f") -> str:
        start, end = (estimate(result.sel(quantity=name, step=step), form) for step in (steps[0], steps[-1]))
        return f"from {start} at {at[steps[0]]} to {end} at {at[steps[-1]]}"

    if "mean_cosine" in quantities:
        above = result["estimate"].sel(quantity="mean_cosine") > result["high"].sel(quantity="null")
        section.findings += [
            f"The mean cosine goes {change('mean_cosine')}. It is above its label-flip null at {int(above.sum())} of "
            f"{len(steps)} {axis}s.",
            f"The participation ratio goes {change('participation_ratio', '.1f')}.",
        ]
    if "accuracy" in quantities:
        words, length, _ = last.result("accuracy")["baseline_accuracy"].mean("concept")
        section.findings.append(
            f"Held-out accuracy goes {change('accuracy')}; a bag of words gets {number(words)} and length "
            f"{number(length)}."
        )
    section.findings.append(
        f"At {at[steps[0]]}, directions have a cosine of {number(result['estimate'].sel(quantity='drift')[0])} with "
        "their final selves."
    )
    shown = [name for name in LABELS if name in quantities]
    columns = {
        LABELS[name].lower(): [estimate(result.sel(quantity=name, step=step)) for step in steps] for name in shown
    }
    named = {"name": [at[step] for step in steps]} if names else {}
    section.tables[f"By {axis}"] = pd.DataFrame({axis: steps, **named, **columns})
    grouped = [
        names
        for names in (["accuracy"], ["mean_cosine", "null"], ["participation_ratio", "effective_dim"], ["drift"])
        if names[0] in quantities
    ]
    draw = partial(panels.trajectory, shown_result, axis, grouped, LABELS)
    shape = (2, 2) if len(grouped) == 4 else (1, len(grouped))
    section.figures.append(Figure("trajectory", f"Geometry by training {axis}.", draw, shape, (8.0, 3.1 * shape[0])))
    return section


def _at_step(section: Section, run: Run, last: Run, band: list[int]) -> xr.Dataset:
    drift = matched_cosine(run.dirs, last.dirs).sel(layer=band).mean("layer")
    found = {"drift": xr.Dataset({"estimate": drift.mean(), "low": drift.min(), "high": drift.max()})}
    with section.part("Accuracy"):
        score = run.result("accuracy")["accuracy"].sel(layer=band).mean("layer")
        found["accuracy"] = pooled_share(score)
    with section.part("Cosines"):
        draws = run.result("geometry_draws").sel(layer=band).mean("layer")
        points = (
            run.result("spectrum").assign(mean_cosine=run.result("regime")["mean_cosine"]).sel(layer=band).mean("layer")
        )
        found |= {
            name: interval(points[name], draws[name], draws["stability"])
            for name in ("mean_cosine", "participation_ratio", "effective_dim")
        }
        low, high = central(draws["null"], dim="flip")
        found["null"] = xr.Dataset({"estimate": draws["null"].mean(), "low": low.item(), "high": high.item()})
    return stack("quantity", {name: part.reset_coords(drop=True).drop_attrs() for name, part in found.items()})
