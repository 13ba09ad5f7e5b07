"""What differs between the three kinds of model: a bridge, a `HookedTransformer` and a custom module."""

from collections.abc import Callable, Iterator
from typing import Any

import einops
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor, nn

from mfgeom.core import undo
from mfgeom.models.watch import Around, Generation, Watcher, note_padding

Logits = Float[Tensor, "_row _column vocabulary"]
"""A pass may unembed only some positions, so these axes need not be those of its tokens."""
_Wrapper = tuple[Any, str, Callable[..., Any] | None]
"""An object, the name of one of its methods, and what is called in its place."""
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")


class Custom:
    """A hooked module of the user's, and the behaviour that the other kinds start from."""

    def __init__(self, model: Any, watcher: Watcher) -> None:
        self.model, self.watcher = model, watcher

    def watch(self) -> None:
        """Follow the user's own calls, and make them take turns with other threads."""
        for owner, name, wrapper in self._wrappers():
            Around(self.watcher, owner, name, wrapper)
        for name in ("run_with_hooks", "run_with_cache"):
            Around(self.watcher, self.model, name)
        for name in ("generate", "generate_stream"):
            Around(self.watcher, self.model, name, self.watcher.generating)

    def _wrappers(self) -> Iterator[_Wrapper]:
        yield self.model, "forward", self._around_forward

    @property
    def root(self) -> nn.Module:
        """The module that holds every weight."""
        return self.model

    @property
    def architecture(self) -> Any:
        """The Transformers config of the language model, if there is one."""
        return None

    @property
    def device(self) -> torch.device:
        """Where tokens go. Read from the weights, since the user may have moved the model."""
        return torch.device(next(self.root.parameters()).device)

    @property
    def context(self) -> int | None:
        return self.model.cfg.n_ctx

    @property
    def is_processed(self) -> bool:
        """Whether TransformerLens has folded or centred the weights."""
        return False

    @property
    def generation_config(self) -> Any:
        return vars(self.root).get("generation_config")

    @property
    def stop_ids(self) -> list[int]:
        """Tokens that end a reply, beside the tokenizer's EOS."""
        listed = getattr(self.generation_config, "eos_token_id", None)
        return [token for token in (listed if isinstance(listed, list) else [listed]) if token is not None]

    @property
    def suppressed_ids(self) -> list[int]:
        """Tokens that the model's generation settings forbid."""
        return list(getattr(self.generation_config, "suppress_tokens", None) or [])

    def forward(self, tokens: Int[Tensor, "batch new"], real: Bool[Tensor, "batch position"], cache: Any) -> Logits:
        """Logits for `tokens`. Without a cache, padding is on the right, where causal models never look."""
        return self.model(tokens)

    def new_cache(self, rows: int) -> Any:
        """An empty key-value cache, or None for a model that takes none."""
        return None

    def select_rows(self, cache: Any, rows: Int[Tensor, " row"]) -> None:
        raise NotImplementedError

    def merge_heads(self, layer: int, heads: Float[Tensor, "*token width"]) -> Float[Tensor, "*token d_model"]:
        """A block's output projection, applied to its heads' outputs laid end to end."""
        raise NotImplementedError

    def _around_forward(
        self, forward: Callable[..., Logits], tokens: Int[Tensor, "batch position"], attention_mask: Any = None
    ) -> Logits:
        self.watcher.open()
        self.watcher.begin(tokens, attention_mask)
        return forward(tokens, attention_mask)


