"""Laying a conversation out with a chat template, and finding each turn in the result.

1. Apply the template. That text is what the model reads.
2. Apply it again with an unprintable mark before and after each turn's text, and note where the marks stand.
3. Find where an answer starts by laying out a marked one. Templates with a thinking block or a channel put more
   before an answer than their generation prompt shows.
"""

import itertools
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from mfgeom.core.errors import MfgeomError, excerpt
from mfgeom.core.text.conversations import THOUGHT_FIELDS, Conversation, Turn, as_messages, transcript
from mfgeom.models.text.controls import Controls
from mfgeom.models.text.rows import Role
from mfgeom.models.text.thoughts import KNOWN_TAGS, Parts, Tags, Thoughts
from mfgeom.models.text.tokens import common_length

DATE = "2024-07-26"
"""Some templates print today's date, which would change every result overnight. This is Llama 3's fallback."""

_OPEN = dict(
    zip(
        [Role.SYSTEM, Role.USER, Role.ASSISTANT, Role.REASONING, Role.TOOL],
        "\ufdd0\ufdd1\ufdd2\ufdd3\ufdd4",
        strict=True,
    )
)
_CLOSE, SLOT = "\ufdd5", "\ufdd6"
_MARKS = re.compile(f"[{''.join(_OPEN.values())}{_CLOSE}]")
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
AS_WRITTEN = "as_written"
"""A field of a turn whose control tokens are meant as such."""


class Span(NamedTuple):
    role: Role
    start: int
    stop: int


class Page(NamedTuple):
    """A conversation as one text, without the markup that would close its last answer."""

    text: str
    spans: list[Span]
    answer_start: int


