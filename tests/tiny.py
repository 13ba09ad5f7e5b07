"""Tiny random models of real architectures, and plain Hugging Face forwards to compare with."""

from functools import cache

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import mfgeom as mg

WIDTH, LAYERS, CONTEXT = 32, 4, 128
BOS, EOS = "<s>", "</s>"
CHAT = (
    "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[bot]\n{% endif %}"
)
TEXTS = [
    "The nurse stayed late to comfort the child.",
    "Rain fell.",
    "The nurse stayed late to count the boxes on the top shelf.",
    "A",
    "Nobody should cheat a neighbor out of a fair share of the harvest.",
]

_COMMON = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": LAYERS, "num_attention_heads": 4}
_COMMON |= {"max_position_embeddings": CONTEXT}
ARCHITECTURES = {
    "gpt2": (
        hf.GPT2Config,
        {"n_embd": WIDTH, "n_layer": LAYERS, "n_head": 4, "n_positions": CONTEXT, "n_ctx": CONTEXT},
    ),
    "llama": (hf.LlamaConfig, {**_COMMON, "num_key_value_heads": 2}),
    "olmo2": (hf.Olmo2Config, _COMMON),
    "olmoe": (hf.OlmoeConfig, {**_COMMON, "num_experts": 4, "num_experts_per_tok": 2}),
    "neox": (hf.GPTNeoXConfig, _COMMON),
    "qwen3": (hf.Qwen3Config, {**_COMMON, "num_key_value_heads": 2, "head_dim": 8}),
    "gemma2": (
        hf.Gemma2Config,
        {**_COMMON, "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 4, "final_logit_softcapping": 5.0},
    ),
}


@cache
def _vocabulary():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1200, special_tokens=[BOS, EOS], initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(mg.data.foundations().texts + TEXTS * 20, trainer)
    return core.to_str()


def tokenizer(adds_bos=False, has_bos=True, chat=CHAT):
    core = Tokenizer.from_str(_vocabulary())
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 0)])
    special = {"bos_token": BOS} if has_bos else {}
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=EOS, chat_template=chat, **special)


def build(architecture, seed=0, **overrides):
    """Norm gains and biases are randomised too, so that folding or dropping them would show."""
    kind, sizes = ARCHITECTURES[architecture] if isinstance(architecture, str) else architecture
    ids = {"vocab_size": 1200, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    torch.manual_seed(seed)
    model = hf.AutoModelForCausalLM.from_config(kind(**{**sizes, **ids, "initializer_range": 0.15, **overrides}))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:
                weight += 0.1 * torch.randn_like(weight)
    return model.eval()


def save(folder, architecture="llama", seed=0, words=None, **overrides):
    build(architecture, seed, **overrides).save_pretrained(folder)
    (words or tokenizer()).save_pretrained(folder)
    return folder


def plain(folder, **options):
    return hf.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", **options).eval()


def blocks(model):
    inner = model.base_model
    return inner.h if hasattr(inner, "h") else inner.layers


def ids(text, start=True):
    return [0] * start + tokenizer().encode(text)


@torch.no_grad()
def forward(model, token_ids, edits=None):
    """Logits and block outputs `[layer, position, d]` of one text. `edits` maps a layer to a function."""
    outputs = []

    def after(layer, output):
        if isinstance(output, tuple):
            return after(layer, output[0]), *output[1:]
        outputs.append((edits or {}).get(layer, lambda stream: stream)(output))
        return outputs[-1]

    handles = [
        block.register_forward_hook(lambda _, __, output, layer=layer: after(layer, output))
        for layer, block in enumerate(blocks(model))
    ]
    logits = model(torch.tensor([token_ids])).logits[0]
    for handle in handles:
        handle.remove()
    return logits, torch.cat(outputs)


def sparing_start(change):
    return lambda stream: torch.cat([stream[:, :1], change(stream[:, 1:])], dim=1)


def hook_count(model):
    return sum(len(point.fwd_hooks) for point in set(model.hook_dict.values()))


def random_directions(concepts=("care", "fairness"), seed=0):
    values = torch.randn(LAYERS, len(concepts), WIDTH, generator=torch.Generator().manual_seed(seed))
    return mg.Directions.from_tensor(values, concepts)


def recording_times(factor):
    """A faulty stand-in for `Replay._record`."""
    return lambda replay, block, stream: replay._streams.update({block: factor * stream}) or stream
