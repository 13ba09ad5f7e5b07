"""What the slopes say. First: does a direction move its own items? Then: more than the others' items?"""

from functools import partial

import xarray as xr

from mfgeom.plot.panels.causal import judgement_by_layer, slope_maps
from mfgeom.steering import specificity
from mfgeom.steering.evidence.verdicts import PASSED
from mfgeom.studies.judgement.families import OWN, REMAINDERS
from mfgeom.studies.section import Figure, Headline, Section
from mfgeom.studies.slopes import NULLS, beyond_words
from mfgeom.studies.study import Study
from mfgeom.studies.wording import explained, for_concepts, joined, layer_runs, span


def describe_slopes(study: Study, section: Section, found: xr.Dataset, families: dict[str, list[str]]) -> None:
    """Each family is corrected for its own cells only."""
    moves = {family: specificity(found.sel(concept=names), term="on_target") for family, names in families.items()}
    _moves_its_items(section, moves)

    own = specificity(found.sel(concept=families[OWN]))
    section.results["judgement"] = own
    section.summary |= {"concept": own["concept"], "verdict": own["verdict"], "p": own["p"]}
    curves = {family: summary["on_target"].mean("concept") for family, summary in moves.items()}
    if own.attrs["tested"] == "specificity":
        _each_its_own(study, section, own, specificity(found.sel(concept=families[REMAINDERS])))
        curves["directions, others' items"] = own["off_target"].mean("concept")
    if "bias" in own:
        curves["directions, lean"] = own["bias"].mean("concept")
    caption = "The slope of the score on a direction's own items, averaged over each family of directions."
    section.figures.append(Figure("judgement_slopes", caption, partial(judgement_by_layer, curves), size=(8.0, 3.2)))


def _moves_its_items(section: Section, moves: dict[str, xr.Dataset]) -> None:
    section.summary["moves"], counts = {}, {}
    for family, summary in moves.items():
        passes = summary["verdict"].isin(PASSED)
        section.results[f"judgement_slopes_{family.replace(' ', '_')}"] = summary
        section.summary["moves"][family] = {
            "concept": summary["concept"],
            "passes": passes,
            "p": summary["p"].min("layer"),
        }
        counts[family] = f"{int(passes.sum())} of {len(passes)}"

    own = moves[OWN]
    passed = own["cell_verdict"].isin(PASSED)
    found = f"{counts[OWN]} directions raise their own items' scores"
    if own.sizes["concept"] == 1:
        found = f"The direction {'raises' if passed.any() else 'does not raise'} the items' scores"
    control, verdict = NULLS, _yes_unless_leaning(own, passed) if passed.any() else explained(own)
    if passed.any():
        section.findings.append(f"Decisions move beyond all three nulls at {layer_runs(passed.any('concept'))}.")
    if others := joined(f"{count} for the {family}" for family, count in counts.items() if family != OWN):
        control += f"; {others}"
    if passed.any() and "bias" not in own:  # Without balanced wordings, raising the answers' words is enough.
        verdict += f", as the answers are worded. {beyond_words(own)}"
    least_p = span(own["p"].min("layer"), ".3f")
    section.headlines.append(
        Headline("Do the directions move its decisions?", f"{found} (least p {least_p})", control, verdict)
    )


def _yes_unless_leaning(own: xr.Dataset, passed: xr.DataArray) -> str:
    """If both wordings move toward one answer, their difference may be an uneven push, and no change of mind."""
    leans = abs(own["bias"]) > abs(own["on_target"]) if "bias" in own else xr.zeros_like(passed)
    sure = (passed & ~leans).any("layer")
    unsure = passed.any("layer") & ~sure
    doubt = f"Undecided{for_concepts(unsure)}: the lean toward one answer is larger than the effect"
    return ". ".join([f"Yes{for_concepts(sure)}"] * bool(sure.any()) + [doubt] * bool(unsure.any()))


def _each_its_own(study: Study, section: Section, own: xr.Dataset, remainders: xr.Dataset) -> None:
    section.results["judgement_remainders"] = remainders
    section.summary |= {"remainder_verdict": remainders["verdict"], "remainder_p": remainders["p"].min("layer")}
    remainders = remainders.assign_coords(concept=own["concept"].to_numpy())
    without_axis = f"With the shared axis removed: {explained(remainders)}"
    specific = remainders["cell_verdict"].isin(PASSED).any("concept")
    if specific.any():
        section.findings.append(
            f"With the shared axis removed, some {study.noun} is specific at {layer_runs(specific)}."
        )
    maps = {"Directions": own, "With the shared axis removed": remainders}
    caption = "The slope on a direction's own items, less that on the others'. A dot marks a specific cell."
    size = (8.0, 2 * min(1.1 + 0.2 * own.sizes["concept"], 4.5))
    section.figures.append(Figure("judgement_specificity", caption, partial(slope_maps, maps), (2, 1), size))
    section.headlines.append(
        Headline(
            f"Does each {study.noun} move its own items most?",
            f"Least p {span(own['p'].min('layer'), '.3f')}",
            "The other concepts' items, and the same three nulls",
            f"{explained(own)}. {without_axis}",
        )
    )