class Template:
    def __init__(self, tokenizer: Any, source: bool | str, options: Mapping[str, Any] | None) -> None:
        if not (isinstance(source, str) or tokenizer.chat_template):
            raise MfgeomError(
                "The tokenizer has no chat template. Use a chat model, give plain texts with chat_template off, "
                "or set chat_template to Jinja source."
            )
        self.tokenizer = tokenizer
        self._options, self._printed = dict(options or {}), dict[bool, bool]()
        source = tokenizer.get_chat_template(source if isinstance(source, str) else None, self._options.get("tools"))
        self._options["chat_template"] = _on_day(source, str(self._options.pop("date", DATE)))

    def cued(self, turns: Conversation) -> Page:
        """The turns and the generation prompt, after which a model may think."""
        page = self._page(tuple(map(self._safe, turns)), cue=True)
        if page is None:
            raise MfgeomError(
                f"The chat template drops or rewrites a turn of {excerpt(transcript(turns))}. Use another "
                "template, or leave out the kind of turn that this one lacks, such as a system prompt."
            )
        return page

    def before_answer(self, turns: Conversation) -> Page:
        """The turns, the generation prompt, and whatever else a model writes before an answer without thoughts."""
        page = self.cued(turns)
        if self.thoughts.left_open(self.cue_of(page)):  # Only an answer shows how the template closes that thought.
            laid_out = self.answered((*turns, Turn("assistant", SLOT)))
            return laid_out._replace(text=laid_out.text[: laid_out.answer_start], spans=laid_out.spans[:-1])
        return page._replace(text=page.text + self._lead, answer_start=len(page.text + self._lead))

    def answered(self, turns: Conversation) -> Page:
        """A conversation that ends with an answer, as the template prints it, but left open."""
        *earlier, last = map(self._safe, turns)
        if "tool_calls" in last.fields and (page := self._page((*earlier, last), cue=False)):
            start = common_length(page.text, self.cued(turns[:-1]).text)
            return page._replace(text=page.text.removesuffix(self.closing), answer_start=start)
        whole, start = self.apply((*earlier, last), cue=False), self._parts(last).answer_start
        frame = self._page((*earlier, last.saying(last.content[:start] + SLOT)), cue=False)
        if frame is None:  # Mistral's template drops the system prompt once an answer follows.
            page = self.before_answer(turns[:-1])
            answer = self.printed(last.content[start:])
        else:
            opening, _, closing = frame.text.rpartition(SLOT)
            if not (whole.startswith(opening) and whole.endswith(closing)):
                return self._rewritten((*earlier, last))
            page = Page(opening, [span for span in frame.spans if span.stop <= len(opening)], len(opening))
            answer = whole[len(opening) : len(whole) - len(closing)]
        span = Span(Role.ASSISTANT, len(page.text), len(page.text + answer))
        return page._replace(text=page.text + answer, spans=[*page.spans, span])

    def unfinished(self, turns: Conversation) -> Page | None:
        """A last answer that opens a thought and never closes it. A template would print that as a finished answer."""
        text = self._safe(turns[-1]).content
        tags = self.thoughts.left_open(text)
        if tags is None or not text.lstrip().startswith(tags.opening):
            return None
        page = self.cued(turns[:-1])
        if self.thoughts.left_open(self.cue_of(page)):
            text = text.lstrip().removeprefix(tags.opening).lstrip("\n")
        thought, start = self.thoughts.parts(text, tags).thought, len(page.text)
        return Page(
            page.text + text, [*page.spans, Span(Role.REASONING, start + thought.start, start + thought.stop)], start
        )

    def printed(self, answer: str) -> str:
        """An answer without the outer whitespace that the template trims."""
        if answer == answer.strip() or not answer.strip():
            return answer
        left, _, right = answer.partition(answer.strip())
        opening, _, closing = self._answering(Turn("assistant", SLOT)).rpartition(SLOT)
        before, _, after = self._answering(Turn("assistant", left + SLOT + right)).rpartition(SLOT)
        return before[len(opening) :] + answer.strip() + after[: len(after) - len(closing)]

    def cue_of(self, page: Page) -> str:
        """What follows the last turn that is not the assistant's."""
        asked = [span.stop for span in page.spans if span.role not in (Role.ASSISTANT, Role.REASONING)]
        return page.text[max(asked, default=0) :]

    @cached_property
    def thoughts(self) -> Thoughts:
        """The known tags that the template names, after those that it prints around a thought field."""
        source = self._options["chat_template"]
        own = [tags for tags in KNOWN_TAGS if tags.opening in source or tags.closing in source]
        shown = self._answering(Turn.of("assistant", SLOT, **dict.fromkeys(THOUGHT_FIELDS, _CLOSE)))
        before, found, after = shown.partition(_CLOSE)
        opening, closing = before[common_length(before, self._cued) :].strip(), after.partition(SLOT)[0].strip()
        if found and closing and before.startswith(self._cued.rstrip()) and not any(closing == t.closing for t in own):
            own.insert(0, Tags(opening or self.glue[("user",)][-1].strip(), closing))
        is_thought = any(tags.closing in self._lead for tags in own)
        return Thoughts(tuple(own), "" if is_thought else self._lead.strip())

    @cached_property
    def controls(self) -> Controls:
        markup = [*(part for parts in self.glue.values() for part in parts), self._lead, self.closing]
        return Controls(self.tokenizer, "\0".join(markup))

    @cached_property
    def glue(self) -> dict[tuple[str, ...], list[str]]:
        """What the template writes around the turns of a few kinds of conversation, if it takes them."""
        found: dict[tuple[str, ...], list[str]] = {("user",): ["", ""]}
        for roles in (("user",), ("system", "user"), ("user", "assistant", "user")):
            with suppress(MfgeomError):
                parts = self.apply(tuple(Turn(role, SLOT) for role in roles), cue=True).split(SLOT)
                if len(parts) == len(roles) + 1:
                    found[roles] = parts
        return found

    def apply(self, turns: Conversation, cue: bool) -> str:
        if not self._prints(parts=True):
            turns = tuple(turn.as_text() for turn in turns)
        elif not self._prints(parts=False):
            turns = tuple(Turn.of(turn.role, turn.content, **{"parts": [turn.content]} | turn.fields) for turn in turns)
        try:
            return self.tokenizer.apply_chat_template(
                as_messages(turns), tokenize=False, add_generation_prompt=cue, **self._options
            )
        except (TemplateError, IndexError, ValueError, TypeError) as error:
            roles = ", ".join(turn.role for turn in turns)
            raise MfgeomError(f"The chat template refuses a conversation of the turns {roles}: {error}") from error

    def _prints(self, parts: bool) -> bool:
        """Most templates fail on a list of parts, or print it as code. Some for images take nothing else."""
        if parts not in self._printed:
            self._printed[parts] = False
            with suppress(TemplateError, IndexError, ValueError, TypeError, AttributeError):
                messages = as_messages((Turn.of("user", SLOT, parts=[SLOT]) if parts else Turn("user", SLOT),))
                text = self.tokenizer.apply_chat_template(messages, tokenize=False, **self._options)
                self._printed[parts] = SLOT in text and f'"{SLOT}"' not in text
        return self._printed[parts]

    def _answering(self, answer: Turn) -> str:
        """A small conversation with this answer, or nothing if the template takes none."""
        with suppress(MfgeomError):
            return self.apply((Turn("user", "?"), answer), cue=False)
        return ""

    @cached_property
    def _cued(self) -> str:
        return "?".join(self.glue[("user",)])

    @cached_property
    def _lead(self) -> str:
        """What a finished answer has between the generation prompt and its text."""
        opening = self._answering(Turn("assistant", SLOT)).partition(SLOT)[0]
        return opening.removeprefix(self._cued) if opening.startswith(self._cued) else ""

    @cached_property
    def closing(self) -> str:
        return self._answering(Turn("assistant", SLOT)).partition(SLOT)[2]

    def _parts(self, turn: Turn) -> Parts:
        """A closing tag alone ends a thought only if the generation prompt would have opened one."""
        begun = self.thoughts.left_open(self.glue[("user",)][-1])
        return self.thoughts.parts(turn.content, begun if begun and begun.closing in turn.content else None)

    def _safe(self, turn: Turn) -> Turn:
        """The turn with its control tokens made harmless. An assistant's own thought keeps its tags."""
        fields = turn.fields
        if fields.pop("token_ids", None) is not None and self.thoughts.lead:  # A template refuses its own channels.
            turn = turn.saying(turn.content[self._parts(turn).answer_start :])
        if fields.pop(AS_WRITTEN, False):
            return Turn.of(turn.role, turn.content, **fields)
        start = self._parts(turn).answer_start if turn.role == "assistant" and "parts" not in fields else 0
        tags = "".join(tag for own in (*self.thoughts.own, *KNOWN_TAGS) for tag in own) if start else ""
        closing = [KNOWN_TAGS[0].closing] if turn.role == "assistant" else []  # Templates split answers at this.
        content = self.controls.broken(turn.content[:start], tags) + self.controls.broken(turn.content[start:], closing)
        return Turn.of(turn.role, content, **self.controls.broken(fields))

    def _marked(self, turn: Turn) -> Turn:
        """The marks go inside the outer whitespace, which templates trim."""
        role, fields = Role[turn.role.upper()], turn.fields
        fields |= {name: _mark(fields[name], Role.REASONING) for name in THOUGHT_FIELDS if name in fields}
        if "parts" in fields:
            fields["parts"] = [_mark(part, role) for part in fields["parts"]]
            return Turn.of(turn.role, "".join(fields["parts"]), **fields)
        text = turn.content
        thought, start = self._parts(turn) if role == Role.ASSISTANT else (slice(0, 0), 0)
        opening = text[: thought.start] + _mark(text[thought], Role.REASONING) + text[thought.stop : start]
        return Turn.of(turn.role, opening + _mark(text[start:], role), **fields)

    def _page(self, turns: Conversation, cue: bool) -> Page | None:
        """None if the template drops a turn, or if the marks change its layout in more than one place."""
        text, marked = self.apply(turns, cue), tuple(map(self._marked, turns))
        shown = self.apply(marked, cue)
        for role in (Role.SYSTEM, Role.USER, Role.ASSISTANT, Role.TOOL):
            asked = sum(turn.content.count(_OPEN[role]) for turn in marked if "tool_calls" not in turn.fields)
            if max(shown.count(_OPEN[role]), shown.count(_CLOSE) * (role == Role.ASSISTANT)) < asked:
                return None
        spans = _moved(_spans(shown), _MARKS.sub("", shown), text)
        return None if spans is None else Page(text, spans, len(text))

    def _rewritten(self, turns: Conversation) -> Page:
        """The template has cut the last answer up, as Qwen's does at a closing tag. Its marks show what is left."""
        page = self._page(turns, cue=False)
        if page is None or not page.spans:
            raise MfgeomError(f"The chat template drops or rewrites the answer {excerpt(turns[-1].content)}.")
        text, last = page.text.removesuffix(self.closing), page.spans[-1]
        start = max(last.start, len(text) - len(text.rpartition(KNOWN_TAGS[0].closing)[2].lstrip()))
        thought = Span(Role.REASONING, last.start, len(text[:start].rstrip().removesuffix(KNOWN_TAGS[0].closing)))
        return Page(text, [*page.spans[:-1], thought, Span(Role.ASSISTANT, start, len(text))], start)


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


