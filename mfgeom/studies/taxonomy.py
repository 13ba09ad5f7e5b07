"""Would the concepts be found without their labels?"""

from functools import partial

from mfgeom.geometry.structure.taxonomy import taxonomy
from mfgeom.plot.panels import probes as panels
from mfgeom.studies.section import Figure, Section
from mfgeom.studies.study import Study
from mfgeom.studies.wording import joined, number, span

POINTS = {"positives": "the positive texts", "differences": "the pairs' differences"}


def analyse(study: Study) -> Section:
    study.require_several()
    section = Section(
        "taxonomy",
        "Data-driven taxonomy",
        "Unit-length activations from the middle third of the layers are clustered by k-means and spectrally, with k "
        "chosen by silhouette from 2 to 8. Adjusted mutual information (AMI) is 0 for clusters unrelated to a label "
        "and 1 for a match. Differences within pairs remove topic and style.",
    )
    found = {"positives": taxonomy(study.acts)}
    with section.part("Clustering the differences"):
        found["differences"] = taxonomy(study.acts, of="differences")
    for of, result in found.items():
        section.results[f"taxonomy_{of}"] = result
        mean = result["ami"].mean("layer")
        section.summary[of] = {
            "against": result["against"],
            "algorithm": result["algorithm"],
            "ami": mean,
            "k": result["k"],
        }
        amis = [
            f"{number(mean.sel(algorithm='k-means', against=name))} with {name}"
            for name in result["against"].to_numpy()
        ]
        section.findings.append(
            f"Clustering {POINTS[of]} ({result.attrs['points']} points), k-means chooses k = "
            f"{span(result['k'].sel(algorithm='k-means'), '.0f')} at a silhouette of "
            f"{span(result['silhouette'].sel(algorithm='k-means').max('clusters'))}. Mean AMI is {joined(amis)}; "
            f"spectral clustering gives {number(mean.sel(algorithm='spectral', against='concept'))} with concept."
        )
    draw = partial(panels.taxonomy, {POINTS[of].capitalize(): result for of, result in found.items()})
    section.figures.append(
        Figure("taxonomy", "How far the chosen clusters match each label.", draw, (1, len(found)), (8.0, 3.0))
    )
    return section
