"""How far apart are the concepts once sampling noise is taken out?"""

from functools import partial

import xarray as xr

from mfgeom.geometry.cosines import off_diagonal
from mfgeom.geometry.noise.corrected import corrected_mean, pairs_needed
from mfgeom.geometry.structure.regime import COLLAPSE
from mfgeom.plot.panels import geometry as panels
from mfgeom.studies.section import Figure, Section
from mfgeom.studies.study import Study
from mfgeom.studies.wording import number, span

PRECISION = 0.03
MOST_ROWS = 28


def analyse(study: Study) -> Section:
    study.require_several()
    section = Section(
        "corrected",
        "Noise-corrected cosines",
        "The sampling noise of each mean-difference direction is estimated from its pairs, and taken out of its "
        "length and, where concepts share rows, of its products. The ceiling is the raw cosine that two identical "
        "concepts would show.",
    )
    result = study.corrected.assign(pairs_needed=pairs_needed(study.corrected, PRECISION))
    section.results["corrected_cosine"] = result.assign_attrs(precision=PRECISION)
    cells = xr.Dataset({name: off_diagonal(values) for name, values in result.items() if values.ndim == 3})
    here, mean = cells.sel(layer=study.layer), corrected_mean(result)
    section.summary = {"mean_cosine": mean["estimate"], "raw_mean_cosine": mean["raw"], "ceiling": mean["ceiling"]}
    known = int(here["estimate"].notnull().sum())
    raw = here["raw"].where(here["estimate"].notnull())
    if known:
        section.findings += [
            f"At layer {study.layer}, raw cosines of {span(raw)} become {span(here['estimate'])} once "
            f"corrected, under a ceiling of {span(here['ceiling'])}. Of {known} pairs of {study.noun}s, "
            f"{int((here['low'] > 0).sum())} have an interval above 0 and {int((here['high'] < COLLAPSE).sum())} one "
            f"below {COLLAPSE}.",
            f"The median interval is plus or minus {number(here['error'].median())}. Plus or minus {PRECISION} would "
            f"take about {number(here['pairs_needed'].median(), '.0f')} pairs a {study.noun}; there are "
            f"{span(result['n'], '.0f')}.",
        ]
    if missing := here.sizes["cell"] - known:
        section.findings.append(
            f"At layer {study.layer}, {missing} of {here.sizes['cell']} cosines have no corrected value, since a "
            "direction cannot be told from noise."
        )
    each = result["estimate"].sel(layer=study.layer) if here.sizes["cell"] > MOST_ROWS else here
    draw = partial(panels.corrected_cosines, mean, each)
    caption = (
        f"Mean-difference cosines before and after correction: by layer, and each one at layer {study.layer} with its "
        "95% interval."
    )
    section.figures.append(Figure("corrected_cosine", caption, draw, (1, 2), (8.4, 4.2)))
    return section
