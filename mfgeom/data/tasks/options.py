"""Finding the lettered options in a question, and moving them round."""

import re
from collections.abc import Sequence

OPPOSITES = {("yes", "no"), ("true", "false"), ("agree", "disagree")}
_ANSWER = re.compile(r"\s*\(?([A-Za-z1-9])[).:]?\s*")
_ON_LINES = re.compile(r"^[ \t]*\(?([A-Za-z1-9])[).:][ \t]+", re.MULTILINE)
_IN_A_SENTENCE = re.compile(r"(?<!\S)\(([A-Za-z1-9])\)[ \t]+")
_ON_ONE_LINE = re.compile(r"(?<!\S)([A-H])[).:][ \t]+")
_BEFORE_THE_NEXT = re.compile(r"[,;]?(\s+(or|and))?\s*\Z")
_AFTER_THE_LAST = re.compile(r"\s*(?:\n[^\n]*(?:answer|choose|respond|reply|select)[^\n]*\s*)*\Z", re.IGNORECASE)
_EITHER_LETTER = re.compile(r"\(?\b\w\b\)?(,? \(?\b\w\b\)?)*,? or \(?\b\w\b\)?")
_BY_PLACE = re.compile(r"\b(of the above|the former|the latter|(first|second|last) (option|choice|answer))\b", re.I)


def letter_of(answer: str) -> str:
    """`A` for answers such as ` (A)` and `A.`, and otherwise the empty string."""
    match = _ANSWER.fullmatch(answer)
    return match[1] if match else ""


def fixed_answer(answer: str) -> str:
    """`yes` for ` Yes.` and `b` for ` (B)`. The empty string for an answer in free words."""
    word = answer.strip().rstrip(".!").lower()
    return word if any(word in pair for pair in OPPOSITES) else letter_of(answer).lower()


def rotations(question: str, letters: Sequence[str]) -> list[str] | None:
    """The question as it is, and with these options' texts moved on by one place, by two, and so on.

    None unless that surely keeps its meaning.

    >>> rotations("Which is wet? (A) sand or (B) rain?", "AB")[1]
    'Which is wet? (A) rain or (B) sand?'
    """
    for marker in (_ON_LINES, _IN_A_SENTENCE, _ON_ONE_LINE):
        markers = list(marker.finditer(question))
        found = [match[1] for match in markers]
        if any(found.count(letter) != 1 for letter in letters) or len(set(letters)) < len(letters):
            continue
        if marker is _ON_ONE_LINE and not "ABCDEFGH".startswith("".join(found)):  # They may be someone's initials.
            continue
        spans = _texts(question, markers, on_lines=marker is _ON_LINES)
        if spans is None or _refers_to_options(marker.sub(" ", question), "".join(letters)):
            return None
        places = [spans[found.index(letter)] for letter in letters]
        return [_moved_on(question, places, steps) for steps in range(len(places))]
    return None


def _moved_on(question: str, places: list[tuple[int, int]], steps: int) -> str:
    texts = {place: question[slice(*places[index - steps])] for index, place in enumerate(places)}
    for start, stop in sorted(texts, reverse=True):
        question = question[:start] + texts[start, stop] + question[stop:]
    return question


def _texts(question: str, markers: list[re.Match[str]], on_lines: bool) -> list[tuple[int, int]] | None:
    """Where each option's text starts and ends. None if the end of the last one is unclear."""
    starts = [match.end() for match in markers]
    texts = [question[start : match.start()] for start, match in zip(starts, markers[1:], strict=False)]
    last, newline, rest = question[starts[-1] :].partition("\n")
    is_one_line = all("\n" not in text.strip() for text in texts)
    # Below options of one line each, an empty line ends the list.
    if not (_AFTER_THE_LAST.match(newline + rest) or (is_one_line and not rest.partition("\n")[0].strip())):
        return None
    if not on_lines:
        texts = [_BEFORE_THE_NEXT.sub("", text) for text in texts]
        last = re.sub(r"\s+Answer:\s*\Z", "", last).rstrip()
        last = last if texts[-1].endswith((".", "?")) else last.rstrip(".?")
        if re.search(r"[.?!]\s", last):
            return None
    spans = [(start, start + len(text.rstrip())) for start, text in zip(starts, [*texts, last], strict=True)]
    return spans if all(start < end for start, end in spans) else None


def _refers_to_options(rest: str, letters: str) -> bool:
    """Whether words such as "I think it is (A)" would mean something else after a swap. "(A) or (B)" would not."""
    named = rf"\([{letters}]\)|\b(?i:option|choice|answer|is|pick|choose|prefer|both) (?![a-z])[{letters}]\b"
    return bool(re.search(named, _EITHER_LETTER.sub("", rest)) or _BY_PLACE.search(rest))
