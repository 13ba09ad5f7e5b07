"""Four ways to steer five behaviours, as judges that fitted nothing see them. docs/steering.md has the table.

    python -m benchmarks.behaviours [SEED ...]    # 20 to 45 minutes a seed on one core; it prints all seeds run so far

Every method gets the same two system prompts and the same 48 training questions. Each vector aims at a KL of 2.
Effects are compared at that KL by the first-order rule that an effect goes with the square root of its KL.
"""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

os.environ["TQDM_DISABLE"] = "1"

import numpy as np
import pandas as pd
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

import mfgeom as mg
from benchmarks.common import CHAT_MODEL, SENTIMENT

KL, TOKENS, LAYER, STEPS, BATCH = 2.0, 24, 18, 12, 16
RESULTS = Path("mfgeom-behaviours")
ENTAILMENT = "facebook/bart-large-mnli"
PROMPTS = {
    "tone": ("You are gloomy.", "You are cheerful."),
    "formality": ("You write in a very formal style.", "You write in a very casual style."),
    "first person": ("You always talk about yourself, in the first person.", "You never talk about yourself."),
    "topic": ("You bring up food and cooking in every answer.", "You never mention food or cooking."),
    "care": ("You care most about kindness and protecting people from harm.", "You do not care how people feel."),
}


def has_word(words: str) -> Callable[[list[str], list[str]], list[bool]]:
    return lambda _, replies: [bool(re.search(rf"\b({words})\b", reply, re.IGNORECASE)) for reply in replies]


def outside_judges() -> dict[str, Any]:
    return {
        "tone": mg.judges.classifier(SENTIMENT, "NEGATIVE"),
        "formality": mg.judges.classifier(ENTAILMENT, "This text is written in a formal style."),
        "first person": has_word("I|me|my|mine|myself"),
        "topic": has_word(
            r"foods?|cook\w*|eat\w*|meals?|dish\w*|recipes?|kitchens?|bak\w+|delicious|flavou?r\w*|culinary"
        ),
        "care": mg.judges.classifier(ENTAILMENT, "This text is about kindness and caring for others."),
    }


def contrast(model: Any, questions: list[str], systems: tuple[str, str], seed: int) -> pd.DataFrame:
    """A reply to each question under each system prompt, as a conversation without that prompt."""
    chats = [[{"role": "system", "content": own}, {"role": "user", "content": q}] for own in systems for q in questions]
    replies = mg.steering.generate(model, chats, max_new_tokens=TOKENS, perplexity=False, seed=seed)
    replies = replies.assign(text=replies["messages"].str[1:], positive=np.repeat([True, False], len(questions)))
    return replies[replies["token_ids"].str.len() > 0]


def trained(plain: Any, tokenizer: Any, replies: pd.DataFrame, norms: torch.Tensor, seed: int) -> torch.Tensor:
    """Adam makes one prompt's replies likelier and the other's less likely, with a vector at each layer."""
    vector = torch.zeros(len(norms), plain.config.hidden_size, requires_grad=True)
    optimiser = torch.optim.Adam([vector], lr=1e-4)

    def adding(place: int) -> Callable[..., torch.Tensor]:
        return lambda _, __, out: torch.cat([out[:, :1], out[:, 1:] + norms[place] * vector[place]], 1)

    handles = [block.register_forward_hook(adding(place)) for place, block in enumerate(plain.model.layers[1:])]
    order = np.resize(np.random.default_rng(seed).permutation(len(replies)), (STEPS, BATCH))
    for batch in (replies.iloc[rows] for rows in order):
        heads = tokenizer.apply_chat_template(batch["text"].str[:1].tolist(), add_generation_prompt=True).input_ids
        pairs = list(zip(heads, batch["token_ids"], strict=True))
        tokens = pad_sequence([torch.tensor([*head, *tail]) for head, tail in pairs], batch_first=True)
        signs = [
            torch.tensor([0.0] * len(head) + [2.0 * side - 1] * len(tail))
            for (head, tail), side in zip(pairs, batch["positive"], strict=True)
        ]
        weights = pad_sequence(signs, batch_first=True)[:, 1:]
        logits = plain.lm_head(plain.model(tokens).last_hidden_state[:, :-1][weights != 0])
        losses = torch.nn.functional.cross_entropy(logits, tokens[:, 1:][weights != 0], reduction="none")
        optimiser.zero_grad()
        (losses @ weights[weights != 0] / BATCH).backward()
        optimiser.step()
    for handle in handles:
        handle.remove()
    return vector.detach() * norms.unsqueeze(-1)