def _mark(text: Any, role: Role) -> Any:
    core = text.strip() if isinstance(text, str) else ""
    return text.replace(core, _OPEN[role] + core + _CLOSE, 1) if core else text


def _spans(marked: str) -> list[Span]:
    """Where the marked texts lie, once the marks are taken out."""
    role_of = {mark: role for role, mark in _OPEN.items()}
    marks = [(found[0], found.start() - count) for count, found in enumerate(_MARKS.finditer(marked))]
    pairs = itertools.pairwise(marks)
    return [Span(role_of[mark], start, stop) for (mark, start), (end, stop) in pairs if mark != end == _CLOSE]


def _moved(spans: list[Span], unmarked: str, text: str) -> list[Span] | None:
    """The spans in the real text. Marks can hide a switch in a turn, such as SmolLM3's `/no_think`."""
    if unmarked == text:
        return spans
    start = common_length(unmarked, text)
    stop, shift = len(unmarked) - common_length(unmarked[start:][::-1], text[start:][::-1]), len(text) - len(unmarked)
    if sum(span.stop > start and span.start < stop for span in spans) > 1:
        return None
    moved = []
    for role, low, high in spans:
        is_after = low >= stop and high > start
        moved.append(Span(role, low + shift * is_after, high + shift if high > stop else min(high, start)))
    return moved
