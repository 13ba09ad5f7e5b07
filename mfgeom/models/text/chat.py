"""Laying a conversation out with a chat template, and finding each turn in the result.

1. Put an unprintable mark before and after each turn's text, and apply the template.
2. Take the marks out again, noting where they stood.
3. Find where the answer starts by laying out one more, marked answer. Templates with a thinking block or a
   channel put more before an answer than their generation prompt shows.
"""

import re
from collections.abc import Mapping
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from mfgeom.core.errors import MfgeomError, excerpt
from mfgeom.core.text.conversations import ROLES, Conversation, Turn, as_messages, transcript

DATE = "2024-07-26"
"""Some templates print today's date, which would change every result overnight. This is Llama 3's fallback."""

_OPEN = dict(zip(ROLES, "\ufdd0\ufdd1\ufdd2", strict=True))
_CLOSE = "\ufdd3"
_MARKED = re.compile(f"([{''.join(_OPEN.values())}])(.*?){_CLOSE}", re.DOTALL)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_THOUGHTS = re.compile(r".*</think>\s*(?=\S)", re.DOTALL)


class Span(NamedTuple):
    role: str
    start: int
    stop: int


class Page(NamedTuple):
    """A conversation up to where its last answer starts."""

    text: str
    spans: list[Span]


class Template:
    def __init__(self, tokenizer: Any, source: bool | str, options: Mapping[str, Any] | None) -> None:
        if not (isinstance(source, str) or tokenizer.chat_template):
            raise MfgeomError(
                "The tokenizer has no chat template. Use a chat model, give plain texts with chat_template off, "
                "or set chat_template to Jinja source."
            )
        self._tokenizer = tokenizer
        self._options = dict(options or {})
        source = tokenizer.get_chat_template(source if isinstance(source, str) else None)
        self._options["chat_template"] = _on_day(source, str(self._options.pop("date", DATE)))

    def lay_out(self, turns: Conversation, thoughts: str = "", at_answer: bool = True) -> Page:
        """The turns and the opening of the next answer, which comes after these `thoughts`.

        Without `at_answer`, the opening is the template's generation prompt, after which a model may think.
        """
        marked = tuple(map(_marked, turns))
        cued = self._apply(marked, cue=True)
        page = _unmarked(cued)
        shown = len(page.spans) >= sum(bool(turn.content.strip()) for turn in turns)
        if not shown or page.text != self._apply(turns, cue=True):
            raise MfgeomError(
                f"The chat template drops or rewrites a turn of {excerpt(transcript(turns))}. Use another "
                "template, or leave out the kind of turn that this one lacks, such as a system prompt."
            )
        if not at_answer:
            return page
        answered = self._apply((*marked, Turn("assistant", thoughts + _CLOSE + _CLOSE)), cue=False)
        before_answer, found, _ = answered.rpartition(_CLOSE + _CLOSE)
        cue = cued.rpartition(_CLOSE)[2]
        still_thinking = cue.count("<think>") > cue.count("</think>")
        if found and (before_answer.startswith(cued) or still_thinking or thoughts):
            return _unmarked(before_answer)
        return page._replace(text=page.text + thoughts)

    def parse(self, text: str) -> Conversation:
        """A plain text as a user's turn, or the turns of a text that this template has laid out already."""
        cue = self._glue[("user",)][-1]
        bare = text.removeprefix(self._tokenizer.bos_token or "")
        if not (cue.strip() and cue.partition("<think>")[0].strip() in text and self._opens_alike(bare)):
            return (Turn("user", text),)
        for roles in (("user",), ("system", "user")):
            if turns := self._split(bare, roles):
                return turns
        raise MfgeomError(
            f"The text {excerpt(text)} holds the chat template's markers already, but is not laid out as the "
            "template would. Give it as a list of messages, or turn chat_template off to run it as it is."
        )

    def _opens_alike(self, bare: str) -> bool:
        opening = self._glue[("user",)][0].removeprefix(self._tokenizer.bos_token or "")
        marker_is_bos = opening != self._glue[("user",)][0]
        return marker_is_bos or bare.startswith(opening[:1])

    def _split(self, rest: str, first_roles: tuple[str, ...]) -> Conversation:
        """The turns, if the text opens as a conversation with these first turns does."""
        glue, later = self._glue.get(first_roles), self._glue.get(("user", "assistant", "user"))
        if glue is None:
            return ()
        opening = glue[0].removeprefix(self._tokenizer.bos_token or "")
        if not rest.startswith(opening):
            return ()
        rest, turns = rest.removeprefix(opening), []
        if first_roles[0] == "system":
            system, found, rest = rest.partition(glue[1])
            if not found:
                return ()
            turns.append(Turn("system", system))
        # `later[1]` leads from a question to its answer, and `later[2]` from there to the next question.
        while later and later[2] in rest.partition(later[1])[2]:
            question, _, rest = rest.partition(later[1])
            answer, _, rest = rest.partition(later[2])
            turns += [Turn("user", question), Turn("assistant", answer)]
        answer_opening = self.lay_out((Turn("user", "\0"),)).text.rpartition("\0")[2]
        for cue in (answer_opening, glue[-1], glue[-1].rstrip()):
            question, found, answer = rest.partition(cue)
            if found:
                answer = answer.removesuffix(self._closing)
                return (*turns, Turn("user", question), *([Turn("assistant", answer)] if answer.strip() else []))
        return ()

    @cached_property
    def _glue(self) -> dict[tuple[str, ...], list[str]]:
        """What the template writes around the turns of a few kinds of conversation, if it takes them."""
        found: dict[tuple[str, ...], list[str]] = {("user",): ["", ""]}
        for roles in (("user",), ("system", "user"), ("user", "assistant", "user")):
            try:
                parts = self._apply(tuple(Turn(role, _CLOSE) for role in roles), cue=True).split(_CLOSE)
            except MfgeomError:
                parts = []
            if len(parts) == len(roles) + 1:
                found[roles] = parts
        return found

    @cached_property
    def _closing(self) -> str:
        return self._apply((Turn("user", "?"), Turn("assistant", _CLOSE)), cue=False).partition(_CLOSE)[2]

    def _apply(self, turns: Conversation, cue: bool) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                as_messages(turns), tokenize=False, add_generation_prompt=cue, **self._options
            )
        except (TemplateError, IndexError, ValueError) as error:
            roles = ", ".join(turn.role for turn in turns)
            raise MfgeomError(f"The chat template refuses a conversation of the turns {roles}: {error}") from error


