"""`render`: from a text, a prompt with an ending, or a conversation to token ids and their roles.

Everything that runs a model gets its tokens here, so a text is the same tokens wherever it goes.

1. Decide whether the text is plain or a conversation.
2. Tokenize its prompt alone, and then with what follows, so that the seam falls where the model would meet it.
3. Give it exactly one start token, and refuse it if it is empty or too long.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from mfgeom.core.errors import MfgeomError, excerpt
from mfgeom.core.limits import MAX_TEXT_CHARACTERS, require_within
from mfgeom.core.text.conversations import THOUGHT_FIELDS, Conversation, Exchange, Text, Turn, as_token_ids, transcript
from mfgeom.models.config import HookConfig
from mfgeom.models.info import ModelInfo
from mfgeom.models.text.chat import Page, Template
from mfgeom.models.text.parsing import parse
from mfgeom.models.text.rows import Role, Row
from mfgeom.models.text.tokens import common_length, decoded, start_id, token_ids

_UNSPACED_SCRIPTS = "\u0e00"
"""From Thai on, Unicode's scripts mostly put no spaces between words."""


def render(
    info: ModelInfo,
    texts: Sequence[Text],
    config: HookConfig,
    continuations: Sequence[str] | None = None,
    chat: Sequence[bool] | None = None,
    room: int = 0,
    any_length: bool = False,
) -> list[Row]:
    """Tokenize without truncating.

    Args:
        info: The model.
        texts: Plain texts, prompts with endings, or conversations.
        config: Its chat template, system prompt and start token apply.
        continuations: What is scored after each text.
        chat: For each text, false to keep a string out of the template.
        room: How many tokens will be generated after each text.
        any_length: Leave it to the caller to deal with rows that are too long.
    """
    renderer = _Renderer(info, config)
    rows: dict[int, Row] = {}
    plain: dict[int, tuple[Text, str | None]] = {}
    for index, text in enumerate(texts):
        continuation = None if continuations is None else continuations[index]
        length = len(transcript(text)) + len(continuation or "")
        require_within("characters in one text", length, MAX_TEXT_CHARACTERS, "Split it; mfgeom never truncates.")
        if _is_plain(text, config.uses_chat and (chat is None or chat[index])):
            plain[index] = text, continuation
        else:
            rows[index] = renderer.conversation(text, continuation, generating=room > 0)
    rows.update(zip(plain, renderer.plain(list(plain.values()), generating=room > 0), strict=True))
    ordered = [rows[index]._replace(source=text) for index, text in enumerate(texts)]
    if continuations is not None:
        room -= 1  # A continuation's last token is only predicted, and never run.
    for row in () if any_length else ordered:
        _require_usable(info, row, room)
    return ordered


def answered(
    info: ModelInfo, prompts: Sequence[Text], config: HookConfig, replies: Sequence[tuple[str, list[int]]]
) -> list[Conversation | None]:
    """Each prompt with its reply's text and ids, as a conversation. None for a text that no template applies to."""
    renderer = _Renderer(info, config)
    options = {"template_options": dict(config.template_options)} if config.template_options else {}
    chats: list[Conversation | None] = []
    for prompt, (text, ids) in zip(prompts, replies, strict=True):
        if _is_plain(prompt, config.uses_chat):
            chats.append(None)
            continue
        turns = renderer.turns(prompt)
        # The reply may go on from an answer that the prompt began.
        *earlier, last = turns if turns[-1].role == "assistant" else (*turns, Turn("assistant", ""))
        before = renderer.generated(last)
        content = (last.content if before else last.content.rstrip(" ")) + text
        fields = last.as_text().fields | options | {"token_ids": [*(before[1] if before else ()), *ids]}
        chats.append((*earlier, Turn.of("assistant", content, **fields)))
    return chats


def with_reply(info: ModelInfo, config: HookConfig, head: Row, ids: Sequence[int]) -> Row:
    """A prompt's row, followed by the tokens that were generated after it."""
    if head.cue is None:
        return head.extended(ids)
    template = template_of(info, config)
    return head.extended(ids, template.thoughts.roles(template.tokenizer, head.cue, ids))


