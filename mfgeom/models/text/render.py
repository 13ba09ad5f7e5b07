"""`render`: from a text, a prompt with an ending, or a conversation to token ids and their roles.

Everything that runs a model gets its tokens here, so a text is the same tokens wherever it goes.

1. Decide whether the text is plain or a conversation.
2. Tokenize its prompt alone, and then with what follows, so that the seam falls where the model would meet it.
3. Give it exactly one start token, and refuse it if it is empty or too long.
"""

from collections.abc import Sequence
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from mfgeom.core.errors import MfgeomError, excerpt
from mfgeom.core.limits import MAX_TEXT_CHARACTERS, require_within
from mfgeom.core.text.conversations import Conversation, Exchange, Text, Turn, transcript
from mfgeom.models.config import HookConfig
from mfgeom.models.info import ModelInfo
from mfgeom.models.text.chat import Page, Template, split_thoughts
from mfgeom.models.text.tokens import common_length, start_id, token_ids

_UNSPACED_SCRIPTS = "\u0e00"
"""From Thai on, Unicode's scripts mostly put no spaces between words."""


class Role(IntEnum):
    MARKUP = 0
    """The start token, and whatever a template adds."""
    SYSTEM = 1
    USER = 2
    """A user's turn, or a plain text."""
    ASSISTANT = 3
    ENDING = 4
    """What follows a plain prompt."""


class Row(NamedTuple):
    """One text as tokens."""

    ids: tuple[int, ...]
    roles: tuple[int, ...]
    prompt_length: int
    """The tokens before those that are scored or generated."""
    reply_start: int
    """The tokens before the last answer. Under `prompt_length` if the prompt holds the start of that answer."""
    has_start: bool = True
    label: str = ""
    """The text, for messages."""
    difference: int | None = None
    """The position at which the row first differs from its twin, if it has one."""
    place: tuple[int, int] = (0, 0)
    """Which of the caller's prompts this is, and how many there are. A dose may differ by prompt."""

    def extended(self, tokens: Sequence[int]) -> "Row":
        """With these generated tokens at its end."""
        role = Role.ASSISTANT if Role.MARKUP in self.roles[1:] else Role.ENDING
        return self._replace(ids=(*self.ids, *tokens), roles=self.roles + (role,) * len(tokens))


def render(
    info: ModelInfo,
    texts: Sequence[Text],
    config: HookConfig,
    continuations: Sequence[str] | None = None,
    chat: Sequence[bool] | None = None,
    room: int = 0,
) -> list[Row]:
    """Tokenize without truncating.

    Args:
        info: The model.
        texts: Plain texts, prompts with endings, or conversations.
        config: Its chat template, system prompt and start token apply.
        continuations: What is scored after each text.
        chat: For each text, false to keep a string out of the template.
        room: How many tokens will be generated after each text.
    """
    renderer = _Renderer(info, config)
    rows: dict[int, Row] = {}
    plain: dict[int, tuple[Text, str | None]] = {}
    for index, text in enumerate(texts):
        continuation = None if continuations is None else continuations[index]
        length = len(transcript(text)) + len(continuation or "")
        require_within("characters in one text", length, MAX_TEXT_CHARACTERS, "Split it; mfgeom never truncates.")
        if isinstance(text, str | Exchange) and not (config.uses_chat and (chat is None or chat[index])):
            plain[index] = text, continuation
        else:
            rows[index] = renderer.conversation(text, continuation, generating=room > 0)
    rows.update(zip(plain, renderer.plain(list(plain.values()), generating=room > 0), strict=True))
    ordered = [rows[index] for index in range(len(texts))]
    if continuations is not None:
        room -= 1  # A continuation's last token is only predicted, and never run.
    for row in ordered:
        _require_usable(info, row, room)
    return ordered


def answered(
    info: ModelInfo, prompts: Sequence[Text], config: HookConfig, replies: Sequence[str]
) -> list[Conversation | None]:
    """Each prompt with its reply, as a conversation. None for a plain text that no template applies to."""
    renderer = _Renderer(info, config)
    chats: list[Conversation | None] = []
    for prompt, reply in zip(prompts, replies, strict=True):
        if isinstance(prompt, str | Exchange) and not config.uses_chat:
            chats.append(None)
            continue
        *turns, last = renderer.turns(prompt)
        if last.role == "assistant":  # The reply goes on from an answer that the prompt began.
            chats.append((*turns, Turn("assistant", last.content.strip(" ") + reply)))
        else:
            chats.append((*turns, last, Turn("assistant", reply)))
    return chats


def numbered(rows: Sequence[Row], numbers: Sequence[int]) -> list[Row]:
    """Note which of the caller's prompts each row comes from."""
    count = max(numbers) + 1
    return [row._replace(place=(number, count)) for row, number in zip(rows, numbers, strict=True)]


def with_differences(rows: Sequence[Row], twins: Sequence[object]) -> list[Row]:
    """Note where each row first differs from the others that have its entry in `twins`. None means no twin."""
    families: dict[object, set[tuple[int, ...]]] = {}
    for row, key in zip(rows, twins, strict=True):
        families.setdefault(key, set()).add(row.ids)
    shared = {key: common_length(min(ids), max(ids)) for key, ids in families.items() if len(ids) > 1}
    shared.pop(None, None)
    return [row._replace(difference=shared.get(key)) for row, key in zip(rows, twins, strict=True)]


