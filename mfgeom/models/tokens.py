"""Turning texts into token ids under a start-token policy and, optionally, a chat template."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mfgeom.core.errors import MfgeomError, excerpt
from mfgeom.models.config import HookConfig
from mfgeom.models.info import ModelInfo

_PLACEHOLDER = "mfgeom-content-placeholder"


class Encoded(NamedTuple):
    ids: list[int]
    start: int
    stop: int
    """`ids[start:stop]` is the text itself: the tokens that are pooled."""


def encode(info: ModelInfo, texts: Sequence[str], config: HookConfig, room: int = 0) -> list[Encoded]:
    """Tokenize without truncating. Each text must leave `room` more tokens free in the context."""
    tokenizer = tokenizer_of(info, config)
    if config.chat_template:
        encoded = _encode_chat(tokenizer, texts, config)
    else:
        rows = token_ids(tokenizer, texts, special=config.start_policy == "tokenizer")
        encoded = [Encoded(ids, 0, len(ids)) for ids in rows]
    # A chat template of a model with no BOS opens with a marker of its own, which serves as the start token.
    if config.start_policy == "one" and not (config.chat_template and tokenizer.bos_token_id is None):
        start = start_id(tokenizer)
        encoded = [_with_one_start(item, start) for item in encoded]
    for text, item in zip(texts, encoded, strict=True):
        if item.stop <= item.start:
            raise MfgeomError(f"The text {excerpt(text)} is empty once tokenized. Fill it in or remove it.")
        require_fits(info, text, len(item.ids) + room)
    skip = config.skip_tokens
    return [item._replace(start=item.start + skip) if item.start + skip < item.stop else item for item in encoded]


def token_ids(tokenizer: Any, texts: Sequence[str], special: bool = False) -> list[list[int]]:
    return tokenizer(list(texts), add_special_tokens=special, return_attention_mask=False, verbose=False).input_ids


def text_after(tokenizer: Any, head: list[int], tail: list[int]) -> str:
    """Decoded after `head`, since some tokenizers drop a leading space from a text that stands alone."""
    before, whole = (tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in (head, head + tail))
    return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(tail)


def token_texts(tokenizer: Any, ids: list[int]) -> list[str]:
    """What each token adds to the text. A character that spans several tokens goes to the last of them."""
    texts, context, start = [""] * len(ids), 0, 0
    for stop in range(1, len(ids) + 1):
        text = text_after(tokenizer, ids[context:start], ids[start:stop])
        if stop == len(ids) or not text.endswith("\N{REPLACEMENT CHARACTER}"):
            texts[stop - 1], context, start = text, start, stop
    return texts


def require_fits(info: ModelInfo, text: str, length: int) -> None:
    if length > info.model.cfg.n_ctx:
        raise MfgeomError(
            f"The text {excerpt(text)} needs {length:,} tokens, which is longer than the model's context of "
            f"{info.model.cfg.n_ctx:,}. Shorten or split it; mfgeom never truncates."
        )


def start_id(tokenizer: Any) -> int:
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if start is None:
        raise MfgeomError('The tokenizer has neither a BOS nor an EOS token. Set start_token = "tokenizer".')
    return int(start)


def tokenizer_of(info: ModelInfo, config: HookConfig) -> Any:
    """The tokenizer as published, where its own special tokens matter."""
    if info.native_tokenizer is not None:
        return info.native_tokenizer
    own = info.model.tokenizer
    if own is None:
        raise MfgeomError("The model has no tokenizer. Give it one with `model.set_tokenizer(tokenizer)`.")
    if config.start_policy == "one":
        return own
    from transformers import AutoTokenizer

    try:
        info.native_tokenizer = AutoTokenizer.from_pretrained(own.name_or_path, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise MfgeomError(
            'start_token = "tokenizer" needs the tokenizer as published, and TransformerLens has changed this '
            "model's copy. Load the model with `mg.load_model(name)`."
        ) from error
    return info.native_tokenizer


def _with_one_start(item: Encoded, start: int) -> Encoded:
    leading = next((index for index, token in enumerate(item.ids) if token != start), len(item.ids))
    shift = 1 - leading
    return Encoded([start, *item.ids[leading:]], max(1, item.start + shift), item.stop + shift)


def _encode_chat(tokenizer: Any, texts: Sequence[str], config: HookConfig) -> list[Encoded]:
    template = config.chat_template if isinstance(config.chat_template, str) else tokenizer.chat_template
    if not template:
        raise MfgeomError("The tokenizer has no chat template. Turn chat_template off, or set it to Jinja source.")
    turns = [[{"role": "user", "content": text}] for text in (_PLACEHOLDER, *texts)]
    own = {"chat_template": template} if isinstance(template, str) else {}
    frame, *rendered = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True, **own)
    before, found, after = frame.partition(_PLACEHOLDER)
    if not found or not all(text.startswith(before) and text.endswith(after) for text in rendered):
        raise MfgeomError("The chat template does not place the user's text in one fixed spot. Use another.")
    # The template carries its own special tokens, except a BOS that it leaves to the tokenizer.
    bos = tokenizer.bos_token_id
    adds_bos = token_ids(tokenizer, ["a"], special=True)[0][0] == bos
    batch = tokenizer(rendered, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    encoded = []
    for text, ids, offsets in zip(rendered, batch.input_ids, batch.offset_mapping, strict=True):
        inside = [i for i, (low, high) in enumerate(offsets) if high > len(before) and low < len(text) - len(after)]
        item = Encoded(ids, inside[0], inside[-1] + 1) if inside else Encoded(ids, 0, 0)
        encoded.append(_with_one_start(item, bos) if adds_bos else item)
    return encoded
