"""Keeping a control token that is typed inside a message as text, so that it cannot forge a turn.

1. Before the template is applied, an unprintable character is put inside each such token.
2. The tokenizer then no longer recognises the token.
3. A copy of the tokenizer deletes that character before it cuts the text into words.
"""

import json
import re
from collections.abc import Collection
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

BREAK = "\ufdd7"
Offsets = list[tuple[int, int]]


class Controls:
    """The control tokens are the special ones, and any other added token that the template writes around turns."""

    def __init__(self, tokenizer: Any, markup: str) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self.by_id = {
            index: token.content
            for index, token in added
            if (token.special or token.content in markup) and len(token.content.strip()) > 1
        }
        self._pattern = re.compile("|".join(map(re.escape, self.by_id.values())) or "(?!)")

    def broken(self, value: Any, spared: Collection[str] = ()) -> Any:
        """A text, or the texts in a message's field, with each control token broken but those that are `spared`."""
        if isinstance(value, dict):
            return {name: self.broken(part) for name, part in value.items()}
        if isinstance(value, list):
            return [self.broken(part) for part in value]
        if not isinstance(value, str):
            return value
        return self._pattern.sub(
            lambda found: found[0] if found[0] in spared else BREAK.join([found[0][0], found[0][1:]]), value
        )

    def encode(self, text: str) -> tuple[list[int], Offsets]:
        """The ids of a text, and where in it each token lies."""
        if BREAK in text:
            found = self._mending.encode(text, add_special_tokens=False)
            return found.ids, found.offsets
        own = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return own.input_ids, own.offset_mapping

    @cached_property
    def _mending(self) -> Tokenizer:
        parts = json.loads(self._tokenizer.backend_tokenizer.to_str())
        steps = [{"type": "Replace", "pattern": {"String": BREAK}, "content": ""}, parts["normalizer"]]
        parts |= {"normalizer": {"type": "Sequence", "normalizers": list(filter(None, steps))}}
        parts |= {"truncation": None, "padding": None}
        for token in (token for token in parts["added_tokens"] if token["id"] in self.by_id):
            token["normalized"] = False  # Or it would be looked for after the mending.
        return Tokenizer.from_str(json.dumps(parts))