def join_at_seam(prompt: str, continuation: str) -> tuple[str, str]:
    """Any spaces between the two become one, which leads the continuation. Its trailing spaces go.

    >>> join_at_seam("Rain  ", " fell ")
    ('Rain', ' fell')
    """
    space = " " if prompt.endswith(" ") or continuation.startswith(" ") else ""
    return prompt.rstrip(" "), space + continuation.strip(" ")


class _Renderer:
    def __init__(self, info: ModelInfo, config: HookConfig) -> None:
        self.config, self.tokenizer = config, info.tokenizer(as_published=config.start_policy != "one")
        self.one_start = config.start_policy == "one"

    @cached_property
    def template(self) -> Template:
        return Template(self.tokenizer, self.config.chat_template, self.config.template_options)

    @cached_property
    def adds_bos(self) -> bool:
        return token_ids(self.tokenizer, ["a"], special=True)[0][0] == self.tokenizer.bos_token_id

    def plain(self, items: Sequence[tuple[Text, str | None]], generating: bool) -> list[Row]:
        """Many at once, since a tokenizer is quickest on a list."""
        parts = [self._plain_parts(text, continuation, generating) for text, continuation in items]
        wholes = [prompt + ending for prompt, ending in parts]
        distinct = list({*wholes, *(prompt for prompt, _ in parts)})
        ids = dict(zip(distinct, token_ids(self.tokenizer, distinct, special=not self.one_start), strict=True))
        start = start_id(self.tokenizer) if self.one_start and items else None
        rows = []
        for (prompt, ending), whole, (_, continuation) in zip(parts, wholes, items, strict=True):
            tokens = ids[whole]
            if continuation is not None:
                tokens = ids[prompt] + self._continuation(prompt, ending, ids[prompt], tokens)
            length = common_length(ids[prompt], tokens)
            roles = (Role.USER,) * length + (Role.ENDING,) * (len(tokens) - length)
            row = Row(tuple(tokens), roles, length, length, self.one_start, whole)
            rows.append(row if start is None else _with_one_start(row, start))
        return rows

    def conversation(self, text: Text, continuation: str | None, generating: bool) -> Row:
        turns = self.turns(text)
        reply = turns[-1].content.strip(" ") if turns[-1].role == "assistant" else ""
        turns = turns[:-1] if turns[-1].role == "assistant" else turns
        if turns and (reply or continuation is not None or generating):
            turns = (*turns[:-1], turns[-1]._replace(content=turns[-1].content.rstrip(" ")))
        thoughts, reply = split_thoughts(reply)
        page = self.template.lay_out(turns, thoughts, at_answer=bool(reply) or not generating)
        head, roles = self._page_tokens(page)
        ids = head + self._after(page.text, head, reply)
        is_prompt = generating or continuation is not None
        length = len(ids) if is_prompt else len(head)
        label = transcript(text)
        if continuation is not None and reply:
            space = " " if label.endswith(" ") else ""
            _, ending = join_at_seam(reply + space, continuation)
            whole = head + self._after(page.text, head, reply + ending)
            ids = ids + self._continuation(reply, ending, ids, whole)
        elif continuation is not None:
            answer = self._after(page.text, head, continuation.strip(" "))
            ids = ids + answer[: 1 if self.config.rules.first_token_only else None]
        roles += [Role.ASSISTANT] * (len(ids) - len(head))
        row = Row(tuple(ids), tuple(roles), length, len(head), self.one_start, label + (continuation or ""))
        # A template of a model with no BOS opens with a marker of its own, which serves as the start token.
        needs_bos = self.tokenizer.bos_token_id is not None and (self.one_start or self.adds_bos)
        return _with_one_start(row, self.tokenizer.bos_token_id) if needs_bos else row

    def _plain_parts(self, text: Text, continuation: str | None, generating: bool) -> tuple[str, str]:
        whole = transcript(text)
        if continuation is not None:
            return join_at_seam(whole, continuation)
        if generating:
            return whole.rstrip(" "), ""
        prompt = text.prompt.rstrip(" ") if isinstance(text, Exchange) else whole
        return prompt, whole.removeprefix(prompt)

    def turns(self, text: Text) -> Conversation:
        turns: Conversation
        if isinstance(text, Exchange):
            turns = (*self.template.parse(text.prompt), Turn("assistant", text.ending))
        else:
            turns = self.template.parse(text) if isinstance(text, str) else text
        if self.config.system is not None and turns[0].role != "system":
            turns = (Turn("system", self.config.system), *turns)
        return turns

    def _page_tokens(self, page: Page) -> tuple[list[int], list[int]]:
        """A space that ends the template belongs to the answer's first token."""
        found = self.tokenizer(
            page.text.rstrip(" "), add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        roles: list[int] = [Role.MARKUP] * len(found.input_ids)
        for index, (low, high) in enumerate(found.offset_mapping):
            for span in page.spans:
                if high > span.start and low < span.stop:
                    roles[index] = Role[span.role.upper()]
        return found.input_ids, roles

    def _after(self, opening: str, head: list[int], answer: str) -> list[int]:
        """An answer's tokens. If its first would merge into the template, it is tokenized alone."""
        if not answer:
            return []
        (whole,) = token_ids(self.tokenizer, [opening + answer])
        if whole[: len(head)] == head:
            return whole[len(head) :]
        space = " " if opening.endswith(" ") else ""
        return token_ids(self.tokenizer, [space + answer])[0]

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
