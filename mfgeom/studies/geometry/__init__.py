"""The main analysis: a probe for each concept at each layer, and the angles between the probes."""

from mfgeom.geometry.noise.reliability import split_half
from mfgeom.studies.geometry import groups, probes, shape, sharing
from mfgeom.studies.section import Section
from mfgeom.studies.study import Study


def analyse(study: Study) -> Section:
    section = Section(
        "geometry",
        "Probes and their geometry",
        f"A logistic probe separates each {study.noun}'s two classes at each layer, and its unit weight vector is "
        f"the direction. Intervals come from {study.n} resamples of the training groups, and the null from "
        f"{sharing.FLIPS} refits with labels flipped at random. Tables show layer {study.layer}, fixed in advance.",
    )
    nothing = [None] * len(study.dirs.layers)
    section.summary = {
        "layers": study.dirs.layers,
        "concepts": study.concepts,
        "mean_cosine": nothing,
        "accuracy": nothing,
    }
    halves = None
    with section.part("Split halves"):
        halves = split_half(study.train, study.estimator, seed=study.seed)
    with section.part("Cosines, dimensions and the dendrogram"):
        study.require_several()
        sharing.add_sharing(study, section, halves)
        shape.add_dimensions(study, section)
        shape.add_tree(study, section)
    with section.part("Held-out accuracy"):
        probes.add_accuracy(study, section)
    probes.add_stability(study, section, halves)
    with section.part("The group test"):
        study.require_several()
        groups.add_group_test(study, section)
    return section
