"""Small questions to a tokenizer."""

import copy
from collections.abc import Sequence
from typing import Any

from mfgeom.core.errors import MfgeomError

_DOCUMENT_BREAK = "<|endoftext|>"


def token_ids(tokenizer: Any, texts: Sequence[str], special: bool = False) -> list[list[int]]:
    if not texts:
        return []
    return tokenizer(list(texts), add_special_tokens=special, return_attention_mask=False, verbose=False).input_ids


def decoded(tokenizer: Any, ids: Sequence[int]) -> str:
    return tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)


def text_after(tokenizer: Any, head: list[int], tail: list[int]) -> str:
    """Decoded after `head`, since some tokenizers drop a leading space from a text that stands alone."""
    before, whole = decoded(tokenizer, head), decoded(tokenizer, head + tail)
    return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(tail)


def token_texts(tokenizer: Any, ids: list[int]) -> list[str]:
    """What each token adds to the text. A character that spans several tokens goes to the last of them."""
    texts, context, start = [""] * len(ids), 0, 0
    for stop in range(1, len(ids) + 1):
        text = text_after(tokenizer, ids[context:start], ids[start:stop])
        if stop == len(ids) or not text.endswith("\N{REPLACEMENT CHARACTER}"):
            texts[stop - 1], context, start = text, start, stop
    return texts


def without_made_up_bos(tokenizer: Any) -> Any:
    """TransformerLens makes EOS the BOS of a tokenizer that has none, as Qwen's. This undoes that on a copy."""
    if (
        tokenizer.bos_token is None
        or tokenizer.bos_token != tokenizer.eos_token
        or tokenizer.init_kwargs.get("bos_token")
    ):
        return tokenizer
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.bos_token = None
    return tokenizer


def start_id(tokenizer: Any) -> int:
    """BOS, or else the break between training documents.

    EOS comes last, since tuning changes it: a base model and its chat model would start differently.
    """
    candidates = (tokenizer.bos_token_id, tokenizer.get_added_vocab().get(_DOCUMENT_BREAK), tokenizer.eos_token_id)
    for candidate in candidates:
        if candidate is not None:
            return int(candidate)
    raise MfgeomError('The tokenizer has neither a BOS nor an EOS token. Set start_token = "tokenizer".')


def special_ids(tokenizer: Any) -> set[int]:
    """Markers such as EOS. The unknown token is not among them, since it stands for text."""
    added = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    markers = {*added, *tokenizer.all_special_ids} - {tokenizer.unk_token_id}
    return markers | {tokenizer.bos_token_id, tokenizer.eos_token_id} - {None}


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many leading tokens, or characters, two texts share."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