class Bridge(Custom):
    """TransformerLens 4's `TransformerBridge`, which runs a Transformers model."""

    def _wrappers(self) -> Iterator[_Wrapper]:
        yield self.model, "forward", None
        yield self.model, "_to_tokens_and_mask", self._around_tokenizing
        yield self.root, "forward", self._around_transformers
        yield self.root, "generate", self._around_generate
        yield self.root, "prepare_inputs_for_generation", self._around_step

    @property
    def root(self) -> Any:
        return self.model.original_model

    @property
    def architecture(self) -> Any:
        return self.root.config.get_text_config()

    @property
    def device(self) -> torch.device:
        device = torch.device(next(self.root.get_input_embeddings().parameters()).device)
        return torch.device("cpu") if device.type == "meta" else device  # Offloaded weights wait on "meta".

    @property
    def context(self) -> int | None:
        """TransformerLens invents a limit for models that have none, such as BLOOM and Mamba."""
        limits = (getattr(self.architecture, key, None) for key in _CONTEXT_KEYS)
        return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)

    @property
    def is_processed(self) -> bool:
        return bool(getattr(self.model, "_weights_processed", False))

    def forward(self, tokens: Int[Tensor, "batch new"], real: Bool[Tensor, "batch position"], cache: Any) -> Logits:
        if cache is None:  # With no mask, the fused kernel can skip the upper triangle.
            return self.model(tokens, use_cache=False)
        return self.model(tokens, attention_mask=real.long(), past_key_values=cache)

    def new_cache(self, rows: int) -> Any:
        from transformers import DynamicCache

        return DynamicCache(config=self.root.config)

    def select_rows(self, cache: Any, rows: Int[Tensor, " row"]) -> None:
        cache.reorder_cache(rows)

    def merge_heads(self, layer: int, heads: Float[Tensor, "*token width"]) -> Float[Tensor, "*token d_model"]:
        return self.model.blocks[layer].attn.o.original_component(heads)

    def _around_transformers(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        inputs = args[0] if args else kwargs.get("input_ids")
        inputs = kwargs.get("inputs_embeds") if inputs is None else inputs
        mask = args[1] if len(args) > 1 else kwargs.get("attention_mask")
        cache = kwargs.get("past_key_values")
        self.watcher.open()
        if isinstance(inputs, Tensor) and inputs.ndim > 1:
            self.watcher.grow(inputs)
            cached = self._cached(inputs, cache, kwargs.get("cache_params"))
            restarts = mask is None and _restarts(kwargs.get("position_ids"))
            if restarts or cached is None:
                mask = "unknown"  # Anything but a tensor or None says that the padding cannot be told.
            self.watcher.begin(inputs, mask, cache, cached or 0)
        output = forward(*args, **kwargs)
        self.watcher.end(getattr(output, "past_key_values", None))
        return output

    def _cached(self, inputs: Shaped[Tensor, "batch new ..."], cache: Any, state: Any) -> int | None:
        """How many columns earlier passes ran. A state-space model's cache does not count them."""
        if cache is not None:
            return int(cache.get_seq_length())
        generation = self.watcher.generation
        if state is not None and generation is not None and generation.tokens is not None:
            return generation.tokens.shape[1] - inputs.shape[1]
        return 0 if state is None else None

    def _around_generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = [*args[:1], *(kwargs.get(name) for name in ("inputs", "input_ids", "inputs_embeds"))]
        columns = next((part.shape[1] for part in given if isinstance(part, Tensor)), None)
        undo.set_attribute(self.watcher, "generation", Generation(columns, by_transformers=True))
        return generate(*args, **kwargs)

    def _around_step(
        self, prepare: Callable[..., Any], input_ids: Int[Tensor, "batch position"], *args: Any, **kwargs: Any
    ) -> Any:
        """Only here are the whole texts and their mask to be seen, in the order that a beam search gives them."""
        if (generation := self.watcher.generation) is not None:
            mask = kwargs.get("attention_mask")
            generation.tokens, generation.mask = input_ids, torch.ones_like(input_ids) if mask is None else mask
        return prepare(input_ids, *args, **kwargs)

    def _around_tokenizing(self, tokenize: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        tokens, mask = tokenize(*args, **kwargs)
        note_padding(tokens, mask)
        return tokens, mask


class Hooked(Custom):
    """TransformerLens 3.9's `HookedTransformer`."""

    _cache: Any = None
    _is_in_forward = False

    def watch(self) -> None:
        super().watch()
        self.model.embed.register_forward_pre_hook(self._before_embed)

    def _wrappers(self) -> Iterator[_Wrapper]:
        yield self.model, "forward", self._around_hooked
        yield self.model, "input_to_embed", self._around_embedding
        yield self.model, "to_tokens", self._around_tokenizing

    @property
    def is_processed(self) -> bool:
        folded = str(self.model.cfg.normalization_type).endswith("Pre")
        embedding = self.model.W_E[:64].detach().float()
        return folded or bool(embedding.mean(-1).abs().max() < 1e-3 * embedding.std())

    def forward(self, tokens: Int[Tensor, "batch new"], real: Bool[Tensor, "batch position"], cache: Any) -> Logits:
        return self.model(tokens, attention_mask=real[:, -tokens.shape[1] :].long(), past_kv_cache=cache)

    def new_cache(self, rows: int) -> Any:
        from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache

        return TransformerLensKeyValueCache.init_cache(self.model.cfg, self.device, rows)

    def select_rows(self, cache: Any, rows: Int[Tensor, " row"]) -> None:
        cache.previous_attention_mask = cache.previous_attention_mask[rows]
        for entry in cache.entries:
            entry.past_keys, entry.past_values = entry.past_keys[rows], entry.past_values[rows]

    def merge_heads(self, layer: int, heads: Float[Tensor, "*token width"]) -> Float[Tensor, "*token d_model"]:
        attention = self.model.blocks[layer].attn
        return heads @ einops.rearrange(attention.W_O, "head d_head d_model -> (head d_head) d_model") + attention.b_O

    def _around_hooked(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A call that starts from a stream is noted here, and one that starts from tokens once they are known."""
        inputs = args[0] if args else kwargs["input"]
        undo.set_attribute(self, "_cache", kwargs.get("past_kv_cache"))
        undo.set_attribute(self, "_is_in_forward", True)
        self.watcher.open()
        if kwargs.get("start_at_layer") is not None:
            self.watcher.begin(inputs, kwargs.get("attention_mask"), self._cache, self._cached())
        output = forward(*args, **kwargs)
        self.watcher.end(self._cache)
        return output

    def _around_embedding(self, embed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        cached, result = self._cached(), embed(*args, **kwargs)
        _, tokens, _, mask = result
        if self._is_in_forward:  # `generate` also embeds tokens by itself.
            self.watcher.begin(tokens, mask, self._cache, cached)
        return result

    def _before_embed(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self.watcher.grow(args[0])

    def _around_tokenizing(
        self, to_tokens: Callable[..., Int[Tensor, "batch position"]], input: Any, *args: Any, **kwargs: Any
    ) -> Int[Tensor, "batch position"]:
        tokens = to_tokens(input, *args, **kwargs)
        if len(tokens) > 1:
            rows = [to_tokens(text, *args, **kwargs)[0] for text in input]
            real = torch.zeros_like(tokens)
            for padded, row, mask in zip(tokens, rows, real, strict=True):
                on_the_right = torch.equal(padded[: len(row)], row)
                mask[slice(len(row)) if on_the_right else slice(-len(row), None)] = 1
            note_padding(tokens, real)
        return tokens

    def _cached(self) -> int:
        return 0 if self._cache is None else self._cache.entries[0].past_keys.shape[1]


def kind_of(model: Any) -> type[Custom]:
    if hasattr(type(model), "boot_transformers"):
        return Bridge
    return Hooked if hasattr(type(model), "input_to_embed") else Custom


def _restarts(position_ids: Float[Tensor, "..."] | Int[Tensor, "..."] | None) -> bool:
    """Whether several texts are packed into one row."""
    return position_ids is not None and bool((position_ids.diff(dim=-1) != 1).any())
