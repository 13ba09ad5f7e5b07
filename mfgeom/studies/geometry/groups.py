"""Do the directions fall into the predicted groups?"""

from functools import partial

from mfgeom.core.errors import Unsupported
from mfgeom.geometry.cosines import cosine
from mfgeom.geometry.structure.groups import group_gap, group_test
from mfgeom.plot.panels import geometry as panels
from mfgeom.stats.intervals import interval
from mfgeom.studies.section import Figure, Headline, Section
from mfgeom.studies.study import Study
from mfgeom.studies.wording import estimate, joined, number, share_of_layers


def add_group_test(study: Study, section: Section) -> None:
    groups = study.groups
    result = group_test(cosine(study.dirs), groups, seed=study.seed)
    bounds = interval(result["statistic"], study.on_draws(partial(group_gap, groups=groups)), study.stability)
    section.results["group_test"] = result = result.merge(bounds[["low", "high"]])
    section.summary |= {f"group_{name}": result[name] for name in ("statistic", "p", "rank", "verdict")}
    section.summary["group_p_floor"] = result["p_floor"][0]
    here, splits = result.sel(layer=study.layer), result.attrs["splits"]
    if here["statistic"].isnull():
        raise Unsupported(f"Some direction is missing at layer {study.layer}.")
    place = f"ranks {int(here['rank'])} of {splits} (p = {number(here['p'], '.3g')})"
    which = "All" if result.attrs["method"] == "exact" else "The sampled"
    verdicts = {
        "supported": "Yes: this split is better than chance would make it.",
        "no evidence": "No evidence: this split is not clearly better than others.",
        "undecided": f"Undecided: with only {splits} possible splits, p can never reach 0.05.",
    }
    verdict = verdicts[here["verdict"].item()]
    section.headlines.append(
        Headline(
            f"Do they fall into the groups {joined(groups)}?",
            f"Cosines within minus between: {number(here['statistic'], '+.3f')}, which {place}.",
            f"{which} splits: {number(here['lowest'], '+.3f')} to {number(here['highest'], '+.3f')}.",
            verdict,
        )
    )
    section.findings.append(
        f"The split into {joined(groups)} ranks first at {share_of_layers(result['rank'] == 1)}. "
        f"At layer {study.layer} its gap is {estimate(bounds.sel(layer=study.layer), '+.3f')}. "
        "That interval does not test the grouping: "
        f"when {study.noun}s differ at all, arbitrary splits exclude zero too."
    )
    caption = "Within-group minus between-group cosine for the predicted split, and its rank. 1 is the largest."
    section.figures.append(Figure("group_test", caption, partial(panels.group_test, result), (1, 2), (7.2, 3.0)))
