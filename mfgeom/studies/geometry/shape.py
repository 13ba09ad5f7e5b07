"""The shape of the set of directions: how many dimensions it spans, and which directions lie together."""

from functools import partial

from mfgeom.geometry.cosines import cosine, off_diagonal
from mfgeom.geometry.structure.spectrum import spectrum
from mfgeom.geometry.structure.tree import clade_names, dendrogram
from mfgeom.plot.panels import geometry as panels
from mfgeom.plot.trees import MOST_SUPPORTED
from mfgeom.studies.section import Figure, Section
from mfgeom.studies.study import Study
from mfgeom.studies.wording import joined, number, span


def add_dimensions(study: Study, section: Section) -> None:
    section.results["spectrum"] = result = spectrum(cosine(study.dirs))
    section.summary |= {str(name): values for name, values in result.items()}
    section.results["geometry_draws"] = study.on_draws(spectrum).merge(section.results["geometry_draws"])
    here = result.sel(layer=study.layer)
    section.findings.append(
        f"The {len(study.concepts)} directions have a participation ratio of "
        f"{number(here['participation_ratio'], '.1f')}, and their first component holds "
        f"{number(here['pc1_share'], '.0%')} of the variance. The paper's centred effective dimension is "
        f"{number(here['effective_dim'], '.0f')}, but centring hides collapse."
    )
    draw = partial(panels.dimensions, result)
    section.figures.append(Figure("dimensions", "How many dimensions the directions span.", draw, (1, 2), (7.2, 3.2)))


def add_tree(study: Study, section: Section) -> None:
    cosines = cosine(study.dirs.select(layers=study.layer)).isel(layer=0)
    draws = cosine(study.draws.select(layers=study.layer)).isel(layer=0)
    section.results["dendrogram"] = tree = dendrogram(cosines, draws, paper=study.rules.ward_on_cosines)
    if len(study.concepts) > 2:
        section.findings.append(
            f"Probe cosines between {study.noun}s run from {span(off_diagonal(cosines))}. The closest two are "
            f"{joined(clade_names(tree)[0])}, which form a clade in {number(tree['support'][0], '.0%')} of resamples."
        )
    support = " with the share of resamples that hold each clade" if len(study.concepts) <= MOST_SUPPORTED else ""
    caption = f"Cosines of probes on {study.sample} at layer {study.layer}, and their Ward tree{support}."
    size = (8.0, 3.4) if len(study.concepts) <= 12 else (10.0, 5.0)
    section.figures.append(
        Figure("cosine_matrix", caption, partial(panels.matrix_and_tree, cosines, tree), (1, 2), size)
    )