def split_thoughts(answer: str) -> tuple[str, str]:
    """A thinking block that leads an answer, and the answer proper."""
    found = _THOUGHTS.match(answer)
    return (found[0], answer[found.end() :]) if found else ("", answer)


def _on_day(source: str, day: str) -> str:
    """The template, with this day written in wherever it asks for today's date."""
    try:
        fixed = date.fromisoformat(day)
    except ValueError as error:
        raise MfgeomError(f"The template option `date` must be written like {DATE}, not {day!r}.") from error
    source = _TODAY.sub(lambda call: repr(fixed.strftime(call[2])), source)
    if "strftime_now(" in source:
        raise MfgeomError("The chat template computes a date format, so it could change by the day. Write the date in.")
    return source


def _marked(turn: Turn) -> Turn:
    """The marks go inside the outer whitespace and after any thoughts, which templates trim and drop."""
    thoughts, text = split_thoughts(turn.content) if turn.role == "assistant" else ("", turn.content)
    core = text.strip()
    return Turn(turn.role, thoughts + text.replace(core, _OPEN[turn.role] + core + _CLOSE, 1)) if core else turn


def _unmarked(marked: str) -> Page:
    role_of = {mark: role for role, mark in _OPEN.items()}
    spans = []
    for count, match in enumerate(_MARKED.finditer(marked)):
        start = match.start() - 2 * count
        spans.append(Span(role_of[match[1]], start, start + len(match[2])))
    return Page(_MARKED.sub(r"\2", marked), spans)
