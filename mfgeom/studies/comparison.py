"""Finished runs side by side: one model along its training, or different models by relative depth."""

import itertools
import math
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import pandas as pd
import xarray as xr

from mfgeom.core.directions import Directions
from mfgeom.core.errors import Unsupported
from mfgeom.core.layers import at_depths
from mfgeom.core.storage.results import stack
from mfgeom.geometry.alignment import matrix_agreement
from mfgeom.geometry.cosines import cosine, matched_cosine
from mfgeom.plot.panels import probes as probe_panels
from mfgeom.plot.panels import runs as panels
from mfgeom.probes.fragility import average_for
from mfgeom.studies.section import Figure, Section
from mfgeom.studies.wording import bounded, joined, number, span

_TO_NAME = str.maketrans(" -", "__", "()")


class Run(NamedTuple):
    dirs: Directions
    results: Mapping[str, xr.Dataset]
    n_layers: int

    def result(self, name: str) -> xr.Dataset:
        if name not in self.results:
            raise Unsupported(f"A run lacks the result `{name}`. Run every model with the analysis that makes it.")
        return self.results[name]

    @property
    def middle(self) -> int:
        return at_depths(self.dirs.layers, 0.5)[0]


def across_models(runs: Mapping[str, Run]) -> Section:
    section = Section(
        "models",
        "Across models",
        "Layers are placed by relative depth, from 0 (the first block's output) to 1 (the last). Models live in "
        "different spaces, so their geometries are compared through the correlation of their cosine matrices at mid "
        "depth.",
    )
    table = pd.DataFrame({"model": list(runs), "layers": [run.n_layers for run in runs.values()]})
    table["width"] = [run.dirs.values.shape[-1] for run in runs.values()]
    curves = {}
    with section.part("Cosines"):
        middles = [run.result("regime").sel(layer=run.middle) for run in runs.values()]
        table["mean cosine [95%]"] = [bounded(here["mean_cosine"], here["low"], here["high"]) for here in middles]
        table["corrected"] = [float(here["corrected_mean_cosine"]) for here in middles]
        table["regime"] = [here["regime"].item() for here in middles]
        curves["Mean cosine"] = _by_depth(runs, "regime", "mean_cosine")
        curves["Participation ratio"] = _by_depth(runs, "spectrum", "participation_ratio")
        listed = (f"{number(here['mean_cosine'])} in {name}" for name, here in zip(runs, middles, strict=True))
        section.findings.append(
            f"At mid depth the probes' mean cosine is {joined(listed)}. It depends on the sample's size, so compare "
            f"the corrected one: {span(xr.DataArray(table['corrected']))}. The regime there is "
            f"{joined(table['regime'].unique())}, against a null that rules out sampling noise and nothing else."
        )
    with section.part("Accuracy"):
        curves["Held-out accuracy"] = _by_depth(runs, "accuracy", "accuracy")
        table["accuracy"] = [
            float(run.result("accuracy")["accuracy"].sel(layer=run.middle).mean()) for run in runs.values()
        ]
        words, length, _ = next(iter(runs.values())).result("accuracy")["baseline_accuracy"].mean("concept")
        section.findings.append(
            f"Held-out accuracy at mid depth is {span(xr.DataArray(table['accuracy']), '.0%')}; a bag of words gets "
            f"{number(words, '.0%')} and length {number(length, '.0%')}."
        )
    _add_curves(section, "by_depth", "Geometry by relative depth.", curves, log=False)
    with section.part("Agreement of cosine matrices"):
        _agreement(section, runs)
    _same_space(section, runs)
    with section.part("Fragility"):
        sigma = _by_depth(runs, "pooled_fragility", "critical_sigma")
        results = [run.result("pooled_fragility") for run in runs.values()]
        average = average_for(*results)
        means = stack(
            "model", {name: own[f"{average}_sigma"].mean("concept") for name, own in zip(runs, results, strict=True)}
        )
        table = table.assign(**{f"sigma, {scale}": means.sel(scale=scale) for scale in ("raw", "rms")})
        factor = means.max("model") / means.min("model").where(means.min("model") > 0)
        section.findings.append(
            f"The models' {average} critical sigmas differ by a factor of {number(factor.sel(scale='raw'), '.1f')} in "
            f"raw units and {number(factor.sel(scale='rms'), '.1f')} in RMS units."
        )
        named = {
            "Critical sigma (raw)": sigma.sel(scale="raw", drop=True),
            "Critical sigma (RMS units)": sigma.sel(scale="rms", drop=True),
        }
        _add_curves(
            section, "fragility_by_depth", "Pooled fragility, measured the same way in every model.", named, log=True
        )
    section.tables["Each model at mid depth; critical sigmas are averaged over layers"] = table
    section.summary = {str(name): column.to_numpy() for name, column in table.items()}
    return section


