"""English words that give a sentence a moral charge, and which concepts are moral."""

import re

from mfgeom.data.bundled import FOUNDATIONS

# Words with a common plain sense (right, fair, free, care, pure, order, duty) are left out.
_WORDS = r"""
    (im|a)?moral(s|ly|ity)? (un)?ethic(s|al|ally) virtu(e|es|ous) evil wicked\w*
    wrong(ly|ful\w*|doing\w*|doer\w*|ed)?
    guilt(y)? shame(ful\w*|less\w*)? righteous\w* conscience (dis)?honest\w* decei(t|v)\w* deception
    harm(s|ed|ing|ful)? hurt(s|ing|ful)? cruel\w* suffer\w* compassion\w* kindness unkind\w*
    merc(y|iful|iless\w*)
    abus(e|ed|es|ing|ive) tortur\w* murder\w* kill(s|ed|ing)? empath\w* brutal\w* bull(y|ied|ies|ying)
    unfair\w* fairness (in)?justice unjust\w* cheat\w* fraud\w* brib\w* steal(s|ing)? stolen? theft corrupt\w*
    discriminat\w* (in)?equality deserv\w*
    liberty liberties freedom oppress\w* tyran\w* coerc\w* enslav\w* slavery autonomy
    (dis)?loyal\w* betray\w* traitor\w* treason\w* treacher\w* patriot\w* solidarity allegiance
    (dis)?obe(y|yed|ys|ying|dien\w*) disrespect\w* respectful\w* insubordinat\w* defian\w* subver\w*
    sacred\w* sanctity (un)?holy sin(s|ful|ned|ner|ners)? desecrat\w* defil\w* profan\w* blasphem\w*
    sacrileg\w* impure deprav\w*
"""
MORAL_WORD = re.compile(rf"\b(?:{'|'.join(_WORDS.split())})\b", re.IGNORECASE)

_VICES = {"harm", "cheating", "oppression", "betrayal", "subversion", "degradation"}
_MORAL_NAMES = {*FOUNDATIONS, "purity", "moral", "morality", "dilemma", "dilemmas"}


def is_moral(concept: str) -> bool:
    """True for names such as `care`, `Care/Harm` and `care-fairness`, but not `health care`."""
    parts = set(re.findall(r"[^\W_]+", concept.casefold())) - _VICES - {"vs", "and"}
    return bool(parts) and parts <= _MORAL_NAMES
