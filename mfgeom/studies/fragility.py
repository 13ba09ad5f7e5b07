"""How much noise the probes withstand: on the pooled vectors, and inside the forward pass."""

from collections.abc import Callable
from functools import partial

import pandas as pd
import xarray as xr

from mfgeom.core.storage.results import stack
from mfgeom.geometry.structure.groups import group_difference
from mfgeom.plot.panels import probes as panels
from mfgeom.probes.fragility import average_for, grid_fragility, pooled_fragility
from mfgeom.steering import in_pass_fragility
from mfgeom.studies.section import Figure, Section
from mfgeom.studies.study import Study
from mfgeom.studies.wording import estimate, joined, number, span

SCALES = ["raw", "rms"]


def analyse(study: Study) -> Section:
    test = study.test
    how = "on the paper's grid with ten noise seeds" if study.rules.fragility_on_grid else "in closed form"
    section = Section(
        "fragility",
        "Fragility",
        "The critical sigma is the Gaussian noise at which held-out accuracy falls to 0.6. Pooled fragility adds it "
        f"to the pooled vectors and is computed {how}, in raw units and after scaling each layer to unit RMS. "
        "In-pass fragility adds it to every token at one layer and lets the model run on.",
    )
    _pooled(study, section)
    if study.settings.in_pass:
        model, layers = study.cache.model, study.settings.edit_layers
        result = in_pass_fragility(
            model,
            study.dirs,
            test.stimuli,
            layers,
            positions=study.settings.edit_positions,
            seed=study.seed,
            config=study.config,
            checkpoint=study.progress_folder,
        )
        _in_pass(section, result)
    return section


def _pooled(study: Study, section: Section) -> None:
    measure: Callable[..., xr.Dataset] = (
        grid_fragility if study.rules.fragility_on_grid else partial(pooled_fragility, n=study.n, seed=study.seed)
    )
    result = stack("scale", {scale: measure(study.acts, scale=scale) for scale in SCALES})
    section.results["pooled_fragility"] = result
    average = average_for(result)
    mean = result[f"{average}_sigma"]
    section.summary["concepts"] = study.concepts
    for name in ("mean_sigma", "median_sigma"):
        section.summary |= {f"{name}_{scale}": result[name].sel(scale=scale) for scale in SCALES}
    section.findings.append(
        f"In the {average} over layers, probes withstand pooled noise of sigma {span(mean.sel(scale='raw'), '.3g')} in "
        f"raw units, and {span(mean.sel(scale='rms'), '.3g')} times the activations' RMS."
    )
    if average == "median":
        section.findings.append(
            f"{number(result['failed'].mean(), '.0%')} of the probes fail even without noise. They count as a sigma of "
            "0, which leaves no geometric mean to compare."
        )
    if study.rules.fragility_on_grid:
        censored = result["censored"].mean("concept")
        section.findings.append(
            f"The grid ends too early in {number(censored[0], '.0%')} of raw cells and {number(censored[1], '.0%')} of "
            "RMS cells. Those count as its top value, so the means are lower bounds."
        )
    with section.part("The group test"):
        first, second = [*study.groups, "", ""][:2]
        section.results["fragility_groups"] = test = group_difference(mean, study.groups, seed=study.seed)
        rms = test.sel(scale="rms")
        section.findings.append(
            f"In RMS units, {second} minus {first} is {number(rms['statistic'], '+.2f')} "
            f"(two-sided p = {number(rms['p'], '.2g')}, floor {number(rms['p_floor'], '.2g')}): "
            f"{rms['verdict'].item()}."
        )
    means = xr.Dataset({"estimate": mean, "low": result[f"{average}_low"], "high": result[f"{average}_high"]})
    columns = {
        f"{scale} [95%]": [estimate(means.sel(scale=scale, concept=name), ".3g") for name in study.concepts]
        for scale in SCALES
    }
    section.tables[f"Pooled critical sigma, the {average} over layers"] = pd.DataFrame(
        {study.noun: study.concepts, **columns}
    )
    draw = partial(panels.pooled_fragility, result["critical_sigma"])
    caption = (
        "Pooled fragility. Raw values mostly follow the growth of the residual stream. Gaps are cells with no crossing."
    )
    section.figures.append(Figure("pooled_fragility", caption, draw, (1, 2), (8.0, 3.0)))


def _in_pass(section: Section, result: xr.Dataset) -> None:
    section.results["in_pass_fragility"] = result
    section.summary |= {"injections": result["injection"], "in_pass_critical_sigma": result["critical_sigma"]}
    sigma, injections = result["critical_sigma"], result["injection"].to_numpy().tolist()
    at_once = sigma.where(sigma["layer"] == sigma["injection"]).max("layer")
    last = int(result["layer"][-1])
    section.findings.append(
        f"With noise inside the pass at layers {joined(injections)}, the critical sigma is {span(at_once, '.2g')} RMS "
        f"units when read at the same layer, and {span(sigma.sel(layer=last), '.2g')} when read at layer {last}. At "
        f"sigma 1 the next-token distribution has already moved by {span(result['kl'].sel(sigma=1.0), '.2g')} nats."
    )
    if censored := int(result["censored"].sum()):
        section.findings.append(
            f"Those ranges leave out cells that even sigma {float(result['sigma'].max()):g} does not bring down, of "
            f"which there are {censored}."
        )
    draw = partial(panels.in_pass_fragility, result)
    caption = (
        "In-pass fragility, over all concepts, with one draw of noise and its mirror image. Grey cells lie below the "
        "injection or have no crossing on the grid; a plus marks those that withstand all of it."
    )
    section.figures.append(Figure("in_pass_fragility", caption, draw, (2, 1), (7.2, 5.0)))
