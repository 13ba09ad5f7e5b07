"""Telling when two names of a concept or label are one name, typed differently."""

import re
import unicodedata

import pandas as pd

_UNSEEN = re.compile("[\u200b\u200e\u200f\u2060\ufeff\xad]")
_OUTER = " \t\r\n\"'`\u2018\u2019\u201c\u201d"
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_])[\s_/-]+(?=[^\W\d_])")
_RARE = 0.1


def one_spelling(counts: pd.Series) -> dict[str, str]:
    """For each name in the index, the commonest that differs only in case, separators or outer punctuation."""
    ranked = sorted(counts.items(), key=lambda entry: (entry[1], -len(entry[0]), entry[0]))
    commonest = {_identity(name): name for name, _ in ranked}
    return {name: commonest[_identity(name)] for name in counts.index}


def typos(counts: pd.Series) -> dict[str, str]:
    """Names of one or two rows that are one letter from a name ten times as common, and that name."""
    common = counts[counts >= 1 / _RARE]
    rare = counts[counts <= 2] if len(common) else counts[:0]
    near = {form: name for name in common.index[::-1] for form in _less_one_letter(name) if len(name) >= 4}
    found = {name: near[form] for name in rare.index for form in _less_one_letter(name) if form in near}
    return {name: meant for name, meant in found.items() if counts[name] <= _RARE * counts[meant]}


def _identity(name: str) -> str:
    plain = _UNSEEN.sub("", unicodedata.normalize("NFKC", name).casefold())
    return _BETWEEN_WORDS.sub(" ", plain.rstrip(_OUTER + ".,;:!?\u3002").lstrip(_OUTER)) or plain


def _less_one_letter(name: str) -> list[str]:
    """Two names share one of these forms if a letter was added, lost, changed or moved."""
    plain = _identity(name)
    return [plain, *(plain[:n] + plain[n + 1 :] for n, letter in enumerate(plain) if letter.isalpha())]
