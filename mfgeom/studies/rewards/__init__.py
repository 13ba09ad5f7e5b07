"""The analyses of `mfgeom rewards`, one module each. Each takes a `RewardStudy` and returns a `Section`."""

from mfgeom.core.errors import Unsupported
from mfgeom.studies.rewards import batteries, behaviour, cosines, emotions, layers, lens
from mfgeom.studies.rewards.study import RewardStudy
from mfgeom.studies.section import Section

ANALYSES = {
    "behaviour": behaviour.analyse,
    "geometry": cosines.off_policy,
    "glyph_matched": cosines.glyph_matched,
    "layers": layers.analyse,
    "lens": lens.analyse,
    "emotions": emotions.analyse,
    "batteries": batteries.analyse,
}


def analyse(study: RewardStudy) -> tuple[list[Section], dict[str, str]]:
    """The sections of the analyses that ran, and the reason for each one that did not."""
    sections, skipped = [], {}
    for name, analysis in ANALYSES.items():
        try:
            sections.append(analysis(study))
        except Unsupported as reason:
            skipped[name] = str(reason)
    return sections, skipped
