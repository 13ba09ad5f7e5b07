"""Does a second, independent set of stimuli give the same directions?"""

from functools import partial

import xarray as xr

from mfgeom.core.errors import Unsupported
from mfgeom.core.stimuli import Stimuli
from mfgeom.geometry.alignment import alignment
from mfgeom.plot.panels import geometry as panels
from mfgeom.stats.pvalues import ALPHA
from mfgeom.studies.section import Figure, Headline, Section
from mfgeom.studies.study import Study, foundations_among
from mfgeom.studies.wording import number, share_of_layers, span


def analyse(study: Study) -> Section:
    other = study.settings.replication
    if other is None:
        raise Unsupported(
            "No second set was given. Pass the Moral Foundations Vignettes, or any stimuli, with --replication."
        )
    theirs = foundations_among(other.concepts)
    renamed = {theirs[name]: ours for name, ours in study.foundations.items() if name in theirs}
    other = Stimuli(other.frame.replace({"concept": renamed}), other.notes)
    section = Section(
        "replication",
        "External replication",
        "Mean-difference directions from every row of the second set are compared, with their signs, to this study's. "
        f"The null flips the second set's labels. {' '.join(other.notes)}",
    )
    if shared := set(other.texts) & set(study.stimuli.train.texts):
        section.method += (
            f" The two sets share {len(shared)} texts, so they are not independent and their raw cosines are inflated."
        )
    section.results["alignment"] = result = alignment(study.train, study.cache.capture(other), seed=study.seed)
    here = result.sel(layer=study.layer)
    section.summary = {"concepts": result["concept"], "matched": result["matched"], "p": result["p"]}
    section.summary |= {name: result[name] for name in ("corrected_same", "corrected_different")}
    passed = f"{int((here['p'] <= ALPHA).sum())} of {here.sizes['concept']}"
    if "specificity" not in result:
        section.findings.append(
            f"At layer {study.layer}, the two sets have a corrected cosine of {number(here['corrected_same'])}."
        )
    section.findings += [
        f"Raw cosines, which depend on both sets' sizes, are {span(here['matched'])} for the same {study.noun}; "
        f"{passed} beat the label-flip null at an uncorrected 0.05.",
    ]
    if "specificity" in result:
        _specificity(study, section, result, independent=not shared)
    caption = f"Signed, corrected cosines between the two sets at layer {study.layer}, and their means by layer."
    draw = partial(panels.replication, result, study.layer)
    section.figures.append(Figure("replication", caption, draw, (1, 2), (9.0, 3.8)))
    return section


def _specificity(study: Study, section: Section, result: xr.Dataset, independent: bool) -> None:
    here = result.sel(layer=study.layer)
    p, floor = here["specificity_p"], here["specificity_p_floor"]
    section.summary |= {name: result[name] for name in ("specificity", "specificity_p")}
    section.findings.append(
        f"On raw cosines, matching {study.noun}s minus different ones come to {number(here['specificity'], '+.2f')} "
        f"(p cannot go under {number(floor, '.2g')}); p is at most 0.05 at "
        f"{share_of_layers(result['specificity_p'] <= ALPHA)}."
    )
    verdict = "No evidence: matching ones are not clearly closer than others."
    if not independent:
        verdict = "Undecided: the two sets share texts."
    elif p.isnull() or floor > ALPHA:
        verdict = f"Undecided: there are too few {study.noun}s for p to reach 0.05."
    elif p <= ALPHA:
        verdict = f"Yes: what tells the {study.noun}s apart is in both sets."
    section.headlines.append(
        Headline(
            f"Does a second set of stimuli give the same {study.noun}s?",
            f"The same {study.noun} has a corrected cosine of {number(here['corrected_same'])} across the sets.",
            f"Different ones: {number(here['corrected_different'])}. With names shuffled, p = {number(p, '.2g')}.",
            verdict,
        )
    )
