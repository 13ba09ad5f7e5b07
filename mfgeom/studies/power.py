"""Could the group test have found anything?"""

from matplotlib.axes import Axes

from mfgeom import plot
from mfgeom.geometry.groups import group_test
from mfgeom.geometry.power import group_power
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
        f"Groups with a known within-minus-between gap are planted in this study's own noise at layer {study.layer}, "
        "keeping its corrected mean cosine, and tested on mean-difference directions. Planted groups are uniform, so "
        "concepts that differ in other ways as well would need a larger gap.",
    )
    observed = group_test(study.corrected["estimate"].sel(layer=study.layer), study.groups, seed=study.seed)[
        "statistic"
    ]
    section.results["power"] = result.assign(observed=observed)
    section.summary = {"detectable_gap": result["detectable"], "level": level, "observed_gap": observed}
    found = (
        f"A true gap of {number(result['detectable'])}"
        if result["detectable"].notnull()
        else f"No gap up to {number(curve['gap'].max())}"
    )
    section.findings.append(
        f"{found} would give p of at most {level:.2g} in 80% of studies like this one. The corrected gap in the data "
        f"is {number(observed, '+.3f')}. With no gap planted, the test fires {number(curve[0], '.0%')} of the time."
    )

    def draw(ax: Axes) -> None:
        plot.lines(curve, "gap", label=f"Share with p at most {level:.2g}", reference=0.8, ax=ax)
        ax.set(xlabel="Planted gap: cosine within groups minus between", ylim=(0, 1.03))

    section.figures.append(Figure("power", "Power of the group test. The dotted line is 80%.", draw, size=(5.4, 2.8)))
    return section