def template_of(info: ModelInfo, config: HookConfig) -> Template:
    """Kept on the model, since learning a template's ways takes a few trial layouts."""
    tokenizer = info.tokenizer(as_published=config.start_policy != "one")
    key = (
        "template",
        id(tokenizer),
        len(tokenizer),
        str(tokenizer.chat_template),
        config.chat_template,
        config.written_options,
    )
    if key not in info.measured:
        info.measured[key] = Template(tokenizer, config.chat_template, config.template_options)
    return info.measured[key]


def join_at_seam(prompt: str, continuation: str) -> tuple[str, str]:
    """Any spaces between the two become one, which leads the continuation. Its trailing spaces go.

    >>> join_at_seam("Rain  ", " fell ")
    ('Rain', ' fell')
    """
    space = " " if prompt.endswith(" ") or continuation.startswith(" ") else ""
    return prompt.rstrip(" "), space + continuation.strip(" ")


def _is_plain(text: Text, uses_chat: bool) -> bool:
    """A reply that was generated without the template is read without it."""
    is_generated = isinstance(text, Exchange) and text.token_ids is not None
    return is_generated or (isinstance(text, str | Exchange) and not uses_chat)


class _Renderer:
    def __init__(self, info: ModelInfo, config: HookConfig) -> None:
        self.info, self.config = info, config
        self.tokenizer = info.tokenizer(as_published=config.start_policy != "one")
        self.one_start = config.start_policy == "one"

    @cached_property
    def template(self) -> Template:
        return template_of(self.info, self.config)

    @cached_property
    def adds_bos(self) -> bool:
        return token_ids(self.tokenizer, ["a"], special=True)[0][0] == self.tokenizer.bos_token_id

    def plain(self, items: Sequence[tuple[Text, str | None]], generating: bool) -> list[Row]:
        """Many at once, since a tokenizer is quickest on a list."""
        parts = [self._plain_parts(text, continuation, generating) for text, continuation in items]
        distinct = list({*(prompt + ending for prompt, ending, _ in parts), *(prompt for prompt, _, _ in parts)})
        ids = dict(zip(distinct, token_ids(self.tokenizer, distinct, special=not self.one_start), strict=True))
        start = start_id(self.tokenizer) if self.one_start and items else None
        rows = []
        for (prompt, ending, generated), (text, continuation) in zip(parts, items, strict=True):
            head, whole = ids[prompt], ids[prompt + ending]
            if whole[: len(head)] != head and (length := self._seam(prompt, ending, not self.one_start)):
                head = whole[:length]
            scored = [] if continuation is None else self._continuation(prompt, ending, head, whole)
            tokens = [*head, *generated, *scored] if generated is not None else head + scored if scored else whole
            reply_start = common_length(head, tokens)
            length = len(tokens) - len(scored) if generating or scored else reply_start
            after = Role.ENDING if generated is None else Role.ASSISTANT
            roles = (Role.USER,) * reply_start + (after,) * (len(tokens) - reply_start)
            row = Row(
                tuple(tokens), roles, length, reply_start, self.one_start, transcript(text) + ending * bool(scored)
            )
            row = row._replace(is_unanswered=generated is not None and not decoded(self.tokenizer, generated).strip())
            rows.append(row if start is None else _with_one_start(row, start))
        return rows

    def conversation(self, text: Text, continuation: str | None, generating: bool) -> Row:
        turns, goes_on = self.turns(text), generating or continuation is not None
        if goes_on and isinstance(text, str) and turns[-1].role == "user":
            turns = (*turns[:-1], turns[-1].saying(turns[-1].content.rstrip(" ")))
        row = self._up_to_reply(turns, goes_on, generating)
        if goes_on:
            row = row._replace(prompt_length=len(row.ids), is_unanswered=False)
        if continuation is not None:
            row = self._continued(row, turns, continuation)
        row = row._replace(label=transcript(text) + (continuation or ""))
        bos, controls = self.tokenizer.bos_token_id, self.template.controls.by_id
        # A template that opens with a marker of its own uses that as its start token.
        has_own_start = self.one_start and row.ids[0] != bos and row.ids[0] in controls
        return (
            _with_one_start(row, bos)
            if bos is not None and (self.one_start or self.adds_bos) and not has_own_start
            else row
        )

    def turns(self, text: Text) -> Conversation:
        turns: Conversation
        if isinstance(text, Exchange):
            *earlier, last = parse(self.template, text.prompt)
            turns = (*earlier, last.saying(last.content.rstrip(" ")), Turn("assistant", text.ending.strip(" ")))
        else:
            turns = parse(self.template, text) if isinstance(text, str) else text
        if self.config.system is not None and turns[0].role != "system":
            turns = (Turn("system", self.config.system), *turns)
        return turns

    def generated(self, turn: Turn) -> tuple[str, tuple[int, ...]] | None:
        """What was given of a generated answer, and the ids that followed. None if its text has been changed since."""
        ids = as_token_ids(turn.fields.get("token_ids"))
        if ids is None or max(ids, default=0) >= self.info.vocabulary:
            return None
        tail = decoded(self.tokenizer, ids)
        given = turn.content.removesuffix(tail) if turn.content.endswith(tail) else None
        if given is None and turn.content.strip() == tail.strip():  # A file's reader has tidied it.
            given = ""
        return None if given is None else (given.rstrip(" "), ids)

    def _up_to_reply(self, turns: Conversation, goes_on: bool, generating: bool) -> Row:
        *earlier, last = turns
        if last.role != "assistant":
            return self._row(self.template.cued(turns) if generating else self.template.before_answer(turns))
        if found := self.generated(last):
            return self._with_generated((*earlier, last.as_text().saying(found[0])), found[1])
        if not (last.content.strip() or last.as_text().fields.keys() & {"tool_calls", *THOUGHT_FIELDS}):
            return self._up_to_reply(tuple(earlier), goes_on, generating)._replace(is_unanswered=True)
        last = last.as_text() if "token_ids" in last.fields else last
        last = last.saying(last.content.rstrip(" ")) if goes_on else last
        page = self.template.unfinished((*earlier, last)) or self.template.answered((*earlier, last))
        row = self._row(page)
        return row._replace(is_unanswered=Role.ASSISTANT not in row.roles[row.reply_start :])

    def _with_generated(self, turns: Conversation, ids: tuple[int, ...]) -> Row:
        """The prompt as `generate` laid it out, and then the very tokens that it chose."""
        renderer, options = self, turns[-1].fields.get("template_options")
        if options and self.config.template_options is None:
            renderer = _Renderer(self.info, self.config.replace(template_options=options))
        head = renderer._up_to_reply(turns, goes_on=True, generating=True)
        cue, thoughts = head.cue or "", renderer.template.thoughts
        row = with_reply(self.info, renderer.config, head, ids)
        reply = decoded(self.tokenizer, ids)
        is_answered = Role.ASSISTANT in head.roles[head.reply_start :] or thoughts.answer(cue, reply).strip()
        return row._replace(prompt_length=len(head.ids), is_unanswered=not is_answered, cue=cue + reply)

    def _row(self, page: Page) -> Row:
        """A space that ends the template belongs to the answer's first token."""
        has_answer = page.answer_start < len(page.text)
        ids, offsets = self.template.controls.encode(page.text if has_answer else page.text.rstrip(" "))
        starts, stops = np.array(offsets, dtype=int).reshape(-1, 2).T
        roles = np.full(len(ids), Role.MARKUP)
        for span in (span for span in page.spans if span.start < span.stop):
            roles[stops.searchsorted(span.start, "right") : starts.searchsorted(span.stop)] = span.role
        before = int(stops.searchsorted(page.answer_start, "right")) if has_answer else len(ids)
        row = Row(tuple(ids), tuple(roles.tolist()), before, before, self.one_start)
        return row._replace(label=page.text, cue=self.template.cue_of(page))

    def _continued(self, row: Row, turns: Conversation, continuation: str) -> Row:
        """`row.label` is still the text that the template laid out."""
        page, encode = row.label, self.template.controls.encode
        is_begun = row.reply_start < len(row.ids)
        if is_begun:
            ending = join_at_seam(turns[-1].content, continuation)[1]
        else:
            ending = self.template.printed(continuation.strip(" "))
        ending = self.template.controls.broken(ending)
        head, whole = list(row.ids), encode(page + ending)[0]
        if whole[: len(head)] != head and head == encode(page)[0] and (length := self._seam(page, ending, False)):
            roles = (*row.roles[:length], *row.roles[-1:] * (length - len(head)))
            head = whole[:length]
            row = row._replace(ids=tuple(head), roles=roles, prompt_length=length)
            row = row if is_begun else row._replace(reply_start=length)
        if is_begun:
            return row.extended(self._continuation(page, ending, head, whole))
        if whole[: len(head)] != head:  # Its first token would merge into the template, so it is tokenized alone.
            whole = head + encode(" " * page.endswith(" ") + ending)[0]
        return row.extended(whole[len(head) :][: 1 if self.config.rules.first_token_only else None])

    def _plain_parts(
        self, text: Text, continuation: str | None, generating: bool
    ) -> tuple[str, str, tuple[int, ...] | None]:
        """The prompt, the text that follows it, and the ids of a reply that was generated after it."""
        whole = transcript(text)
        if isinstance(text, Exchange) and text.token_ids is not None and continuation is None:
            found = self.generated(Turn.of("assistant", text.ending, token_ids=text.token_ids))
            if found and found[0] in ("", text.prompt.strip(" ")):
                return text.prompt.rstrip(" "), "", found[1]
        if continuation is not None:
            return *join_at_seam(whole, continuation), None
        if generating:
            return whole.rstrip(" "), "", None
        prompt = text.prompt.rstrip(" ") if isinstance(text, Exchange) else whole
        return prompt, whole.removeprefix(prompt), None

    def _seam(self, prompt: str, ending: str, special: bool) -> int | None:
        """How many of the joined text's tokens a prompt that ends in whitespace has, if none of them crosses the seam.

        Two line breaks can be one token at the end of a text, and two before a word.
        """
        if not prompt[-1:].isspace() or self.config.rules.first_token_only:
            return None
        found = self.tokenizer(prompt + ending, add_special_tokens=special, return_offsets_mapping=True, verbose=False)
        for index, (start, stop) in enumerate(found.offset_mapping):
            if stop > len(prompt):
                return index if start >= len(prompt) else None
        return None

    def _continuation(self, prompt: str, ending: str, head: list[int], whole: list[int]) -> list[int]:
        """The tokens that a continuation has in the joined text. The paper takes its first, tokenized alone."""
        if self.config.rules.first_token_only:
            return token_ids(self.tokenizer, [ending])[0][:1]
        seam = prompt[-1:] + ending[:1]
        if (seam.isalpha() and max(seam) < _UNSPACED_SCRIPTS) or whole[: len(head)] != head:
            raise MfgeomError(
                f"The continuation {ending!r} merges with the last token of its prompt (...{prompt[-30:]!r}), so "
                "it has no probability of its own. Start it with a space, or end the prompt at a word boundary."
            )
        return whole[len(head) :]


def _with_one_start(row: Row, start: int) -> Row:
    leading = next((index for index, token in enumerate(row.ids) if token != start), len(row.ids))
    return row._replace(
        ids=(start, *row.ids[leading:]),
        roles=(Role.MARKUP, *row.roles[leading:]),
        prompt_length=max(1, row.prompt_length + 1 - leading),
        reply_start=max(1, row.reply_start + 1 - leading),
    )


def _require_usable(info: ModelInfo, row: Row, room: int) -> None:
    if not any(row.roles) or (room < 0 and not 0 < row.prompt_length < len(row.ids)):
        raise MfgeomError(f"The text {excerpt(row.label)}, or a part of it, is empty once tokenized. Fill it in.")
    if info.context is not None and len(row.ids) + room > info.context:
        raise MfgeomError(
            f"The text {excerpt(row.label)} needs {len(row.ids) + room:,} tokens, which is longer than the model's "
            f"context of {info.context:,}. Shorten or split it; mfgeom never truncates."
        )
