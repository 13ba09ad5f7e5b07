"""Does a second, independent set of stimuli give the same directions?"""

from matplotlib.axes import Axes

from mfgeom import plot
from mfgeom.core.errors import Unsupported
from mfgeom.core.stimuli import Stimuli
from mfgeom.geometry.alignment import alignment
from mfgeom.studies.section import Figure, Section
from mfgeom.studies.study import Study
from mfgeom.studies.wording import number, share_of_layers, span


def analyse(study: Study) -> Section:
    other = study.settings.replication
    if other is None:
        raise Unsupported(
            "No second set was given. Pass the Moral Foundations Vignettes, or any stimuli, with --replication."
        )
    other = Stimuli(other.frame.replace({"concept": study.foundations}), other.notes)
    section = Section(
        "replication",
        "External replication",
        "Mean-difference directions from every row of the second set are compared, with their signs, to this study's. "
        f"The null flips the second set's labels. {' '.join(other.notes)}",
    )
    if shared := set(other.texts) & set(study.stimuli.train.texts):
        section.method += (
            f" The two sets share {len(shared)} texts, so they are not independent and their cosines are inflated."
        )
    section.results["alignment"] = result = alignment(study.train, study.cache.capture(other), seed=study.seed)
    here = result.sel(layer=study.layer)
    section.summary = {"concepts": result["concept"], "matched": result["matched"], "p": result["p"]}
    section.findings.append(
        f"At layer {study.layer}, the same {study.noun} has a cosine of {span(here['matched'])} across the two sets; "
        f"{int((here['p'] <= 0.05).sum())} of {here.sizes['concept']} beat the label-flip null at an uncorrected 0.05."
    )
    if "specificity" in result:
        section.summary |= {name: result[name] for name in ("specificity", "specificity_p")}
        section.findings.append(
            f"Matching {study.noun}s minus different ones come to {number(here['specificity'], '+.2f')} (p = "
            f"{number(here['specificity_p'], '.2g')}, floor {number(here['specificity_p_floor'], '.2g')}); p is at "
            f"most 0.05 at {share_of_layers(result['specificity_p'] <= 0.05)}."
        )

    def draw(left: Axes, right: Axes) -> None:
        plot.cosine_matrix(here["cosine"], left).set(xlabel="Second set", ylabel="This study")
        plot.lines(result["matched"], label="Cosine across sets", reference=0, ax=right)

    caption = f"Signed cosines between the two sets at layer {study.layer}, and those of matching concepts by layer."
    section.figures.append(Figure("replication", caption, draw, (1, 2), (9.0, 3.4)))
    return section