def _by_depth(runs: Mapping[str, Run], result: str, name: str) -> xr.DataArray:
    """Each model's own layers, unchanged, on the union of all their depths."""
    parts = {}
    for model, run in runs.items():
        values = run.result(result)[name].reset_coords(drop=True)
        values = values.mean("concept") if "concept" in values.dims else values
        depth = values["layer"] / max(1, run.n_layers - 1)
        parts[model] = values.assign_coords(layer=depth).rename(layer="relative_depth")
    return stack("model", parts)


def _add_curves(section: Section, name: str, caption: str, curves: dict[str, xr.DataArray], log: bool) -> None:
    if not curves:
        return
    section.results[name] = xr.Dataset({label.lower().translate(_TO_NAME): values for label, values in curves.items()})
    draw = partial(panels.by_depth, curves, log)
    section.figures.append(Figure(name, caption, draw, (1, len(curves)), (9.0, 2.8)))


def _agreement(section: Section, runs: Mapping[str, Run]) -> None:
    cosines = {name: cosine(run.dirs.select(layers=run.middle)).isel(layer=0) for name, run in runs.items()}
    agreement = matrix_agreement(cosines)
    section.results["matrix_agreement"] = agreement
    pairs = math.comb(min(own.sizes["concept"] for own in cosines.values()), 2)
    section.findings.append(
        f"At mid depth the models' cosines correlate at "
        f"{span(agreement.where(agreement['model'] != agreement['other']))} (n = {pairs} pairs of concepts). "
        "All models read the same texts, so some of that agreement belongs to the stimuli."
    )
    draw = partial(panels.correlations, agreement)
    section.figures.append(
        Figure("matrix_agreement", "Agreement between the models' cosine matrices.", draw, size=(5.4, 4.0))
    )


def _same_space(section: Section, runs: Mapping[str, Run]) -> None:
    """A model and its fine-tune share coordinates, so their directions can be compared themselves."""
    pairs = {
        f"{first} / {second}": (a, b)
        for (first, a), (second, b) in itertools.combinations(runs.items(), 2)
        if (a.dirs.layers, a.n_layers, a.dirs.values.shape) == (b.dirs.layers, b.n_layers, b.dirs.values.shape)
    }
    if not pairs:
        return
    cosines = {name: matched_cosine(a.dirs, b.dirs) for name, (a, b) in pairs.items()}
    section.results["direction_agreement"] = result = stack("pair", cosines)
    listed = (f"{span(cosines[name].sel(layer=a.middle))} for {name}" for name, (a, _) in pairs.items())
    section.findings.append(
        f"At mid depth, the same concept's directions have a cosine of {joined(listed)}. That is meaningful only if "
        "one model was trained from the other."
    )
    curves = result.isel(pair=0) if len(pairs) == 1 else result.mean("concept")
    caption = "The cosine between the same concept's directions in two models of one shape."
    section.figures.append(Figure("direction_agreement", caption, partial(probe_panels.curves, curves, "Cosine", 0)))
