"""One command for whoever has a GPU: `python -m benchmarks.accelerator`.

It builds a random Llama of 7B's shape, with no download, and runs each feature three ways: by default, on the plain
path with every shortcut off, and written by hand in Transformers. It exits with 1 if they disagree.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
import transformers as hf
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from torch import Tensor

import mfgeom as mg
from benchmarks.common import Timing, timed
from mfgeom.engine.rounding import rounding_of
from mfgeom.models.info import info_of

DOSE = 0.2
CONCEPTS = ["care", "loyalty"]


class Size(NamedTuple):
    width: int
    mlp: int
    layers: int
    heads: int
    vocabulary: int
    texts: int
    """For each concept, and likewise `prompts`."""
    prompts: int
    new_tokens: int


SIZES = {"7b": Size(4096, 11008, 32, 32, 32000, 80, 16, 32), "small": Size(64, 128, 4, 4, 1000, 12, 2, 4)}


def relative_error(found: Any, expected: Any) -> float:
    found, expected = (np.asarray(values, dtype=float).ravel() for values in (found, expected))
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


class Feature(NamedTuple):
    name: str
    ours: Callable[[], Any]
    by_hand: Callable[[], Any] | None = None
    error: Callable[[Any, Any], float] = relative_error


def build(size: Size, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any]:
    """A random Llama, and a tokenizer that is trained on the bundled sentences."""
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(mg.data.foundations().texts, 1000, show_progress=False, special_tokens=["<s>"])
    core = Tokenizer.from_str(trained.to_str())
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", pad_token="<s>")
    config = hf.LlamaConfig(
        hidden_size=size.width,
        intermediate_size=size.mlp,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        vocab_size=size.vocabulary,
        initializer_range=size.width**-0.5,
        bos_token_id=0,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    with device:
        return hf.AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False), tokenizer


class ByHand:
    """The same jobs in plain Transformers, each in padded batches."""

    def __init__(self, module: Any, tokenizer: Any) -> None:
        self.module, self.tokenizer = module, tokenizer

    def tokens(self, texts: list[str], side: str = "right") -> Any:
        started = [f"<s>{text}" for text in texts]
        return self.tokenizer(started, padding=True, padding_side=side, return_tensors="pt").to(self.module.device)

    @contextmanager
    def hooked(self, changes: dict[int, Callable[[Tensor], Tensor | None]]) -> Iterator[None]:
        with ExitStack() as stack:
            for layer, change in changes.items():
                block = self.module.model.layers[layer]
                stack.enter_context(block.register_forward_hook(lambda _, __, output, change=change: change(output)))
            yield

    def adding(self, layer: int, vector: Tensor, starts: Tensor | int = 0) -> Any:
        """To every token but the start token, which is in the column `starts`. A cached step has none."""

        def change(stream: Tensor) -> Tensor:
            columns = torch.arange(stream.shape[1], device=stream.device)
            is_edited = (columns != starts) | (stream.shape[1] == 1)
            return (stream + is_edited.unsqueeze(-1) * vector.to(stream.device)).to(stream.dtype)

        return self.hooked({layer: change})

    def capture(self, texts: list[str]) -> Tensor:
        batch, means = self.tokens(texts), []
        weights = batch.attention_mask[:, 1:].unsqueeze(-1).float()

        def pool(stream: Tensor) -> None:
            means.append((stream[:, 1:] * weights).sum(1) / weights.sum(1))

        with self.hooked(dict.fromkeys(range(len(self.module.model.layers)), pool)):
            self.module.model(**batch, use_cache=False)
        return torch.stack(means).cpu()

    def scores(self, table: pd.DataFrame) -> Tensor:
        batch = self.tokens((table["prompt"] + table["continuation"]).tolist())
        lengths = self.tokens(table["prompt"].tolist()).attention_mask.sum(-1, keepdim=True)
        is_scored = batch.attention_mask.bool() & (batch.attention_mask.cumsum(-1) > lengths)
        log_probs = self.module(**batch, use_cache=False).logits[:, :-1].float().log_softmax(-1)
        return (log_probs.gather(-1, batch.input_ids[:, 1:].unsqueeze(-1)).squeeze(-1) * is_scored[:, 1:]).sum(-1)

    def sweep(self, table: pd.DataFrame, steps: dict[int, Tensor]) -> Tensor:
        clean, effects = self.scores(table), []
        for layer, vectors in steps.items():
            for vector in vectors:
                with self.adding(layer, vector):
                    effects.append(self.scores(table) - clean)
        return torch.stack(effects).cpu()

    def slopes(self, table: pd.DataFrame, steps: Tensor) -> Tensor:
        streams: list[Tensor] = []
        with self.hooked(dict.fromkeys(range(len(steps)), lambda stream: streams.append(stream.requires_grad_()))):
            gradients = torch.autograd.grad(self.scores(table).sum(), streams)
        return steps @ torch.stack([gradient[:, 1:].float().sum(1) for gradient in gradients]).cpu().mT

    def generate(self, texts: list[str], layer: int, vectors: Tensor, count: int) -> list[list[int]]:
        batch, replies = self.tokens(texts, "left"), []
        for vector in vectors:
            with self.adding(layer, vector, batch.attention_mask.argmax(-1, keepdim=True)):
                replies += self.module.generate(**batch, max_new_tokens=count, do_sample=False, pad_token_id=0).tolist()
        return [reply[-count:] for reply in replies]

    def regret(self, texts: list[str], layer: int, vectors: Tensor, replies: list[list[int]]) -> float:
        """How far greedy tokens fall short of the best ones, in standard deviations of the logits.

        Rounding can break a tie either way, after which two right replies have nothing in common.
        """
        gaps, cells = [], [(vector, text) for vector in vectors for text in texts]
        for (vector, text), reply in zip(cells, replies, strict=True):
            ids = torch.tensor([self.tokens([text]).input_ids[0].tolist() + reply[:-1]], device=self.module.device)
            with self.adding(layer, vector):
                logits = self.module(ids, use_cache=False).logits[0, -len(reply) :].float().cpu()
            gaps.append((logits.amax(-1) - logits[range(len(reply)), reply]) / logits.std())
        return float(torch.cat(gaps).mean())


def features(model: Any, hand: ByHand, size: Size) -> Iterator[Feature]:
    stimuli, table, steering = mg.data.foundations(), mg.data.prompts(), mg.steering
    frame = stimuli.frame
    stimuli = stimuli.select(frame["concept"].isin(CONCEPTS) & (frame.groupby("concept").cumcount() < size.texts))
    prompts = table[table["concept"].isin(CONCEPTS)].drop_duplicates("prompt").groupby("concept").head(size.prompts)
    table, openings = table[table["prompt"].isin(prompts["prompt"])], prompts["prompt"].tolist()
    acts = mg.capture(model, stimuli)
    dirs, middle = mg.fit(acts, mg.mean_diff), size.layers // 2
    steps, swept = dirs.values * dirs.norms.view(-1, 1, 1), [middle - 1, middle]
    vectors = DOSE * torch.cat([torch.zeros_like(steps[middle, :1]), steps[middle]])
    conditions = {"plain": []} | {concept: mg.add(dirs, concept, DOSE, [middle]) for concept in CONCEPTS}

    def edited() -> Tensor:
        with model.hooks(fwd_hooks=mg.ablate(dirs, CONCEPTS, [0]) + mg.noise(0.1, [middle], scale="rms")):
            return mg.capture(model, stimuli).values

    def generated() -> list[list[int]]:
        options: dict[str, Any] = {"max_new_tokens": size.new_tokens, "temperature": 0, "perplexity": False}
        return steering.generate(model, openings, conditions=conditions, **options)["token_ids"].tolist()

    regret = partial(hand.regret, openings, middle, vectors)
    yield Feature("capture", lambda: mg.capture(model, stimuli).values, partial(hand.capture, stimuli.texts))
    yield Feature("ablation and noise", edited)
    yield Feature(
        "sweep",
        lambda: steering.sweep(model, dirs, table, layers=swept, doses=[DOSE], controls=0)["effect"],
        partial(hand.sweep, table, {layer: DOSE * steps[layer] for layer in swept}),
    )
    yield Feature(
        "slopes", lambda: steering.slopes(model, dirs, table, controls=0)["effect"], partial(hand.slopes, table, steps)
    )
    yield Feature("writers", lambda: steering.writers(model, dirs, stimuli, middle, controls=0)["share"])
    yield Feature("readers", lambda: steering.readers(model, dirs, table, size.layers - 3, controls=0)["share"])
    yield Feature(
        "generation",
        generated,
        partial(hand.generate, openings, middle, vectors, size.new_tokens),
        lambda found, expected: max(regret(found), regret(expected)),
    )
    yield Feature(
        "lens",
        lambda: mg.logit_lens(model, dirs, middle)["score"].sel(end="promoted"),
        lambda: (dirs.values[middle] @ hand.module.lm_head.weight[: len(hand.tokenizer)].cpu().float().T).topk(10)[0],
    )
    yield Feature("probes", lambda: mg.bootstrap(acts.at([middle]), mg.adam_probe, 20).values)


@contextmanager
def plain_path(model: Any) -> Iterator[None]:
    """No fast path is used, and probes are fitted on the CPU."""
    mg.load_model(model, fast=False)
    with patch("mfgeom.probes.fitting.fit_on"):
        yield
    mg.load_model(model, fast=True)


def measured(work: Callable[[], Any], device: torch.device) -> Timing:
    """After a run to warm up. Every job ends with its result on the CPU, so the device has finished by then."""
    work()
    if device.type != "cuda":
        return timed(work)
    torch.cuda.reset_peak_memory_stats(device)
    before, timing = torch.cuda.memory_allocated(device), timed(work)
    return timing._replace(peak_mb=(torch.cuda.max_memory_allocated(device) - before) / 1e6)


def compared(feature: Feature, model: Any, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """In half precision, Transformers' own scores carry rounding noise, so only the plain path can fail a feature."""
    ours, limit = measured(feature.ours, device), 2e-3 if dtype == torch.float32 else 0.05
    with plain_path(model):
        error = feature.error(ours.value, feature.ours())
    row = {"feature": feature.name, "seconds": ours.seconds, "peak MB": ours.peak_mb, "error": error}
    is_sound = error <= limit
    if feature.by_hand is not None:
        theirs = measured(feature.by_hand, device)
        error = feature.error(ours.value, theirs.value)
        row |= {"HF seconds": theirs.seconds, "HF peak MB": theirs.peak_mb, "HF error": error}
        is_sound &= error <= limit or dtype != torch.float32
    return {"agrees": is_sound, **row}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="7b")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    options = parser.parse_args(arguments)
    size, device, dtype = SIZES[options.size], torch.device(options.device), getattr(torch, options.dtype)
    if not torch.get_device_module(device).is_available():
        parser.error(f"there is no {device.type} device here. Try --size small --device cpu --dtype float32.")
    module, tokenizer = build(size, device, dtype)
    model, rows = mg.load_model(module, tokenizer=tokenizer, clip=False), []
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    gigabytes = module.get_memory_footprint() / 1e9
    print(f"{name}, torch {torch.__version__}: {gigabytes:.3g} GB of {options.dtype} weights. Peaks are above those.")
    for feature in features(model, ByHand(module, tokenizer), size):
        print(f"Running {feature.name}", file=sys.stderr)
        rows.append(compared(feature, model, device, dtype))
    table = pd.DataFrame(rows).set_index("feature")
    print(table.to_string(na_rep="", float_format=lambda value: f"{value:.3g}" if value < 100 else f"{value:.0f}"))
    dropped = [path for path, is_on in info_of(model).fast_paths.items() if not is_on]
    floor, widened = rounding_of(info_of(model), info_of(model).config)
    print(f"Fast paths that failed their trial: {', '.join(dropped) or 'none'}")
    print(f"Rounding floor: {floor:.1e} nats" + ", in float32 arithmetic" * widened)
    return int(not table["agrees"].all())


if __name__ == "__main__":
    sys.exit(main())
