"""The directions under test, and the families of directions that stand beside them."""

from typing import NamedTuple

from mfgeom.core.activations import Activations
from mfgeom.core.stimuli import DEFAULT_CONCEPT
from mfgeom.geometry.spans.remainders import SHARED, remainder_name, with_remainders
from mfgeom.studies.section import Section
from mfgeom.studies.study import Study

OWN, REMAINDERS, EMOTIONS, ASKED = "directions", "remainders", "emotions", "system prompt"


class Families(NamedTuple):
    acts: Activations
    """What every direction is fitted on."""
    names: dict[str, list[str]]
    """The directions of each family."""
    topics: dict[str, str]
    """Whose items a direction counts as its own, where its name does not say."""


def families_of(study: Study, section: Section, is_moral: bool) -> Families:
    concepts = list(study.concepts)
    if len(concepts) < 2:
        return Families(study.train, {OWN: concepts}, {})
    names = {OWN: concepts, SHARED: [SHARED], REMAINDERS: [remainder_name(name) for name in concepts]}
    others = []
    if is_moral:
        with section.part("The emotions"):
            others.append(study.emotions)
            names[EMOTIONS] = list(study.emotions.stimuli.concepts)
    topics = dict(zip(names[REMAINDERS], concepts, strict=True))
    # These have no items of their own, so every item counts.
    topics |= dict.fromkeys([SHARED, *names.get(EMOTIONS, [])], DEFAULT_CONCEPT)
    return Families(with_remainders(study.train, *others), names, topics)
