"""Could the group test have found anything?"""

from functools import partial

from mfgeom.geometry.structure.groups import group_gap
from mfgeom.geometry.structure.power import ENOUGH_POWER, group_power
from mfgeom.plot.panels import geometry as panels
from mfgeom.stats.pvalues import ALPHA
from mfgeom.studies.section import Figure, Section
from mfgeom.studies.study import Study
from mfgeom.studies.wording import number


def analyse(study: Study) -> Section:
    study.require_several()
    result = group_power(study.train, study.groups, study.layer, seed=study.seed)
    level, curve = result.attrs["level"], result["power"].dropna("gap")
    section = Section(
        "power",
        "Power of the group test",
        f"The {study.noun}s' mean-difference cosines at layer {study.layer} are shuffled, which keeps their noise and "
        "their spread. A known within-minus-between gap is added, and the group test is run on the result.",
    )
    observed = group_gap(study.corrected["estimate"].sel(layer=study.layer), study.groups)
    section.results["power"] = result.assign(observed=observed)
    section.summary = {"detectable_gap": result["detectable"], "level": level, "observed_gap": observed}
    found = (
        f"A true gap of {number(result['detectable'])}"
        if result["detectable"].notnull()
        else f"No gap up to {number(curve['gap'].max())}"
    )
    caveat = " That is the test's floor, so even then it would stay undecided." if level > ALPHA else ""
    section.findings.append(
        f"{found} would give p of at most {level:.2g} in 80% of studies like this one.{caveat} The corrected gap in "
        f"the data is {number(observed, '+.3f')}. A true gap too small to detect is not ruled out."
    )
    draw = partial(panels.power, curve, f"Share with p at most {level:.2g}", ENOUGH_POWER)
    section.figures.append(Figure("power", "Power of the group test. The dotted line is 80%.", draw, size=(5.4, 2.8)))
    return section
