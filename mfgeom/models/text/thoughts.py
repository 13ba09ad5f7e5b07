"""Telling a reasoning model's thoughts from its answer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mfgeom.models.text.rows import Role
from mfgeom.models.text.tokens import decoded, token_texts


class Tags(NamedTuple):
    opening: str
    closing: str


_TO_FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"
KNOWN_TAGS = (
    Tags("<think>", "</think>"),
    Tags("[THINK]", "[/THINK]"),
    Tags("<|channel>thought", "<channel|>"),
    Tags("<|channel|>analysis<|message|>", _TO_FINAL),
    Tags("<|channel|>commentary", _TO_FINAL),
)
"""Those of Qwen and DeepSeek, Mistral, Gemma 4 and gpt-oss. Others are learned from what a template prints."""


class Parts(NamedTuple):
    """Places in a reply's text."""

    thought: slice
    answer_start: int


class Thoughts(NamedTuple):
    """How a template's replies are written."""

    own: tuple[Tags, ...] = ()
    """The tags that the template itself uses."""
    lead: str = ""
    """What a model writes between the generation prompt and an answer that has no thoughts, such as a channel."""

    def left_open(self, cue: str) -> Tags | None:
        """The tags of a thought that this generation prompt has begun."""
        is_open = (tags for tags in (*self.own, *KNOWN_TAGS) if cue.rfind(tags.opening) > cue.rfind(tags.closing))
        return next(is_open, None)

    def parts(self, reply: str, begun: Tags | None = None) -> Parts:
        """A thought counts only at the start of a reply. One that is never closed leaves no answer."""
        bare = reply.lstrip()
        tags = begun or next((tags for tags in (*self.own, *KNOWN_TAGS) if bare.startswith(tags.opening)), None)
        if tags is None:
            if bare and any(tag.startswith(bare) for tag in (self.lead, *(tags.opening for tags in self.own))):
                return Parts(slice(0, 0), len(reply))  # It was cut off inside a tag.
            has_lead = self.lead and bare.startswith(self.lead)
            return Parts(slice(0, 0), _after_spaces(reply, reply.index(self.lead) + len(self.lead)) if has_lead else 0)
        start = _after_spaces(reply, len(reply) - len(bare.removeprefix(tags.opening)))
        thought, closing, _ = reply[start:].partition(tags.closing)
        answer_start = _after_spaces(reply, start + len(thought) + len(closing))
        return Parts(slice(start, start + len(thought.rstrip())), answer_start)

    def answer(self, cue: str, reply: str) -> str:
        """The answer alone, of a reply that was generated after this cue."""
        return (cue + reply)[max(self._after(cue, reply).answer_start, len(cue)) :]

    def roles(self, tokenizer: Any, cue: str, ids: Sequence[int]) -> list[int]:
        """The role of each token that was generated after this cue."""
        parts = self._after(cue, decoded(tokenizer, ids))
        if parts.answer_start <= len(cue):
            return [Role.ASSISTANT] * len(ids)
        stops = len(cue) + np.cumsum([len(text) for text in token_texts(tokenizer, list(ids))], dtype=int)
        starts = np.r_[len(cue), stops[:-1]]
        stops = np.maximum(stops, starts + 1)  # A token that holds only part of a character goes with the next.
        is_thought = (stops > parts.thought.start) & (starts < parts.thought.stop)
        has_answer = parts.answer_start < len(cue + decoded(tokenizer, ids))
        is_answer = has_answer & (stops > parts.answer_start)
        return np.select([is_answer, is_thought], [Role.ASSISTANT, Role.REASONING], Role.MARKUP).tolist()

    def newest_role(self, cue: str, reply: str) -> int:
        """The role of the last token so far, while a reply is still being written."""
        parts, whole = self._after(cue, reply), cue + reply
        if parts.answer_start < len(whole):
            return Role.ASSISTANT
        is_thinking = parts.thought.stop > parts.thought.start and not whole[parts.thought.stop :].strip()
        return Role.REASONING if is_thinking else Role.MARKUP

    def _after(self, cue: str, reply: str) -> Parts:
        """Places in `cue + reply`. The cue may hold the start of the thought or of the answer."""
        begun = self.left_open(cue)
        start = cue.rfind(begun.opening) if begun else len(cue)
        if not begun and self.lead and self.lead in cue:
            return Parts(slice(0, 0), start)
        thought, answer_start = self.parts((cue + reply)[start:], begun)
        return Parts(slice(start + thought.start, start + thought.stop), start + answer_start)


def _after_spaces(text: str, place: int) -> int:
    return len(text) - len(text[place:].lstrip())