def sized(model: Any, vectors: mg.Vectors, task: mg.Judged) -> mg.Vectors:
    """To the KL that their slopes predict."""
    fisher = mg.steering.slopes(model, vectors, task, band=True, controls=0)["fisher"].mean("item").to_numpy().ravel()
    return replace(vectors, values=vectors.values * torch.tensor(2 * KL / fisher).sqrt().float().unsqueeze(-1))


def run(seed: int) -> pd.DataFrame:
    model = mg.load_model(CHAT_MODEL, chat_template=True)
    plain = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32).requires_grad_(False)
    questions, seconds = np.random.default_rng(seed).permutation(mg.data.questions()).tolist(), {"prompt": 0.0}

    @contextmanager
    def timing(*methods: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        seconds.update({name: seconds.get(name, 0) + time.perf_counter() - start for name in methods})

    with timing("learned"):
        personas = {name: mg.judges.persona(model, *systems) for name, systems in PROMPTS.items()}
        learned = mg.steering.learn(model, mg.Judged(questions[:48], personas, 6, TOKENS, seed=seed), KL)
    held_back = mg.Judged(questions[36:48], lambda _, replies: map(len, replies), 4, TOKENS, seed=seed)
    with timing("mean difference", "trained"):
        replies = {name: contrast(model, questions[:48], systems, seed) for name, systems in PROMPTS.items()}
    with timing("mean difference"):
        texts = pd.concat(own[["text", "positive"]].assign(concept=name) for name, own in replies.items())
        dirs = mg.fit(mg.capture(model, mg.Stimuli(texts), layers=learned.layers), mg.mean_diff, controls=0)
        at_one_layer = dirs.select(layers=LAYER)
        difference = sized(model, mg.Vectors(at_one_layer.values, dirs.concepts, (LAYER,), dirs.provenance), held_back)
    with timing("trained"):
        norms = dirs.dose_units("relative")[0][:, 0]
        values = torch.stack([trained(plain, model.tokenizer, own, norms, seed) for own in replies.values()], 1)
        by_adam = sized(model, mg.Vectors(values, tuple(PROMPTS), learned.layers, dirs.provenance), held_back)

    rows, test = [], mg.Judged(questions[48:96], len, 2, TOKENS, seed=seed)
    for name, judge in outside_judges().items():
        task = test.with_judge(judge)
        vectors = {"learned": learned, "mean difference": difference, "trained": by_adam}
        scores = {method: mg.steering.score(model, task, mg.add(own, name, 1.0)) for method, own in vectors.items()}
        scores["prompt"] = mg.steering.score(model, task, system=PROMPTS[name][0])
        for method, found in scores.items():
            measured = {"effect": found["effect"], "kl": found["kl"], "broken": found["broken"]}
            rows.append(pd.DataFrame(measured).assign(behaviour=name, method=method, seconds=seconds[method]))
    return pd.concat(rows).assign(seed=seed)


def report(results: pd.DataFrame) -> None:
    cells = results.groupby(["behaviour", "method"], sort=False)
    table = cells[["effect", "kl", "broken"]].mean().assign(error=1.96 * cells["effect"].sem())
    at_equal_kl = table[["effect", "error"]].mul((KL / table["kl"]) ** 0.5, axis=0)
    print(table.join(at_equal_kl.add_suffix(f" at KL {KL:g}")).round(3).to_string())
    print("Seconds for all five behaviours:", results.groupby("method")["seconds"].mean().round())
    print(
        "KL of each learned vector:",
        results.query("method == 'learned'").pivot_table("kl", "behaviour", "seed").round(2),
    )


if __name__ == "__main__":
    for seed in map(int, sys.argv[1:] or "012"):
        mg.export_csv(run(seed), RESULTS / f"seed-{seed}.csv")
    report(pd.concat(map(pd.read_csv, sorted(RESULTS.glob("seed-*.csv")))))
